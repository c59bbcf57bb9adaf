"""The first images of a few sets, for the report."""

from collections.abc import Mapping

import numpy as np

from spillover.data.pixels import Pixels
from spillover.store.record import Cell
from spillover.study.run.sample import Sample
from spillover.study.run.sets import GALLERY_IMAGES, ImageSet, in_levels

GALLERY_SETS = 8


def gallery(
    cells: list[Cell], origins: Mapping[Cell, ImageSet], sample: Sample | None, audited: str | None
) -> tuple[list[int], dict[str, Pixels]]:
    """Sets at their largest budget, each with a target that it transfers to if any.

    In an audit, those that harm the audited model most come first.
    """

    def rank(cell: Cell) -> tuple[bool, bool, float, int]:
        is_audited = cell.model == (audited, "")
        kept = (
            (cell.predictions == sample.labels[cell.images]).sum() if sample and is_audited else 0
        )
        return not is_audited, cell.role != "transfer", -(cell.eps or 0), int(kept)

    count, chosen = sample.count(GALLERY_IMAGES) if sample else 0, dict[tuple[str, str], int]()
    ranked = sorted(enumerate(cells), key=lambda each: rank(each[1]))
    for index, cell in ranked:
        if cell.surrogate and cell in origins and cell.images[:count].tolist() == [*range(count)]:
            chosen.setdefault((cell.surrogate, cell.attack), index)
    shown = list(chosen.values())[:GALLERY_SETS]
    if not (sample and shown):
        return [], {}
    examples = [in_levels(origins[cells[index]].pieces[0].load()[0][:count]) for index in shown]
    crafted = np.stack(examples).astype(np.float16)
    return shown, {"gallery_clean": sample.pixels(range(count)), "gallery_crafted": crafted}
