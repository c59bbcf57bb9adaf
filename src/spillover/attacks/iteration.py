"""The one iteration under every attack.

An attack supplies a direction: where gradients are taken (`Views`), and of which objective.
Chunking, precision, momentum, the sign step and the projection are here, once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.attacks.inputs import at_least_one, checked
from spillover.attacks.randomness import Dice
from spillover.budgets import parse_budget
from spillover.errors import SpilloverError
from spillover.models.classifier import Classifier
from spillover.models.engine import Engine, NoGradientError, Pass

Budget = float | str
# Takes a chunk of images, and for each its row in the batch and the number of its view.
ViewFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
# Every objective is a function of the log-odds u against the label, so its gradient is that
# of u times a slope. An objective gives the slope's logarithm, which cannot underflow.
Objective = Callable[[Tensor], Tensor]

CHUNKS_PER_GROUP = 4
SMALLEST_LOG_SCALE = -30.0


def cross_entropy(odds: Tensor) -> Tensor:
    return F.logsigmoid(odds)


def falling_probability(odds: Tensor) -> Tensor:
    """Minus the label's softmax probability p, whose slope is p (1 - p)."""
    return F.logsigmoid(odds) + F.logsigmoid(-odds)


@dataclass(frozen=True)
class Views:
    """The `count` versions of each image whose gradients are averaged."""

    count: int = 1
    place: ViewFunction | None = None
    """Moves the image to where the gradient is taken."""
    warp: ViewFunction | None = None
    """Transforms it on the way to the model; the gradient flows back through this."""


ITSELF = Views()


class Batch:
    """A group of images part of the way through an attack."""

    def __init__(
        self, model: Classifier, engine: Engine, images: Tensor, labels: Tensor, seed: int = 0
    ) -> None:
        self.model, self.engine = model, engine
        self.current, self.labels = images.to(model.device).contiguous(), labels.to(model.device)
        self.dice = Dice(self.current, seed)
        self.step = 0
        self.momentum: Tensor | None = None
        self.carried: Tensor | None = None
        """Whatever a direction wants back at the next step."""
        self.looks_wrong = torch.zeros_like(self.labels, dtype=torch.bool)
        """By the latest pass, which may be in bf16 and is not rounded."""
        self._checksum = self.current.new_zeros(())

    def gradient(
        self,
        at: Tensor | None = None,
        views: Views = ITSELF,
        objective: Objective = cross_entropy,
    ) -> Tensor:
        """The objective's mean gradient over the views. One too small for fp32 is scaled up."""
        images = self.current if at is None else at
        pairs = torch.arange(len(images) * views.count, device=images.device)
        rows, numbers = pairs // views.count, pairs % views.count

        def one_chunk(chunk: slice) -> Pass:
            row, number = rows[chunk], numbers[chunk]
            points = images[chunk] if views.count == 1 else images.index_select(0, row)
            points = views.place(points, row, number) if views.place else points
            warp = partial(_warped, views.warp, row, number) if views.warp else None
            return self.engine.gradient(points, self.labels[row], warp)

        total = torch.empty_like(images) if views.count == 1 else torch.zeros_like(images)
        log_scale = images.new_full((len(images),), -math.inf)
        for chunk, (odds, gradient, wrong) in self.engine.in_chunks(len(pairs), one_chunk):
            self.model.count_passes(len(odds))
            odds = odds.to(images.dtype)
            if views.count == 1:
                total[chunk], log_scale[chunk] = gradient, objective(odds)
                self.looks_wrong[chunk] = wrong
                continue
            # A running maximum per image keeps the views' weights in range, as in a softmax.
            own = slice(chunk.start // views.count, (chunk.stop - 1) // views.count + 1)
            row, slope = rows[chunk] - own.start, objective(odds)
            highest = log_scale[own].scatter_reduce(0, row, slope, "amax")
            total[own] *= per_image((log_scale[own] - highest).exp())
            total[own].index_add_(0, row, gradient * per_image((slope - highest[row]).exp()))
            log_scale[own] = highest
        total *= per_image(log_scale.clamp_min(SMALLEST_LOG_SCALE).exp() / views.count)
        self._checksum += total.sum()
        return total

    def refuse_broken_gradients(self) -> None:
        if not self._checksum.isfinite():
            raise NoGradientError(self.model.info.name, "its logits or gradients are not finite")

    def keep(self, rows: Tensor) -> None:
        self.current, self.labels = self.current[rows], self.labels[rows]
        self.looks_wrong, self.dice = self.looks_wrong[rows], self.dice.of(rows)


def _warped(warp: ViewFunction, row: Tensor, number: Tensor, points: Tensor) -> Tensor:
    return warp(points, row, number)


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def unit_mean(direction: Tensor) -> Tensor:
    """Each image divided by its own mean magnitude (its L1 norm, per pixel); zero stays zero."""
    norm = direction.abs().mean((1, 2, 3), keepdim=True)
    return direction / norm.clamp_min(torch.finfo(norm.dtype).tiny)


def bounds(clean: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return (clean - eps).clamp_(0, 1), (clean + eps).clamp_(0, 1)


def sign_step(images: Tensor, direction: Tensor, size: float, box: tuple[Tensor, Tensor]) -> Tensor:
    """Eq. 1: a step along the sign, projected onto the budget and onto [0,1]."""
    return direction.sign().mul_(size).add_(images).clamp_(*box)


def batches(
    model: Classifier, images: Tensor, labels: Tensor, passes_each: int, seed: int = 0
) -> Iterator[tuple[slice, Batch]]:
    """Groups of a few chunks, so that working memory does not grow with the input."""
    if not len(images):
        return
    engine = model.engine(images.shape[1:], passes_each * len(images))
    size = CHUNKS_PER_GROUP * engine.chunk
    for start in range(0, len(images), size):
        rows = slice(start, start + size)
        # Cloned, because tensors made under inference_mode cannot enter a backward pass.
        batch = Batch(model, engine, images[rows].clone(), labels[rows].clone(), seed)
        yield rows, batch
        batch.refuse_broken_gradients()


@torch.inference_mode(False)
@torch.no_grad()
def iterate(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    direction: Callable[[Batch], Tensor],
    *,
    eps: Sequence[Budget],
    steps: int,
    step_size: Budget | None = None,
    reach: float = 1.0,
    passes_per_step: int = 1,
    momentum: float | None = None,
    random_start: bool = False,
    targeted: bool = False,
    seed: int = 0,
    broken: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """The last iterate for each budget. Directions are taken at the largest (Algorithm 1).

    Without a `step_size`, the steps add up to `reach` times the budget. With `broken`, an image
    stops at the first iterate for which `broken(images, labels)` holds.
    """
    model, images, labels = checked(model, images, labels)
    at_least_one(steps=steps, passes_per_step=passes_per_step)
    budgets = [parse_budget(budget) for budget in eps]
    if step_size is not None and parse_budget(step_size) == 0 and any(budgets):
        raise SpilloverError("A step size of 0 would attack nothing.")
    sizes = [reach * b / steps if step_size is None else parse_budget(step_size) for b in budgets]
    largest = budgets.index(max(budgets))
    results = [images.clone() for _ in budgets]
    if not any(budgets):
        return results

    for rows, batch in batches(model, images, labels, steps * passes_per_step, seed):
        boxes = [bounds(batch.current, budget) for budget in budgets]
        iterates = [batch.current] * len(budgets)
        if random_start:
            noise = batch.dice.signed(*images.shape[1:])
            iterates = [torch.add(batch.current, noise, alpha=budget) for budget in budgets]
            iterates = [x.clamp_(*box) for x, box in zip(iterates, boxes, strict=True)]
        active = torch.arange(len(batch.labels), device=images.device)
        for batch.step in range(steps):
            batch.current = iterates[largest]
            heading = -direction(batch) if targeted else direction(batch)
            if momentum is not None:
                heading = unit_mean(heading)
                if batch.momentum is not None:
                    heading.add_(batch.momentum, alpha=momentum)
                batch.momentum = heading
            if broken is not None and (done := _confirmed(batch, broken)).any():
                results[0][rows][active[done.to(active.device)]] = batch.current[done].to(images)
                left = (~done).nonzero()[:, 0]
                batch.keep(left)
                active, heading = active[left.to(active.device)], heading[left]
                iterates, boxes = [batch.current], [(boxes[0][0][left], boxes[0][1][left])]
                if not len(left):
                    break
            iterates = [
                sign_step(x, heading, size, box)
                for x, size, box in zip(iterates, sizes, boxes, strict=True)
            ]
        for result, last in zip(results, iterates, strict=True):
            result[rows][active] = last.to(result.device)
    return results


def _confirmed(batch: Batch, broken: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    suspects = batch.looks_wrong.clone()
    if suspects.any():
        suspects[suspects.clone()] = broken(batch.current[suspects], batch.labels[suspects])
    return suspects
