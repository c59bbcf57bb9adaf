"""Figures made of images: the gallery, an audit's examples, and attribution maps (Fig. 4)."""

from collections.abc import Iterator

import numpy as np

from spillover.analysis.summary import Summary
from spillover.report.labels import DisplayNames
from spillover.report.plot import Plot
from spillover.report.shapes import Sheet, Strip
from spillover.store.record import Array, Cell, Record
from spillover.threat import LEVELS

MODELS_PER_COLUMN = 18


def _crafted(record: Record) -> Iterator[tuple[Cell, Array]]:
    """Each set that has pictures, and those in levels."""
    for index, images in zip(
        record.gallery, record.pictures.get("gallery_crafted", ()), strict=False
    ):
        yield record.cells[index], images.astype(np.float32)


def _answers(record: Record, cell: Cell, count: int) -> list[str]:
    """A tick if the model was right, and a cross if not. A targeted attack's hit is named."""
    answers = []
    for index, found in enumerate(cell.predictions[:count]):
        name = record.classes[found] if found >= 0 else "no prediction"
        is_goal = cell.goals is not None and bool(found == cell.goals[index])
        answers.append(
            f"{'✓' if found == record.labels[index] else '✗'} {name}{' (goal)' * is_goal}"
        )
    return answers


def gallery(summary: Summary) -> Iterator[Plot]:
    record, short = summary.record, DisplayNames(summary.models)
    if "gallery_crafted" not in record.pictures:
        return
    clean = record.pictures["gallery_clean"]
    spaced = [tile for image in clean for tile in (image, np.full_like(image, LEVELS))]
    strips = [Strip("clean", spaced, [record.classes[i] for i in record.labels[: len(clean)]])]
    for cell, crafted in _crafted(record):
        change = crafted - clean
        amplified = 0.5 + change / (2 * max(np.abs(change).max(), 1e-6))
        tiles = [tile for pair in zip(crafted / LEVELS, amplified, strict=True) for tile in pair]
        label = f"{cell.attack} {cell.threat}\non {short(cell.surrogate)}\nto {short(*cell.model)}"
        strips.append(Strip(label, tiles, _answers(record, cell, len(clean))))
    caption = "Each crafted image, its change at full contrast, and the class predicted."
    yield Plot("gallery", "Gallery", caption, Sheet([strips], 0.8))


def audit_examples(summary: Summary) -> Iterator[Plot]:
    """Of the pictured sets at the audit's budget, the one that transfers to the model best."""
    if not (card := summary.audit):
        return
    record, model = summary.record, (card.model, "")
    pictured = {(c.surrogate, c.attack, c.threat): images for c, images in _crafted(record)}
    cells = [
        cell
        for cell in record.cells
        if cell.model == model and (cell.surrogate, cell.attack, card.threat) in pictured
        if cell.threat == card.threat
    ]
    if not cells:
        return
    cell = min(cells, key=lambda cell: (cell.role != "transfer", summary.accuracy(cell)))
    clean, crafted = (
        record.pictures["gallery_clean"],
        pictured[cell.surrogate, cell.attack, cell.threat],
    )
    strips = [
        Strip("original", list(clean), _answers(record, summary.clean[model], len(clean))),
        Strip("altered", list(crafted / LEVELS), _answers(record, cell, len(clean))),
    ]
    caption = "The audit's first images, with the model's answers. They were altered "
    caption += "without its weights." if cell.role == "transfer" else "with its weights."
    yield Plot("examples", "Gallery", caption, Sheet([strips], 1.05))


def attributions(summary: Summary) -> Iterator[Plot]:
    record, short = summary.record, DisplayNames(summary.models)
    if "attributions" not in record.pictures:
        return
    strips = []
    for name in summary.by_training(record.explained):
        maps = np.abs(
            record.pictures["attributions"][record.explained.index(name)], dtype="float32"
        )
        tops = np.quantile(maps, 0.99, axis=(1, 2), keepdims=True).clip(1e-12)
        label = f"{short(name)}\n{summary.models[name].training or ''}".strip()
        strips.append(Strip(label, list((maps / tops).clip(0, 1))))
    columns = 1 if len(strips) < 5 else max(2, -(-len(strips) // MODELS_PER_COLUMN))
    rows, images = (
        -(-len(strips) // columns),
        Strip("image", [*record.pictures["explained_images"]]),
    )
    sheet = [[images, *strips[start : start + rows]] for start in range(0, len(strips), rows)]
    caption = "The size of the integrated gradients for the true class, scaled per map."
    yield Plot("attributions", "Mechanism", caption, Sheet(sheet, 0.8))
