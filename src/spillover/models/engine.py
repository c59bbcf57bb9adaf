"""One way to run a model: its precision, its chunk size, and the gradient pass itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.errors import SpilloverError
from spillover.models.graphs import Replayed

Shape = Sequence[int]
Forward = Callable[[Tensor], Tensor]
T = TypeVar("T")

CPU_SIZES, CUDA_SIZES = 8, 4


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


def _one_pass(name: str, forward: Forward, points: Tensor, labels: Tensor) -> Pass:
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        logits = forward(points)
        odds = log_odds_against(logits, labels)
        gradient = None
        if odds.requires_grad:
            (gradient,) = torch.autograd.grad(odds.sum(), points, allow_unused=True)
    if gradient is None:
        raise NoGradientError(name, "its output is cut off from its input")
    return Pass(odds.detach(), gradient, logits.argmax(1) != labels)


class Engine:
    def __init__(self, name: str, forward: Forward, tuning: Tuning, replays: bool = False) -> None:
        self.name, self.tuning, self.chunk = name, tuning, tuning.chunk
        self._forward, self._pass = forward, partial(_one_pass, name, forward)
        self.replays = replays
        self.replayed: dict[tuple[Shape, torch.dtype], Replayed[Pass]] = {}

    def _filled(self, rows: Tensor) -> Tensor:
        """Each new batch size costs a compilation of every kernel, so sizes are rounded up."""
        sizes = 1 if self.tuning.compiled else CUDA_SIZES if rows.is_cuda else CPU_SIZES
        if self.tuning.rewritten and (spare := -len(rows) % max(1, self.chunk // sizes)):
            return torch.cat([rows, rows[:1].detach().expand(spare, *rows.shape[1:])])
        return rows

    def logits(self, images: Tensor) -> Tensor:
        return self._forward(self._filled(images))[: len(images)]

    def gradient(self, points: Tensor, labels: Tensor, warp: Forward | None = None) -> Pass:
        if warp:
            points = points.detach().requires_grad_()
            with torch.enable_grad():
                warped = warp(points)
            found = self.gradient(warped.detach(), labels)
            return found._replace(gradient=torch.autograd.grad(warped, points, found.gradient)[0])
        count, points, labels = len(points), self._filled(points), self._filled(labels)
        if not self.replays:
            return Pass(*(part[:count] for part in self._pass(points, labels)))
        if (kind := (points.shape, points.dtype)) not in self.replayed:
            self.replayed[kind] = Replayed(self._pass, points.device)
        return Pass(*(part[:count].clone() for part in self.replayed[kind](points, labels)))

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
                self.replayed.clear()
                continue
            yield rows, result
            start = rows.stop
