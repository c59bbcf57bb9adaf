"""Matrices as heatmaps, side by side."""

from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from spillover.report.drawing.style import inches_for, new_figure, short
from spillover.report.shapes import Heatmap, Heatmaps

MOST_ANNOTATED = 26


def draw_heatmaps(shape: Heatmaps) -> Figure:
    first, count = shape.panels[0], len(shape.panels)
    down, across = first.values.shape
    cell = 0.4 if max(down, across) <= 10 else 0.32 if max(down, across) <= MOST_ANNOTATED else 0.15
    columns = min(count, max(1, 24 // across))
    rows = -(-count // columns)
    width = columns * (max(1.7, cell * across) + 0.45) + inches_for(first.rows) + 1.2
    height = rows * (max(1.1, cell * down) + 0.55) + inches_for(first.columns) + 0.4
    figure = new_figure(width, height)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for index, (ax, panel) in enumerate(zip(axes, shape.panels, strict=True)):
        image = _panel(ax, panel, shape.dark_is_high)
        ax.set_title(short(panel.title, 26 if columns > 1 else 44))
        ax.tick_params(labelleft=index % columns == 0, labelbottom=index >= (rows - 1) * columns)
    figure.supxlabel("surrogate")
    figure.supylabel("target")
    shrink, aspect = min(1, 5 / height), min(25, 5 * height)
    figure.colorbar(image, ax=axes, shrink=shrink, aspect=aspect, pad=0.02, label=shape.scale)
    return figure


def _panel(ax: Any, panel: Heatmap, dark_is_high: bool) -> Any:
    values, annotated = panel.values, max(panel.values.shape) <= MOST_ANNOTATED
    colours = "cividis_r" if dark_is_high else "cividis"
    image = ax.pcolormesh(np.ma.masked_invalid(values), cmap=colours, vmin=0, vmax=100)
    size = 8.5 if annotated else 7
    ax.set_xticks(
        np.arange(values.shape[1]) + 0.5, map(short, panel.columns), rotation=90, size=size
    )
    ax.set_yticks(np.arange(values.shape[0]) + 0.5, map(short, panel.rows), size=size)
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    inks = np.where((100 - values if dark_is_high else values) < 55, "white", "black")
    centred = {"ha": "center", "va": "center", "size": size, "in_layout": False}
    for row, column in np.argwhere(annotated & ~np.isnan(values)).tolist():
        text = f"{values[row, column]:.0f}"
        ax.text(column + 0.5, row + 0.5, text, color=inks[row, column], **centred)
    for row, column, stroke in panel.outlines:
        corner, ink = (column + 0.06, row + 0.06), inks[row, column]
        ax.add_artist(Rectangle(corner, 0.88, 0.88, fill=False, color=ink, ls=stroke, lw=0.8))
    for groups, divide, side in (
        (panel.column_groups, ax.axvline, ax.secondary_xaxis("top")),
        (panel.row_groups, ax.axhline, ax.secondary_yaxis("right")),
    ):
        runs = [(name, len(list(run))) for name, run in groupby(groups)]
        ends = np.cumsum([length for _, length in runs])
        for end in ends[:-1]:
            divide(end, color="white", lw=3)
        middles = [end - length / 2 for end, (_, length) in zip(ends, runs, strict=True)]
        side.set_ticks(middles, [name for name, _ in runs], weight="bold", size=size)
        side.tick_params(length=0)
        side.spines[:].set_visible(False)
    return image
