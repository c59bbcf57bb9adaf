"""Ways of training one architecture, side by side. Models that differ only in seed are pooled."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from spillover.analysis.intervals import wilson
from spillover.analysis.matrices import UNKNOWN, Analysis, usual_measure
from spillover.models.info import ModelInfo
from spillover.names import distinct
from spillover.store.record import Cell
from spillover.threat import parse_number

COLUMNS = [
    "regime", "arch", "method", "training_eps", "measure", "attack", "eps", "seeds", "accuracy",
    "accuracy_low", "accuracy_high", "lowest_seed", "highest_seed", "success_rate", "rms",
    "training_norm", "norm", "targeted_success",
]  # fmt: skip
TRANSFER = "transfer to"
# One ST and one AT model are twins, which the other tables cover.
FEWEST_MODELS = 3


def _options(model: ModelInfo) -> dict[str, Any]:
    """Format 1 knew one norm."""
    return {"norm": "linf", **model.trained["options"]}


def _regimes(analysis: Analysis) -> list[list[ModelInfo]]:
    trained = {tuple(m.weights): m for m in analysis.models.values() if m.trained}.values()
    counts, groups = Counter(model.arch for model in trained), defaultdict(list)
    for model in trained:
        if counts[model.arch] >= FEWEST_MODELS:
            record = model.trained
            settings = [record[key] for key in ("method", "recipe", "images")]
            options = sorted((_options(model) | {"seed": 0}).items())
            groups[model.arch, repr([*settings, options])].append(model)
    archs = list(counts)
    return sorted(groups.values(), key=lambda models: archs.index(models[0].arch))


def _name(models: list[ModelInfo]) -> str:
    stems = {re.sub(r"-seed\d+", "", model.name) for model in models}
    return stems.pop() if len(stems) == 1 else ", ".join(model.name for model in models)


def _measured(analysis: Analysis, name: str) -> Iterator[tuple[str, Cell]]:
    if clean := analysis.clean.get((name, "")):
        yield "clean", clean
    yield from (("white-box", cell) for cell in analysis.white_box if cell.model == (name, ""))
    pairs = (cell for matrix in analysis.matrices if not matrix.defence for cell in matrix.pairs)
    for cell in (cell for cell in pairs if cell.surrogate == name):
        yield f"{TRANSFER} {analysis.target(cell).training or UNKNOWN}", cell


def doses(regimes: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The untargeted rows of each architecture whose regimes all differ in training budget."""
    regimes = regimes[regimes.targeted_success.isna()]
    for _, rows in regimes.sort_values(["training_eps", "measure", "eps"]).groupby("arch"):
        one_norm = rows.training_norm[rows.training_eps > 0].nunique() == 1
        if one_norm and FEWEST_MODELS <= rows.training_eps.nunique() == rows.regime.nunique():
            yield rows


def regime_table(analysis: Analysis) -> pd.DataFrame:
    """A regime's own accuracy, clean and attacked, and what its examples leave of the targets'."""
    regimes, rows = _regimes(analysis), []
    for name, models in zip(distinct(map(_name, regimes), str), regimes, strict=True):
        groups: dict[Any, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
        for model in models:
            for measure, cell in _measured(analysis, model.name):
                groups[measure, cell.attack, cell.eps, cell.norm][model.name].append(cell)
        record, options = models[0].trained, _options(models[0])
        budget = parse_number(options["eps"]) if record["training"] == "AT" else 0.0
        for (*place, norm), by_model in groups.items():
            cells = [cell for own in by_model.values() for cell in own]
            shown = usual_measure(cells[0])
            seeds = [analysis.measure(own, shown).value for own in by_model.values()]
            beside = np.array([[analysis.percent(c, "success_rate"), c.rms] for c in cells], float)
            if len(cells) == 1:
                estimate = wilson(analysis.record.correct(cells[0]))
            else:
                estimate = analysis.measure(cells).estimate()
            rows.append([
                name, models[0].arch, record["method"], budget, *place, len(seeds),
                *estimate, min(seeds), max(seeds), *beside.mean(0), options["norm"], norm,
                np.nan if shown == "accuracy" else np.mean(seeds),
            ])  # fmt: skip
    return pd.DataFrame(rows, columns=COLUMNS)
