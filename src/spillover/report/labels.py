"""What models, matrices and measures are called on a page. Files and the API keep full names."""

import re
from collections import Counter
from collections.abc import Iterable

import pandas as pd

from spillover.analysis.matrices import UNKNOWN, Matrix, Measured
from spillover.names import distinct, safe_name
from spillover.store.record import Cell

# A collection or an owner (but not the /16 of a ViT), and timm's tag for ImageNet weights.
DROPPED = re.compile(r"(?:^|(?<=\+))(?:[\w.:-]+/)+(?=[^\d/])|\.\w*in\d+k\w*")
MEASURES: dict[Measured, str] = {
    "accuracy": "accuracy",
    "success_rate": "success rate",
    "error_rate": "error rate",
    "targeted_success": "targeted success",
}


class DisplayNames:
    """Called with a model's name, it gives a short one, unless two models would then share it."""

    def __init__(self, names: Iterable[str]) -> None:
        shortened = {name: DROPPED.sub("", name) for name in names}
        counts = Counter(shortened.values())
        self._short = {name: own for name, own in shortened.items() if own and counts[own] == 1}

    def __call__(self, name: str, defence: str = "") -> str:
        return behind(self._short.get(name, name), defence)


def behind(name: str, defence: str) -> str:
    return f"{name} behind {defence}" if defence else name


def title_of(matrix: Matrix) -> str:
    threat = f"at {matrix.threat}" if matrix.threat else "attack"
    return behind(f"{matrix.attack} {threat}", matrix.defence)


def training_pairs(means: pd.DataFrame) -> pd.Series:
    """Such as AT→ST, for each row."""
    sides = means[["surrogate_training", "target_training"]].replace("", UNKNOWN)
    return sides.surrogate_training + "→" + sides.target_training


def file_names(matrices: Iterable[Matrix]) -> list[str]:
    parts = ((m.attack, m.threat.slug if m.threat else "", m.defence) for m in matrices)
    return distinct(safe_name("-".join(filter(None, each))) for each in parts)


def suffix_for(cell: Cell) -> str:
    """For the file name of a figure about the cell's norm and aim."""
    return f"-{cell.norm}" * (cell.norm != "linf") + "-targeted" * (cell.goals is not None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
