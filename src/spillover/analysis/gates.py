"""A gate passes only when the unfavourable end of its interval clears its threshold."""

import math
from dataclasses import dataclass

from spillover.analysis.intervals import Estimate, Z


@dataclass(frozen=True)
class Gate:
    name: str
    measure: str
    threshold: float
    is_least: bool
    """The threshold is the least that may be measured, and not the most."""
    estimate: Estimate | None
    images: int
    against: str = ""
    """The model from which the estimate is a difference, if it is one."""

    @property
    def passed(self) -> bool:
        if self.estimate is None:
            return False
        _, low, high = self.estimate
        return low >= self.threshold if self.is_least else high <= self.threshold

    @property
    def is_close(self) -> bool:
        """It fails, though more images might pass it."""
        estimate = self.estimate
        return bool(
            estimate and not self.passed and estimate.low <= self.threshold <= estimate.high
        )

    @property
    def images_needed(self) -> int | None:
        """About how many would settle a close case, if the figure stayed as it is."""
        if not (self.estimate and self.is_close) or self.estimate.value == self.threshold:
            return None
        value, low, high = self.estimate
        if self.against:
            spread = self.images * ((high - low) / 2) ** 2
        elif not (spread := Z**2 * self.threshold * (100 - self.threshold)):
            return None
        return max(self.images + 1, math.ceil(spread / (value - self.threshold) ** 2))
