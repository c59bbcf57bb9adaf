"""Attacks side by side: on the same surrogates, targets and images, strongest first."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from spillover.analysis.intervals import Estimate, Measure
from spillover.analysis.matrices import Analysis, success_of
from spillover.names import distinct
from spillover.store.record import Cell
from spillover.threat import Threat

COSTS = ["passes", "seconds", "rms", "ssim"]
COLUMNS = [
    "attack", "eps", "norm", "targeted", "n", "success_rate", "success_rate_low",
    "success_rate_high", "baseline", "difference", "difference_low", "difference_high", "seeds",
    "lowest_seed", "highest_seed", "defended", "accuracy", *COSTS,
]  # fmt: skip
LIBRARIES = ("torchattack:", "torchattacks:")
SEED_IN_LABEL = re.compile(r"\(seed=\d+\)|(?<=\()seed=\d+,|[-,+ ]seed[= ]?\d+|\+jpeg\d+$")


class Place(NamedTuple):
    surrogate: str
    target: str
    defence: str


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    is_baseline: bool
    """It is built in or comes from a library, so it is not the user's own."""
    seeds: list[dict[Place, Cell]]

    @cached_property
    def places(self) -> list[Place]:
        return [place for place in self.seeds[0] if all(place in seed for seed in self.seeds)]

    def cells(self, places: list[Place]) -> list[Cell]:
        return [seed[place] for seed in self.seeds for place in places]


class Board:
    """The attacks of one threat and aim. A comparison on other models would be of the models."""

    def __init__(self, analysis: Analysis, entries: list[Entry]) -> None:
        self.analysis = analysis
        self._cell_at = {p: entry.seeds[0][p] for entry in entries for p in entry.places}
        held = Counter(place for entry in entries for place in entry.places)
        anchor = max(self._transfers(list(held)), key=lambda place: held[place])
        self.left_out = [entry.name for entry in entries if anchor not in entry.places]
        entries = [entry for entry in entries if anchor in entry.places]
        shared = [place for place in held if all(place in entry.places for entry in entries)]
        cells = [cell for entry in entries for cell in entry.cells(shared)]
        self.images = reduce(np.intersect1d, {c.images.tobytes(): c.images for c in cells}.values())
        self.threat, self.measured = cells[0].threat, success_of(cells[0])
        if analysis.record.count_clean_errors and not self.targeted:
            self.measured = "error_rate"
        self.places = [
            place
            for place in shared
            if len(analysis.outcomes(self._cell_at[place], self.measured, self.images)[0])
        ]
        self.averaged = self._transfers(self.places)
        entries = entries if self.averaged else []
        self.means = {entry: self._measure(entry.cells(self.averaged)) for entry in entries}
        self.entries = sorted(entries, key=lambda entry: -self.means[entry].value)

    @property
    def targeted(self) -> bool:
        return self.measured == "targeted_success"

    @property
    def is_among_relatives(self) -> bool:
        return bool(self._distance(self.averaged[0]))

    @property
    def baseline(self) -> Entry:
        """The strongest attack that is not the user's own; failing that, the strongest."""
        return next((entry for entry in self.entries if entry.is_baseline), self.entries[0])

    def _distance(self, place: Place) -> int:
        """0 for unrelated models, 1 if they share weights or layers, 2 for white-box."""
        cell = self._cell_at[place]
        return (not self.analysis.enters_means(cell)) + (cell.role == "white-box")

    def _transfers(self, places: list[Place]) -> list[Place]:
        """Unrelated and undefended, or as near to that as there are."""
        ranks = {p: (self._distance(p), bool(p.defence)) for p in places if self._distance(p) < 2}
        best = min(ranks.values(), default=None)
        return [place for place, rank in ranks.items() if rank == best]

    @cached_property
    def columns(self) -> dict[tuple[str, str], list[Place]]:
        """For each target and defence, the surrogates least related to it."""
        groups = defaultdict(list)
        for place in sorted(self.places, key=lambda place: bool(place.defence)):
            groups[place.target, place.defence].append(place)
        return {
            model: [p for p in own if self._distance(p) == min(map(self._distance, own))]
            for model, own in groups.items()
        }

    def example(self, model: tuple[str, str]) -> Cell:
        return self._cell_at[self.columns[model][0]]

    def _measure(self, cells: list[Cell]) -> Measure:
        return self.analysis.measure(cells, self.measured, self.images)

    def lead(self, entry: Entry, over: Entry) -> Estimate:
        return (self.means[entry] - self.means[over]).estimate()

    def _row(self, entry: Entry) -> list[Any]:
        cells, baseline = entry.cells(self.averaged), self.baseline
        seeds = [self._measure([seed[p] for p in self.averaged]).value for seed in entry.seeds]
        defended = [place for place in self.places if place.defence and not self._distance(place)]
        costs = np.array([[getattr(cell, cost) for cost in COSTS] for cell in cells], dtype=float)
        threat: tuple[Any, ...] = (self.threat.eps, self.threat.norm) if self.threat else (None, "")
        return [
            entry.name, *threat, self.targeted, len(self.images), *self.means[entry].rate(),
            baseline.name, *self.lead(entry, baseline), len(seeds), min(seeds), max(seeds),
            self._measure(entry.cells(defended)).value if defended else np.nan,
            self.analysis.measure(cells, images=self.images).value, *costs.mean(0),
        ]  # fmt: skip

    @cached_property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(map(self._row, self.entries), columns=COLUMNS)

    @cached_property
    def by_target(self) -> pd.DataFrame:
        """Success rates, with the rows of `table` and one column for each of `columns`."""
        return pd.DataFrame(
            [self._measure(entry.cells(places)).value for places in self.columns.values()]
            for entry in self.entries
        )


def _pools(attacks: dict[str, dict[str, Any]]) -> dict[str, str]:
    """For each label, its row's name. A compressed attack is the same one behind a defence."""
    met: Counter[str] = Counter()
    pools = defaultdict(list)
    for label, described in attacks.items():
        # Two Python functions can share a description, so only a new seed joins a pool.
        met[whole := json.dumps(described, sort_keys=True)] += 1
        rest = json.dumps(described | {"seed": None, "jpeg": None}, sort_keys=True)
        pools[rest, met[whole]].append(label)
    stems = (
        min((SEED_IN_LABEL.sub("", label) for label in labels), key=len)
        if labels[1:]
        else labels[0]
        for labels in pools.values()
    )
    names = distinct(stems, str)
    return {label: n for n, labels in zip(names, pools.values(), strict=True) for label in labels}


def _is_baseline(described: dict[str, Any]) -> bool:
    """A user's attack is named module:function, or in angle brackets, or was imported."""
    name = described.get("name")
    return bool(name and (name.startswith(LIBRARIES) or not re.search("[:<]", name)))


def boards(analysis: Analysis, surrogate: str | None = None) -> list[Board]:
    """One for each threat and aim, in the order of the matrices."""
    attacks = analysis.record.attacks
    pools, baselines = _pools(attacks), set()
    groups: dict[tuple[Threat | None, bool], dict[str, dict[Any, dict[Place, Cell]]]] = {}
    for matrix in analysis.matrices:
        name, described = pools.get(matrix.attack, matrix.attack), attacks.get(matrix.attack, {})
        baselines |= {name} if _is_baseline(described) else set()
        for cell in matrix.cells:
            if surrogate in (None, cell.surrogate):
                seeds = groups.setdefault((matrix.threat, matrix.targeted), {}).setdefault(name, {})
                place = Place(cell.surrogate, *cell.model)
                seeds.setdefault(described.get("seed"), {})[place] = cell
    found = []
    for rivals in groups.values():
        entries = [Entry(name, name in baselines, [*own.values()]) for name, own in rivals.items()]
        if any(cell.role == "transfer" for entry in entries for cell in entry.cells(entry.places)):
            found.append(Board(analysis, entries))
    return [board for board in found if board.entries]
