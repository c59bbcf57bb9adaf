"""The tables of a study, as DataFrames of numbers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from spillover.analysis.intervals import wilson
from spillover.analysis.matrices import Analysis, Matrix, Measured, usual_measure
from spillover.models.info import ModelInfo
from spillover.store.record import Array, Cell

RESULT_COLUMNS = [
    "surrogate", "target", "surrogate_training", "target_training", "attack", "eps", "n",
    "accuracy", "accuracy_low", "accuracy_high", "success_rate", "rms", "passes", "role",
    "same_arch", "targeted_success", "norm", "defence", "same_weights", "queries", "ssim",
]  # fmt: skip
MEAN_COLUMNS = [
    "attack", "eps", "norm", "defence", "by", "group", "surrogate_training", "target_training",
    "pairs", "accuracy", "accuracy_low", "accuracy_high", "success_rate", "clean_accuracy",
    "noise_accuracy", "rms", "passes", "targeted_success", "targeted_success_low",
    "targeted_success_high",
]  # fmt: skip
SUCCESSES: tuple[Measured, ...] = ("success_rate", "targeted_success")
KINDS = {"cnn": "CNN", "vit": "ViT"}


def results(analysis: Analysis) -> pd.DataFrame:
    def row(cell: Cell) -> list[Any]:
        surrogate = analysis.models.get(cell.surrogate) if cell.surrogate else None
        broken, aimed = (analysis.percent(cell, each) for each in SUCCESSES)
        return [
            cell.surrogate, cell.target, (surrogate and surrogate.training) or "",
            analysis.target(cell).training or "", cell.attack, cell.eps, len(cell.images),
            *wilson(analysis.record.correct(cell)), broken, cell.rms,
            cell.passes, cell.role, analysis.same_arch(cell), aimed, cell.norm, cell.defence,
            analysis.same_weights(cell), cell.queries, cell.ssim,
        ]  # fmt: skip

    frame = pd.DataFrame(map(row, analysis.record.cells), columns=RESULT_COLUMNS)
    return frame.astype(dict.fromkeys(["eps", "rms", "passes", "queries", "ssim"], float))


def matrix_table(
    analysis: Analysis, matrix: Matrix, measured: Measured | None = None
) -> pd.DataFrame:
    """Table 4, with targets down, and the controls and surrogates across."""
    measured = measured or matrix.measured
    targets = analysis.by_training(cell.target for cell in matrix.cells)
    surrogates = analysis.by_training(cell.surrogate for cell in matrix.cells)
    row, column = ({name: i for i, name in enumerate(names)} for names in (targets, surrogates))
    values = np.full((len(targets), 2 + len(surrogates)), np.nan)
    for cell in sorted(matrix.cells, key=lambda cell: cell.role != "transfer"):
        values[row[cell.target], 2 + column[cell.surrogate]] = analysis.percent(cell, measured)
        if np.isnan(values[row[cell.target], 0]):
            values[row[cell.target], :2] = [
                analysis.control(cell, c, measured) for c in ("clean", "noise")
            ]
    return pd.DataFrame(values, pd.Index(targets, name="target"), ["clean", "noise", *surrogates])


def mark(analysis: Analysis, cell: Cell) -> str:
    """* for white-box, and a dagger for shared weights or layers."""
    return "" if analysis.enters_means(cell) else "*" if cell.role == "white-box" else "†"


def marks(analysis: Analysis, matrix: Matrix) -> dict[tuple[str, str], str]:
    """By target and surrogate, where there is one."""
    found = {(cell.target, cell.surrogate): mark(analysis, cell) for cell in matrix.cells}
    return {pair: sign for pair, sign in found.items() if sign}


def white_box_table(analysis: Analysis) -> pd.DataFrame:
    """Table 3: each model, by name and defence, under attacks crafted on itself."""
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    attacks = list(dict.fromkeys((cell.attack, cell.norm) for cell in analysis.white_box))
    cells = sorted(
        analysis.white_box, key=lambda c: (attacks.index((c.attack, c.norm)), c.eps or 0)
    )
    columns = {"clean": None}
    for cell in cells:
        column = f"{cell.attack} {cell.threat}" if cell.threat else cell.attack
        column += "" if cell.goals is None else " (targeted success)"
        clean = analysis.clean.get(cell.model)
        rows[cell.model] |= {"clean": analysis.accuracy(clean) if clean else np.nan}
        rows[cell.model][column], columns[column] = (
            analysis.percent(cell, usual_measure(cell)),
            None,
        )
    names = analysis.by_training(name for name, _ in rows)
    order = sorted(rows, key=lambda model: names.index(model[0]))
    index = pd.MultiIndex.from_tuples(order, names=["model", "defence"])
    return pd.DataFrame([rows[model] for model in order], index, list(columns))


def kind_pair(surrogate: ModelInfo, target: ModelInfo) -> str | None:
    return (
        f"{KINDS[surrogate.kind]}→{KINDS[target.kind]}" if surrogate.kind and target.kind else None
    )


def family_pair(surrogate: ModelInfo, target: ModelInfo) -> str | None:
    if not (surrogate.family and target.family):
        return None
    return "same family" if surrogate.family == target.family else "different family"


def capacity_pair(surrogate: ModelInfo, target: ModelInfo) -> str | None:
    if not (surrogate.parameters and target.parameters):
        return None
    return "smaller→larger" if surrogate.parameters < target.parameters else "larger→smaller"


GROUPINGS: dict[str, Callable[[ModelInfo, ModelInfo], str | None]] = {
    "training": lambda surrogate, target: "all",
    "kind": kind_pair,
    "family": family_pair,
    "capacity": capacity_pair,
}


def transfer_means(analysis: Analysis) -> pd.DataFrame:
    """Table 1 (by = training), its breakdowns, and the mean of all pairs (by = overall)."""
    rows = []
    for matrix in analysis.matrices:
        groups: dict[tuple[str, str, str, str], list[Cell]] = defaultdict(list)
        for cell in matrix.pairs:
            surrogate, target = analysis.surrogate(cell), analysis.target(cell)
            groups["overall", "all", "", ""].append(cell)
            for by, group_of in GROUPINGS.items():
                if group := group_of(surrogate, target):
                    groups[by, group, surrogate.training or "", target.training or ""].append(cell)
        beside = {cell: _beside_accuracy(analysis, cell) for cell in matrix.pairs}
        order = ["overall", *GROUPINGS]
        for key in sorted(groups, key=lambda key: (order.index(key[0]), key)):
            cells = groups[key]
            means = np.ma.masked_invalid([beside[cell] for cell in cells]).mean(0).filled(np.nan)
            estimate = analysis.measure(cells).estimate()
            aimed = [cell for cell in cells if cell.goals is not None]
            reached = analysis.measure(aimed, "targeted_success").rate() if aimed else [np.nan] * 3
            rows.append([*matrix.place, *key, len(cells), *estimate, *means, *reached])
    return pd.DataFrame(rows, columns=MEAN_COLUMNS)


def _beside_accuracy(analysis: Analysis, cell: Cell) -> Array:
    controls = (analysis.control(cell, role) for role in ("clean", "noise"))
    return np.array(
        [analysis.percent(cell, "success_rate"), *controls, cell.rms, cell.passes], float
    )
