"""The images that a study evaluates: which, at what size, and in which shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from spillover.data.images import CACHE_BYTES, Images
from spillover.data.listing import Indices
from spillover.data.pixels import Fitting, Pixels, Resize
from spillover.engine.passes import as_floats, to_tensor
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.info import ModelInfo

Size = tuple[int, int]
MOST_SHARDS = 256


def default_size(images: Images, model_sizes: Sequence[int | None]) -> Size:
    smallest, own = min(filter(None, model_sizes), default=None), images.shared_size
    if smallest is not None:
        side = min(smallest, *own) if own else smallest
        return side, side
    if own is None:
        raise SpilloverError("The images differ in size and no model states one. Give --size.")
    return own


def own_resize(images: Images, size: Size, model: ModelInfo) -> Resize:
    """Images that come at the study's size or the model's have been cropped already."""
    return "crop" if images.shared_size in (size, (model.size, model.size)) else model.resize


def widest(resizes: Sequence[Resize]) -> Resize:
    """The one that cuts least away, so that no model loses a part that it expects to see."""
    return max(sorted(resizes), key=lambda resize: Fitting.parse(resize).fraction)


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
