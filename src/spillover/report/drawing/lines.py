"""Lines in small multiples, and named points."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from spillover.report.drawing.style import (
    GREY,
    INCHES,
    colour,
    inches_for,
    marks,
    new_figure,
    short,
)
from spillover.report.shapes import Dot, Dots, Lines, Panel

PANEL_INCHES = (2.5, 2.0)
# Where a point's name may go, in points from it: the nearest free place is taken.
OFFSETS = [
    (side * (7 + 3 * abs(rise)), rise * 10)
    for rise in (0, 1, -1, 2, -2, 3, -3, 4, -4)
    for side in (1, -1)
]


def draw_lines(shape: Lines) -> Figure:
    count = len(shape.panels)
    columns = min(count, 2 if count <= 4 else 4 if count <= 16 else 6)
    rows, width = -(-count // columns), max(INCHES, columns * PANEL_INCHES[0])
    labels = {line.label for panel in shape.panels for line in panel.lines}
    across = max(1, min(4, int(width / (inches_for(labels) + 0.75))))
    height = (2.8 if count == 1 else rows * PANEL_INCHES[1]) + 0.22 * -(-len(labels) // across)
    figure, entries = new_figure(width, height + 0.2), dict[str, Any]()
    for index, panel in enumerate(shape.panels, 1):
        if index + columns <= count and panel.xlabel == shape.panels[index + columns - 1].xlabel:
            panel = panel._replace(xlabel="")
        entries |= _panel(figure.add_subplot(rows, columns, index), shape, panel)
    (figure.supylabel if count > 1 else figure.axes[0].set_ylabel)(shape.ylabel)
    # The space keeps a name that starts with _ from being hidden.
    names = [f" {short(label)}" for label in entries]
    below: Any = "outside lower center"
    figure.legend(list(entries.values()), names, loc=below, ncols=across)
    return figure


def _panel(ax: Any, shape: Lines, panel: Panel) -> dict[str, Any]:
    entries = {}
    for line in panel.lines:
        style = marks(line.series)
        (entries[line.label],) = ax.plot(
            line.x, line.y, ms=4, ls=line.stroke, clip_on=False, **style
        )
        if line.low:
            ax.vlines(line.x, line.low, line.high, color=style["color"], lw=1)
    if panel.clean is not None:
        entries["clean"] = ax.axhline(panel.clean, color=GREY, lw=0.8)
    title = short(panel.title, 56 if len(shape.panels) == 1 else 26)
    ax.set(title=title, xlabel=panel.xlabel, ylim=(0, 103 if shape.to_100 else None))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=shape.whole_x, min_n_ticks=1))
    if shape.ticks:
        ax.set_xticks(range(len(shape.ticks)), shape.ticks)
    return entries


def draw_dots(shape: Dots) -> Figure:
    figure = new_figure(INCHES, max(3.4, 0.17 * len(shape.dots)))
    ax: Any = figure.add_subplot()
    for dot in shape.dots:
        ax.plot(dot.x, dot.y, ms=6, clip_on=False, **marks(dot.series))
        ax.vlines(dot.x, dot.low, dot.high, color=marks(dot.series)["color"], lw=1, alpha=0.35)
    least, most = min(dot.x for dot in shape.dots), max(dot.x for dot in shape.dots)
    ax.set(xscale="log", xlim=(least / 2, most * 3), xlabel=shape.xlabel, ylabel=shape.ylabel)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 100 * least else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_ylim(max(0, ax.get_ylim()[0]), None)
    figure.draw_without_rendering()
    centres = ax.transData.transform([(dot.x, dot.y) for dot in shape.dots])
    taken = [Bbox([centre - 4, centre + 4]) for centre in centres]
    for dot in sorted(shape.dots, key=lambda dot: -dot.series):
        taken.append(_name(ax, dot, taken))
    return figure


def _name(ax: Any, dot: Dot, taken: list[Bbox]) -> Bbox:
    options = {"textcoords": "offset points", "va": "center", "size": 8.5, "in_layout": False}
    point, ink = (dot.x, dot.y), colour(dot.series) if dot.series else "black"
    text = ax.annotate(short(dot.label, 24), point, OFFSETS[0], color=ink, **options)

    def moved(offset: tuple[int, int]) -> Any:
        text.set(position=offset, ha="left" if offset[0] > 0 else "right")
        return text.get_window_extent()

    def clashes(offset: tuple[int, int]) -> tuple[bool, int]:
        box = moved(offset)
        return box.x0 < ax.bbox.x0 or box.x1 > ax.bbox.x1, box.count_overlaps(taken)

    if (offset := min(OFFSETS, key=clashes))[1]:
        leader = {"arrowstyle": "-", "lw": 0.5, "color": ink, "shrinkA": 0, "shrinkB": 3}
        ax.annotate("", point, offset, arrowprops=leader, **options)
    return moved(offset)  # type: ignore[no-any-return]
