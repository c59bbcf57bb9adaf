"""Users' text as file names, and names kept apart."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

LONGEST_NAME = 60


def safe_name(text: str) -> str:
    """One path component, which no shell or spreadsheet reads as anything but a name."""
    return re.sub(r"^[.-]|[^\w.-]", "_", text)[-LONGEST_NAME:].lstrip(".-") or "_"


def distinct(names: Iterable[str], key: Callable[[str], str] = str.casefold) -> list[str]:
    """Numbered where they would collide; by default, even on a file system that ignores case."""
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    result = []
    for name in names:
        candidate = name
        while key(candidate) in taken:
            repeats[name] += 1
            candidate = f"{name}-{repeats[name] + 1}"
        taken.add(key(candidate))
        result.append(candidate)
    return result
