"""An audit's sets by pair of models, and what each member of the panel is measured to do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from spillover.analysis.intervals import wilson
from spillover.analysis.matrices import Analysis
from spillover.store.record import WORST, Array, Cell
from spillover.threat import Threat

# A name, and the defence in front of it.
Subject = tuple[str, str]
Standing = Literal["robust", "standard", "near chance", "too weak", "masked"]
SOUND = ("robust", "standard")

# In Cohen's kappa, which is 0 for any guessing however unequal the classes: by itself, and as a
# share of the audited model's.
LEAST_KAPPA, LEAST_KAPPA_SHARE = 0.25, 0.6
# Of what the white-box attack breaks and noise does not.
LEAST_OWN_BREAKS = 0.5
# Of the images that it gets right.
LEAST_ROBUST_SHARE = 0.15
# A transfer attack follows the plain gradient, averaged over a random model's draws.
MASKING = {"no gradient", "unfaithful", "smoothed", "straight-through", "unbounded"}


def in_all(rights: Iterable[Array]) -> Array:
    """Every table's images are a prefix of the sample."""
    rights = list(rights)
    shortest = min(map(len, rights))
    return np.logical_and.reduce([right[:shortest] for right in rights])


class Panel:
    def __init__(self, analysis: Analysis, audit: dict[str, Any]) -> None:
        self.analysis, self.audit, cells = analysis, audit, analysis.record.cells
        self.on: dict[Subject, list[Cell]] = defaultdict(list)
        for cell in cells:
            self.on[cell.model].append(cell)
        transfers = [cell for cell in cells if cell.role == "transfer"]
        self.threat = transfers[0].threat if transfers else None
        self.attacks = list(dict.fromkeys(cell.attack for cell in transfers))
        self.members = [name for name in audit["panel"] if (name, "") in analysis.clean]

    def right(self, cells: Iterable[Cell]) -> Array:
        return in_all(map(self.analysis.record.correct, cells))

    def clean(self, subject: Subject) -> Array:
        return self.right([self.analysis.clean[subject]])

    def sets(self, surrogate: str, target: Subject) -> list[Cell]:
        """Those of the audit's transfer attacks."""
        return [
            cell
            for cell in self.on[target]
            if cell.surrogate == surrogate and cell.attack in self.attacks and not cell.stages
        ]

    def white_box(self, subject: Subject) -> list[Cell]:
        sets = self.sets(subject[0], subject)
        own = (c for c in self.on[subject] if c.role == "white-box" and c.surrogate == subject[0])
        return [cell for cell in own if cell not in sets and cell.attack != WORST]

    def within(self, subject: Subject, cell: Cell) -> Array:
        """The cell's images that no set within its budget breaks: its attacker could use any."""
        right = self.right([cell]).copy()
        for other in self.on[subject]:
            if other.norm in ("", cell.norm) and (other.eps or 0) <= (cell.eps or 0):
                kept = self.right([other])[: len(right)]
                right[: len(kept)] &= kept
        return right

    def is_masked(self, name: str) -> bool:
        """Whether examples crafted on it understate what its weights give an attacker."""
        subject, tables = (name, ""), self.white_box((name, ""))
        if any(MASKING.intersection(cell.doubts) for cell in tables):
            return True
        if not (own := self.sets(name, subject)):
            return False
        harmless = [self.analysis.clean[subject], self.analysis.noise[subject, self.threat]]
        strongest = [cell for cell in tables if cell.threat == self.threat]
        before, after = self.right(harmless), self.right([*harmless, *own])
        floor = self.right([*harmless, *own, *strongest]) if strongest else np.zeros_like(before)
        before, after = before[: len(floor)].sum(), after[: len(floor)].sum()
        return bool(before - after < LEAST_OWN_BREAKS * (before - floor.sum()))

    def _kappa(self, subject: Subject) -> float:
        """Or 0, if these images cannot tell the model from guessing."""
        cell, record = self.analysis.clean[subject], self.analysis.record
        shares = [
            pd.Series(each).value_counts(normalize=True)
            for each in (record.labels[cell.images], cell.predictions)
        ]
        chance, accuracy = 100 * float((shares[0] * shares[1]).sum()), wilson(self.clean(subject))
        return (accuracy.value - chance) / (100 - chance) if accuracy.low > chance else 0

    def _robustness(self, name: str) -> Array | None:
        """Per image, under the white-box attack at the budget that decides it."""
        threat = Threat("linf", self.audit.get("robust_eps") or 0)
        cells = [cell for cell in self.white_box((name, "")) if cell.threat == threat]
        return self.within((name, ""), cells[0]) if cells else None

    def _standing(self, name: str) -> Standing:
        kappa, kept = self._kappa((name, "")), self._robustness(name)
        if kappa < LEAST_KAPPA:
            return "near chance"
        if kappa < LEAST_KAPPA_SHARE * self._kappa((self.audit["model"], "")):
            return "too weak"
        if self.is_masked(name):
            return "masked"
        if (
            kept is None
            or kept.sum() < LEAST_ROBUST_SHARE * self.clean((name, ""))[: len(kept)].sum()
        ):
            return "standard"
        return "robust"

    @cached_property
    def standings(self) -> dict[str, Standing]:
        return {name: self._standing(name) for name in self.members}

    @property
    def sound(self) -> list[str]:
        return [name for name, found in self.standings.items() if found in SOUND]

    def _white_box_accuracy(self, name: str) -> float:
        kept = self._robustness(name)
        return np.nan if kept is None else 100 * kept.mean()

    def table(self) -> pd.DataFrame:
        rows = [
            [
                name, self.analysis.models[name].training or "",
                100 * self.clean((name, "")).mean(), self._white_box_accuracy(name), standing,
            ]
            for name, standing in self.standings.items()
        ]  # fmt: skip
        return pd.DataFrame(rows, columns=["member", "training", "clean", "white_box", "counts_as"])

    def targets_for(self, *surrogates: str) -> list[str]:
        """The sound members that share no weights and no architecture with any of them."""
        return [
            name
            for name in self.sound
            if all(
                (cells := self.sets(s, (name, ""))) and self.analysis.enters_means(cells[0])
                for s in surrogates
            )
        ]

    def successes(self, surrogates: Sequence[str], targets: list[str]) -> list[Array]:
        """For each surrogate and image, a value whose mean is the mean success rate on the targets.

        The images are those on which every pair was scored.
        """
        after = [[self.right(self.sets(s, (t, ""))) for t in targets] for s in surrogates]
        count = min(len(each) for own in after for each in own)
        before = np.stack([self.clean((target, ""))[:count] for target in targets])
        shares = before / before.mean(1, keepdims=True).clip(1e-9)
        return [(shares * ~np.stack([each[:count] for each in own])).mean(0) for own in after]
