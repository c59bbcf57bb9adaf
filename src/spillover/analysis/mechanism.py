"""How alike two models' attributions and gradients are, and whether that predicts transfer."""

from itertools import combinations

import numpy as np
import pandas as pd

from spillover.analysis.intervals import Measure
from spillover.analysis.matrices import UNKNOWN, Analysis, success_of

KINDS = ("attribution", "gradient")
FEWEST_PAIRS = 4


def similarity(analysis: Analysis, kind: str, first: str, second: str) -> Measure:
    record = analysis.record
    cosines = record.pictures[f"{kind}_cosine"]
    values = cosines[record.explained.index(first), record.explained.index(second)]
    return Measure.of(values, np.arange(len(values)), len(values))


def similarity_table(analysis: Analysis) -> pd.DataFrame:
    """The mean cosine over images, for each pair of models."""
    rows = []
    for names in combinations(analysis.record.explained, 2):
        first, second = (analysis.models[name] for name in names)
        trainings = "-".join(sorted(model.training or UNKNOWN for model in (first, second)))
        twins = first.shares_arch(second) or first.shares_weights(second)
        rows.append(
            [*names, trainings, twins, *(similarity(analysis, k, *names).value for k in KINDS)]
        )
    return pd.DataFrame(rows, columns=["first", "second", "trainings", "same_arch", *KINDS])


def similarity_and_transfer(analysis: Analysis) -> pd.DataFrame:
    """Each surrogate and target of the main matrix: how alike they are, and the success rate."""
    explained, rows = set(analysis.record.explained), []
    for cell in analysis.matrices[0].pairs if analysis.matrices else []:
        if {cell.surrogate, cell.target} <= explained:
            success = analysis.percent(cell, success_of(cell))
            alike = (similarity(analysis, k, cell.surrogate, cell.target).value for k in KINDS)
            rows.append([cell.surrogate, cell.target, analysis.trainings(cell), *alike, success])
    return pd.DataFrame(rows, columns=["surrogate", "target", "group", *KINDS, "success_rate"])


def rank_correlations(pairs: pd.DataFrame) -> pd.DataFrame:
    """Spearman's, over all pairs and within each group. Pairs share models: there is no p-value."""
    rows = []
    for group, own in [("all", pairs), *pairs.groupby("group")]:
        if len(own) >= FEWEST_PAIRS:
            ranks = own[[*KINDS, "success_rate"]].corr(method="spearman")["success_rate"]
            rows.append([group, len(own), *ranks[list(KINDS)]])
    return pd.DataFrame(rows, columns=["group", "pairs", *KINDS])
