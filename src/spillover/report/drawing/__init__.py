"""Shapes become matplotlib figures. Nothing here knows what their numbers mean."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.figure import Figure

from spillover.report import shapes
from spillover.report.drawing import bars, heatmap, lines, sheet
from spillover.report.drawing.style import styled

PAINTERS: dict[type, Callable[[Any], Figure]] = {
    shapes.Lines: lines.draw_lines,
    shapes.Dots: lines.draw_dots,
    shapes.Bars: bars.draw_bars,
    shapes.Heatmaps: heatmap.draw_heatmaps,
    shapes.Sheet: sheet.draw_sheet,
}


def draw(shape: shapes.Shape, fonts: Sequence[str] = ()) -> Figure:
    with styled(fonts):
        return PAINTERS[type(shape)](shape)
