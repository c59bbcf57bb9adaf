"""Which images are evaluated: a fair sample, each image once, none that a model trained on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spillover.data.images import Images, load_images
from spillover.data.listing import Indices, Listing, spread_order, turns
from spillover.errors import SpilloverError, some


def sample_order(labels: Indices, seed: int) -> Indices:
    """A shuffle of which every prefix holds each class in proportion to its size."""
    if _are_equal(labels):
        return spread_order(labels, seed)
    shuffled, turn = turns(labels, seed)
    _, of_class, sizes = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    # With one start for all, classes too small for a place would be in every sample or in none.
    starts = np.random.default_rng([seed, 1]).random(len(sizes))
    return shuffled[np.argsort((turn + starts[of_class]) / sizes[of_class], kind="stable")]


def _are_equal(labels: Indices) -> bool:
    return len(set(np.unique(labels, return_counts=True)[1].tolist())) <= 1


def choose_images(
    listing: Listing,
    rows: Indices,
    limit: int | None,
    seed: int,
    seen: Sequence[NDArray[np.uint64]],
    skip_corrupt: bool,
) -> tuple[Images, list[str]]:
    """A seeded sample of the rows, without repeats or images that a model trained on; and notes."""
    order = rows[sample_order(listing.labels[rows], seed)]
    known = np.concatenate([np.zeros(0, np.uint64), *seen])
    count = min(limit or len(order), len(order))
    images, start, reach = None, 0, count
    while True:
        images = load_images(listing, order[start:reach], skip_corrupt=skip_corrupt, after=images)
        trained = np.isin(images.digests, known)
        repeated = repeats(images) & ~trained
        fresh = np.flatnonzero(~trained & ~repeated)
        if len(fresh) >= count or reach >= len(order):
            break
        lacking = (count - len(fresh)) * reach // max(1, len(fresh))
        start, reach = reach, 6 * reach if trained.any() else reach + lacking
    if not len(fresh):
        raise SpilloverError(
            f"A model of this study was trained on every image of {listing.origin}. "
            "Evaluate it on other images."
        )
    notes = [*listing.notes, *skipped_notes(images)]
    if trained.any():
        notes.append(
            f"Of {len(images):,} images looked at, {trained.sum():,} were left out "
            "because a model of this study was trained on them."
        )
        if len(fresh) > count and _are_equal(listing.labels[rows]):
            fresh = fresh[spread_order(images.labels[fresh], seed)]
    if repeated.any():
        notes.append(
            f"Of {len(images):,} images looked at, {repeated.sum():,} were left out because they "
            f"repeat another's pixels and label: {_named(images, repeated)}."
        )
    chosen = images.take(fresh[:count])
    _, image, copies = np.unique(chosen.digests, return_inverse=True, return_counts=True)
    if (disputed := copies[image] > 1).any():
        notes.append(
            f"{disputed.sum():,} images have the same pixels as one with another label, so no "
            f"model can get them all right: {_named(chosen, disputed)}."
        )
    return chosen, notes


def repeats(images: Images) -> NDArray[np.bool_]:
    """Which images have the pixels and the label of an earlier one, and so add no evidence."""
    pairs = np.stack([images.digests, images.labels.astype(np.uint64)], axis=1)
    repeated = np.ones(len(images), dtype=bool)
    repeated[np.unique(pairs, axis=0, return_index=True)[1]] = False
    return repeated


def _named(images: Images, which: NDArray[np.bool_]) -> str:
    return some(images.listing.names[row] for row in np.sort(images.rows[which]))


def skipped_notes(images: Images) -> list[str]:
    listed = some(images.skipped, len(images.skipped))
    return [f"Skipped as corrupt ({len(images.skipped)}): {listed}"] if images.skipped else []
