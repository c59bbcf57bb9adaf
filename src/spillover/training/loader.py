"""Training batches. Each is a function of the seed and its number, so none needs saving."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from spillover import ranks
from spillover.data.images import CACHE_BYTES, Images, ahead
from spillover.data.listing import Indices
from spillover.data.pixels import Pixels, Resize
from spillover.training.recipes import Recipe


@dataclass(frozen=True)
class TrainingBatch:
    number: int
    views: list[Tensor]
    """uint8 N x H x W x 3: one for all the replays, or one for each."""
    labels: Tensor


class Loader:
    """The last, partial batch of an epoch is left out; shuffling changes who is in it."""

    def __init__(
        self, images: Images, size: int, recipe: Recipe, *, flip: bool, views: int, seed: int
    ) -> None:
        self.images, self.size, self.recipe = images, (size, size), recipe
        self.flip, self.views, self.seed = flip and recipe.augment != "none", views, seed
        self.resize: Resize = "squash" if recipe.name.startswith("paper") else "crop"
        self.labels = torch.from_numpy(images.labels)
        self.per_epoch = len(images) // recipe.batch_size
        self.own = slice(ranks.index(), None, ranks.count())
        self.resident: Pixels | None = None
        if recipe.augment != "inception" and len(images) * size * size * 3 <= CACHE_BYTES:
            self.resident = images.read(range(len(images)), self.size, self.resize)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[TrainingBatch]:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
        size = self.recipe.batch_size

        def load(number: int) -> TrainingBatch:
            positions = order[number * size : (number + 1) * size][self.own]
            # Drawn for the global batch, so that the number of ranks changes no image.
            random = np.random.default_rng([self.seed, epoch, number, 1])
            draws = random.random((self.views, size, 5))[:, self.own]
            views = [torch.from_numpy(view) for view in self._views(positions, draws)]
            return TrainingBatch(number, views, self.labels[positions])

        numbers = range(start, self.per_epoch)
        return map(load, numbers) if self.resident is not None else ahead(load, numbers, 1)

    def _views(self, positions: Indices, draws: Pixels) -> list[Pixels]:
        if self.recipe.augment == "inception":

            def crops(slot: int) -> list[Pixels]:
                image = Image.fromarray(self.images.pixels(positions[slot]))
                return [_inception_crop(image, self.size, draw) for draw in draws[:, slot]]

            views = list(np.stack(list(ahead(crops, range(len(positions)))), axis=1))
        else:
            pixels = (
                self.images.read(positions, self.size, self.resize)
                if self.resident is None
                else self.resident[positions]
            )
            if self.recipe.augment == "none":
                return [pixels]
            views = _shifted(pixels, draws)
        for view, draw in zip(views, draws, strict=True):
            mirrored = (draw[:, 4] < 0.5) & self.flip
            view[mirrored] = view[mirrored, :, ::-1]
        return views


def _shifted(pixels: Pixels, draws: Pixels) -> list[Pixels]:
    count, size = pixels.shape[:2]
    reach = max(1, round(size / 16))
    padded = np.pad(pixels, ((0, 0), (reach, reach), (reach, reach), (0, 0)), mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, size, size, 3))
    corners = (draws[..., :2] * (2 * reach + 1)).astype(int)
    return [windows[np.arange(count), corner[:, 0], corner[:, 1], 0, 0] for corner in corners]


def _inception_crop(image: Image.Image, size: tuple[int, int], draw: Pixels) -> Pixels:
    """8% to 100% of the area, at an aspect ratio from 3/4 to 4/3."""
    area, aspect = (
        image.width * image.height * (0.08 + 0.92 * draw[2]),
        (4 / 3) ** (2 * draw[3] - 1),
    )
    width = min(image.width, math.sqrt(area * aspect))
    height = min(image.height, math.sqrt(area / aspect))
    left, top = draw[0] * (image.width - width), draw[1] * (image.height - height)
    box = (left, top, min(image.width, left + width), min(image.height, top + height))
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, box))
