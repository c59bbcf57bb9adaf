"""The one exception for a user's mistake, and the wording that such messages share."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType

SWITCHES = {"allow_chance", "floats", "force", "lossy", "skip_corrupt", "train_panel"}
# A whole shell command is left as it is.
FLAG = re.compile(
    r"\bspillover [a-z]+ [^`\n]*"
    r"|(?<=[ (])--(?P<flag>allow-chance|class-order|data|defence|examples|floats|force|lossy|"
    r"max-clean-loss|norm|out|panel-minutes|panel|resize|size|skip-corrupt|train-panel)\b"
)


class SpilloverError(ValueError):
    """Input that cannot give a right answer. The CLI prints it and exits with status 2.

    Messages are written with flags. Outside the CLI, a flag is shown as its keyword.
    """

    names_flags = False

    def __str__(self) -> str:
        message = super().__str__()
        return message if self.names_flags else FLAG.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    if not found["flag"]:
        return found[0]
    keyword = found["flag"].replace("-", "_")
    return f"{keyword}=True" if keyword in SWITCHES else f"`{keyword}`"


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
