"""Is the gradient worth following? Other searches try a few of the images that it left standing."""

from collections.abc import Callable
from functools import partial

import torch

from spillover.attacks import detours
from spillover.attacks.ascent import Falling, Pairs, ascend
from spillover.attacks.narrowing import FIRST_STEPS, Narrowing
from spillover.attacks.search import Search, Slope
from spillover.attacks.squares import try_squares
from spillover.models.info import Doubt
from spillover.threat import Threat

PROBED_IMAGES = 8
PROBE_QUERIES = 60
# What a probe may gain, as a share of the gradient's gain, on how many of the images. Sound
# models give about 0.15 by queries and 1.0 by the other gradients.
QUERIES_BAR, DETOUR_BAR = (0.4, 1 / 2), (1.15, 1 / 4)
HUGE_CHANGE = 0.5


def doubts_about(search: Search, narrowing: Narrowing) -> list[Doubt]:
    subject, rows = search.subject, search.left()[:PROBED_IMAGES]
    if not len(rows):
        return []
    clean, labels, everyone = search.ball.clean[rows], search.labels[rows], torch.arange(len(rows))
    before, everyone = narrowing.clean_margin[rows], everyone.to(rows.device)

    def gets_further(probe: Callable[[Search], object], bar: tuple[float, float]) -> bool:
        trial = Search(subject, clean, labels, search.threat, search.in_8_bits)
        probe(trial)
        allowed = bar[0] * (search.margin[rows] - before) + 2 * narrowing.error[rows]
        further = trial.margin - before > allowed
        return bool(further.float().mean() >= bar[1] or (further & ~trial.standing).any())

    def follow(trial: Search, slope: Slope) -> None:
        ascend(trial, Pairs(everyone, labels, clean), FIRST_STEPS, Falling, slope, subject.fast)

    huge = float(search.ball.length(torch.full_like(clean[:1], HUGE_CHANGE)))
    unbounded = Search(subject, clean, labels, Threat(search.threat.norm, huge), False)
    Narrowing(unbounded, narrowing.logits[rows]).run(unbounded, everyone)
    found: dict[Doubt, bool] = {
        "unfaithful": bool(narrowing.unfaithful[rows].float().mean() > 1 / 4),
        "queries": gets_further(lambda t: try_squares(t, everyone, PROBE_QUERIES), QUERIES_BAR),
        "smoothed": gets_further(lambda t: follow(t, detours.smoothed(t)), DETOUR_BAR),
        "straight-through": any(
            gets_further(partial(follow, slope=slope), DETOUR_BAR)
            for slope in detours.straight_through(subject, clean)
        ),
        "unbounded": bool(unbounded.standing.any()),
    }
    return [doubt for doubt, holds in found.items() if holds]
