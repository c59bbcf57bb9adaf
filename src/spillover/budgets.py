"""Budgets: fractions of the pixel range, written as 16/255."""

import math

from spillover.errors import SpilloverError

LEVELS = 255


def parse_budget(value: str | float) -> float:
    try:
        top, slash, bottom = str(value).partition("/")
        eps = float(top) / float(bottom) if slash else float(value)
    except (ValueError, TypeError, ZeroDivisionError):
        raise SpilloverError(f"'{value}' is not a budget. Write it as 16/255.") from None
    if not math.isfinite(eps) or eps < 0:
        raise SpilloverError(f"A budget lies between 0 and 1, not {value}.")
    if eps >= 1:
        raise SpilloverError(
            f"A budget is a fraction of the pixel range, so {value} is too large: "
            f"did you mean {eps:g}/255?"
        )
    return eps


def show_budget(eps: float) -> str:
    return f"{eps * LEVELS:.6g}/255"


def on_a_level(eps: float) -> float:
    """The budget as an exact number of 8-bit levels; one between two levels is refused."""
    levels = eps * LEVELS
    if abs(levels - round(levels)) > 0.002:
        raise SpilloverError(
            f"A budget of {eps:.6g} is {show_budget(eps)}, which 8-bit images cannot hold. Use "
            f"{math.floor(levels)}/255 or {math.ceil(levels)}/255, or score floats with --floats "
            "(floats = true in a study file)."
        )
    return round(levels) / LEVELS
