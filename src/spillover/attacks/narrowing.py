"""Spend passes where they can change the answer: on pairs of image and class that come close."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from spillover.attacks.ascent import Auto, Falling, Pairs, Reached, ascend
from spillover.attacks.search import Search, Slope, margin_of
from spillover.engine.passes import margin_toward

RIVALS = 9
FIRST_STEPS, RIVAL_STEPS = 4, 3
# Shares of the gap between the label and a rival. An image must close the first to meet its
# rivals one by one. A pair is tried at a larger budget if in proportion it would close the second.
HOPEFUL_IMAGE, HOPEFUL_PAIR = 0.3, 0.45
# Gains can grow faster than the budget, so the proportion is trusted only this far.
MOST_GROWTH = 2.01
# A sound gradient's first step promises what the first steps gain, within this factor.
FAITHFUL = 4.0
BF16_ERROR = 2**-7


class Rung(NamedTuple):
    closed: float
    """The share of its gap that a pair must have closed."""
    steps: int
    exact: bool = False
    """In fp32, and on the pixels that will be scored."""


RUNGS = Rung(0.6, 8), Rung(0.85, 20), Rung(0.96, 60, exact=True)


class Narrowing:
    """One for a group of images and a source of gradients. It meets budgets in ascending order."""

    def __init__(self, search: Search, logits: Tensor, slope: Slope | None = None) -> None:
        """`logits` are the clean images'. Without a `slope`, the model's own gradient is taken."""
        self.logits, self._slope, subject = logits, slope, search.subject
        self.clean_margin = margin_of(logits, search.labels)
        self.error = logits.abs().amax(1) * BF16_ERROR * (subject.fast.tuning.dtype == "bf16")
        self.unfaithful = torch.zeros_like(search.standing)
        """The images whose gradient did not say what its steps would do."""
        self.misled = torch.zeros_like(search.standing)
        """Those of them where curvature is no excuse. A step overshoots on most large images."""
        self._last_closed, self._last_budget = torch.zeros_like(logits), torch.zeros_like(logits)

    def run(self, search: Search, rows: Tensor, is_booked: bool = True) -> None:
        def stage(name: str, rows: Tensor) -> AbstractContextManager[None]:
            return search.stage(name, rows) if is_booked else nullcontext()

        clean = search.ball.clean
        pairs = self._hopeful(search, Pairs(rows, search.labels[rows], clean[rows]), HOPEFUL_IMAGE)
        if not len(pairs.rows):
            return
        with stage(f"{FIRST_STEPS} steps", pairs.rows):
            first = self._ascend(search, pairs, Rung(0, FIRST_STEPS))
        self._judge_faith(first)
        hopeful = self._close(search, first.pairs, first.margin, HOPEFUL_IMAGE)
        pairs, margin = first.pairs.of(hopeful), first.margin[hopeful]
        rivals = self._hopeful(search, rivals_of(search, pairs.rows, self.logits), HOPEFUL_PAIR)
        with stage("each rival", rivals.rows):
            second = self._ascend(search, rivals, Rung(0, RIVAL_STEPS))
        # With few classes the rivals cover them all, and the first ascent has nothing to add.
        if self.logits.shape[1] > RIVALS + 1:
            pairs = Pairs(*map(torch.cat, zip(pairs, second.pairs, strict=True)))
            margin = torch.cat([margin, second.margin])
        else:
            pairs, margin = second.pairs, second.margin
        for rung in RUNGS:
            close = self._close(search, pairs, margin, rung.closed)
            with stage(f"{rung.steps} more steps", pairs.rows[close]):
                reached = self._ascend(search, pairs.of(close), rung)
            pairs, margin = reached.pairs, reached.margin

    def _ascend(self, search: Search, pairs: Pairs, rung: Rung) -> Reached:
        engine = search.subject.exact if rung.exact else search.subject.fast
        slope = self._slope or search.subject.slope(engine)
        reached = ascend(search, pairs, rung.steps, Falling, slope, engine, rung.exact)
        closed = self._closed(search, pairs, reached.margin)
        self._last_closed[pairs.rows, pairs.rivals] = closed
        self._last_budget[pairs.rows, pairs.rivals] = search.threat.eps
        return reached

    def _closed(self, search: Search, pairs: Pairs, margin: Tensor) -> Tensor:
        labels, rows = search.labels[pairs.rows], pairs.rows
        before = margin_toward(self.logits[rows], torch.stack([labels, pairs.rivals], 1))
        gap = -before.where(labels != pairs.rivals, self.clean_margin[rows])
        return 1 + (margin + self.error[rows]) / gap.clamp_min(1e-12)

    def _close(self, search: Search, pairs: Pairs, margin: Tensor, share: float) -> Tensor:
        return search.standing[pairs.rows] & (self._closed(search, pairs, margin) >= share)

    def _hopeful(self, search: Search, pairs: Pairs, share: float) -> Pairs:
        growth = search.threat.eps / self._last_budget[pairs.rows, pairs.rivals]
        expected = growth * self._last_closed[pairs.rows, pairs.rivals]
        is_hopeless = (growth <= MOST_GROWTH) & (expected < share)
        return pairs.of(~is_hopeless | self.unfaithful[pairs.rows])

    def _judge_faith(self, first: Reached) -> None:
        rows, promised = first.pairs.rows, first.promised
        gain, error = first.margin - self.clean_margin[rows], 2 * self.error[rows]
        is_kept = (gain - error <= FAITHFUL * promised) & (promised <= FAITHFUL * (gain + error))
        is_unfaithful = ~(is_kept & (promised > 0))
        overshot = (promised > gain) & (gain >= -HOPEFUL_IMAGE * self.clean_margin[rows])
        self.unfaithful[rows] |= is_unfaithful
        self.misled[rows] |= is_unfaithful & ~overshot


def _likeliest_wrong(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    others = logits.scatter(1, labels[:, None], -math.inf)
    return others.topk(min(count, logits.shape[1] - 1)).indices


def rivals_of(search: Search, rows: Tensor, logits: Tensor) -> Pairs:
    """From the clean images toward their likeliest wrong classes, the likeliest first."""
    rivals = _likeliest_wrong(logits[rows], search.labels[rows], RIVALS)
    rows = rows.repeat(rivals.shape[1])
    return Pairs(rows, rivals.T.flatten(), search.ball.clean[rows])


def restart(search: Search, logits: Tensor, rows: Tensor, steps: int, rivals: int = RIVALS) -> None:
    """APGD from a random start: toward any class, then toward each rival. It gives up on none."""
    subject = search.subject
    for aims in (search.labels, *_likeliest_wrong(logits, search.labels, rivals).T):
        if not len(rows := search.left(rows)):
            return
        pairs = Pairs(
            rows, aims[rows], search.ball.of(rows).start(search.dice.for_now(rows).signed)
        )
        ascend(search, pairs, steps, Auto, subject.slope(subject.fast), subject.exact)
