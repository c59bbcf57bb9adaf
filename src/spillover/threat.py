"""A threat: a norm, and a budget in it over pixels in [0,1] (no torch)."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from spillover.errors import SpilloverError

LEVELS = 255
Norm = Literal["linf", "l2"]


def parse_number(value: str | float) -> float:
    """A budget in any norm, as a number or a fraction."""
    try:
        top, slash, bottom = str(value).partition("/")
        eps = float(top) / float(bottom) if slash else float(value)
    except (ValueError, TypeError, ZeroDivisionError):
        raise SpilloverError(
            f"'{value}' is not a budget. Write it as 16/255, or in L2 as 0.5."
        ) from None
    if not math.isfinite(eps) or eps < 0:
        raise SpilloverError(f"A budget is a finite number from 0, not {value}.")
    return eps


@dataclass(frozen=True, order=True)
class Threat:
    norm: Norm
    eps: float

    @classmethod
    def of(cls, eps: str | float, norm: Norm = "linf") -> "Threat":
        if norm not in get_args(Norm):
            raise SpilloverError(f"The norm is linf or l2, not '{norm}'.")
        budget = parse_number(eps)
        if norm == "linf" and budget >= 1:
            raise SpilloverError(
                f"An L-infinity budget is a fraction of the pixel range, so {eps} is too large: "
                f"did you mean {budget:g}/255? Or, for an L2 budget, set the norm to l2."
            )
        return cls(norm, budget)

    @property
    def amount(self) -> float:
        """The number that people quote: levels in L-infinity, the budget itself in L2."""
        return self.eps * LEVELS if self.norm == "linf" else self.eps

    @property
    def unit(self) -> str:
        return "/255" if self.norm == "linf" else "L2"

    @property
    def slug(self) -> str:
        """For file names."""
        return f"{self.amount:.6g}" if self.norm == "linf" else f"l2-{self.amount:.6g}"

    def __str__(self) -> str:
        return f"{self.amount:.6g}/255" if self.norm == "linf" else f"L2 {self.amount:.6g}"

    @property
    def fits_8_bits(self) -> bool:
        return self.norm != "linf" or abs(self.amount - round(self.amount)) <= 0.002

    def in_8_bits(self) -> "Threat":
        """An L-infinity budget as an exact number of levels; one between two is refused."""
        if not self.fits_8_bits:
            raise SpilloverError(
                f"A budget of {self.eps:.6g} is {self}, which 8-bit images cannot hold. Use "
                f"{math.floor(self.amount)}/255 or {math.ceil(self.amount)}/255, or score floats "
                "with --floats (floats = true in a study file)."
            )
        if self.norm == "l2" and 0 < self.eps < 1 / LEVELS:
            raise SpilloverError(
                f"{self} is less than one level of one pixel. Score floats with --floats."
            )
        return Threat("linf", round(self.amount) / LEVELS) if self.norm == "linf" else self
