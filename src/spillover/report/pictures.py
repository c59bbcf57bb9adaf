"""Figures made of images: the gallery, and attribution maps (Fig. 4)."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from spillover.analysis.summary import Summary
from spillover.report.style import Plot, short
from spillover.report.wording import behind
from spillover.store.record import Array

TILE = 0.95
GAP = 0.06
CAPTION_HEIGHT = 0.22
LABEL_WIDTH = 2.5
MODELS_PER_COLUMN = 18


def _sheet(width: float, height: float) -> tuple[Figure, Any]:
    """One axes, measured in inches from the top left: hundreds of small axes would be slow."""
    figure = Figure((width, height))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    ax.set_axis_off()
    return figure, ax


def _row(ax: Any, left: float, top: float, label: str, tiles: Sequence[Array]) -> None:
    ax.text(left + LABEL_WIDTH - GAP, top + TILE / 2, label, ha="right", va="center", size=8)
    for index, tile in enumerate(tiles):
        x = left + LABEL_WIDTH + index * (TILE + GAP)
        ax.imshow(tile, extent=(x, x + TILE, top + TILE, top), interpolation="none", aspect="auto")


def gallery(summary: Summary) -> Iterator[Plot]:
    record = summary.record
    if "gallery_crafted" not in record.pictures:
        return
    clean, pitch = record.pictures["gallery_clean"], TILE + CAPTION_HEIGHT + GAP
    figure, ax = _sheet(
        LABEL_WIDTH + 2 * len(clean) * (TILE + GAP), (len(record.gallery) + 1) * pitch + GAP
    )

    def name_classes(top: float, classes: Array, judged: bool) -> None:
        for index, (found, label) in enumerate(zip(classes, record.labels, strict=False)):
            name = short(record.classes[found], 22) if found >= 0 else "no prediction"
            text = f"{'✓' if found == label else '✗'} {name}" if judged else name
            ax.text(
                LABEL_WIDTH + 2 * index * (TILE + GAP), top + TILE + 0.03, text, va="top", size=8
            )

    blank = np.full_like(clean[0], 255)
    _row(ax, 0, GAP, "clean, with its label", [tile for image in clean for tile in (image, blank)])
    name_classes(GAP, record.labels[: len(clean)], judged=False)
    for row, (index, crafted) in enumerate(
        zip(record.gallery, record.pictures["gallery_crafted"], strict=True), 1
    ):
        cell, change = record.cells[index], crafted.astype(np.float32) - clean
        amplified = 0.5 + change / (2 * max(np.abs(change).max(), 1e-6))
        tiles = [
            tile
            for pair in zip(crafted.astype(np.float32) / 255, amplified, strict=True)
            for tile in pair
        ]
        lines = (
            f"{cell.attack} {cell.threat}",
            f"on {cell.surrogate}",
            f"seen by {behind(*cell.model)}",
        )
        _row(ax, 0, GAP + row * pitch, "\n".join(short(line, 36) for line in lines), tiles)
        name_classes(GAP + row * pitch, cell.predictions[: len(clean)], judged=True)
    caption = "Each crafted image, its change at full contrast, and the class predicted."
    yield Plot("gallery", "Gallery", caption, figure)


def attributions(summary: Summary) -> Iterator[Plot]:
    record = summary.record
    if "attributions" not in record.pictures:
        return
    images, names = record.pictures["explained_images"], summary.by_training(record.explained)
    columns = 1 if len(names) < 5 else max(2, -(-len(names) // MODELS_PER_COLUMN))
    rows, width = -(-len(names) // columns), LABEL_WIDTH + len(images) * (TILE + GAP)
    figure, ax = _sheet(columns * width, (rows + 1) * (TILE + GAP) + GAP)
    for column in range(columns):
        _row(ax, column * width, GAP, "image", list(images))
    for index, name in enumerate(names):
        maps = np.abs(
            record.pictures["attributions"][record.explained.index(name)].astype(np.float32)
        )
        tops = np.quantile(maps, 0.99, axis=(1, 2), keepdims=True).clip(1e-12)
        tiles = mpl.colormaps["inferno"]((maps / tops).clip(0, 1), bytes=True)[..., :3]
        label = f"{short(name, 36)}\n{summary.models[name].training or ''}".strip()
        _row(ax, index // rows * width, GAP + (index % rows + 1) * (TILE + GAP), label, list(tiles))
    caption = "The size of the integrated gradients for the true class, scaled per map."
    yield Plot("attributions", "Mechanism", caption, figure)
