"""An audit's figures, with their warnings and gates in words."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from spillover.analysis.audit import ACCURACY, AuditFigures
from spillover.analysis.gates import Gate
from spillover.analysis.intervals import Estimate
from spillover.analysis.summary import Summary
from spillover.threat import Threat

NOT_MEASURED = "not measured"
NO_PANEL = (
    "Resistance and propensity are not measured: there is no sound panel. One comes with Spillover "
    "for ImageNet's classes and for CIFAR-10's. For others, give --panel or pass --train-panel."
)
NO_ROBUST_SURROGATE = (
    "Resistance to robust surrogates is not measured: no member of the panel was found to be "
    "robust, and those are the strongest surrogates. Add one with --panel, or pass --train-panel."
)
MASKED = (
    "Gradient masking: examples that follow this model's own gradient understate what its weights "
    "give an attacker, so its propensity is not measured. The white-box figures go round the mask."
)
UNSOUND = {
    "near chance": "it is not far better than chance on these images",
    "too weak": "it is far less accurate than the audited model",
    "masked": "its gradient is masked, so its own examples are weak",
}


def verdict_of(gate: Gate) -> str:
    """Such as: min-clean fails: clean is 81.0 [78.5, 83.3], and must be at least 80."""
    what = f"{gate.measure}, less that of {gate.against}," if gate.against else gate.measure
    words = f"{gate.name.replace('_', '-')} {'passes' if gate.passed else 'fails'}: {what} is "
    if gate.estimate is None:
        return f"{words}{NOT_MEASURED}."
    words += f"{gate.estimate.show()}, and must be at {'least' if gate.is_least else 'most'} "
    words += f"{gate.threshold + 0:g}."
    if gate.images_needed:
        return f"{words} It is close: about {gate.images_needed:,} images would settle it."
    return words + " That is too close to call." * gate.is_close


@dataclass(frozen=True)
class Scorecard(AuditFigures):
    @property
    def warnings(self) -> list[str]:
        found = [
            f"{row.member} does not count in the panel: {UNSOUND[row.counts_as]}."
            for row in self.panel.itertuples()
            if row.counts_as in UNSOUND
        ]
        if self.robust_worst_case is None:
            found.append(NO_ROBUST_SURROGATE if self.worst_case else NO_PANEL)
        if self.missing:
            found.append(f"Missing from the panel (no download): {', '.join(self.missing)}.")
        return found + [MASKED] * self.masked

    @property
    def failures(self) -> list[str]:
        return [verdict_of(gate) for gate in self.gates if not gate.passed]

    def to_json(self) -> str:
        def plain(value: Any, names: Any = ACCURACY) -> Any:
            if isinstance(value, pd.DataFrame):
                return json.loads(value.to_json(orient="records"))
            return dict(zip(names, value, strict=True)) if isinstance(value, Estimate) else value

        names = [*vars(self), "warnings", "failures", "passed"]
        content = {name: plain(getattr(self, name)) for name in names}
        content["propensity_interval"] = plain(self.propensity_interval, Estimate._fields)
        content["gates"] = [
            asdict(gate)
            | {"estimate": plain(gate.estimate, Estimate._fields)}
            | {"passed": gate.passed, "images_needed": gate.images_needed}
            for gate in self.gates
        ]
        return json.dumps(content, indent=1)

    def summary(self) -> pd.DataFrame:
        def shown(estimate: Estimate | None) -> str:
            return estimate.show() if estimate else NOT_MEASURED

        rows = {"clean accuracy": shown(self.clean)}
        for row in self.white_box.itertuples():
            estimate = Estimate(row.accuracy, row.accuracy_low, row.accuracy_high)
            rows[f"white-box {row.attack} at {Threat(self.norm, row.eps)}"] = shown(estimate)
        if self.white_box.empty:
            rows["white-box robustness"] = shown(None)
        rows |= {
            "resistance: worst case over the panel": shown(self.worst_case),
            "resistance to robust surrogates": shown(self.robust_worst_case),
            "most dangerous surrogate": self.most_dangerous or NOT_MEASURED,
            "propensity: mean success rate": shown(self.propensity_interval),
        }
        return pd.DataFrame({"measure": list(rows), "percent [95% interval]": list(rows.values())})

    def _repr_html_(self) -> str:
        remarks = pd.DataFrame({"remarks": [*self.warnings, *map(verdict_of, self.gates)]})
        frames = (self.summary(), self.comparison, self.resistance, self.propensities, remarks)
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
    if len(lines := card.white_box):
        ends = lines.iloc[sorted({0, len(lines) - 1})].itertuples()
        left = " and ".join(f"{e.accuracy:.1f}% at {Threat(card.norm, e.eps)}" for e in ends)
        sentences.append(f"An attacker with the model itself leaves {left}.")
    if card.propensity is not None:
        sentences.append(
            f"Examples crafted on it break {card.propensity:.1f}% of what the panel got right."
        )
    if len(card.propensities) > 1:
        sentences.append(
            f"On the same targets, {(card.propensities.difference > 0).sum()} of "
            f"{len(card.propensities) - 1} members are stronger surrogates than it is."
        )
    return [*sentences, *card.warnings, *map(verdict_of, card.gates)]
