"""The table of built-in attacks and parts."""

import inspect
from collections.abc import Callable
from typing import Any

import pandas as pd

from spillover.attacks import BUILT_IN
from spillover.attacks.declaring import declaration_of, defaults_of

KINDS = {
    "views": "views",
    "change": "changed passes",
    "objective": "objective",
    "rule": "update rule",
}


def catalogue() -> pd.DataFrame:
    """A row for each name. `passes` is for each image, at the defaults."""
    return pd.DataFrame([_row(name, attack) for name, attack in sorted(BUILT_IN.items())])


def _row(name: str, attack: Callable[..., Any]) -> dict[str, Any]:
    declared = declaration_of(attack)
    parts = attack.parts() if hasattr(attack, "parts") else []
    kinds = [kind for field, kind in KINDS.items() if any(getattr(p, field) for p in parts)]
    return {
        "name": name,
        "kind": ", ".join(kinds) or "attack",
        "combines": hasattr(attack, "recipes"),
        "passes": declared.passes_with(defaults_of(attack)),
        "source": declared.source or "Spillover",
        "summary": (inspect.getdoc(attack) or "").partition("\n")[0],
    }
