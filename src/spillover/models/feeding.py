"""The usual ways to feed a network: sizes, normalisations and channel orders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from spillover.models.preprocessing import Preprocessing

Numbers = tuple[float, ...]
Normalisation = tuple[Numbers, Numbers]

IMAGENET: Normalisation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISATIONS: dict[str, Normalisation] = {
    "ImageNet": IMAGENET,
    "-1 to 1": ((0.5,), (0.5,)),
    "0 to 1": ((0.0,), (1.0,)),
    "CIFAR": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "0 to 255": ((0.0,), (0.00392157,)),
    "Caffe": ((0.4076, 0.458, 0.485), (0.00392157,) * 3),
}
GREY_NORMALISATIONS: dict[str, Normalisation] = {"MNIST": ((0.1307,), (0.3081,))}
SIZES = (28, 32, 64, 96, 128, 160, 224, 256, 299, 384)


@dataclass(frozen=True)
class Feeding:
    mean: Numbers
    std: Numbers
    size: int | None
    bgr: bool = False
    grey: bool = False

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> "Feeding":
        given = preprocessing
        return cls((), (), given.size, given.bgr, given.grey).normalised(given.mean, given.std)

    def normalised(self, mean: Sequence[float], std: Sequence[float]) -> "Feeding":
        """With one number wherever one is enough, so that equal feedings compare equal."""
        if self.grey or len(set(mean)) == len(set(std)) == 1:
            mean, std = [fmean(mean)], [fmean(std)]
        return replace(self, mean=_rounded(mean), std=_rounded(std))

    def colourings(self) -> list["Feeding"]:
        """Its own and each usual normalisation, in both channel orders."""
        usual = NORMALISATIONS | (GREY_NORMALISATIONS if self.grey else {})
        orders = [self] if self.grey else [self, replace(self, bgr=not self.bgr)]
        pairs = [(self.mean, self.std), *usual.values()]
        return list(dict.fromkeys(each.normalised(*pair) for each in orders for pair in pairs))

    def sizings(self, own_side: int | None) -> list["Feeding"]:
        """Its own size, the images' and the usual ones, short of those that are far too large."""
        largest = max(224, min(2 * (self.size or 224), own_side or SIZES[-1]))
        sizes = [size for size in (own_side, *SIZES) if size and size <= largest]
        return list(dict.fromkeys([self, *(replace(self, size=size) for size in sizes)]))

    def preprocessing(self, crop: float) -> Preprocessing:
        return Preprocessing(self.mean, self.std, self.size, crop, self.grey, self.bgr)

    def keys(self) -> dict[str, Any]:
        """As a card states it."""
        order = "bgr" if self.bgr else "rgb"
        return {"mean": [*self.mean], "std": [*self.std], "size": self.size, "channels": order}

    def resembles(self, other: "Feeding") -> bool:
        """As the statistics of two sets of photographs do."""
        spread = np.abs(np.log(np.divide(self.std, other.std))).max()
        return bool(np.abs(np.subtract(self.mean, other.mean)).max() < 0.1 and spread < 0.2)

    @property
    def colouring(self) -> str:
        return self.normalisation + (" in BGR" if self.bgr else "")

    @property
    def normalisation(self) -> str:
        usual = (NORMALISATIONS | GREY_NORMALISATIONS).items()
        names = (name for name, pair in usual if self.normalised(*pair) == self)
        return next(names, f"mean {[*self.mean]}, std {[*self.std]}")


def _rounded(numbers: Sequence[float]) -> Numbers:
    return tuple(float(f"{number:.6g}") for number in numbers)
