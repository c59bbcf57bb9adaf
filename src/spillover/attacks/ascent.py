"""Climb the margin toward a rival class, for pairs of image and class, until the image breaks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from spillover.attacks.batch import CHUNKS_PER_GROUP
from spillover.attacks.iteration import unit_mean
from spillover.attacks.norms import Ball, per_image
from spillover.attacks.search import Search, Slope
from spillover.engine.passes import Engine, Pass, margin_toward


class Pace(ABC):
    """How to step. Every tensor that it holds has a row for each pair."""

    def __init__(self, ball: Ball, steps: int, points: Tensor) -> None:
        self.ball, self.steps, self.points = ball, steps, points

    def keep(self, rows: Tensor) -> None:
        self.ball = self.ball.of(rows)
        vars(self).update({k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)})

    @abstractmethod
    def advance(self, step: int, found: Pass) -> None: ...


class Falling(Pace):
    """Momentum, and a step that falls along a cosine from `first` budgets."""

    def __init__(
        self, ball: Ball, steps: int, points: Tensor, first: float = 2.0, momentum: float = 0.4
    ) -> None:
        super().__init__(ball, steps, points)
        self.first, self.momentum, self.heading = first, momentum, torch.zeros_like(points)

    def advance(self, step: int, found: Pass) -> None:
        self.heading = unit_mean(found.gradient).add_(self.heading, alpha=self.momentum)
        size = self.first * self.ball.eps * (1 + math.cos(math.pi * step / self.steps)) / 2
        self.points = self.ball.step(self.points, self.heading, size)


class Auto(Pace):
    """APGD (Croce and Hein, 2020): where the loss stalls, halve the step and return to the best."""

    def __init__(self, ball: Ball, steps: int, points: Tensor) -> None:
        super().__init__(ball, steps, points)
        self.previous, self.best, self.best_gradient = points, points, torch.zeros_like(points)
        self.size = points.new_full((len(points),), 2 * ball.eps)
        self.last = self.highest = self.highest_then = torch.full_like(self.size, -math.inf)
        self.rises, self.halved = torch.zeros_like(self.size), self.size > 0
        self.window = self.checkpoint = max(1, int(0.22 * steps))

    def advance(self, step: int, found: Pass) -> None:
        gradient, better = found.gradient, per_image(found.loss > self.highest)
        self.best = self.points.where(better, self.best)
        self.best_gradient = gradient.where(better, self.best_gradient)
        self.highest = torch.maximum(self.highest, found.loss)
        self.rises = self.rises + (step > 0) * (found.loss > self.last)
        self.last = found.loss
        if step == self.checkpoint:
            stuck = ~self.halved & (self.highest <= self.highest_then)
            self.halved = stuck | (self.rises <= 0.75 * self.window)
            self.size = self.size / (1 + self.halved)
            self.points = self.best.where(per_image(self.halved), self.points)
            gradient = self.best_gradient.where(per_image(self.halved), gradient)
            self.highest_then, self.rises = self.highest, torch.zeros_like(self.rises)
            shortened = self.window - max(1, int(0.03 * self.steps))
            self.window = max(shortened, 1, int(0.06 * self.steps))
            self.checkpoint += self.window
        ahead = self.ball.step(self.points, gradient, per_image(self.size))
        if step:
            ahead = self.ball.project(ahead.lerp_(2 * self.points - self.previous, 0.25))
        self.previous, self.points = self.points, ahead


class Pairs(NamedTuple):
    rows: Tensor
    rivals: Tensor
    """An image's own label stands for every other class at once."""
    points: Tensor

    def of(self, chosen: Tensor | slice) -> "Pairs":
        return Pairs(*(part[chosen] for part in self))


class Reached(NamedTuple):
    pairs: Pairs
    """At their best points."""
    margin: Tensor
    """Toward each one's rival."""
    promised: Tensor
    """What the first gradient said that the first step would add to it."""


def ascend(
    search: Search,
    pairs: Pairs,
    steps: int,
    pace: Callable[[Ball, int, Tensor], Pace],
    slope: Slope,
    judge: Engine,
    as_scored: bool = False,
) -> Reached:
    """`judge` scores the last point. With `as_scored`, gradients are taken at rounded pixels."""
    best, highest = pairs.points.clone(), pairs.points.new_full(pairs.rows.shape, -math.inf)
    promised, places = torch.zeros_like(highest), torch.arange(len(highest), device=best.device)
    goals = torch.stack([search.labels[pairs.rows], pairs.rivals], 1)
    for active in places.split(CHUNKS_PER_GROUP * judge.chunk):
        active = active[search.standing[pairs.rows[active]]]
        walker = pace(search.ball.of(pairs.rows[active]), steps, pairs.points[active])
        for step in range(steps + 1 if len(active) else 0):
            rows, aims = pairs.rows[active], goals[active]
            points = search.as_scored(rows, walker.points) if as_scored else walker.points
            found = slope(points, aims, rows) if step < steps else None
            logits = found.logits if found else search.subject.logits(judge, points)
            toward_any = search.offer(rows, points, logits)
            margin = margin_toward(logits, aims).where(aims[:, 0] != aims[:, 1], toward_any)
            better = (margin > highest[active]).nonzero()[:, 0]
            best[active[better]], highest[active[better]] = points[better], margin[better]
            left = search.standing[rows].nonzero()[:, 0]
            if found is None or not len(left):
                break
            walker.advance(step, found)
            if not step:
                promised[active] = (found.gradient * (walker.points - points)).sum((1, 2, 3))
            if len(left) < len(active):
                walker.keep(left)
                active = active[left]
    return Reached(pairs._replace(points=best), highest, promised)
