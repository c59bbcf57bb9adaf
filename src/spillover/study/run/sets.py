"""One kind of set for clean, noisy, crafted and imported images. It lists the images it holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from spillover.data.listing import Indices
from spillover.data.pixels import Pixels
from spillover.models.info import Doubt, ModelInfo
from spillover.store.record import CLEAN
from spillover.study.plan.schedule import Model, Row
from spillover.study.run.sample import Sample
from spillover.threat import LEVELS

GALLERY_IMAGES = 4


@dataclass(frozen=True, eq=False)
class Piece:
    """One shard of a set."""

    key: str
    """Of its pixels."""
    start: int
    images: Indices
    """Positions among the study's images."""
    load: Callable[[], list[Pixels]]
    """The images in order, as one array for each run of equal sizes."""


@dataclass(frozen=True, eq=False)
class ImageSet:
    pieces: list[Piece]
    targets: tuple[Model, ...]
    attack: str
    norm: str = ""
    eps: float | None = 0.0
    surrogate: ModelInfo | None = None
    passes: float | None = 0.0
    queries: float | None = 0.0
    goals: Indices | None = None
    row: Row | None = None
    """What called for it, if it was made here."""
    predictions: Indices | None = None
    """A white-box set is scored as it is made, and keeps only these, and its first images."""
    distortion: Mapping[str, Pixels] | None = None
    """Of a white-box set, measured before its examples were dropped."""
    stages: Mapping[str, list[int]] = field(default_factory=dict)
    doubts: Sequence[Doubt] = ()
    seconds: float | None = None

    @property
    def images(self) -> Indices:
        return np.concatenate([piece.images for piece in self.pieces])


def clean_set(sample: Sample, limit: int | None, target: Model) -> ImageSet:
    def load(rows: range) -> list[Pixels]:
        return [sample.pixels(rows)]

    shards = sample.shards(limit)
    pieces = [Piece(sample.key(r), r.start, np.array(r), partial(load, r)) for r in shards]
    return ImageSet(pieces, (target,), CLEAN)


def in_levels(pixels: Pixels) -> Pixels:
    return pixels.astype(np.float32) if pixels.dtype == np.uint8 else pixels * LEVELS
