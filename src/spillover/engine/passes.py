"""One way to run a model: its precision, its chunk size, and the gradient pass itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple
from warnings import catch_warnings

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spillover.engine.devices import is_out_of_memory, without_tf32
from spillover.engine.graphs import Replayed
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError

Shape = Sequence[int]
Forward = Callable[[Tensor], Tensor]
# Takes logits and labels, and gives one value for each image.
Loss = Callable[[Tensor, Tensor], Tensor]

SIZES = 4
CPU_FEWEST = 8


class NoGradientError(SpilloverError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"{name} gives no usable gradient: {cause}. An attack on it would fail and make it "
            "look robust. Use it as a target, or measure it with the attack cascade."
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


def as_floats(images: Tensor) -> Tensor:
    return images.contiguous() / 255 if images.dtype == torch.uint8 else images.contiguous()


def to_tensor(pixels: NDArray[Any]) -> Tensor:
    """N x H x W x 3 pixels as NCHW, in the same type."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) for the label's probability p. Unlike p, it never saturates."""
    index = labels[:, None]
    return logits.scatter(1, index, -math.inf).logsumexp(1) - logits.gather(1, index)[:, 0]


def margin_toward(logits: Tensor, pairs: Tensor) -> Tensor:
    """For rows of a label and a rival class: the rival's logit less the label's.

    A label that is its own rival stands for every other class at once.
    """
    toward_any = log_odds_against(logits, pairs[:, 0])
    return logits.gather(1, pairs).diff()[:, 0].where(pairs[:, 0] != pairs[:, 1], toward_any)


def some_gradient(forward: Forward, images: Tensor) -> Tensor:
    """Of a fixed mix of the outputs; zero where there is none."""
    with torch.inference_mode(False), torch.enable_grad(), catch_warnings(action="ignore"):
        images = images.detach().clone().requires_grad_()
        try:
            output = forward(images)
            weights = torch.arange(output.numel()).sin().view(output.shape).to(output)
            return torch.autograd.grad(output, images, weights)[0]
        except RuntimeError:
            # torch's word for an output that is cut off, and for an operator with no derivative.
            return torch.zeros_like(images)


def has_gradient(forward: Forward, images: Tensor) -> bool:
    return bool(some_gradient(forward, images).any())


class Pass(NamedTuple):
    loss: Tensor
    gradient: Tensor
    logits: Tensor


def _one_pass(name: str, forward: Forward, loss: Loss, points: Tensor, labels: Tensor) -> Pass:
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        logits = forward(points)
        losses, gradient = loss(logits, labels), None
        if losses.requires_grad:
            (gradient,) = torch.autograd.grad(losses.sum(), points, allow_unused=True)
    if gradient is None:
        raise NoGradientError(name, "it runs forward only, or its output is cut off from its input")
    return Pass(losses.detach(), gradient, logits.detach())


class Engine:
    def __init__(self, name: str, forward: Forward, tuning: Tuning, replays: bool = False) -> None:
        self.name, self.tuning, self.chunk = name, tuning, tuning.chunk
        self.forward, self.replays = forward, replays
        self.replayed: dict[tuple[Shape, torch.dtype, Loss], Replayed[Pass]] = {}

    def _filled(self, rows: Tensor) -> Tensor:
        """Each new batch size costs a compilation of every kernel, so sizes are rounded up."""
        step = self.chunk if self.tuning.compiled else max(1, self.chunk // SIZES)
        if rows.is_cpu:
            # The last steps of a white-box attack meet only a few images.
            step = min(step, max(CPU_FEWEST, 1 << (len(rows) - 1).bit_length()))
        if self.tuning.rewritten and (spare := -len(rows) % step):
            return torch.cat([rows, rows[:1].detach().expand(spare, *rows.shape[1:])])
        return rows

    def logits(self, images: Tensor) -> Tensor:
        """Of any number of images, as uint8 or as floats."""

        def one_chunk(rows: slice) -> Tensor:
            return self.forward(self._filled(as_floats(images[rows])))[: rows.stop - rows.start]

        with torch.no_grad(), without_tf32(images.device):
            return torch.cat([logits for _, logits in self.in_chunks(len(images), one_chunk)])

    def gradient(
        self,
        points: Tensor,
        labels: Tensor,
        warp: Forward | None = None,
        loss: Loss = log_odds_against,
    ) -> Pass:
        if warp:
            points = points.detach().requires_grad_()
            with torch.enable_grad():
                warped = warp(points)
            found = self.gradient(warped.detach(), labels, loss=loss)
            return found._replace(gradient=torch.autograd.grad(warped, points, found.gradient)[0])
        count, points, labels = len(points), self._filled(points), self._filled(labels)
        # Any other loss is a user's: it sees no filling, and a graph would freeze its Python.
        is_own = loss in (log_odds_against, margin_toward)
        unfilled = loss if is_own else lambda logits, labels: loss(logits[:count], labels[:count])
        one_pass = partial(_one_pass, self.name, self.forward, unfilled)
        with without_tf32(points.device):
            if not (self.replays and is_own):
                return Pass(*(part[:count] for part in one_pass(points, labels)))
            if (kind := (points.shape, points.dtype, loss)) not in self.replayed:
                self.replayed[kind] = Replayed(one_pass, points.device)
            return Pass(*(part[:count].clone() for part in self.replayed[kind](points, labels)))

    def in_chunks[T](self, count: int, work: Callable[[slice], T]) -> Iterator[tuple[slice, T]]:
        """Do the work a chunk at a time, halving the chunk when the device runs out of memory."""
        start = 0
        while start < count:
            free_cores.look()
            rows = slice(start, min(count, start + self.chunk))
            try:
                result = work(rows)
            except RuntimeError as error:
                if self.chunk == 1 or not is_out_of_memory(error):
                    raise
                self.chunk //= 2
                self.replayed.clear()
                continue
            yield rows, result
            start = rows.stop
