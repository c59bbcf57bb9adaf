"""The audit: what a model resists, and what examples crafted on it do to others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from spillover.analysis.gates import Gate
from spillover.analysis.intervals import Estimate, around, paired, wilson
from spillover.analysis.matrices import Analysis
from spillover.analysis.panel import SOUND, Panel, Subject, in_all
from spillover.store.record import Array
from spillover.threat import Norm, Threat

ACCURACY = ["accuracy", "accuracy_low", "accuracy_high"]
DIFFERENCE = ["difference", "difference_low", "difference_high"]
CLEAN, WHITE_BOX, WORST_CASE, PROPENSITY = "clean", "white-box", "worst case", "propensity"


@dataclass(frozen=True, repr=False)
class AuditFigures:
    """Percentages. Each image counts under whichever attack does it the most harm."""

    model: str
    n: int
    eps: float | None
    norm: Norm
    attacks: list[str]
    clean: Estimate
    white_box: pd.DataFrame
    panel: pd.DataFrame
    """Each member's accuracy, clean and white-box at `robust_eps`, and what it counts as."""
    robust_eps: float | None
    resistance: pd.DataFrame
    """The model's accuracy under each surrogate."""
    worst_case: Estimate | None
    robust_worst_case: Estimate | None
    most_dangerous: str | None
    propensity: float | None
    """The mean success rate, on the panel, of examples crafted on the model."""
    propensity_interval: Estimate | None
    propensities: pd.DataFrame
    """Each member beside the model, on the targets that are related to neither."""
    comparison: pd.DataFrame
    """Each other audited model, and each defended one, beside the model."""
    missing: list[str]
    masked: bool
    gates: list[Gate]

    @property
    def threat(self) -> Threat | None:
        return None if self.eps is None else Threat(self.norm, self.eps)

    @property
    def robust_threat(self) -> Threat:
        return Threat("linf", self.robust_eps or 0)

    @property
    def robustness_ranking(self) -> pd.Series:
        """White-box accuracy at `robust_eps` of the model and the sound members, highest first."""
        at_budget = [Threat(self.norm, eps) == self.robust_threat for eps in self.white_box.eps]
        if not any(at_budget):
            return pd.Series(dtype=float)
        sound = self.panel[self.panel.counts_as.isin(SOUND)].set_index("member").white_box.dropna()
        own = {self.model: self.white_box.accuracy[at_budget].iloc[0]}
        return pd.Series(sound.to_dict() | own).sort_values(ascending=False, kind="stable")

    @property
    def passed(self) -> bool:
        """Whether every gate passes. With no gates, it is true."""
        return all(gate.passed for gate in self.gates)


def gained_no_robustness(trained: dict[str, Any]) -> bool:
    """Adversarial training that ended with next to nothing under PGD at its own budget."""
    accuracy = trained.get("best", {}).get("held_out_pgd_accuracy")
    return accuracy is not None and accuracy < min(5, 100 / trained["outputs"])


class _Audited:
    """One model's outcomes, image by image."""

    def __init__(self, panel: Panel, subject: Subject) -> None:
        self.panel, self.subject, self.name = panel, subject, subject[0]
        self.clean = panel.clean(subject)
        self.transfers = [cell for cell in panel.on[subject] if cell.role == "transfer"]
        self.survived = {
            surrogate: panel.right(c for c in self.transfers if c.surrogate == surrogate)
            for surrogate in dict.fromkeys(cell.surrogate for cell in self.transfers)
        }
        self.tables = {cell.threat: cell for cell in panel.white_box(subject) if cell.threat}
        self.white_box = {t: panel.within(subject, self.tables[t]) for t in sorted(self.tables)}

    @cached_property
    def worst_case(self) -> Array | None:
        """Every set that was scored on it enters, so long as a sound member made one of them."""
        if not self.survived.keys() & set(self.panel.sound):
            return None
        return self.panel.right(c for c in self.panel.on[self.subject] if c.role != "white-box")

    @cached_property
    def robust_worst_case(self) -> Array | None:
        standings = self.panel.standings
        robust = [kept for name, kept in self.survived.items() if standings.get(name) == "robust"]
        return in_all([self.clean, *robust]) if robust else None

    def successes(self, *rivals: str) -> list[Array]:
        """Its own and then each rival's, all on the same targets; or none, if it is masked."""
        surrogates, panel = (self.name, *rivals), self.panel
        targets = panel.targets_for(*surrogates)
        if self.subject[1] or not targets or any(map(panel.is_masked, surrogates)):
            return []
        return panel.successes(surrogates, targets)

    @cached_property
    def propensity(self) -> Estimate | None:
        if not (own := self.successes()):
            return None
        judged = min(self.panel.clean((t, "")).sum() for t in self.panel.targets_for(self.name))
        return around(min(100, 100 * float(own[0].mean())), int(judged))


def audit_figures(analysis: Analysis) -> AuditFigures | None:
    if (audit := analysis.record.audit) is None:
        return None
    panel, names = Panel(analysis, audit), [audit["model"], *audit.get("others", ())]
    model, *others = (
        _Audited(panel, subject)
        for name in names
        for subject in analysis.clean
        if subject[0] == name
    )
    threat = panel.threat or max(model.white_box, default=None)
    resistance = pd.DataFrame(
        [
            [s, analysis.models[s].training or "", *wilson(kept)]
            for s, kept in model.survived.items()
        ],
        columns=["surrogate", "training", *ACCURACY],
    ).sort_values("accuracy", kind="stable", ignore_index=True)
    comparison = pd.DataFrame(
        [row for other in others for row in _compared(model, other)],
        columns=["model", "defence", "measure", "eps", "n", "value", "audited", *DIFFERENCE],
    )
    return AuditFigures(
        model=model.name,
        n=len(model.clean),
        eps=threat.eps if threat else None,
        norm=threat.norm if threat else "linf",
        attacks=panel.attacks,
        clean=wilson(model.clean),
        white_box=pd.DataFrame(
            [[model.tables[t].attack, t.eps, *wilson(kept)] for t, kept in model.white_box.items()],
            columns=["attack", "eps", *ACCURACY],
        ),
        panel=panel.table(),
        robust_eps=audit.get("robust_eps"),
        resistance=resistance,
        worst_case=_estimate(model.worst_case),
        robust_worst_case=_estimate(model.robust_worst_case),
        most_dangerous=resistance.surrogate[0] if model.survived else None,
        propensity=model.propensity.value if model.propensity else None,
        propensity_interval=model.propensity,
        propensities=_propensities(model),
        comparison=comparison,
        missing=audit["missing"],
        masked=panel.is_masked(model.name),
        gates=[*_gates(model, audit), *_regression_gates(model, others, audit)],
    )


def _estimate(right: Array | None) -> Estimate | None:
    return None if right is None else wilson(right)


def _propensities(model: _Audited) -> pd.DataFrame:
    panel, rows = model.panel, []
    for name in dict.fromkeys([model.name, *panel.sound]):
        if both := model.successes(name):
            targets, training = (
                panel.targets_for(model.name, name),
                panel.analysis.models[name].training,
            )
            difference = (0, 0, 0) if name == model.name else paired(both[1], both[0])
            rates = [100 * each.mean() for each in reversed(both)]
            rows.append([name, training or "", len(targets), *rates, *difference])
    columns = ["surrogate", "training", "targets", "success_rate", "audited", *DIFFERENCE]
    frame = pd.DataFrame(rows, columns=columns)
    return frame.sort_values("difference", ascending=False, kind="stable", ignore_index=True)


def _pairs(model: _Audited, other: _Audited) -> Iterator[tuple[str, float | None, list[Array]]]:
    """Each measure and budget, with the outcomes of both models if both have them."""
    eps = model.panel.threat.eps if model.panel.threat else None
    yield CLEAN, None, [model.clean, other.clean]
    for threat in sorted(model.white_box.keys() & other.white_box.keys()):
        yield WHITE_BOX, threat.eps, [model.white_box[threat], other.white_box[threat]]
    worst = [each.worst_case for each in (model, other) if each.worst_case is not None]
    yield WORST_CASE, eps, worst if len(worst) == 2 else []
    yield PROPENSITY, eps, [] if other.subject[1] else model.successes(other.name)


def _compared(model: _Audited, other: _Audited) -> Iterator[list[Any]]:
    for measure, eps, both in _pairs(model, other):
        if both:
            count = min(map(len, both))
            values = [100 * each[:count].mean() for each in reversed(both)]
            yield [*other.subject, measure, eps, count, *values, *paired(*both)]


def _gates(model: _Audited, audit: dict[str, Any]) -> Iterator[Gate]:
    budget = audit.get("white_box_eps") or 0
    stated = [kept for threat, kept in model.white_box.items() if abs(threat.eps - budget) < 1e-5]
    norm: Norm = next((threat.norm for threat in model.white_box), "linf")
    accuracies = {
        "min_clean": (CLEAN, model.clean),
        "min_white_box": (f"{WHITE_BOX} at {Threat(norm, budget)}", stated[0] if stated else None),
        "min_resistance": (
            WORST_CASE,
            None if model.robust_worst_case is None else model.worst_case,
        ),
    }
    for name, (measure, right) in accuracies.items():
        if (least := audit.get(name)) is not None:
            yield Gate(
                name, measure, least, True, _estimate(right), 0 if right is None else len(right)
            )
    if (most := audit["max_propensity"]) is not None:
        yield Gate("max_propensity", PROPENSITY, most, False, model.propensity, len(model.clean))


def _regression_gates(
    model: _Audited, others: list[_Audited], audit: dict[str, Any]
) -> Iterator[Gate]:
    if (most := audit.get("max_regression")) is None:
        return
    for other in (other for other in others if not other.subject[1]):
        for measure, eps, both in _pairs(model, other):
            is_least = measure != PROPENSITY
            both = [] if measure == WORST_CASE and model.robust_worst_case is None else both
            if measure == WHITE_BOX:
                measure += f" at {Threat(next(iter(model.white_box)).norm, eps or 0)}"
            yield Gate(
                "max_regression", measure, -most if is_least else most, is_least,
                paired(*both) if both else None, min(map(len, both), default=0), other.name,
            )  # fmt: skip
