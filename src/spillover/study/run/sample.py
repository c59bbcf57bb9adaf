"""The images that a study evaluates: which, at what size, and in which shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillover.data.images import CACHE_BYTES, Images, load_images
from spillover.data.listing import Indices, Listing, spread_order
from spillover.data.pixels import Pixels, Resize
from spillover.engine.passes import as_floats, to_tensor
from spillover.errors import SpilloverError, some
from spillover.files import key_of

Size = tuple[int, int]
MOST_SHARDS = 256


def choose_images(
    listing: Listing,
    rows: Indices,
    limit: int | None,
    seed: int,
    seen: Sequence[NDArray[np.uint64]],
    skip_corrupt: bool,
) -> tuple[Images, list[str]]:
    """A seeded sample of the rows, without any image that a model trained on; and notes."""
    order = rows[spread_order(listing.labels[rows], seed)]
    known = np.concatenate([np.zeros(0, np.uint64), *seen])
    count = min(limit or len(order), len(order))
    reach = count
    while True:
        images = load_images(listing, order[:reach], skip_corrupt=skip_corrupt)
        fresh = np.flatnonzero(~np.isin(images.digests, known))
        if len(fresh) >= count or reach >= len(order):
            break
        reach *= 6
    if not len(fresh):
        raise SpilloverError(
            f"A model of this study was trained on every image of {listing.origin}. "
            "Evaluate it on other images."
        )
    notes = skipped_notes(images)
    if len(fresh) < len(images):
        notes.append(
            f"Of {len(images):,} images looked at, {len(images) - len(fresh):,} were left out "
            "because a model of this study was trained on them."
        )
        fresh = fresh[spread_order(images.labels[fresh], seed)] if len(fresh) > count else fresh
    return images.take(fresh[:count]), notes


def skipped_notes(images: Images) -> list[str]:
    listed = some(images.skipped, len(images.skipped))
    return [f"Skipped as corrupt ({len(images.skipped)}): {listed}"] if images.skipped else []


def default_size(images: Images, model_sizes: Sequence[int | None]) -> Size:
    smallest, own = min(filter(None, model_sizes), default=None), images.shared_size
    if smallest is not None:
        side = min(smallest, *own) if own else smallest
        return side, side
    if own is None:
        raise SpilloverError("The images differ in size and no model states one. Give --size.")
    return own


def shard_length(size: Size, images: int, device_type: str) -> int:
    """Short enough to lose little, long enough to fill the device and to keep files few."""
    at_224 = 32 if device_type == "cpu" else 256
    shortest = min(16 * at_224, max(8, at_224 * 224**2 // (size[0] * size[1])))
    return min(8 * shortest, max(shortest, -(-images // MOST_SHARDS)))


def shards_of(count: int, length: int) -> list[range]:
    return [range(start, min(count, start + length)) for start in range(0, count, length)]


@dataclass(frozen=True)
class Sample:
    """Every table takes a prefix of it, so a smaller table's images are among a larger one's."""

    images: Images
    labels: Indices
    """As the models number them."""
    size: Size
    resize: Resize
    shard_length: int
    goals: Indices | None = None
    """The classes that the data itself names for targeted attacks."""
    _fitted: dict[tuple[int, ...], Pixels] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (3, *self.size)

    def count(self, limit: int | None) -> int:
        return min(limit or len(self.images), len(self.images))

    def shards(self, limit: int | None) -> list[range]:
        return shards_of(self.count(limit), self.shard_length)

    def key(self, rows: range | Indices) -> str:
        content = self.images.digests[rows].tolist(), self.labels[rows].tolist()
        return key_of(content, self.size, self.resize)

    def tensors(self, rows: range) -> tuple[Tensor, Tensor]:
        return as_floats(to_tensor(self.pixels(rows))), torch.from_numpy(self.labels[rows])

    def pixels(self, rows: range | Indices) -> Pixels:
        if (positions := tuple(rows)) in self._fitted:
            return self._fitted[positions]
        pixels = self.images.read(rows, self.size, self.resize)
        if (len(self._fitted) + 1) * self.shard_length * np.prod(self.shape) <= CACHE_BYTES // 2:
            self._fitted[positions] = pixels
        return pixels
