"""An audit's figures, for Python and notebooks."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from spillover.analysis.audit import ACCURACY, AuditFigures
from spillover.analysis.intervals import Estimate
from spillover.analysis.summary import Summary
from spillover.report import audit_words as words
from spillover.report.audit_charts import exposure
from spillover.report.audit_words import NOT_MEASURED
from spillover.report.outline import Block, Outline
from spillover.report.table import Table
from spillover.threat import Threat

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Scorecard(AuditFigures):
    """What a model resists, and what it lets others attack, in percent.

    `clean`, `worst_case` and `propensity_interval` have a `value`, a `low` and a `high`, or are
    None if they were not measured. `white_box`, `resistance`, `propensities`, `panel` and
    `comparison` are DataFrames.

    >>> card = spillover.Results("runs/audit").scorecard
    >>> card.passed, card.clean.low, card.white_box.accuracy.min()
    """

    @property
    def warnings(self) -> list[str]:
        """Why a figure is missing, or may flatter the model."""
        return words.unsound_members(self) + words.limits(self)

    @property
    def failures(self) -> list[str]:
        """A sentence for each gate that fails."""
        return [str(words.verdict_of(gate)) for gate in self.gates if not gate.passed]

    def figure(self) -> "Figure":
        """The model's accuracy: clean, and attacked without and with its weights.

        >>> card.figure().savefig("audit.pdf")
        """
        return exposure(self).figure()

    def to_json(self) -> str:
        """All the fields, as `spillover audit --json` prints them."""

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
        """The main figures as text, one in each row."""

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

    def _outline(self) -> Outline:
        points = [
            *map(words.verdict_of, self.gates),
            *words.statements(self),
            *words.cautions(self),
        ]
        return Outline("", words.answer(self, self.model), [Block(points=points)])

    def __repr__(self) -> str:
        return f"{self._outline().to_text()}\n\n{self.summary().to_string(index=False)}"

    def _repr_html_(self) -> str:
        shown = self.summary()
        return self._outline().to_notebook([Table("", "", "Scorecard", words.KEY, shown, shown)])


def scorecard_of(summary: Summary) -> Scorecard | None:
    return Scorecard(**vars(summary.audit)) if summary.audit else None
