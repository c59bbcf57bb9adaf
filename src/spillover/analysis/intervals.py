"""95% intervals. They cover the sampling of images, not of models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from spillover.store.record import Array

RESAMPLES = 2000
Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def show(self, digits: int = 1) -> str:
        return f"{self.value:.{digits}f} [{self.low:.{digits}f}, {self.high:.{digits}f}]"


def wilson(right: Array) -> Estimate:
    """In percent."""
    return around(100 * int(right.sum()) / len(right), len(right))


def around(percent: float, count: float) -> Estimate:
    """Wilson's interval. For a mean of several outcomes on each image, it errs on the wide side."""
    share = percent / 100
    middle = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * (share * (1 - share) / count + Z**2 / (4 * count**2)) ** 0.5 / (1 + Z**2 / count)
    return Estimate(percent, max(0, 100 * (middle - half)), min(100, 100 * (middle + half)))


def paired(first: Array, second: Array) -> Estimate:
    """The mean difference in points, on the images that both have.

    Half an image is added each way, so that few images that happen to agree prove nothing.
    """
    count = min(len(first), len(second))
    change = 100 * (first[:count].astype(float) - second[:count])
    mean, half = float(change.mean()), Z * float(count * change.var() + 100**2) ** 0.5 / count
    return Estimate(mean, max(-100, mean - half), min(100, mean + half))


@dataclass(frozen=True)
class Measure:
    """A mean over images, with each image's share of its error.

    Sums and differences keep the shares image by image, which is what pairs the bootstrap.
    """

    value: float
    shares: Array
    counted: Array

    @classmethod
    def of(cls, values: Array, images: Array, universe: int) -> "Measure":
        shares, counted = np.zeros(universe), np.zeros(universe, dtype=bool)
        mean = float(np.mean(values))
        shares[images], counted[images] = (values - mean) / len(values), True
        return cls(mean, shares, counted)

    def __sub__(self, other: "Measure") -> "Measure":
        counted = self.counted | other.counted
        return Measure(self.value - other.value, self.shares - other.shares, counted)

    def estimate(self) -> Estimate:
        shares = self.shares[self.counted].astype(np.float32)
        errors = np.concatenate([block @ shares for block in _resamples(len(shares))])
        low, high = np.quantile(errors, [0.025, 0.975])
        return Estimate(self.value, self.value + float(low), self.value + float(high))

    def rate(self) -> Estimate:
        """Of a percentage. Where all images agree the bootstrap has no width, and Wilson's does."""
        return self.estimate() if self.shares.any() else around(self.value, int(self.counted.sum()))


def mean_of(measures: Iterable[Measure]) -> Measure:
    iterator = iter(measures)
    first = next(iterator)
    value, shares, counted, count = first.value, first.shares.copy(), first.counted.copy(), 1
    for measure in iterator:
        value, count = value + measure.value, count + 1
        shares += measure.shares
        counted |= measure.counted
    return Measure(value / count, shares / count, counted)


@lru_cache(maxsize=2)
def _resamples(images: int) -> Sequence[Array]:
    """How often each image is drawn in each resample, in blocks that bound memory."""
    random = np.random.default_rng(0)

    def one() -> Array:
        return np.bincount(random.integers(images, size=images), minlength=images).astype(np.uint8)

    return [np.stack([one() for _ in range(100)]) for _ in range(RESAMPLES // 100)]
