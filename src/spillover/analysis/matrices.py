"""A record's cells, grouped into one surrogate x target matrix per attack, threat and defence."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from spillover.analysis.intervals import Measure, mean_of
from spillover.models.info import ModelInfo
from spillover.store.record import Array, Cell, Record
from spillover.threat import Threat


@dataclass
class Matrix:
    attack: str
    threat: Threat | None
    defence: str = ""
    cells: list[Cell] = field(default_factory=list)
    pairs: list[Cell] = field(default_factory=list)
    """Those that enter means."""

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

    def measure(self, cells: Iterable[Cell]) -> Measure:
        """Mean accuracy over the cells, each with equal weight."""
        universe, correct = len(self.record.images), self.record.correct
        return mean_of(Measure.of(100.0 * correct(c), c.images, universe) for c in cells)

    def right_on(self, cell: Cell | None, images: Array) -> Array | None:
        """Whether the cell is right on each of these images, if it has them all."""
        if cell is None:
            return None
        known = np.full(len(self.record.images), -1, np.int8)
        known[cell.images] = self.record.correct(cell)
        return None if (known[images] < 0).any() else known[images].astype(bool)

    def success_rate(self, cell: Cell) -> float:
        before = self.right_on(self.clean.get(cell.model), cell.images)
        if before is None or not before.any():
            return np.nan
        return 100 * float((~self.record.correct(cell)[before]).mean())

    def control_accuracy(self, cell: Cell, role: str) -> float:
        """On the cell's own images, and behind its own defence."""
        controls = {
            "clean": self.clean.get(cell.model),
            "noise": self.noise.get((cell.model, cell.threat)),
        }
        right = self.right_on(controls[role], cell.images)
        return np.nan if right is None else 100 * float(right.mean())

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
            return bool(matrix.defence), -len(matrix.pairs), threat.norm != "linf", -threat.eps

        return sorted(matrices, key=rank)

    @cached_property
    def white_box(self) -> list[Cell]:
        """One for each model, attack and threat."""
        cells = (cell for cell in self.record.cells if cell.role == "white-box")
        return list({(c.model, c.attack, c.threat): c for c in cells}.values())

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
