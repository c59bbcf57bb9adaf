"""Percentages as horizontal bars, each with its value."""

from matplotlib.figure import Figure

from spillover.report.drawing.style import INCHES, colour, inches_for, new_figure, short
from spillover.report.shapes import Bars

ROW_INCHES = 0.25


def draw_bars(shape: Bars) -> Figure:
    places, place = [], -1.0
    for bar in shape.bars:
        places.append(place := place + (2.15 if bar.heading else 1))
    labels = [short(bar.label) for bar in shape.bars]
    figure = new_figure(max(INCHES, 3.2 + inches_for(labels)), 0.7 + ROW_INCHES * (place + 1))
    ax = figure.add_subplot()
    for place, bar in zip(places, shape.bars, strict=True):
        if bar.heading:
            ax.text(0, place - 0.9, bar.heading, va="center", in_layout=False)
        if bar.value is None:
            ax.text(0, place, "not measured", va="center", style="italic", color="#555555")
            continue
        ax.barh(place, 100, color="#eef1f4")
        ax.barh(place, bar.value, color=colour(bar.series))
        ax.text(115, place, f"{bar.value:.1f}", ha="right", va="center", weight="bold")
        if bar.low is not None and bar.high is not None:
            ax.plot([bar.low, bar.high], [place, place], "k-", lw=1)
        if bar.mark is not None:
            ax.plot(bar.mark, place, "k|", ms=13, mew=2, clip_on=False)
    ax.set_yticks(places, labels)
    ax.set(xlim=(0, 115), xticks=range(0, 101, 20), xlabel=shape.xlabel, ylim=(place + 0.6, -0.5))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.spines["bottom"].set_bounds(0, 100)
    return figure
