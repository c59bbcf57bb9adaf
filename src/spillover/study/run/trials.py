"""One network fed in several ways, and compared image by image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtrc

from spillover.data.images import Images
from spillover.data.listing import Indices
from spillover.data.pixels import Resize
from spillover.engine.devices import own_randomness
from spillover.engine.passes import as_floats, to_tensor
from spillover.engine.predicting import top_class
from spillover.engine.threads import free_cores
from spillover.models.classifier import Classifier
from spillover.models.feeding import Feeding
from spillover.models.preprocessing import Preprocessing
from spillover.study.run.sample import Size, default_size

MOST_IMAGES = 256
FIRST_LOOK = 64
BATCH = 8
# A refusal needs both. Many networks gain a few points at a larger size than they trained at.
CLEAR_GAIN = 0.08
CLEAR_LEVEL = 0.0005  # 1% over twenty rivals
BEATEN_LEVEL = 0.005
UNTRIED, UNUSABLE = -2, -3

Right = NDArray[np.bool_]


@contextmanager
def fed_by(model: Classifier, preprocessing: Preprocessing) -> Iterator[None]:
    """Cheaper than a second Classifier, which would probe the network again."""
    own, model.preprocessing = model.preprocessing, preprocessing.to(model.device).eval()
    try:
        yield
    finally:
        model.preprocessing = own


def _wins(first: Right, second: Right, level: float) -> bool:
    """A sign test over the images that just one of the two gets right."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return wins > 0 and bool(bdtrc(wins - 1, wins + losses, 0.5) < level)


def race[Entrant](
    entrants: Iterable[Entrant],
    judge: Callable[[Entrant, Indices], Right],
    images: int,
    chance: float,
) -> list[Entrant]:
    """Those that the best does not beat, in their order. Losers leave early, to save time."""
    left = list(dict.fromkeys(entrants))
    for count in sorted({min(images, count) for count in (32, FIRST_LOOK, 128, MOST_IMAGES)}):
        right = [judge(entrant, np.arange(count)) for entrant in left]
        best = max(right, key=np.count_nonzero)
        left = [e for e, own in zip(left, right, strict=True) if not _wins(best, own, BEATEN_LEVEL)]
        is_hopeless = count >= FIRST_LOOK and bdtrc(best.sum() - 1, count, chance) > 0.05
        if len(left) == 1 or is_hopeless:
            break
    return left


@dataclass(frozen=True)
class Finding:
    """Each list starts with the choice, and goes on with what could not be told from it."""

    colourings: list[Feeding]
    sizings: list[Feeding]

    @property
    def choice(self) -> Feeding:
        return self.colourings[0]


class Trials:
    """No image is run twice in the same way."""

    def __init__(
        self, model: Classifier, images: Images, labels: Indices, resize: Resize, size: Size
    ) -> None:
        """A model that states no size of its own gets the images at `size`."""
        self.model, self.images, self.resize, self.size = model, images, resize, size
        self.labels = labels[:MOST_IMAGES]
        self.predictions: dict[Feeding, Indices] = {}
        # The probe also finds out whether the network is greyscale.
        self.outputs = model.readout((3, *size)).outputs
        self.stated = Feeding.of(model.preprocessing)
        self.own_side = min(images.shared_size) if images.shared_size else None

    def predict(self, feeding: Feeding, rows: Indices) -> Indices:
        known = self.predictions.setdefault(feeding, np.full(len(self.labels), UNTRIED))
        untried = rows[known[rows] == UNTRIED]
        for start in range(0, len(untried), BATCH):
            batch = untried[start : start + BATCH]
            try:
                known[batch] = self._run(feeding, batch)
            except (RuntimeError, AssertionError, ValueError):
                if feeding == self.stated:
                    raise
                known[:] = UNUSABLE  # Many networks take just one size.
                break
        return known[rows]

    @torch.no_grad()
    def _run(self, feeding: Feeding, rows: Indices) -> Indices:
        free_cores.look()
        model, crop = self.model, self.model.preprocessing.crop
        size = default_size(self.images, [feeding.size]) if feeding.size else self.size
        images = as_floats(to_tensor(self.images.read(rows, size, self.resize)))
        with fed_by(model, feeding.preprocessing(crop)), own_randomness(model.device, 0):
            return top_class(model.plain(images)).numpy()

    def right(self, feeding: Feeding, rows: Indices | None = None) -> Right:
        rows = np.arange(len(self.labels)) if rows is None else rows
        right: Right = self.predict(feeding, rows) == self.labels[rows]
        return right

    def clearly_beats_stated(self, rival: Feeding) -> bool:
        """A rival can only win where the stated feeding is wrong, so it is tried there first."""
        total = len(self.labels)
        for count, gain in ((min(total, FIRST_LOOK), CLEAR_GAIN / 2), (total, CLEAR_GAIN)):
            rows = np.arange(count)
            stated = self.right(self.stated, rows)
            if self.right(rival, rows[~stated]).sum() < gain * count:
                return False
            if self.right(rival, rows).sum() - stated.sum() < gain * count:
                return False
        return _wins(self.right(rival), self.right(self.stated), CLEAR_LEVEL)

    def search(self, usual: Feeding, any_size: bool, any_colouring: bool = True) -> Finding:
        """The first feeding that no other beats, starting from `usual`."""

        def colourings(size: int | None) -> list[Feeding]:
            return replace(usual, size=size).colourings()[: None if any_colouring else 1]

        def unbeaten(feedings: Sequence[Feeding], most: int = MOST_IMAGES) -> list[Feeding]:
            return race(feedings, self.right, min(most, len(self.labels)), 1 / self.outputs)

        sizes = [f.size for f in usual.sizings(self.own_side)] if any_size else [usual.size]
        # At a very wrong size no colouring stands out, so the two likeliest sizes come first.
        likeliest = [size for size in sizes if size in (usual.size, self.own_side)]
        start = unbeaten([each for size in likeliest for each in colourings(size)], 32)[0]
        sizings = unbeaten([replace(start, size=size) for size in sizes])
        return Finding(unbeaten(colourings(sizings[0].size)), sizings)
