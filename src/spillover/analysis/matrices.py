"""A record's cells, grouped into one surrogate x target matrix per attack, threat and defence."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from spillover.analysis.intervals import Measure, mean_of
from spillover.models.info import ModelInfo
from spillover.store.record import Array, Cell, Record
from spillover.threat import Threat

Measured = Literal["accuracy", "success_rate", "error_rate", "targeted_success"]
UNKNOWN = "unknown"


def success_of(cell: Cell) -> Measured:
    """What counts as a success of the cell's attack."""
    return "success_rate" if cell.goals is None else "targeted_success"


def usual_measure(cell: Cell) -> Measured:
    """What a table of models shows for the cell's attack."""
    return "accuracy" if cell.goals is None else "targeted_success"


@dataclass
class Matrix:
    attack: str
    threat: Threat | None
    defence: str = ""
    cells: list[Cell] = field(default_factory=list)
    pairs: list[Cell] = field(default_factory=list)
    """Those that enter means."""

    @property
    def targeted(self) -> bool:
        return any(cell.goals is not None for cell in self.cells)

    @property
    def measured(self) -> Measured:
        return "targeted_success" if self.targeted else "accuracy"

    @property
    def place(self) -> list[Any]:
        """The columns attack, eps, norm and defence."""
        eps, norm = (self.threat.eps, self.threat.norm) if self.threat else (None, "")
        return [self.attack, eps, norm, self.defence]


class Analysis:
    def __init__(self, record: Record) -> None:
        self.record, self.models = record, record.models
        self.clean = {cell.model: cell for cell in record.cells if cell.role == "clean"}
        self.noise = {(c.model, c.threat): c for c in record.cells if c.role == "noise"}

    def same_arch(self, cell: Cell) -> bool:
        return cell.role == "transfer" and self.surrogate(cell).shares_arch(self.target(cell))

    def same_weights(self, cell: Cell) -> bool:
        return cell.role == "transfer" and self.surrogate(cell).shares_weights(self.target(cell))

    def enters_means(self, cell: Cell) -> bool:
        return cell.role == "transfer" and not (self.same_arch(cell) or self.same_weights(cell))

    def surrogate(self, cell: Cell) -> ModelInfo:
        return self.models[cell.surrogate]

    def target(self, cell: Cell) -> ModelInfo:
        return self.models[cell.target]

    def accuracy(self, cell: Cell) -> float:
        return 100 * int(self.record.correct(cell).sum()) / len(cell.images)

    def outcomes(
        self, cell: Cell, measured: Measured, images: Array | None = None
    ) -> tuple[Array, Array]:
        """The images that count, among `images` if given, and whether each is a hit."""
        hits, counts = self.record.correct(cell), np.ones(len(cell.images), bool)
        if measured == "success_rate":
            before = self._control(cell, "clean")
            hits = ~hits
            counts &= before is not None and before == self.record.labels[cell.images]
        elif measured == "error_rate":
            hits = ~hits
        elif measured == "targeted_success":
            hits = cell.predictions == cell.goals
            counts &= cell.goals is not None
        if images is not None and len(images) < len(cell.images):
            counts &= np.isin(cell.images, images)
        return cell.images[counts], hits[counts]

    def percent(self, cell: Cell, measured: Measured) -> float:
        hits = self.outcomes(cell, measured)[1]
        return 100 * int(hits.sum()) / len(hits) if len(hits) else np.nan

    def measure(
        self, cells: Iterable[Cell], measured: Measured = "accuracy", images: Array | None = None
    ) -> Measure:
        """The mean over the cells, each with equal weight."""
        each = (self.outcomes(cell, measured, images) for cell in cells)
        return mean_of(Measure.of(100.0 * hits, own, len(self.record.images)) for own, hits in each)

    def _control(self, cell: Cell, role: str) -> Array | None:
        """The control's predictions on the cell's images, if it has them all."""
        noise = self.noise.get((cell.model, cell.threat))
        if (control := self.clean.get(cell.model) if role == "clean" else noise) is None:
            return None
        absent = -2
        known = np.full(len(self.record.images), absent)
        known[control.images] = control.predictions
        return None if (known[cell.images] == absent).any() else known[cell.images]

    def control(self, cell: Cell, role: str, measured: Measured = "accuracy") -> float:
        """What clean or noisy images give, on the cell's own images and behind its own defence."""
        if (predictions := self._control(cell, role)) is None:
            return np.nan
        return self.percent(replace(cell, predictions=predictions), measured)

    def trainings(self, cell: Cell) -> str:
        """Such as AT→ST."""
        return "→".join(m.training or UNKNOWN for m in (self.surrogate(cell), self.target(cell)))

    @cached_property
    def matrices(self) -> list[Matrix]:
        """Those with at least one transfer cell; the one with the most pairs comes first."""
        groups: dict[tuple[str, Threat | None, str], list[Cell]] = defaultdict(list)
        for cell in self.record.cells:
            if cell.surrogate:
                groups[cell.attack, cell.threat, cell.defence].append(cell)
        matrices = []
        for place, cells in groups.items():
            transfers = [cell for cell in cells if cell.role == "transfer"]
            surrogates, targets = {c.surrogate for c in transfers}, {c.target for c in transfers}
            shown = [c for c in cells if c.surrogate in surrogates or c.target in targets]
            if transfers:
                matrices.append(Matrix(*place, shown, [*filter(self.enters_means, transfers)]))

        def rank(matrix: Matrix) -> tuple[Any, ...]:
            threat = matrix.threat or Threat("linf", 0)
            plain = bool(matrix.defence), matrix.targeted
            return *plain, -len(matrix.pairs), threat.norm != "linf", -threat.eps

        return sorted(matrices, key=rank)

    @cached_property
    def white_box(self) -> list[Cell]:
        """One for each model, attack and threat."""
        cells = (cell for cell in self.record.cells if cell.role == "white-box")
        return list({(c.model, c.attack, c.threat): c for c in cells}.values())

    def harm(self, cell: Cell) -> float:
        """Higher for a stronger attack: its targeted success, or minus the accuracy left."""
        return (
            -self.accuracy(cell) if cell.goals is None else self.percent(cell, "targeted_success")
        )

    def strongest(self, cells: Iterable[Cell]) -> list[Cell]:
        """At each budget in ascending order, the cell whose attack did best."""
        by_budget = {cell.eps or 0: cell for cell in sorted(cells, key=self.harm)}
        return [by_budget[eps] for eps in sorted(by_budget)]

    def by_training(self, names: Iterable[str]) -> list[str]:
        """ST, then AT, then unknown; otherwise in the order given."""
        rank = {"ST": 0, "AT": 1}
        return sorted(
            dict.fromkeys(names), key=lambda n: rank.get(self.models[n].training or "", 2)
        )

    def base_attack(self, label: str) -> str:
        """The attack behind a label; a variant such as JPEG or targeted is its own."""
        described = self.record.attacks.get(label, {"name": label})
        return label if described.get("jpeg") or described.get("targeted") else described["name"]
