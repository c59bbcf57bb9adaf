"""The transfer matrix as a heatmap (Fig. 1), and several attacks side by side (Fig. 2)."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from spillover.analysis import frames
from spillover.analysis.matrices import Matrix
from spillover.analysis.summary import Summary
from spillover.report.labels import MEASURES, DisplayNames, file_names, title_of
from spillover.report.plot import Plot
from spillover.report.shapes import Heatmap, Heatmaps

MOST_SIDE_BY_SIDE = 6
OUTLINES = (
    " Outlined cells are white-box (solid) or share weights or an architecture (dotted), and enter "
    "no mean."
)


def _heatmap(summary: Summary, matrix: Matrix, frame: pd.DataFrame, controls: int = 0) -> Heatmap:
    marks, short = frames.marks(summary, matrix), DisplayNames(summary.models)
    outlines = [
        (row, column, "-" if marks[target, surrogate] == "*" else ":")
        for row, target in enumerate(frame.index)
        for column, surrogate in enumerate(frame.columns)
        if (target, surrogate) in marks
    ]
    down, across = (
        [summary.models[name].training or "" for name in names]
        for names in (frame.index, frame.columns[controls:])
    )
    return Heatmap(
        title_of(matrix), [*map(short, frame.index)], [*map(short, frame.columns)],
        frame.to_numpy(), outlines, down, ["control"] * controls + across,
    )  # fmt: skip


def _plot(name: str, matrix: Matrix, panels: list[Heatmap]) -> Plot:
    scale = f"{MEASURES[matrix.measured]} (%)"
    caption = f"The targets' {scale}: darker is stronger transfer."
    caption += OUTLINES * any(panel.outlines for panel in panels)
    return Plot(name, "Transfer", caption, Heatmaps(scale, matrix.targeted, panels))


def heatmaps(summary: Summary) -> Iterator[Plot]:
    by_budget = defaultdict(list)
    for matrix, name in zip(summary.matrices, file_names(summary.matrices), strict=True):
        frame = frames.matrix_table(summary, matrix)
        if summary.boards and len({cell.surrogate for cell in matrix.cells}) == 1:
            # Its one column is a row of the leaderboard.
            continue
        controls = frame.iloc[:, :2].dropna(axis=1, how="all")
        shown = pd.concat([controls, frame.iloc[:, 2:]], axis=1)
        yield _plot(
            f"heatmap-{name}", matrix, [_heatmap(summary, matrix, shown, controls.shape[1])]
        )
        by_budget[matrix.threat, matrix.targeted].append((matrix, frame.iloc[:, 2:]))

    for (threat, targeted), panels in by_budget.items():
        targets = [t for t in panels[0][1].index if all(t in frame.index for _, frame in panels)]
        surrogates = [s for s in panels[0][1] if all(s in frame for _, frame in panels)]
        is_wanted = 1 < len(panels) <= MOST_SIDE_BY_SIDE and not summary.audit
        if is_wanted and threat and targets and surrogates:
            shared = [_heatmap(summary, m, frame.loc[targets, surrogates]) for m, frame in panels]
            yield _plot(f"attacks-{threat.slug}{'-targeted' * targeted}", panels[0][0], shared)
