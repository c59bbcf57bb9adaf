"""A record's cells, grouped into one surrogate x target matrix per attack and budget."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spillover.analysis.intervals import Measure, mean_of
from spillover.budgets import show_budget
from spillover.store.record import Array, Cell, ModelFacts, Record


@dataclass
class Matrix:
    attack: str
    eps: float | None
    cells: list[Cell] = field(default_factory=list)
    pairs: list[Cell] = field(default_factory=list)
    """Those that enter means: not white-box, and not of one architecture."""

    @property
    def title(self) -> str:
        if self.eps is None:
            return f"{self.attack} attack"
        return f"{self.attack} at {show_budget(self.eps)}"


class Analysis:
    def __init__(self, record: Record) -> None:
        self.record, self.models = record, record.models
        self.clean = {cell.target: cell for cell in record.cells if cell.role == "clean"}
        self.noise = {(c.target, c.eps): c for c in record.cells if c.role == "noise"}

    def same_arch(self, cell: Cell) -> bool:
        return cell.role == "transfer" and self.surrogate(cell).shares_arch(self.target(cell))

    def surrogate(self, cell: Cell) -> ModelFacts:
        return self.models[cell.surrogate]

    def target(self, cell: Cell) -> ModelFacts:
        return self.models[cell.target]

    def accuracy(self, cell: Cell) -> float:
        return 100 * int(self.record.correct(cell).sum()) / len(cell.images)

    def measure(self, cells: Iterable[Cell]) -> Measure:
        """Mean accuracy over the cells, each with equal weight."""
        universe, correct = len(self.record.images), self.record.correct
        return mean_of(Measure.of(100.0 * correct(c), c.images, universe) for c in cells)

    def control(self, control: Cell | None, images: Array) -> Array | None:
        """Whether a clean or noise row, which covers a prefix, is right on these images."""
        if control is None or images.max() >= len(control.images):
            return None
        right: Array = self.record.correct(control)[images]
        return right

    def success_rate(self, cell: Cell, right: Array | None = None) -> float:
        before = self.control(self.clean.get(cell.target), cell.images)
        if before is None or not before.any():
            return np.nan
        right = self.record.correct(cell) if right is None else right
        return 100 * float((~right[before]).mean())

    def control_accuracy(self, cell: Cell, role: str) -> float:
        """On the cell's own images."""
        control = (
            self.clean.get(cell.target)
            if role == "clean"
            else self.noise.get((cell.target, cell.eps))
        )
        right = self.control(control, cell.images)
        return np.nan if right is None else 100 * float(right.mean())

    @cached_property
    def matrices(self) -> list[Matrix]:
        """Those with at least one transfer cell; the one with the most pairs comes first."""
        groups: dict[tuple[str, float | None], list[Cell]] = defaultdict(list)
        for cell in self.record.cells:
            if cell.surrogate:
                groups[cell.attack, cell.eps].append(cell)
        matrices = []
        for (attack, eps), cells in groups.items():
            transfers = [cell for cell in cells if cell.role == "transfer"]
            surrogates, targets = (
                {getattr(c, side) for c in transfers} for side in ("surrogate", "target")
            )
            shown = [c for c in cells if c.surrogate in surrogates or c.target in targets]
            if transfers:
                pairs = [cell for cell in transfers if not self.same_arch(cell)]
                matrices.append(Matrix(attack, eps, shown, pairs))
        return sorted(matrices, key=lambda matrix: (-len(matrix.pairs), -(matrix.eps or 0)))

    @cached_property
    def white_box(self) -> list[Cell]:
        """One for each model, attack and budget."""
        cells = (cell for cell in self.record.cells if cell.role == "white-box")
        return list({(c.target, c.attack, c.eps): c for c in cells}.values())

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
