"""Square (Andriushchenko et al., 2020): change one square at random, and keep it if that helps."""

import bisect
import math
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks.batch import CHUNKS_PER_GROUP
from spillover.attacks.norms import L2, Ball, Linf, per_image
from spillover.attacks.search import Search
from spillover.engine.dice import Dice

FIRST_SHARE = 0.8
# The square's share of the image is halved after each of these queries.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def _signs(ball: Ball, dice: Dice, *rest: int) -> Tensor:
    """One for each channel; a grey model's channels move as one."""
    channels = 1 if ball.grey else ball.clean.shape[1]
    return dice.uniform(channels, *rest).ge_(0.5).mul_(2).sub_(1)


def _placed(pattern: Tensor, ball: Ball, dice: Dice) -> Tensor:
    """A square pattern at a random place in each image, and 0 around it."""
    side, padded, places = len(pattern), F.pad(pattern, (0, 1, 0, 1)), []
    for length, draw in zip(ball.clean.shape[2:], dice.uniform(2).T, strict=True):
        inside = torch.arange(length).to(draw) - (draw[:, None] * (length - side + 1)).floor()
        places.append(inside.where((inside >= 0) & (inside < side), side).long())
    return padded[places[0][:, :, None], places[1][:, None]][:, None]


def _stripes(ball: Ball, dice: Dice) -> Tensor:
    return ball.project(ball.clean + ball.eps * _signs(ball, dice, 1, ball.clean.shape[3]))


def _flat_square(ball: Ball, dice: Dice, points: Tensor, side: int) -> Tensor:
    inside = _placed(points.new_ones(side, side), ball, dice) > 0
    push = ball.eps * _signs(ball, dice, 1, 1)
    changed = ball.project(ball.clean + push).where(inside, points)
    # A query that changes nothing would be wasted.
    if len(same := (changed == points).flatten(1).all(1).nonzero()[:, 0]):
        opposite = ball.of(same).project(ball.clean[same] - push[same])
        changed[same] = opposite.where(inside[same], points[same])
    return changed


def _unit(planes: Tensor) -> Tensor:
    return planes / planes.square().sum((-2, -1), True).sqrt().clamp_min(1e-12)


@lru_cache(maxsize=32)
def _two_peaks(side: int) -> Tensor:
    """The paper's eta: a peak above a trough, of length 1."""

    def peak(height: int) -> Tensor:
        down, across = (torch.arange(n).sub(n // 2).abs() for n in (height, side))
        rings = torch.maximum(down[:, None], across)
        heights = (1 / torch.arange(1, side // 2 + 2).square()).flip(0).cumsum(0).flip(0)
        return _unit(heights[rings])

    return _unit(torch.cat([peak(side // 2), -peak(side - side // 2)]))


def _tiles(ball: Ball, dice: Dice) -> Tensor:
    height, width = ball.clean.shape[2:]
    side = max(1, min(height, width) // 5)
    signs = _signs(ball, dice, -(-height // side), -(-width // side))
    pattern = _two_peaks(side).to(signs) if side > 1 else signs.new_ones(1, 1)
    tiles = torch.kron(signs, pattern[None, None])[..., :height, :width]
    return ball.step(ball.clean, tiles.expand_as(ball.clean), ball.eps)


def _moved_mass(ball: Ball, dice: Dice, points: Tensor, side: int) -> Tensor:
    """One square takes over another's share of the budget, and whatever is unspent."""
    side = min(max(3, side | 1), *points.shape[2:])
    pattern, change = _two_peaks(side).to(points), points - ball.clean
    upright = per_image(dice.uniform(1) < 0.5)
    placed = _placed(pattern, ball, dice).where(upright, _placed(pattern.T, ball, dice))
    first, second = placed != 0, _placed(torch.ones_like(pattern), ball, dice) > 0
    new = placed * _signs(ball, dice, 1, 1) + _unit(change * first)
    unspent = (ball.eps**2 - per_image(ball.length(change)).square()).clamp_min(0)
    share = unspent / (1 if ball.grey else points.shape[1])
    new = _unit(new) * (share + (change * (first | second)).square().sum((2, 3), True)).sqrt()
    return ball.project(ball.clean + new.where(first, change * ~second))


Start = Callable[[Ball, Dice], Tensor]
Move = Callable[[Ball, Dice, Tensor, int], Tensor]
PROPOSALS: dict[type[Ball], tuple[Start, Move]] = {
    Linf: (_stripes, _flat_square),
    L2: (_tiles, _moved_mass),
}


def try_squares(
    search: Search, rows: Tensor, queries: int, from_best: bool = False, exact: bool = True
) -> None:
    """Its late gains are smaller than bf16's error, so only a short search can do without fp32."""
    engine = search.subject.exact if exact else search.subject.fast
    start, move = PROPOSALS[type(search.ball)]
    height, width = search.ball.clean.shape[2:]
    for active in rows.split(CHUNKS_PER_GROUP * engine.chunk) if len(rows) else ():
        ball, dice = search.ball.of(active), search.dice.for_now(active)
        points = search.best[active] if from_best else start(ball, dice)
        margin = search.offer(active, points, search.subject.logits(engine, points))
        for query in range(queries // search.subject.draws - 1):
            if len(left := search.standing[active].nonzero()[:, 0]) < len(active):
                if not len(left):
                    break
                active, points, margin = active[left], points[left], margin[left]
                ball, dice = ball.of(left), dice.of(left)
            share = FIRST_SHARE / 2 ** bisect.bisect_left(HALVINGS, query)
            side = max(1, min(round(math.sqrt(share * height * width)), height, width))
            changed = move(ball, dice, points, side)
            found = search.offer(active, changed, search.subject.logits(engine, changed))
            # Ties are taken too, so that it wanders where the model is flat.
            points, margin = (
                changed.where(per_image(found >= margin), points),
                found.maximum(margin),
            )
