"""Is the gradient worth following? Other searches try a few of the images that it left standing."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spillover.attacks import detours
from spillover.attacks.ascent import Falling, Pairs, ascend
from spillover.attacks.narrowing import FIRST_STEPS, Narrowing
from spillover.attacks.search import Search, Slope, margin_of
from spillover.attacks.squares import try_squares
from spillover.models.info import Doubt
from spillover.threat import Threat

PROBED_IMAGES = 8
PROBE_QUERIES = 40
# What a probe may gain, as a share of the gradient's gain, on how many of the images. Sound
# models give about 0.15 by queries and 1.0 by the other gradients.
QUERIES_BAR, DETOUR_BAR = (0.35, 3 / 8), (1.08, 1 / 4)
# On images as plain as digits a sound gradient can miss the first bar, so queries get a second
# try. Afresh they then gain up to 0.5, and from the gradient's own point nothing.
MORE_QUERIES, FURTHER = 200, 1.02
AFRESH_BAR, FROM_BEST_BAR = (0.65, 1 / 8), (FURTHER, 1 / 8)
HUGE_CHANGE = 0.5


def doubts_about(search: Search, narrowing: Narrowing) -> list[Doubt]:
    subject, rows = search.subject, search.left()[:PROBED_IMAGES]
    if not len(rows):
        return []
    clean, labels = search.ball.clean[rows], search.labels[rows]
    everyone = torch.arange(len(rows), device=rows.device)

    def margin(points: Tensor) -> Tensor:
        return margin_of(subject.logits(subject.exact, points), labels)

    before = margin(clean)
    gain = margin(search.best[rows]) - before

    def gets_further(probe: Callable[[Search], object], bar: tuple[float, float]) -> bool:
        trial = Search(subject, clean, labels, search.threat, search.in_8_bits)
        probe(trial)
        further = margin(trial.best) - before > bar[0] * gain
        return bool(further.float().mean() >= bar[1] or (further & ~trial.standing).any())

    def follow(trial: Search, slope: Slope) -> None:
        ascend(trial, Pairs(everyone, labels, clean), FIRST_STEPS, Falling, slope, subject.fast)

    def squares(count: int) -> Callable[[Search], None]:
        return lambda trial: try_squares(trial, everyone, count, exact=False)

    def squares_from_best(trial: Search) -> None:
        trial.best[:] = search.best[rows]
        try_squares(trial, everyone, MORE_QUERIES, from_best=True)

    huge = float(search.ball.length(torch.full_like(clean[:1], HUGE_CHANGE)))
    unbounded = Search(subject, clean, labels, Threat(search.threat.norm, huge), False)
    Narrowing(unbounded, narrowing.logits[rows]).run(unbounded, everyone)
    found: dict[Doubt, bool] = {
        "unfaithful": bool(narrowing.misled[rows].float().mean() > 1 / 4),
        "queries": gets_further(squares(PROBE_QUERIES), QUERIES_BAR)
        and (
            gets_further(squares(MORE_QUERIES), AFRESH_BAR)
            or gets_further(squares_from_best, FROM_BEST_BAR)
        ),
        "smoothed": gets_further(lambda t: follow(t, detours.smoothed(t)), DETOUR_BAR),
        "straight-through": any(
            gets_further(partial(follow, slope=slope), DETOUR_BAR)
            for slope in detours.straight_through(subject, clean)
        ),
        "unbounded": bool(unbounded.standing.any()),
    }
    return [doubt for doubt, holds in found.items() if holds]
