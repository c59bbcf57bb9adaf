"""Integrated gradients (Eq. 2), and the MIG attacks that follow them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from spillover.attacks import warps
from spillover.attacks.batch import FALLING_PROBABILITY, Batch, Views, batches
from spillover.attacks.combining import combinable, within
from spillover.attacks.declaring import declare
from spillover.attacks.inputs import Budget, at_least_one, checked
from spillover.attacks.iteration import Gradient, Part, direction, iterate_budgets
from spillover.attacks.norms import GOLDEN, per_image
from spillover.engine.dice import Dice
from spillover.engine.threads import free_cores
from spillover.threat import Norm

DARKEST = 1 / 255
# Warps make early signs waver, so steps that add up to the budget alone would not use it all.
WARP_REACH = 1.2


def path(fractions_of: Callable[[Batch, int], Tensor], count: int) -> Part:
    """The sum in Eq. 2: the mean gradient at `count` fractions of the way from black.

    The gradient is taken at each point, not through the scaling, which would weight it by k/s.
    """
    at_least_one(path_points=count)

    def on_path(batch: Batch) -> Views:
        fractions = fractions_of(batch, count)
        return Views(count, lambda images, row, point: images * per_image(fractions[row, point]))

    return Part(on_path, passes=count)


def even_points(batch: Batch, count: int) -> Tensor:
    """k/s for k = 1..s."""
    steps = torch.arange(1, count + 1, dtype=batch.current.dtype, device=batch.current.device)
    return (steps / count).expand(len(batch.current), count)


def moving_points(batch: Batch, count: int, darkest: float = 0.0) -> Tensor:
    """One point in each of `count` strata, shifted at every step by the golden ratio."""
    if "path" not in batch.carried:
        batch.carried["path"] = batch.dice.uniform(1)
    shift: Tensor = (batch.carried["path"] + batch.step * GOLDEN) % 1
    return darkest + (1 - darkest) * (even_points(batch, count) - shift / count)


def _attribution(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
    """Eq. 2's factor (x - b), floored so that black pixels can move."""
    return gradient(at).mul_(at.clamp_min(DARKEST))


ATTRIBUTION = Part(rule=_attribution)
PROBABILITY = Part(objective=FALLING_PROBABILITY)


def mig_parts(path_points: int) -> list[Part]:
    return [path(even_points, path_points), PROBABILITY, ATTRIBUTION]


@torch.inference_mode(False)
@torch.no_grad()
@free_cores.only()
def integrated_gradients(
    model: nn.Module, images: Tensor, labels: Tensor, path_points: int = 20
) -> Tensor:
    """Eq. 2 for the label's softmax probability, from a black baseline (Sundararajan, 2017)."""
    model, images, labels = checked(model, images, labels)
    parts, attributions = [path(even_points, path_points), PROBABILITY], torch.empty_like(images)
    for rows, batch in batches(model, images, labels, path_points):
        attributions[rows] = -batch.current * direction(parts, batch)
    return attributions


@torch.inference_mode(False)
@torch.no_grad()
@free_cores.only()
def input_gradients(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each image's cross-entropy."""
    model, images, labels = checked(model, images, labels)
    gradients = torch.empty_like(images)
    for rows, batch in batches(model, images, labels, 1):
        gradients[rows] = batch.gradient()
    return gradients


@declare(lambda a: a.steps * a.path_points, shares_budgets=True, source="Ma et al., 2023")
def mig_shared(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Sequence[Budget],
    steps: int = 20,
    path_points: int = 20,
    *,
    norm: Norm = "linf",
    momentum: float = 1.0,
    targeted: bool = False,
) -> list[Tensor]:
    """Algorithm 1: one momentum, from the largest budget, moves the images of every budget."""
    return iterate_budgets(
        model, images, labels, [eps] if isinstance(eps, str | float | int) else eps,
        *mig_parts(path_points), steps=steps, norm=norm, momentum=momentum, targeted=targeted,
    )  # fmt: skip


@combinable(source="Ma et al., 2023", steps=20, seeded=False)
def mig(path_points: int = 20) -> list[Part]:
    """Momentum Integrated Gradients, stepping against the attribution."""
    return mig_parts(path_points)


@combinable()
def mig_fast(path_points: int = 2) -> list[Part]:
    """MIG with few path points that move between steps: the momentum completes the integral."""
    return [path(moving_points, path_points), PROBABILITY, ATTRIBUTION]


@combinable(steps=25, reach=WARP_REACH)
def mig_warp(path_points: int = 2, *, strength: float = 1.0) -> list[Part]:
    """Moving path points in [0.2, 1], each under a random warp, on the cross-entropy."""
    bright = path(partial(moving_points, darkest=0.2), path_points)

    def warped(batch: Batch) -> Views:
        assert bright.views
        return replace(bright.views(batch), warp=warps.affine(batch.dice, path_points, strength))

    return [replace(bright, views=warped), ATTRIBUTION]


@combinable(source="Ren et al., 2025")
def mumodig(*, copies: int = 6, position: float = 0.65) -> Part:
    """Integrated gradients from two-level baselines, for the image and moved copies of it."""
    at_least_one(copies=copies)
    within(0, 1, position=position)

    def on_paths(batch: Batch) -> Views:
        def warp(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
            images, dice = images.view_as(images), batch.chunk.dice
            moved = images.where(per_image(number == 0), warps.random_move(images, dice))
            baseline = _two_levels(moved.detach(), dice)
            if images.requires_grad:
                # As in the authors' code, the moved path weights the unmoved gradient.
                images.register_hook((moved.detach() - baseline).clamp_min_(DARKEST).mul)
            return baseline.lerp(moved, position)

        return Views(1 + copies, warp=warp)

    return Part(on_paths, passes=1 + copies)


def _two_levels(images: Tensor, dice: Dice) -> Tensor:
    """Each channel, rounded down to a random threshold or else to its minimum."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    threshold = low.lerp(high, dice.uniform(images.shape[1], 1, 1))
    return threshold.where(images >= threshold, low)
