"""One way to run a model: its precision, its chunk size, and the gradient pass itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.errors import SpilloverError

Shape = Sequence[int]
Forward = Callable[[Tensor], Tensor]
T = TypeVar("T")


class NoGradientError(SpilloverError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"{name} gives no usable gradient: {cause}. An attack on it would fail and make it "
            "look robust. Use it as a target, or attack a differentiable copy."
        )


@dataclass(frozen=True)
class Tuning:
    dtype: Literal["fp32", "bf16"]
    chunk: int
    rewritten: bool
    compiled: bool = False


def probe_images(shape: Shape, count: int, device: torch.device) -> Tensor:
    """Fixed images with smooth shapes and some grain, so no choice depends on a user's batch."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, shape[0], 6, 6, generator=generator)
    grain = torch.rand(count, *shape, generator=generator)
    return F.interpolate(coarse, tuple(shape[1:]), mode="bilinear").lerp(grain, 0.1).to(device)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) for the label's probability p. Unlike p, it never saturates."""
    index = labels[:, None]
    return logits.scatter(1, index, -math.inf).logsumexp(1) - logits.gather(1, index)[:, 0]


class Pass(NamedTuple):
    odds: Tensor
    """Each point's log-odds against its label."""
    gradient: Tensor
    """Of those log-odds."""
    wrong: Tensor


class Engine:
    def __init__(self, name: str, forward: Forward, tuning: Tuning) -> None:
        self.name, self.tuning, self.chunk = name, tuning, tuning.chunk
        self._forward = forward

    def logits(self, images: Tensor) -> Tensor:
        # Each new batch size costs a compilation of every kernel, so sizes are rounded up.
        grain = self.chunk if self.tuning.compiled else max(1, self.chunk // 8)
        if self.tuning.rewritten and (spare := -len(images) % grain):
            filler = images[:1].detach().expand(spare, -1, -1, -1)
            return self._forward(torch.cat([images, filler]))[:-spare]
        return self._forward(images)

    def gradient(self, points: Tensor, labels: Tensor, warp: Forward | None = None) -> Pass:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            logits = self.logits(warp(points) if warp else points)
            odds = log_odds_against(logits, labels)
            gradient = None
            if odds.requires_grad:
                (gradient,) = torch.autograd.grad(odds.sum(), points, allow_unused=True)
        if gradient is None:
            raise NoGradientError(self.name, "its output is cut off from its input")
        return Pass(odds.detach(), gradient, logits.argmax(1) != labels)

    def in_chunks(self, count: int, work: Callable[[slice], T]) -> Iterator[tuple[slice, T]]:
        """Do the work a chunk at a time, halving the chunk when the device runs out of memory."""
        start = 0
        while start < count:
            rows = slice(start, min(count, start + self.chunk))
            try:
                result = work(rows)
            except torch.OutOfMemoryError:
                if self.chunk == 1:
                    raise
                self.chunk //= 2
                continue
            yield rows, result
            start = rows.stop
