"""Starting, stepping, projecting and rounding, once for each norm."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from spillover.threat import LEVELS, Threat

# Gives images x shape numbers in [-1, 1).
Draw = Callable[..., Tensor]
GOLDEN = (math.sqrt(5) - 1) / 2
BISECTIONS = 22


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class Ball(ABC):
    """The images in [0,1] within a budget of each clean one.

    For a `grey` model a pixel counts once, by its largest change over the channels.
    """

    def __init__(self, clean: Tensor, eps: float, grey: bool = False) -> None:
        self.clean, self.eps, self.grey = clean, eps, grey

    def of(self, rows: Tensor | slice) -> Self:
        chosen = copy.copy(self)
        vars(chosen).update({k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)})
        return chosen

    @abstractmethod
    def length(self, change: Tensor) -> Tensor: ...

    @abstractmethod
    def steepest(self, direction: Tensor) -> Tensor:
        """The change of length 1 that goes furthest along the direction."""

    @abstractmethod
    def project(self, images: Tensor) -> Tensor:
        """Works in place."""

    @abstractmethod
    def offset(self, draw: Draw) -> Tensor:
        """A random change within the budget."""

    @abstractmethod
    def rounded(self, images: Tensor) -> Tensor:
        """As uint8, still within the budget."""

    @property
    @abstractmethod
    def per_pixel(self) -> float:
        """The budget when it is spread evenly."""

    def start(self, draw: Draw) -> Tensor:
        return self.project(self.offset(draw).add_(self.clean))

    def step(self, images: Tensor, direction: Tensor, size: float | Tensor) -> Tensor:
        """Eq. 1: the steepest step of this size, projected onto the budget and onto [0,1]."""
        return self.project(self.steepest(direction).mul_(size).add_(images))


class Linf(Ball):
    def __init__(self, clean: Tensor, eps: float, grey: bool = False) -> None:
        super().__init__(clean, eps, grey)
        self.low, self.high = (clean - eps).clamp_(0, 1), (clean + eps).clamp_(0, 1)

    def length(self, change: Tensor) -> Tensor:
        return change.abs().amax((1, 2, 3))

    def steepest(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def project(self, images: Tensor) -> Tensor:
        return images.clamp_(self.low, self.high)

    def offset(self, draw: Draw) -> Tensor:
        return draw(*self.clean.shape[1:]).mul_(self.eps)

    def rounded(self, images: Tensor) -> Tensor:
        """The clean pixels and the budget are whole levels, so the nearest level is inside."""
        return (images * LEVELS).round_().to(torch.uint8)

    @property
    def per_pixel(self) -> float:
        return self.eps


class L2(Ball):
    def _squared(self, change: Tensor) -> Tensor:
        squares = change.square()
        return (squares.amax(1, keepdim=True) if self.grey else squares).sum((1, 2, 3))

    def length(self, change: Tensor) -> Tensor:
        return self._squared(change).sqrt()

    def steepest(self, direction: Tensor) -> Tensor:
        if self.grey:
            direction = direction.mean(1, keepdim=True).expand_as(direction)
        # Scaled first, because the squares of a faint gradient underflow.
        tiny = torch.finfo(direction.dtype).tiny
        direction = direction / direction.abs().amax((1, 2, 3), keepdim=True).clamp_min(tiny)
        return direction / per_image(self.length(direction).clamp_min(1))

    def project(self, images: Tensor) -> Tensor:
        # Clipped first, so that no budget is spent outside [0,1].
        change = images.clamp_(0, 1).sub_(self.clean)
        shrink = (self.eps / self.length(change).clamp_min(1e-30)).clamp_max(1)
        return change.mul_(per_image(shrink)).add_(self.clean).clamp_(0, 1)

    def offset(self, draw: Draw) -> Tensor:
        return self.steepest(draw(*self.clean.shape[1:])).mul_(per_image(draw(1).abs() * self.eps))

    def rounded(self, images: Tensor) -> Tensor:
        """The change is scaled by as much as keeps its length, and then rounded.

        Rounding alone would leave the ball, or erase a change that is spread below half a level.
        """
        clean = (self.clean.double() if self.clean.is_cpu else self.clean).mul(LEVELS).round()
        change = images.to(clean) * LEVELS - clean
        allowed = (self._squared(change) + 0.01).clamp_max((self.eps * LEVELS) ** 2 + 1e-6)
        # Pixels with equal changes must not all round up at once.
        places = torch.arange(change[:1, 0].numel()).double().mul(GOLDEN).frac().to(clean)
        change *= 1 + 0.01 * places.view(-1, *change.shape[2:])[:1]

        def scaled(factor: Tensor) -> Tensor:
            return (change * per_image(factor)).round_().add_(clean).clamp_(0, LEVELS).sub_(clean)

        low = torch.zeros_like(allowed)
        high = (1 / change.abs().amax((1, 2, 3)).clamp_min(1e-3)).clamp_min(4)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            fits = self._squared(scaled(middle)) <= allowed
            low, high = middle.where(fits, low), high.where(fits, middle)
        return scaled(low).add_(clean).to(torch.uint8)

    @property
    def per_pixel(self) -> float:
        return self.eps / math.sqrt(self.clean.shape[2 if self.grey else 1 :].numel())


def ball_around(clean: Tensor, threat: Threat, grey: bool = False) -> Ball:
    balls: dict[str, type[Ball]] = {"linf": Linf, "l2": L2}
    return balls[threat.norm](clean, threat.eps, grey)
