"""All of a record's analysis, each part computed once."""

from functools import cached_property

import pandas as pd

from spillover.analysis import claims, frames, mechanism
from spillover.analysis.audit import AuditFigures, audit_figures
from spillover.analysis.leaderboard import Board, boards
from spillover.analysis.matrices import Analysis
from spillover.analysis.regimes import regime_table


class Summary(Analysis):
    @cached_property
    def results(self) -> pd.DataFrame:
        return frames.results(self)

    @cached_property
    def means(self) -> pd.DataFrame:
        return frames.transfer_means(self)

    @cached_property
    def boards(self) -> list[Board]:
        """Those that compare something: several attacks, or several seeds. An audit has none."""
        found = [] if self.record.audit or len(self.matrices) < 2 else boards(self)
        return [board for board in found if sum(len(entry.seeds) for entry in board.entries) > 1]

    @cached_property
    def claims(self) -> pd.DataFrame:
        return claims.verdicts(self)

    @cached_property
    def regimes(self) -> pd.DataFrame:
        return regime_table(self)

    @property
    def pools_twins(self) -> bool:
        """Whether an architecture has several kinds of AT model, which claims take as one twin."""
        robust = self.regimes[self.regimes.training_eps > 0]
        return bool((robust.groupby("arch").regime.nunique() > 1).any())

    @cached_property
    def similarities(self) -> pd.DataFrame:
        return mechanism.similarity_table(self)

    @cached_property
    def similarity_and_transfer(self) -> pd.DataFrame:
        return mechanism.similarity_and_transfer(self)

    @cached_property
    def correlations(self) -> pd.DataFrame:
        return mechanism.rank_correlations(self.similarity_and_transfer)

    @cached_property
    def audit(self) -> AuditFigures | None:
        return audit_figures(self)
