"""The audit: what one model resists, and what examples crafted on it do to others."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spillover.analysis.intervals import Estimate, wilson
from spillover.analysis.matrices import Analysis
from spillover.store.record import Array, Cell
from spillover.threat import Norm, Threat

ACCURACY = ["accuracy", "accuracy_low", "accuracy_high"]


@dataclass(frozen=True)
class AuditFigures:
    """Percentages. Each image counts under whichever transfer attack does it the most harm."""

    model: str
    n: int
    eps: float | None
    norm: Norm
    attacks: list[str]
    clean: Estimate
    white_box: pd.DataFrame
    resistance: pd.DataFrame
    """The model's accuracy under each surrogate of the panel."""
    worst_case: Estimate | None
    robust_worst_case: Estimate | None
    most_dangerous: str | None
    propensity: float | None
    """The mean success rate, on the panel, of examples crafted on the model."""
    propensities: pd.DataFrame
    missing: list[str]
    masked: bool
    failed: list[str]

    @property
    def threat(self) -> Threat | None:
        return None if self.eps is None else Threat(self.norm, self.eps)

    @property
    def passed(self) -> bool:
        return not self.failed


def gained_no_robustness(trained: dict[str, Any]) -> bool:
    """Adversarial training that ended with next to nothing under PGD at its own budget."""
    accuracy = trained.get("best", {}).get("held_out_pgd_accuracy")
    return accuracy is not None and accuracy < min(5, 100 / trained["outputs"])


def audit_figures(analysis: Analysis) -> AuditFigures | None:
    audit, record = analysis.record.audit, analysis.record
    if audit is None:
        return None
    model, clean = audit["model"], analysis.clean[audit["model"], ""]
    pairs: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in (cell for cell in record.cells if cell.role == "transfer" and not cell.defence):
        pairs[cell.surrogate, cell.target].append(cell)
    right = {pair: _all([record.correct(c) for c in cells]) for pair, cells in pairs.items()}
    survived = {s: right[s, model] for s in audit["panel"] if (s, model) in right}
    adversarial = [name for name in survived if record.models[name].training == "AT"]
    failed = [name for name in adversarial if gained_no_robustness(record.models[name].trained)]
    robust = [survived[name] for name in adversarial if name not in failed]
    resistance = pd.DataFrame(
        [
            [name, record.models[name].training or "", *wilson(kept)]
            for name, kept in survived.items()
        ],
        columns=["surrogate", "training", *ACCURACY],
    ).sort_values("accuracy", kind="stable", ignore_index=True)

    propensities = _propensities(analysis, pairs, right)
    own = propensities.success_rate[propensities.surrogate == model].dropna()
    white_box = [
        c
        for c in analysis.white_box
        if c.model == (model, "") and analysis.base_attack(c.attack) == "pgd"
    ]
    transfers = [cell for cells in pairs.values() for cell in cells]
    worst = wilson(_all(list(survived.values()))) if survived else None
    propensity = float(own.iloc[0]) if len(own) else None
    return AuditFigures(
        model=model,
        n=len(clean.images),
        eps=transfers[0].eps if transfers else None,
        norm="l2" if any(cell.norm == "l2" for cell in transfers) else "linf",
        attacks=list(dict.fromkeys(cell.attack for cell in transfers)),
        clean=wilson(record.correct(clean)),
        white_box=pd.DataFrame(
            [[c.attack, c.eps, *wilson(record.correct(c))] for c in white_box],
            columns=["attack", "eps", *ACCURACY],
        ),
        resistance=resistance,
        worst_case=worst,
        robust_worst_case=wilson(_all(robust)) if robust else None,
        most_dangerous=resistance.surrogate[0] if survived else None,
        propensity=propensity,
        propensities=propensities,
        missing=audit["missing"],
        masked=_masked(analysis, white_box, transfers),
        failed=_gate(audit, worst if robust else None, propensity),
    )


def _all(rights: list[Array]) -> Array:
    shortest = min(map(len, rights))
    return np.logical_and.reduce([right[:shortest] for right in rights])  # type: ignore[no-any-return]


def _propensities(
    analysis: Analysis,
    pairs: dict[tuple[str, str], list[Cell]],
    right: dict[tuple[str, str], Array],
) -> pd.DataFrame:
    """Every surrogate on the same panel, less the members of its own architecture."""
    assert analysis.record.audit is not None
    rates = defaultdict(list)
    for (surrogate, target), cells in pairs.items():
        cell = min(cells, key=lambda cell: len(cell.images))
        if target in analysis.record.audit["panel"] and analysis.enters_means(cell):
            before = analysis.right_on(analysis.clean[cell.model], cell.images)
            rates[surrogate].append(100 * (~right[surrogate, target][before]).mean())
    rows = [
        [name, analysis.models[name].training or "", len(own), pd.Series(own).mean()]
        for name, own in rates.items()
    ]
    frame = pd.DataFrame(rows, columns=["surrogate", "training", "targets", "success_rate"])
    return frame.sort_values("success_rate", ascending=False, kind="stable", ignore_index=True)


def _masked(analysis: Analysis, white_box: list[Cell], transfers: list[Cell]) -> bool:
    return any(
        analysis.accuracy(rival) < analysis.accuracy(own)
        for own in white_box
        for rival in transfers
        if (rival.model, rival.threat) == (own.model, own.threat)
    )


def _gate(audit: dict[str, Any], worst: Estimate | None, propensity: float | None) -> list[str]:
    least, most = audit["min_resistance"], audit["max_propensity"]
    failed = ["min-resistance"] * (least is not None and (worst is None or worst.value < least))
    return failed + ["max-propensity"] * (
        most is not None and (propensity is None or propensity > most)
    )
