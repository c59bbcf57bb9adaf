"""The one exception for a user's mistake, and the wording that such messages share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class SpilloverError(ValueError):
    """Input that cannot give a right answer. The CLI prints it and exits with status 2."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    listed = [str(item) for item in items]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SpilloverError(
            f"This needs {module}, from the '{extra}' extra: "
            f"run pip install '.[{extra}]' in Spillover's folder."
        ) from error
