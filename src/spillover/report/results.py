"""A finished run, for Python and notebooks."""

import html
import os
from pathlib import Path
from typing import Any

import pandas as pd

from spillover.analysis import frames
from spillover.analysis.intervals import Estimate, Measure
from spillover.analysis.summary import Summary
from spillover.errors import SpilloverError
from spillover.report import wording
from spillover.report.scorecard import Scorecard, scorecard_of
from spillover.report.tables import all_tables, white_box_by_name
from spillover.store.record import PREDICTIONS, read_record
from spillover.store.run_folder import RunFolder
from spillover.threat import parse_number


class Results:
    """Opens a run folder. No model is loaded."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.summary = Summary(read_record(RunFolder(self.folder)))

    @property
    def finding(self) -> str:
        return " ".join(wording.finding(self.summary))

    @property
    def table(self) -> pd.DataFrame:
        """The rows of results.csv."""
        return self.summary.results

    @property
    def predictions(self) -> pd.DataFrame:
        return pd.read_parquet(self.folder / PREDICTIONS)

    @property
    def means(self) -> pd.DataFrame:
        return self.summary.means

    @property
    def white_box(self) -> pd.DataFrame:
        return white_box_by_name(self.summary)

    @property
    def claims(self) -> pd.DataFrame:
        return wording.claims_in_words(self.summary)

    @property
    def regimes(self) -> pd.DataFrame:
        return self.summary.regimes

    @property
    def similarities(self) -> pd.DataFrame:
        return self.summary.similarities

    @property
    def scorecard(self) -> Scorecard | None:
        return scorecard_of(self.summary)

    def matrix(
        self,
        attack: str | None = None,
        eps: float | str | None = None,
        norm: str | None = None,
        defence: str | None = None,
    ) -> pd.DataFrame:
        """Target accuracy, with targets down and controls and surrogates across."""
        for matrix in self.summary.matrices:
            own_attack, own_eps, own_norm, own_defence = matrix.place
            at_budget = eps is None or abs(parse_number(eps) - (own_eps or 0)) < 1e-5
            asked = (attack, own_attack), (norm, own_norm), (defence, own_defence)
            if at_budget and all(wanted in (None, own) for wanted, own in asked):
                return frames.matrix_table(self.summary, matrix)
        held = ", ".join(map(wording.title_of, self.summary.matrices)) or "none"
        raise SpilloverError(f"{self.folder} has no such transfer matrix. It has: {held}.")

    def mean(self, rows: Any) -> Estimate:
        """Mean accuracy over the rows of `table` that a boolean mask picks, with its interval.

        As in the report, white-box rows and pairs that share weights or an architecture stay out
        of a mean over transfers.
        """
        return self._measure(rows).estimate()

    def difference(self, first: Any, second: Any) -> Estimate:
        """The first rows' mean accuracy less the second's, by a paired bootstrap over images."""
        return (self._measure(first) - self._measure(second)).estimate()

    def _measure(self, rows: Any) -> Measure:
        cells = [self.summary.record.cells[row] for row in self.table[rows].index]
        if not cells:
            raise SpilloverError("The mask picks no row of the table.")
        if len({cell.norm for cell in cells} - {""}) > 1:
            raise SpilloverError("The mask picks rows of several norms, which are never pooled.")
        for belongs in (lambda cell: cell.role == "transfer", self.summary.enters_means):
            if any(map(belongs, cells)):
                cells = [cell for cell in cells if belongs(cell) or not cell.surrogate]
        return self.summary.measure(cells)

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r}): {self.finding}"

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(self.finding)}</p>"]
        for table in all_tables(self.summary):
            if table.in_terminal:
                parts += [f"<h4>{html.escape(table.title)}</h4>", table.shown.to_html(index=False)]
        return "".join(parts)
