"""Use only the cores that are free. One thread that waits for its turn holds up all the others."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

LOOK_EVERY_SECONDS = 0.25


class Reading(NamedTuple):
    wall: float
    available: float
    """Seconds that this process's cores have spent idle, or on it."""


def read_clocks() -> Reading:
    cores = psutil.cpu_times(percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    idle = sum(c.idle + getattr(c, "iowait", 0) for number, c in enumerate(cores) if number in own)
    return Reading(time.monotonic(), idle + time.process_time())


class FreeCores:
    def __init__(self) -> None:
        self._most: int | None = None
        self._last: Reading | None = None

    @contextmanager
    def only(self) -> Iterator[None]:
        """Inside it, `look` may lower torch's threads. OMP_NUM_THREADS fixes them instead."""
        if self._most or "OMP_NUM_THREADS" in os.environ:
            yield
            return
        self._most = most = torch.get_num_threads()
        try:
            yield
        finally:
            self._most = None
            _use(most)

    def look(self) -> None:
        last = self._last
        if not self._most or (last and time.monotonic() - last.wall < LOOK_EVERY_SECONDS):
            return
        self._last = now = read_clocks()
        if last:
            free = (now.available - last.available) / (now.wall - last.wall)
            _use(max(1, min(self._most, round(free))))


def _use(threads: int) -> None:
    # Setting it discards compiled kernels, even when it does not change.
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


free_cores = FreeCores()
