"""A finished run, for Python and notebooks."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from spillover.analysis import frames
from spillover.analysis.intervals import Estimate, Measure
from spillover.analysis.leaderboard import boards
from spillover.analysis.matrices import Measured, usual_measure
from spillover.analysis.summary import Summary
from spillover.errors import SpilloverError, nearest
from spillover.report.contents import all_plots
from spillover.report.labels import title_of
from spillover.report.layouts import outline_of
from spillover.report.leaderboard import with_targets
from spillover.report.outline import Outline
from spillover.report.plot import Plot
from spillover.report.scorecard import Scorecard, scorecard_of
from spillover.report.table import Table
from spillover.report.tables import all_tables, white_box_by_name
from spillover.report.wording import claims_in_words
from spillover.store.record import PREDICTIONS, Cell, read_record
from spillover.store.run_folder import RunFolder
from spillover.threat import Norm, Threat, parse_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_COLUMNS = 18
MOST_ROWS = 80


class Results:
    """A run folder, opened without loading a model. Rates and accuracies are in percent.

    >>> results = spillover.Results("runs/attacks")
    >>> results.finding
    >>> results.table.head()
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.summary = Summary(read_record(RunFolder(self.folder)))

    @cached_property
    def outline(self) -> Outline:
        """What the report says before anything is unfolded."""
        return outline_of(self.summary)

    @property
    def finding(self) -> str:
        """The report's answer, and its remarks on it."""
        return " ".join(map(str, self.outline.points))

    @property
    def table(self) -> pd.DataFrame:
        """The rows of results.csv: one for each surrogate, target, defence, attack and budget."""
        return self.summary.results

    @property
    def predictions(self) -> pd.DataFrame:
        """The label and the prediction of each image, for each row of `table`."""
        return pd.read_parquet(self.folder / PREDICTIONS)

    @property
    def means(self) -> pd.DataFrame:
        """Means over unrelated pairs, `by` overall, training, kind, family and capacity."""
        return self.summary.means

    @property
    def white_box(self) -> pd.DataFrame:
        """Each model's accuracy, clean and under attacks crafted on itself."""
        return white_box_by_name(self.summary)

    @property
    def claims(self) -> pd.DataFrame:
        """A verdict on each of the paper's claims, with its effect and interval."""
        return claims_in_words(self.summary)

    @property
    def regimes(self) -> pd.DataFrame:
        """Ways of training one architecture side by side, pooled over seeds."""
        return self.summary.regimes

    @property
    def similarities(self) -> pd.DataFrame:
        """For each pair of explained models, the mean cosine of attributions and of gradients."""
        return self.summary.similarities

    @property
    def scorecard(self) -> Scorecard | None:
        """An audit's figures and gates. Other runs have none."""
        return scorecard_of(self.summary)

    def leaderboard(
        self, eps: float | str | None = None, norm: Norm | None = None, surrogate: str | None = None
    ) -> pd.DataFrame:
        """A row for each attack, strongest first, then a column for each target and defence.

        Each budget has rows of its own, and so do targeted attacks, whose `success_rate` is their
        targeted success. Figures are means over the surrogates, unless one is named.

        >>> results.leaderboard(eps="8/255")[["attack", "success_rate", "passes"]]
        """
        found = [b for b in boards(self.summary, surrogate) if _is_at(b.threat, eps, norm)]
        if not found:
            raise SpilloverError(
                f"{self.folder} has no such leaderboard, which needs transfers and their clean "
                f"images. Its matrices are: {self._matrices}."
            )
        return pd.concat(map(with_targets, found), ignore_index=True)

    def matrix(
        self,
        attack: str | None = None,
        eps: float | str | None = None,
        norm: Norm | None = None,
        defence: str | None = None,
        measure: Measured | None = None,
    ) -> pd.DataFrame:
        """One attack's results, with targets down, and the controls and surrogates across.

        The arguments must leave only one matrix; without a `defence`, it is an undefended one if
        there is any. `measure` is as in `mean`.

        >>> results.matrix("pgd", eps="8/255", measure="success_rate")
        """
        found = [
            matrix
            for matrix in self.summary.matrices
            if attack in (None, matrix.attack) and defence in (None, matrix.defence)
            if _is_at(matrix.threat, eps, norm)
        ]
        found = [matrix for matrix in found if not matrix.defence] or found
        if not found:
            raise SpilloverError(
                f"{self.folder} has no such transfer matrix. It has: {self._matrices}."
            )
        if len(found) > 1:
            raise SpilloverError(
                f"{len(found)} matrices fit: {', '.join(map(title_of, found))}. Choose one with "
                "attack=, eps=, norm= or defence=."
            )
        return frames.matrix_table(self.summary, found[0], _checked(measure))

    @property
    def _matrices(self) -> str:
        return ", ".join(map(title_of, self.summary.matrices)) or "none"

    def mean(self, rows: ArrayLike, measure: Measured | None = None) -> Estimate:
        """The mean over the rows of `table` that a boolean mask picks, with its 95% interval.

        `measure` is "accuracy", "success_rate" or "targeted_success". By default it is the last for
        targeted attacks, and otherwise the first. As in the report, white-box rows and pairs that
        share weights or an architecture stay out of a mean over transfers.

        >>> results.mean(results.table.attack == "pgd", "success_rate")
        """
        return self._measures(measure, rows)[0].rate()

    def difference(
        self, first: ArrayLike, second: ArrayLike, measure: Measured | None = None
    ) -> Estimate:
        """The first rows' `mean` less the second's, by a paired bootstrap over images.

        >>> attack = results.table.attack
        >>> results.difference(attack == "mi-fgsm", attack == "pgd", "success_rate")
        """
        minuend, subtrahend = self._measures(measure, first, second)
        return (minuend - subtrahend).estimate()

    def _measures(self, measure: Measured | None, *masks: ArrayLike) -> list[Measure]:
        summary, groups = self.summary, [self._picked(mask) for mask in masks]
        cells = [cell for group in groups for cell in group]
        usual = {usual_measure(cell) for cell in cells}
        measure = _checked(measure) or (usual.pop() if len(usual) == 1 else None)
        if measure is None:
            raise SpilloverError(
                "Only some of these rows are targeted. Say which measure= you mean."
            )
        if any(np.isnan(summary.percent(cell, measure)) for cell in cells):
            raise SpilloverError(f"Some of these rows have no {measure}.")
        return [summary.measure(group, measure) for group in groups]

    def _picked(self, mask: ArrayLike) -> list[Cell]:
        cells = [self.summary.record.cells[row] for row in self.table[mask].index]
        if not cells:
            raise SpilloverError("The mask picks no row of the table.")
        if len({cell.norm for cell in cells} - {""}) > 1:
            raise SpilloverError("The mask picks rows of several norms, which are never pooled.")
        for belongs in (lambda cell: cell.role == "transfer", self.summary.enters_means):
            if any(map(belongs, cells)):
                cells = [cell for cell in cells if belongs(cell) or not cell.surrogate]
        return cells

    @cached_property
    def _plots(self) -> dict[str, Plot]:
        return {plot.name: plot for plot in all_plots(self.summary)}

    @cached_property
    def _tables(self) -> dict[str, Table]:
        return {table.name: table for table in all_tables(self.summary)}

    @property
    def figure_names(self) -> list[str]:
        """What `figure` takes: the names of the files in figures/."""
        return list(self._plots)

    @property
    def table_names(self) -> list[str]:
        """What `frame` takes: the names of the files in tables/."""
        return list(self._tables)

    def figure(self, name: str | None = None) -> "Figure":
        """A figure of the report, drawn anew for you to change. By default, the page's first.

        >>> results.figure("cost-8").savefig("cost.svg")
        """
        leading = [n for block in self.outline.blocks for n in block.figures if n in self._plots]
        return _named("figure", self._plots, name or [*leading, *self._plots, ""][0]).figure()

    def frame(self, name: str) -> pd.DataFrame:
        """A table of the report, with full names and unrounded numbers.

        >>> results.frame("means-overall")
        """
        return _named("table", self._tables, name).numbers.copy()

    @property
    def main_tables(self) -> list[Table]:
        """Those that are printed and displayed: the ones that answer the question, and fit."""
        return [
            table
            for table in self._tables.values()
            for rows, columns in [table.shown.shape]
            if table.in_terminal
            if table.section == "Leaderboard" or (rows <= MOST_ROWS and columns <= MOST_COLUMNS)
        ]

    def __repr__(self) -> str:
        parts = [f"Results({str(self.folder)!r}): {self.outline.to_text()}"]
        parts += [
            f"{t.title}\n{t.shown.to_string(index=False)}\n{t.caption}" for t in self.main_tables
        ]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return self.outline.to_notebook(self.main_tables)


def _is_at(threat: Threat | None, eps: float | str | None, norm: Norm | None) -> bool:
    at_budget = eps is None or abs(parse_number(eps) - (threat.eps if threat else 0)) < 1e-5
    return at_budget and norm in (None, threat and threat.norm)


def _checked(measure: Measured | None) -> Measured | None:
    return measure and _named("measure", {each: each for each in get_args(Measured)}, measure)


def _named[T](kind: str, known: Mapping[str, T], name: str) -> T:
    if name not in known:
        choices = ", ".join(known) or "none"
        raise SpilloverError(
            f"There is no {kind} '{name}'.{nearest(name, known)} There are: {choices}."
        )
    return known[name]
