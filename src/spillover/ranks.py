"""The processes that torchrun started. Without torchrun there is one."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from spillover.errors import SpilloverError


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def index() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


@cache
def join() -> None:
    if count() > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        # A rank may wait for hours while another finishes a shard; torchrun notices deaths.
        dist.init_process_group(backend, timeout=timedelta(days=7))
        atexit.register(dist.destroy_process_group)


def gather[T](value: T) -> list[T]:
    """Every rank's value, in rank order. It also waits for them all."""
    if count() == 1:
        return [value]
    join()
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def wait() -> None:
    gather(None)


def on_first[T](work: Callable[[], T]) -> T:
    """Do the work on rank 0, and give all ranks its result or its refusal."""
    if count() == 1:
        return work()
    try:
        outcome = work() if index() == 0 else None
    except SpilloverError as refusal:
        outcome = refusal  # type: ignore[assignment]
    outcome = gather(outcome)[0]
    if isinstance(outcome, SpilloverError):
        raise outcome
    return outcome  # type: ignore[return-value]
