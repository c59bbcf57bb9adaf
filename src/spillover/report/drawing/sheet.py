"""Rows of images, on one axes measured in inches: hundreds of small axes would be slow."""

from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from spillover.report.drawing.style import ShownFigure, inches_for, short
from spillover.report.shapes import Sheet

GAP = 0.06
CAPTION_HEIGHT = 0.22


def draw_sheet(shape: Sheet) -> Figure:
    strips, tile = [strip for column in shape.columns for strip in column], shape.tile_inches
    margin = inches_for(line for strip in strips for line in strip.label.split("\n")) + 2 * GAP
    across = margin + max(len(strip.tiles) for strip in strips) * (tile + GAP)
    pitch = tile + GAP + CAPTION_HEIGHT * any(strip.captions for strip in strips)
    width, height = len(shape.columns) * across, max(map(len, shape.columns)) * pitch + GAP
    figure = ShownFigure((width, height))
    ax: Any = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    ax.set_axis_off()
    for number, column in enumerate(shape.columns):
        for row, strip in enumerate(column):
            left, top = number * across + margin, GAP + row * pitch
            label = "\n".join(map(short, strip.label.split("\n")))
            ax.text(left - GAP, top + tile / 2, label, ha="right", va="center", size=9)
            for index, pixels in enumerate(strip.tiles):
                if pixels.ndim == 2:
                    pixels = mpl.colormaps["inferno"](pixels, bytes=True)[..., :3]
                x = left + index * (tile + GAP)
                extent = x, x + tile, top + tile, top
                ax.imshow(pixels, extent=extent, interpolation="none", aspect="auto")
            for index, caption in enumerate(strip.captions):
                room = (tile + GAP) * len(strip.tiles) / len(strip.captions)
                text = short(caption, int(13 * room))
                ax.text(left + index * room, top + tile + 0.04, text, va="top", size=9)
    return figure
