"""Update rules that seek flat maxima of the loss, which other models tend to share."""

from torch import Tensor

from spillover.attacks.batch import Batch
from spillover.attacks.combining import combinable, within
from spillover.attacks.inputs import at_least_one
from spillover.attacks.iteration import Gradient, Part, unit_mean


def _neighbour(batch: Batch, at: Tensor, radius: float) -> Tensor:
    """Uniform in each pixel. An offset within an L2 ball would be shorter, and often far so."""
    return at.add(batch.dice.signed(*at.shape[1:]), alpha=radius * batch.ball.per_pixel)


@combinable(source="Ge et al., 2023")
def pgn(*, neighbours: int = 20, radius: float = 3.0, balance: float = 0.5) -> Part:
    """A penalty on the gradient's norm: each neighbour's gradient, mixed with one a step back."""
    at_least_one(neighbours=neighbours)
    within(0, 100, radius=radius)
    within(0, 1, balance=balance)

    def penalised(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        total = at.new_zeros(at.shape)
        for _ in range(neighbours):
            first = gradient(near := _neighbour(batch, at, radius))
            total += first.lerp(gradient(near - batch.pixel_step * unit_mean(first)), balance)
        return total / neighbours

    return Part(rule=penalised, passes=2 * neighbours)


@combinable(source="Qiu et al., 2024", steps=20, momentum=0.5, stride=1 / 10)
def mef(
    *, neighbours: int = 20, radius: float = 2.0, pull: float = 0.15, inner_decay: float = 0.9
) -> Part:
    """Maximin expected flatness: each neighbour is pulled by a guide from its earlier gradients."""
    at_least_one(neighbours=neighbours)
    within(0, 100, radius=radius, pull=pull)
    within(0, 1, inner_decay=inner_decay)

    def guided(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        total = at.new_zeros(at.shape)
        guides = batch.carried.setdefault("guides", [0.0] * neighbours)
        for index, guide in enumerate(guides):
            found = gradient(_neighbour(batch, at, radius) + pull * batch.ball.per_pixel * guide)
            guides[index] = unit_mean(found) - inner_decay * guide
            total += found
        return total / neighbours

    return Part(rule=guided, passes=neighbours)
