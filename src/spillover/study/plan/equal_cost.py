"""Give an attack a stated number of passes, by whatever whole numbers its declared cost follows."""

from bisect import bisect_right
from collections.abc import Callable, Collection
from typing import Any

from spillover.attacks.declaring import declaration_of, defaults_of
from spillover.errors import SpilloverError

STEPS = "steps"


def within_passes(
    name: str,
    attack: Callable[..., Any],
    arguments: dict[str, Any],
    fixed: Collection[str],
    passes: int,
) -> dict[str, Any]:
    """Fewer copies first, the most numerous ahead of the rest; then as many steps as fit."""
    values, declared = defaults_of(attack) | arguments, declaration_of(attack)
    if declared.passes is None:
        raise SpilloverError(f"{name} must `declare` its passes to be given {passes} of them.")

    def cost(**changed: int) -> float:
        return declared.passes_with(values | changed) or 0

    def most(key: str, highest: int) -> int:
        return max(
            1, bisect_right(range(1, highest + 1), float(passes), key=lambda n: cost(**{key: n}))
        )

    counts = [k for k, v in values.items() if type(v) is int and v >= 1 and k not in fixed]
    dials = [key for key in counts if cost(**{key: values[key] + 1}) > cost()]
    for key in sorted(set(dials) - {STEPS}, key=lambda key: (-values[key], key)):
        values[key] = most(key, values[key] if STEPS in dials else passes)
    if STEPS in dials:
        values[STEPS] = most(STEPS, passes)
    if cost() > passes:
        raise SpilloverError(f"{name} takes {cost():g} passes with these settings, not {passes}.")
    return arguments | {key: values[key] for key in dials}
