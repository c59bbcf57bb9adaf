"""The audit: what one model resists, and what examples crafted on it do to others."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spillover.analysis.intervals import Estimate, wilson
from spillover.analysis.matrices import Analysis
from spillover.budgets import show_budget
from spillover.store.record import Array, Cell

ACCURACY = ["accuracy", "accuracy_low", "accuracy_high"]
NO_ROBUST_SURROGATE = (
    "Resistance to robust surrogates is not measured: the panel has no robust model, and those are "
    'the strongest surrogates. Add one with --panel (a card says training = "AT"), or pass '
    "--train-panel."
)


@dataclass(frozen=True)
class Scorecard:
    """Percentages. Each image counts under whichever transfer attack does it the most harm."""

    model: str
    n: int
    eps: float | None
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
    warnings: list[str]
    failures: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> str:
        def plain(value: Any) -> Any:
            if isinstance(value, pd.DataFrame):
                return json.loads(value.to_json(orient="records"))
            return dict(zip(ACCURACY, value, strict=True)) if isinstance(value, Estimate) else value

        content = {name: plain(value) for name, value in vars(self).items()}
        return json.dumps(content | {"passed": self.passed}, indent=1)

    def summary(self) -> pd.DataFrame:
        def shown(estimate: Estimate | None) -> str:
            return estimate.show() if estimate else "not measured"

        rows = {"clean accuracy": shown(self.clean)}
        for row in self.white_box.itertuples():
            estimate = Estimate(row.accuracy, row.accuracy_low, row.accuracy_high)
            rows[f"white-box {row.attack} at {show_budget(row.eps)}"] = shown(estimate)
        if self.white_box.empty:
            rows["white-box robustness"] = shown(None)
        rows |= {
            "resistance: worst case over the panel": shown(self.worst_case),
            "resistance to robust surrogates": shown(self.robust_worst_case),
            "most dangerous surrogate": self.most_dangerous or shown(None),
            "propensity: mean success rate": shown(None)
            if self.propensity is None
            else f"{self.propensity:.1f}",
        }
        return pd.DataFrame({"measure": list(rows), "percent [95% interval]": list(rows.values())})

    def _repr_html_(self) -> str:
        remarks = pd.DataFrame({"remarks": self.warnings + self.failures})
        frames = (self.summary(), self.resistance, self.propensities, remarks)
        return "".join(frame.round(1).to_html(index=False) for frame in frames if len(frame))


def gained_no_robustness(trained: dict[str, Any]) -> bool:
    """Adversarial training that ended with next to nothing under PGD at its own budget."""
    accuracy = trained.get("best", {}).get("held_out_pgd_accuracy")
    return accuracy is not None and accuracy < min(5, 100 / trained["outputs"])


def scorecard(analysis: Analysis) -> Scorecard | None:
    audit, record = analysis.record.audit, analysis.record
    if audit is None:
        return None
    model, clean = audit["model"], analysis.clean[audit["model"]]
    pairs: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in (cell for cell in record.cells if cell.role == "transfer"):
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
        if c.target == model and analysis.base_attack(c.attack) == "pgd"
    ]
    transfers = [cell for cells in pairs.values() for cell in cells]
    worst = wilson(_all(list(survived.values()))) if survived else None
    propensity = float(own.iloc[0]) if len(own) else None
    warnings = _masking(analysis, white_box, transfers) + [NO_ROBUST_SURROGATE] * (not robust)
    if failed:
        warnings.append(
            f"Not counted as robust, since training gave them no robustness: {', '.join(failed)}."
        )
    if audit["missing"]:
        warnings.append(f"Missing from the panel (no download): {', '.join(audit['missing'])}.")
    return Scorecard(
        model=model,
        n=len(clean.images),
        eps=transfers[0].eps if transfers else None,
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
        warnings=warnings,
        failures=_gate(audit, worst if robust else None, propensity),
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
        if target in analysis.record.audit["panel"] and not analysis.same_arch(cell):
            rates[surrogate].append(analysis.success_rate(cell, right[surrogate, target]))
    rows = [
        [name, analysis.models[name].training or "", len(own), pd.Series(own).mean()]
        for name, own in rates.items()
    ]
    frame = pd.DataFrame(rows, columns=["surrogate", "training", "targets", "success_rate"])
    return frame.sort_values("success_rate", ascending=False, kind="stable", ignore_index=True)


def _masking(analysis: Analysis, white_box: list[Cell], transfers: list[Cell]) -> list[str]:
    for own in white_box:
        rivals = [c for c in transfers if (c.target, c.eps) == (own.target, own.eps)]
        best = min(rivals, key=analysis.accuracy, default=None)
        if best is not None and analysis.accuracy(best) < analysis.accuracy(own):
            return [
                f"Gradient masking is likely: {best.attack} from {best.surrogate} leaves "
                f"{analysis.accuracy(best):.1f}%, less than white-box {own.attack} does at the "
                f"same budget ({analysis.accuracy(own):.1f}%). The white-box figures may overstate "
                "robustness."
            ]
    return []


def _gate(audit: dict[str, Any], worst: Estimate | None, propensity: float | None) -> list[str]:
    failures = []
    if (least := audit["min_resistance"]) is not None:
        if worst is None:
            failures.append(
                "min-resistance fails: resistance to robust surrogates is not measured."
            )
        elif worst.value < least:
            failures.append(f"min-resistance fails: {worst.value:.1f}% is below {least:g}%.")
    if (most := audit["max_propensity"]) is not None:
        if propensity is None:
            failures.append("max-propensity fails: propensity is not measured.")
        elif propensity > most:
            failures.append(f"max-propensity fails: {propensity:.1f}% is above {most:g}%.")
    return failures
