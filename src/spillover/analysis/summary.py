"""All of a record's analysis, each part computed once, and the finding in plain words."""

from functools import cached_property

import numpy as np
import pandas as pd

from spillover.analysis import claims, mechanism, tables
from spillover.analysis.matrices import Analysis, Matrix
from spillover.analysis.regimes import regime_table
from spillover.analysis.scorecard import Scorecard, scorecard
from spillover.budgets import show_budget

MOST_NAMED = 3


class Summary(Analysis):
    @cached_property
    def results(self) -> pd.DataFrame:
        return tables.results(self)

    @cached_property
    def means(self) -> pd.DataFrame:
        return tables.transfer_means(self)

    @cached_property
    def claims(self) -> pd.DataFrame:
        return claims.verdicts(self)

    @cached_property
    def regimes(self) -> pd.DataFrame:
        return regime_table(self)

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
    def scorecard(self) -> Scorecard | None:
        return scorecard(self)

    @cached_property
    def finding(self) -> list[str]:
        if self.scorecard:
            return _audit_sentences(self.scorecard)
        sentences = self._twin_sentences()
        if self.matrices:
            sentences += self._transfer_sentences(self.matrices[0])
        else:
            sentences += self._white_box_sentences()
        return sentences + self._mechanism_sentences()

    def _twin_sentences(self) -> list[str]:
        sentences = []
        for row, targets in zip(self.claims.head(2).itertuples(), ("AT", "ST"), strict=True):
            if row.verdict != claims.NOT_TESTABLE:
                sentences.append(
                    f"On {targets} targets, adversarially trained (AT) surrogates left "
                    f"{abs(row.effect):.1f} points {'less' if row.effect >= 0 else 'more'} "
                    "accuracy than their standard (ST) twins, and were stronger in "
                    f"{row.units_agree} of {row.units} architectures ({row.pairs_agree} of "
                    f"{row.pairs} pairs). The paper's claim is {row.verdict}."
                )
        return sentences

    def _transfer_sentences(self, matrix: Matrix) -> list[str]:
        cells = matrix.pairs or [cell for cell in matrix.cells if cell.role == "transfer"]
        clean, noise = (
            np.mean([self.control_accuracy(c, role) for c in cells]) for role in ("clean", "noise")
        )
        whose = (
            f"{cells[0].target}'s" if len({c.target for c in cells}) == 1 else "the targets' mean"
        )
        sentences = [
            f"Transferred examples ({matrix.title}) took {whose} accuracy"
            + ("" if np.isnan(clean) else f" from {clean:.1f}%")
            + f" to {self.measure(cells).value:.1f}%"
            + ("." if np.isnan(noise) else f"; random noise of that budget left {noise:.1f}%.")
        ]
        left = pd.Series({(c.surrogate, c.target): self.accuracy(c) for c in cells})
        # Surrogates may face different targets, so each is compared with the others on its own.
        lead = (left.groupby(level=1).transform("mean") - left).groupby(level=0).mean()
        if lead.max() > 0:
            sentences.append(
                f"The strongest surrogate was {lead.idxmax()}: it left {lead.max():.1f} points "
                "less than the mean surrogate did on the same targets."
            )
        return sentences

    def _white_box_sentences(self) -> list[str]:
        if not self.white_box:
            return []
        budget = max(cell.eps or 0 for cell in self.white_box)
        cells = sorted((c for c in self.white_box if (c.eps or 0) == budget), key=self.accuracy)
        worst = {cell.target: cell for cell in reversed(cells)}
        ranked = sorted(worst.values(), key=self.accuracy, reverse=True)
        return [
            f"{cell.target} kept {self.accuracy(cell):.1f}% accuracy under white-box {cell.attack}"
            + (f" at {show_budget(budget)}" if cell.eps is not None else "")
            + (
                "."
                if np.isnan(clean := self.control_accuracy(cell, "clean"))
                else f", from {clean:.1f}% clean."
            )
            for cell in ranked[:MOST_NAMED]
        ]

    def _mechanism_sentences(self) -> list[str]:
        if self.similarities.empty:
            names = self.record.explained
            return [f"The maps show which pixels {names[0]} relies on."] if names else []
        apart = self.similarities[~self.similarities.same_arch]
        means = apart.groupby("trainings").attribution.mean()
        if {"AT-AT", "ST-ST"} <= set(means.index):
            sentence = (
                f"Attributions had a mean cosine of {means['AT-AT']:.2f} between AT models and "
                f"{means['ST-ST']:.2f} between ST models."
            )
        else:
            overall = self.similarities.attribution.mean()
            sentence = f"The models' attributions had a mean cosine of {overall:.2f}."
        if len(self.correlations) and not np.isnan(rho := self.correlations.attribution[0]):
            sentence += f" Its rank correlation with the success rate, over pairs, was {rho:.2f}."
        return [sentence]


def _audit_sentences(card: Scorecard) -> list[str]:
    sentences = [f"{card.model} got {card.clean.value:.1f}% of {card.n:,} clean images right."]
    if card.worst_case and card.eps is not None:
        sentences.append(
            f"An attacker with the panel's models and a budget of {show_budget(card.eps)} brings "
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
