"""Integrated gradients (Eq. 2), and the MIG attacks that follow them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from spillover.attacks import warps
from spillover.attacks.inputs import at_least_one, checked
from spillover.attacks.iteration import (
    Batch,
    Budget,
    Objective,
    ViewFunction,
    Views,
    batches,
    cross_entropy,
    falling_probability,
    iterate,
    per_image,
)

GOLDEN = (math.sqrt(5) - 1) / 2
DARKEST = 1 / 255
# Warps make early signs waver, so steps that add up to the budget alone would not use it all.
WARP_REACH = 1.2


def path_gradient(
    batch: Batch,
    fractions: Tensor,
    objective: Objective = falling_probability,
    warp: ViewFunction | None = None,
) -> Tensor:
    """The sum in Eq. 2: the mean gradient at `fractions` (images x points) of the way from black.

    The gradient is taken at each point, not through the scaling, which would weight it by k/s.
    """

    def on_path(images: Tensor, row: Tensor, point: Tensor) -> Tensor:
        return images * per_image(fractions[row, point])

    return batch.gradient(views=Views(fractions.shape[1], on_path, warp), objective=objective)


def even_points(batch: Batch, count: int) -> Tensor:
    """k/s for k = 1..s."""
    steps = torch.arange(1, count + 1, dtype=batch.current.dtype, device=batch.current.device)
    return (steps / count).expand(len(batch.current), count)


def moving_points(batch: Batch, count: int, darkest: float = 0.0) -> Tensor:
    """One point in each of `count` strata, shifted at every step by the golden ratio."""
    if batch.carried is None:
        batch.carried = batch.dice.uniform(1)
    shift = (batch.carried + batch.step * GOLDEN) % 1
    return darkest + (1 - darkest) * (even_points(batch, count) - shift / count)


def attribution_direction(batch: Batch, gradient: Tensor) -> Tensor:
    """Eq. 2's factor (x - b), floored so that black pixels can move."""
    return gradient.mul_(batch.current.clamp_min(DARKEST))


def mig_direction(path_points: int) -> Callable[[Batch], Tensor]:
    return lambda batch: attribution_direction(
        batch, path_gradient(batch, even_points(batch, path_points))
    )


@torch.inference_mode(False)
@torch.no_grad()
def integrated_gradients(
    model: nn.Module, images: Tensor, labels: Tensor, path_points: int = 20
) -> Tensor:
    """Eq. 2 for the label's softmax probability, from a black baseline (Sundararajan, 2017)."""
    model, images, labels = checked(model, images, labels)
    at_least_one(path_points=path_points)
    attributions = torch.empty_like(images)
    for rows, batch in batches(model, images, labels, path_points):
        attributions[rows] = -batch.current * path_gradient(batch, even_points(batch, path_points))
    return attributions


@torch.inference_mode(False)
@torch.no_grad()
def input_gradients(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each image's cross-entropy."""
    model, images, labels = checked(model, images, labels)
    gradients = torch.empty_like(images)
    for rows, batch in batches(model, images, labels, 1):
        gradients[rows] = batch.gradient()
    return gradients


def mig_shared(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Sequence[Budget],
    steps: int = 20,
    path_points: int = 20,
    *,
    momentum: float = 1.0,
    targeted: bool = False,
) -> list[Tensor]:
    """Algorithm 1: one momentum, from the largest budget, moves the images of every budget."""
    at_least_one(path_points=path_points)
    return iterate(
        model, images, labels, mig_direction(path_points),
        eps=[eps] if isinstance(eps, str | float | int) else eps, steps=steps,
        passes_per_step=path_points, momentum=momentum, targeted=targeted,
    )  # fmt: skip


def mig(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 20,
    path_points: int = 20,
    *,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Momentum Integrated Gradients (Ma et al., 2023), stepping against the attribution."""
    return mig_shared(
        model, images, labels, [eps], steps, path_points, momentum=momentum, targeted=targeted
    )[0]


def mig_fast(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    path_points: int = 2,
    *,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """MIG with few path points that move between steps: the momentum completes the integral."""
    at_least_one(path_points=path_points)

    def direction(batch: Batch) -> Tensor:
        return attribution_direction(batch, path_gradient(batch, moving_points(batch, path_points)))

    return iterate(
        model, images, labels, direction, eps=[eps], steps=steps, passes_per_step=path_points,
        momentum=momentum, targeted=targeted, seed=seed,
    )[0]  # fmt: skip


def mig_warp(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 25,
    path_points: int = 2,
    *,
    strength: float = 1.0,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Moving path points in [0.2, 1], each under a random warp, on the cross-entropy."""
    at_least_one(path_points=path_points)

    def direction(batch: Batch) -> Tensor:
        fractions = moving_points(batch, path_points, darkest=0.2)
        warp = warps.affine(batch.dice, path_points, strength)
        return attribution_direction(batch, path_gradient(batch, fractions, cross_entropy, warp))

    return iterate(
        model, images, labels, direction, eps=[eps], steps=steps, passes_per_step=path_points,
        reach=WARP_REACH, momentum=momentum, targeted=targeted, seed=seed,
    )[0]  # fmt: skip
