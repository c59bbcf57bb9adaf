"""A finished run, for Python and notebooks."""

import html
import os
from pathlib import Path
from typing import Any

import pandas as pd

from spillover.analysis import tables
from spillover.analysis.intervals import Estimate, Measure
from spillover.analysis.scorecard import Scorecard
from spillover.analysis.summary import Summary
from spillover.budgets import parse_budget
from spillover.errors import SpilloverError
from spillover.report.tables import all_tables
from spillover.store.record import PREDICTIONS, read_record
from spillover.store.run_folder import RunFolder


class Results:
    """Opens a run folder. No model is loaded."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.summary = Summary(read_record(RunFolder(self.folder)))

    @property
    def finding(self) -> str:
        return " ".join(self.summary.finding)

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
        return tables.white_box_table(self.summary)

    @property
    def claims(self) -> pd.DataFrame:
        return self.summary.claims

    @property
    def regimes(self) -> pd.DataFrame:
        return self.summary.regimes

    @property
    def similarities(self) -> pd.DataFrame:
        return self.summary.similarities

    @property
    def scorecard(self) -> Scorecard | None:
        return self.summary.scorecard

    def matrix(self, attack: str | None = None, eps: float | str | None = None) -> pd.DataFrame:
        """Target accuracy, with targets down and controls and surrogates across."""
        for matrix in self.summary.matrices:
            at_budget = eps is None or abs(parse_budget(eps) - (matrix.eps or 0)) < 1e-5
            if attack in (None, matrix.attack) and at_budget:
                return tables.matrix_table(self.summary, matrix)
        held = ", ".join(matrix.title for matrix in self.summary.matrices) or "none"
        raise SpilloverError(f"{self.folder} has no such transfer matrix. It has: {held}.")

    def mean(self, rows: Any) -> Estimate:
        """Mean accuracy over the rows of `table` that a boolean mask picks, with its interval."""
        return self._measure(rows).estimate()

    def difference(self, first: Any, second: Any) -> Estimate:
        """The first rows' mean accuracy less the second's, by a paired bootstrap over images."""
        return (self._measure(first) - self._measure(second)).estimate()

    def _measure(self, rows: Any) -> Measure:
        cells = [self.summary.record.cells[row] for row in self.table[rows].index]
        if not cells:
            raise SpilloverError("The mask picks no row of the table.")
        return self.summary.measure(cells)

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r}): {self.finding}"

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(self.finding)}</p>"]
        for table in all_tables(self.summary):
            if table.in_terminal:
                parts += [f"<h4>{html.escape(table.title)}</h4>", table.shown.to_html(index=False)]
        return "".join(parts)
