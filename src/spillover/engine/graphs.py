"""CUDA graphs. A small network's kernels finish sooner than Python can launch them."""

import gc
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

REHEARSALS = 2
# A graph holds its memory for good, and work that needs much of it gains nothing.
MOST_OF_FREE_MEMORY = 0.2


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because each stream keeps its own cache of memory."""
    return torch.cuda.Stream(device)


class Replayed[T]:
    """Runs the work as usual a few times, then records its kernels and replays them.

    A replay runs no Python, so the work must keep its state in tensors and change them in
    place. Each replay overwrites the last one's result. Work that reads a value back from the
    device could branch on it, and is never recorded.
    """

    def __init__(self, work: Callable[..., T], device: torch.device) -> None:
        self._work, self._device = work, device
        self._stream = _side_stream(device)
        self._rehearsed, self._recordable = 0, True
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> T:
        with torch.cuda.device(self._device):
            if self._rehearsed < REHEARSALS:
                return self._rehearse(inputs)
            if not self._recordable:
                return self._work(*inputs)
            self.graph = self.graph or self._record(inputs)
            for held, given in zip(self._inputs, inputs, strict=True):
                held.copy_(given)
            self.graph.replay()
            return self._result

    def _rehearse(self, inputs: Sequence[Tensor]) -> T:
        """On the stream that will record, so that libraries set up their workspaces for it."""
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, mode = torch.cuda.memory_allocated(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as raised, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._work(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
        reads = any("called a synchronizing" in str(warning.message) for warning in raised)
        needed, free = torch.cuda.max_memory_allocated() - before, torch.cuda.mem_get_info()[0]
        self._recordable = not reads and needed < MOST_OF_FREE_MEMORY * free
        self._rehearsed += 1
        return result

    def _record(self, inputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        self._inputs, graph = [given.clone() for given in inputs], torch.cuda.CUDAGraph()
        # Collecting an older graph in the middle of a recording would break the recording.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._work(*self._inputs)
        finally:
            if collecting:
                gc.enable()
        return graph
