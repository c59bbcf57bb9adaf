"""An audit's figures, with their warnings and failed gates in words."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from spillover.analysis.audit import ACCURACY, AuditFigures
from spillover.analysis.intervals import Estimate
from spillover.analysis.summary import Summary
from spillover.threat import Threat

NO_ROBUST_SURROGATE = (
    "Resistance to robust surrogates is not measured: the panel has no robust model, and those are "
    'the strongest surrogates. Add one with --panel (a card says training = "AT"), or pass '
    "--train-panel."
)


@dataclass(frozen=True)
class Scorecard(AuditFigures):
    @property
    def warnings(self) -> list[str]:
        found = [NO_ROBUST_SURROGATE] * (self.robust_worst_case is None)
        if self.masked:
            found.append("Gradient masking is likely: a transferred attack beat the white-box one.")
        if self.missing:
            found.append(f"Missing from the panel (no download): {', '.join(self.missing)}.")
        return found

    @property
    def failures(self) -> list[str]:
        return [f"{gate} fails." for gate in self.failed]

    def to_json(self) -> str:
        def plain(value: Any) -> Any:
            if isinstance(value, pd.DataFrame):
                return json.loads(value.to_json(orient="records"))
            return dict(zip(ACCURACY, value, strict=True)) if isinstance(value, Estimate) else value

        names = [*vars(self), "warnings", "failures", "passed"]
        return json.dumps({name: plain(getattr(self, name)) for name in names}, indent=1)

    def summary(self) -> pd.DataFrame:
        def shown(estimate: Estimate | None) -> str:
            return estimate.show() if estimate else "not measured"

        rows = {"clean accuracy": shown(self.clean)}
        for row in self.white_box.itertuples():
            estimate = Estimate(row.accuracy, row.accuracy_low, row.accuracy_high)
            rows[f"white-box {row.attack} at {Threat(self.norm, row.eps)}"] = shown(estimate)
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


def scorecard_of(summary: Summary) -> Scorecard | None:
    return Scorecard(**vars(summary.audit)) if summary.audit else None


def audit_sentences(card: Scorecard) -> list[str]:
    sentences = [f"{card.model} got {card.clean.value:.1f}% of {card.n:,} clean images right."]
    if card.worst_case and card.threat:
        sentences.append(
            f"An attacker with the panel's models and a budget of {card.threat} brings "
            f"that to {card.worst_case.value:.1f}%. The most dangerous surrogate is "
            f"{card.most_dangerous}, which alone leaves {card.resistance.accuracy[0]:.1f}%."
        )
    if card.propensity is not None:
        rank = card.propensities.surrogate.tolist().index(card.model) + 1
        sentences.append(
            f"Examples crafted on it break {card.propensity:.1f}% of what the panel got right, "
            f"which ranks it {rank} of {len(card.propensities)} as a surrogate."
        )
    return sentences + card.warnings + card.failures
