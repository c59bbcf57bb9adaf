"""The one iteration under every attack that follows a gradient, and the parts that steer it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from spillover.attacks.batch import CROSS_ENTROPY, ITSELF, Batch, Objective, Views, batches
from spillover.attacks.inputs import Budget, at_least_one, checked
from spillover.attacks.norms import Ball, ball_around
from spillover.engine.passes import Engine
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError
from spillover.models.classifier import Classifier
from spillover.threat import Norm, Threat

Gradient = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Part:
    """A piece of an attack. Views multiply and rules nest; an attack has one objective."""

    views: Callable[[Batch], Views] | None = None
    change: Callable[[Classifier], AbstractContextManager[Any]] | None = None
    """Alters the surrogate's passes while the attack runs, on its intact layers."""
    objective: Objective | Callable[[Batch], Objective] | None = None
    """A function is asked anew for each gradient."""
    rule: Callable[[Batch, Gradient, Tensor], Tensor] | None = None
    """The direction at some images, from a function that gives the way uphill at any."""
    passes: float = 1
    """How many times over it multiplies the cost of a step."""
    setup_passes: float = 0
    """What it spends on each image once, whatever the other parts."""
    hooks_in_bf16: bool = False
    """Its change or objective hooks layers, edits no weight, and can take bf16 tensors."""


def passes_of(parts: Sequence[Part], steps: int) -> float:
    """For each image."""
    each_step = math.prod(part.passes for part in parts)
    return round(steps * each_step + sum(part.setup_passes for part in parts), 6)


def direction(parts: Sequence[Part], batch: Batch) -> Tensor:
    objective, *others = [part.objective for part in parts if part.objective] or [CROSS_ENTROPY]
    if others:
        raise SpilloverError("An attack has one objective, and these parts bring several.")

    def gradient(at: Tensor) -> Tensor:
        views = reduce(Views.then, [part.views(batch) for part in parts if part.views] or [ITSELF])
        rise = batch.gradient(at, views, objective(batch) if callable(objective) else objective)
        return rise.neg_() if batch.targeted else rise

    found: Gradient = gradient
    for part in parts:
        found = partial(part.rule, batch, found) if part.rule else found
    return found(batch.current)


def unit_mean(direction: Tensor) -> Tensor:
    """Each image divided by its own mean magnitude (its L1 norm, per pixel); zero stays zero."""
    norm = direction.abs().mean((1, 2, 3), keepdim=True)
    return direction / norm.clamp_min(torch.finfo(norm.dtype).tiny)


def iterate(
    model: nn.Module, images: Tensor, labels: Tensor, eps: Budget, *parts: Part, **options: Any
) -> Tensor:
    """An attack made of parts, at one budget. The options are those of `iterate_budgets`."""
    return iterate_budgets(model, images, labels, [eps], *parts, **options)[0]


@torch.inference_mode(False)
@torch.no_grad()
@free_cores.only()
def iterate_budgets(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Sequence[Budget],
    *parts: Part,
    steps: int = 10,
    norm: Norm = "linf",
    step_size: Budget | None = None,
    reach: float = 1.0,
    fall: float = 0.0,
    momentum: float | None = None,
    random_start: bool = False,
    targeted: bool = False,
    seed: int = 0,
    broken: Callable[[Ball, Tensor, Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """The last iterate for each budget. Directions are taken at the largest (Algorithm 1).

    Without a `step_size`, the steps add up to `reach` times the budget. They shrink evenly from
    `1 + fall` to `1 - fall` times their mean. With `broken`, an image stops at the first iterate
    for which `broken(ball, images, labels)` holds.
    """
    model, images, labels = checked(model, images, labels)
    at_least_one(steps=steps)
    threats = [Threat.of(budget, norm) for budget in eps]
    sizes = [_step_size(threat, steps, step_size, reach) for threat in threats]
    largest, results = threats.index(max(threats)), [images.clone() for _ in threats]
    if not threats[largest].eps:
        return results

    changes, cost = [part.change for part in parts if part.change], passes_of(parts, steps)
    engine = _intact_in_bf16(model, images, parts, cost)
    with ExitStack() as changed:
        for change in changes:
            changed.enter_context(change(model))
        for rows, batch in batches(model, images, labels, 0 if changes else cost, seed, engine):
            batch.engine = model.runner.intact(batch.engine) if changes else batch.engine
            balls = [ball_around(batch.clean, threat, model.grey) for threat in threats]
            iterates = [b.start(batch.dice.signed) if random_start else b.clean for b in balls]
            active = torch.arange(len(batch.labels), device=images.device)
            batch.ball, batch.steps, batch.targeted = balls[largest], steps, targeted
            batch.pixel_step = sizes[largest] * batch.ball.per_pixel / batch.ball.eps
            for batch.step in range(steps):
                batch.current = iterates[largest]
                heading = direction(parts, batch)
                if momentum is not None:
                    heading = unit_mean(heading)
                    if batch.momentum is not None:
                        heading.add_(batch.momentum, alpha=momentum)
                    batch.momentum = heading
                if broken is not None and (done := _confirmed(batch, broken)).any():
                    stopped, left = active[done.to(active.device)], (~done).nonzero()[:, 0]
                    results[0][rows][stopped] = batch.current[done].to(images)
                    batch.keep(left)
                    active, heading = active[left.to(active.device)], heading[left]
                    iterates, balls = [batch.current], [batch.ball]
                    if not len(left):
                        break
                share = 1 + fall * (1 - (2 * batch.step + 1) / steps)
                iterates = [
                    ball.step(x, heading, share * size)
                    for x, size, ball in zip(iterates, sizes, balls, strict=True)
                ]
            for result, last in zip(results, iterates, strict=True):
                result[rows][active] = last.to(result.device)
    return results


def _intact_in_bf16(
    model: Classifier, images: Tensor, parts: Sequence[Part], cost: float
) -> Engine | None:
    """If the attack hooks layers, and every part that may do so allows it."""

    def may_hook(part: Part) -> bool:
        objective = part.objective or CROSS_ENTROPY
        return bool(part.change or callable(objective) or objective.layers or objective.during)

    if {part.hooks_in_bf16 for part in parts if may_hook(part)} != {True} or not len(images):
        return None
    return model.intact_in_bf16(images.shape[1:], cost * len(images))


def _step_size(threat: Threat, steps: int, given: Budget | None, reach: float) -> float:
    size = reach * threat.eps / steps if given is None else Threat.of(given, threat.norm).eps
    check_reach(threat, steps, size)
    return size


def check_reach(threat: Threat, steps: int, size: float) -> None:
    if steps * size < threat.eps * (1 - 1e-6):
        raise SpilloverError(
            f"{steps} steps of {Threat(threat.norm, size)} cannot reach the budget of {threat}, "
            "so the model would look robust. Take more steps, or larger ones."
        )


def _confirmed(batch: Batch, broken: Callable[[Ball, Tensor, Tensor], Tensor]) -> Tensor:
    suspects = batch.looks_wrong.clone()
    if len(rows := suspects.nonzero()[:, 0]):
        suspects[rows] = broken(batch.ball.of(rows), batch.current[rows], batch.labels[rows])
    return suspects
