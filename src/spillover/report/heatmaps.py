"""The transfer matrix as a heatmap (Fig. 1), and several attacks side by side (Fig. 2)."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from spillover.analysis import frames
from spillover.analysis.matrices import Matrix
from spillover.analysis.summary import Summary
from spillover.report.style import Plot, inches_for, new_figure, short
from spillover.report.tables import matrix_names
from spillover.report.wording import title_of

MOST_ANNOTATED = 26
CAPTION = (
    "Target accuracy (%): darker is stronger transfer. Outlined cells are white-box (solid) or "
    "share weights or an architecture (dotted), and enter no mean."
)


def _cell_inches(frame: pd.DataFrame) -> float:
    return 0.42 if max(frame.shape) <= MOST_ANNOTATED else 0.15


def _draw(ax: Any, summary: Summary, matrix: Matrix, frame: pd.DataFrame, controls: int) -> Any:
    values, annotated = frame.to_numpy(), max(frame.shape) <= MOST_ANNOTATED
    image = ax.pcolormesh(np.ma.masked_invalid(values), cmap="cividis", vmin=0, vmax=100)
    size = 9 if annotated else 7
    ax.set_xticks(
        np.arange(frame.shape[1]) + 0.5, map(short, frame.columns), rotation=90, size=size
    )
    ax.set_yticks(np.arange(frame.shape[0]) + 0.5, map(short, frame.index), size=size)
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    marks = frames.marks(summary, matrix)
    for (row, column), value in np.ndenumerate(values):
        ink = "white" if value < 55 else "black"
        if annotated and not np.isnan(value):
            ax.text(
                column + 0.5,
                row + 0.5,
                f"{value:.0f}",
                ha="center",
                va="center",
                color=ink,
                in_layout=False,
            )
        if mark := marks.get((frame.index[row], frame.columns[column])):
            style = "-" if mark == "*" else ":"
            ax.add_patch(
                Rectangle(
                    (column + 0.08, row + 0.08), 0.84, 0.84, fill=False, color=ink, ls=style, lw=0.8
                )
            )

    across = ["control"] * controls + [summary.models[n].training for n in frame.columns[controls:]]
    down = [summary.models[name].training for name in frame.index]
    for groups, divide, side in (
        (across, ax.axvline, ax.secondary_xaxis("top")),
        (down, ax.axhline, ax.secondary_yaxis("right")),
    ):
        runs = [(name or "", len(list(run))) for name, run in groupby(groups)]
        ends = np.cumsum([length for _, length in runs])
        for end in ends[:-1]:
            divide(end, color="white", lw=3)
        middles = [end - length / 2 for end, (_, length) in zip(ends, runs, strict=True)]
        side.set_ticks(middles, [name for name, _ in runs], weight="bold")
        side.tick_params(length=0)
        side.spines[:].set_visible(False)
    return image


def _panels(summary: Summary, panels: list[tuple[Matrix, pd.DataFrame]], controls: int) -> Any:
    frame = panels[0][1]
    cell, columns = _cell_inches(frame), min(len(panels), max(1, 24 // frame.shape[1]))
    rows = -(-len(panels) // columns)
    width = columns * (max(1.7, cell * frame.shape[1]) + 0.45) + inches_for(frame.index) + 1.3
    height = rows * (max(1.1, cell * frame.shape[0]) + 0.55) + inches_for(frame.columns) + 0.5
    figure = new_figure(width, height)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(panels))]
    for index, (ax, (matrix, own)) in enumerate(zip(axes, panels, strict=True)):
        image = _draw(ax, summary, matrix, own, controls)
        ax.set_title(short(title_of(matrix), 28 if columns > 1 else 44))
        ax.tick_params(labelleft=index % columns == 0, labelbottom=index >= (rows - 1) * columns)
    figure.supxlabel("surrogate", size=9)
    figure.supylabel("target", size=9)
    bar = figure.colorbar(
        image, ax=axes, shrink=min(1, 5 / height), aspect=min(25, 5 * height), pad=0.02
    )
    bar.set_label("accuracy (%)")
    return figure


def heatmaps(summary: Summary) -> Iterator[Plot]:
    by_budget = defaultdict(list)
    for matrix, name in zip(summary.matrices, matrix_names(summary), strict=True):
        frame = frames.matrix_table(summary, matrix)
        controls = frame.iloc[:, :2].dropna(axis=1, how="all")
        shown = pd.concat([controls, frame.iloc[:, 2:]], axis=1)
        yield Plot(
            f"heatmap-{name}",
            "Transfer",
            CAPTION,
            _panels(summary, [(matrix, shown)], controls.shape[1]),
        )
        by_budget[matrix.threat].append((matrix, frame.iloc[:, 2:]))

    for threat, panels in by_budget.items():
        targets = [t for t in panels[0][1].index if all(t in frame.index for _, frame in panels)]
        surrogates = [s for s in panels[0][1] if all(s in frame for _, frame in panels)]
        if len(panels) > 1 and threat and targets and surrogates:
            shared = [(m, frame.loc[targets, surrogates]) for m, frame in panels]
            name = f"attacks-{threat.slug}"
            caption = "The attacks side by side, on the models that they share. " + CAPTION
            yield Plot(name, "Transfer", caption, _panels(summary, shared, 0))
