"""What a model's clean predictions say about the labels."""

import numpy as np

from spillover.data.listing import Indices
from spillover.errors import SpilloverError

FEWEST_IMAGES = 50
SIGNIFICANCE = 0.01
# A generous share of images that a model with right labels gives to the very next class.
NEIGHBOUR_SHARE = 0.15


def _beyond_chance(hits: int, trials: int, chance: float) -> bool:
    from scipy.special import bdtrc

    return hits > 0 and bool(bdtrc(hits - 1, trials, chance) < SIGNIFICANCE)


def _beats(first: Indices, second: Indices, predictions: Indices) -> bool:
    """A sign test over the images on which the two labellings disagree."""
    wins = int(((predictions == first) & (first != second)).sum())
    losses = int(((predictions == second) & (first != second)).sum())
    return _beyond_chance(wins, wins + losses, 0.5)


def settle_order(orders: dict[str, Indices], predictions: Indices | None, origin: str) -> str:
    for name, labels in orders.items():
        rivals = [other for other in orders.values() if (other != labels).any()]
        if all(predictions is not None and _beats(labels, other, predictions) for other in rivals):
            return name
    raise SpilloverError(
        f"The classes of {origin} sort differently as text (1, 10, 2; B, a), as numbers, or "
        "without case, and there is too little evidence for any one order. Say which the model "
        "uses with --class-order text|numeric|caseless, or name its outputs in its card "
        "(`spillover card`)."
    )


def likely_fault(labels: Indices, predictions: Indices, outputs: int) -> str | None:
    """Why the clean accuracy cannot be trusted, if it cannot."""
    count, right = len(labels), int((predictions == labels).sum())
    is_few = count < FEWEST_IMAGES
    # Neighbouring ImageNet classes look alike, so an offset can still beat chance.
    for offset, cause in ((-1, "count from 1, not 0"), (1, "be one too low")):
        shifted = int((predictions == labels + offset).sum())
        may_be_luck = is_few and not _beyond_chance(
            shifted, count, max(1 / outputs, NEIGHBOUR_SHARE)
        )
        if shifted > max(2 * right, 0.3 * count) and outputs > 2 and not may_be_luck:
            return f"a label offset: shifted, {shifted} are right, so the labels seem to {cause}"
    if is_few:
        return None
    if len(set(predictions.tolist())) == 1 and np.bincount(labels).max() < 0.9 * count:
        return "the normalisation (mean and std) or the weights: it gives one class for all"
    if _consistently_renamed(labels, predictions) > right + 0.3 * count:
        return "the class order: the model tells the classes apart, under other numbers"
    if _beyond_chance(right, count, 1 / outputs):
        return None
    return "the normalisation (mean and std), the class order, or weights for another task"


def _consistently_renamed(labels: Indices, predictions: Indices) -> int:
    """How many would be right under the best renumbering, less the one per class that is free."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = (np.unique(side, return_inverse=True)[1] for side in (labels, predictions))
    confusion = np.zeros((rows.max() + 1, columns.max() + 1), dtype=int)
    np.add.at(confusion, (rows, columns), 1)
    if len(confusion) < 2:
        return 0
    matched = confusion[linear_sum_assignment(confusion, maximize=True)]
    return int((matched - 1).clip(0).sum())
