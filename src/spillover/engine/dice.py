"""Random numbers that belong to an image, wherever it stands in a batch and on any device."""

import copy
import math
import random

import torch
from torch import Tensor

# Raise it with any change to the draws. Attacks that draw nothing keep their results.
VERSION = 2
FLOAT_BITS = 24


class Dice:
    """A hash of the run's seed, the image's own pixels, and a count of the numbers drawn.

    A generator for each image would cost a kernel launch for each image.
    """

    def __init__(self, images: Tensor, seed: int) -> None:
        self._images, self._position = images, random.Random(int(seed)).getrandbits(32)
        self._keys: Tensor | None = None

    def _next_words(self, count: int) -> Tensor:
        start = self._position
        self._position += count
        return _scrambled(torch.arange(start, start + count, device=self._images.device).int())

    def _image_keys(self) -> Tensor:
        if self._keys is None:
            levels = (self._images.flatten(1) * 255).round_().int().add_(1)
            weights = self._next_words(levels.shape[1])
            self._keys = _scrambled(levels.mul_(weights).sum(1, True, dtype=torch.int32))
        return self._keys

    def uniform(self, *shape: int) -> Tensor:
        """Images x shape, in [0, 1)."""
        words = _scrambled(self._image_keys() ^ self._next_words(math.prod(shape)))
        drawn = words.bitwise_and_(2**FLOAT_BITS - 1).to(self._images.dtype)
        return drawn.mul_(2**-FLOAT_BITS).view(len(drawn), *shape)

    def signed(self, *shape: int) -> Tensor:
        """Images x shape, in [-1, 1)."""
        return self.uniform(*shape).mul_(2).sub_(1)

    def normal(self, *shape: int) -> Tensor:
        return self.signed(*shape).add_(2**-FLOAT_BITS).erfinv_().mul_(math.sqrt(2))

    def of(self, rows: Tensor) -> "Dice":
        keys = self._image_keys()[rows]
        chosen = copy.copy(self)
        chosen._keys = keys
        return chosen

    def for_now(self, rows: Tensor) -> "Dice":
        """For some of the images, with draws that these dice will not repeat."""
        chosen = self.of(rows)
        self._position = random.Random(self._position).getrandbits(32)
        return chosen

    def of_views(self, rows: Tensor, numbers: Tensor) -> "Dice":
        """Dice for each numbered view of an image. View 0 draws what the image would."""
        chosen = self.of(rows)
        chosen._keys = chosen._image_keys() ^ _scrambled(numbers.int()[:, None])
        return chosen

    def catch_up(self, other: "Dice") -> None:
        """Skip the numbers that a copy has drawn."""
        self._position = max(self._position, other._position)


def _scrambled(words: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. torch shifts signed words, so the sign is masked off."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, None)):
        words ^= (words >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        if factor:
            words *= factor - 2**32
    return words
