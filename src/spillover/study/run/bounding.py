"""In a white-box table, an image broken within a budget is broken within every larger one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spillover.data.listing import Indices
from spillover.store.record import WORST, Cell


def tightened(cells: list[Cell], tables: Collection[Cell], labels: Indices) -> list[Cell]:
    """Carries the breaks in `tables` upward, and adds the worst of several attacks, per image."""
    clean = {cell.model: cell for cell in cells if cell.role == "clean"}
    groups: dict[tuple[tuple[str, str], str], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell in tables and cell.goals is None:
            groups[cell.model, cell.norm].append(cell)
    worst = []
    for (model, _), own in groups.items():
        for cell in own:
            below = [c for c in own if c.attack == cell.attack and c.threat < cell.threat]  # type: ignore[operator]
            cell.predictions = _with_breaks(cell, [*below, clean[model]], labels)
        for eps in sorted({c.eps or 0 for c in own}) if len({c.attack for c in own}) > 1 else ():
            rivals = [cell for cell in own if cell.eps == eps]
            largest = max(rivals, key=lambda cell: len(cell.images))
            found = _with_breaks(largest, [c for c in own if (c.eps or 0) <= eps], labels)
            own_facts: dict[str, Any] = {"stages": {}, "doubts": []}
            own_facts |= dict.fromkeys(("rms", "ssim", "seconds"))
            own_facts |= {cost: _total(rivals, cost) for cost in ("passes", "queries")}
            worst.append(replace(largest, attack=WORST, predictions=found, **own_facts))
    return cells + worst


def _total(cells: Sequence[Cell], cost: str) -> float:
    return sum(getattr(cell, cost) or 0 for cell in cells)


def _with_breaks(cell: Cell, others: Sequence[Cell], labels: Indices) -> Indices:
    predictions = labels.copy()
    for each in (*others, cell):
        wrong = each.predictions != labels[each.images]
        predictions[each.images[wrong]] = each.predictions[wrong]
    return np.asarray(predictions[cell.images])
