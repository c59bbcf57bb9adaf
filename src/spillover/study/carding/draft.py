"""A model card in the making, and its text."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

# Loading names what is commented out. A size has a default, so it needs a mark that fails.
BLANKS = {
    "arch": '# arch = "NAME", or factory = "module:function"',
    "mean": "# mean = [R, G, B]",
    "std": "# std = [R, G, B]",
    "size": 'size = "?"',
}
# tomli_w gives each number of a list its own line.
NUMBERS = re.compile(r"\[\n([-\d.e,\s]+),\n\]")


@dataclass
class Draft:
    """What `card` wrote. With anything `missing`, the file is a template, and does not load."""

    path: Path
    keys: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """The reason for each key that is left to fill in."""
    notes: list[str] = field(default_factory=list)
    evidence: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Clean accuracy in percent, with its 95% interval, for everything that was tried."""

    def leave(self, reason: str, *keys: str) -> None:
        """Those of the keys that are not known already."""
        left = {key: reason for key in keys if key not in self.keys}
        self.missing |= left
        self.notes += [] if left else [reason]

    def gaps(self) -> list[tuple[str, list[str]]]:
        """The missing keys, by reason."""
        reasons = dict.fromkeys(self.missing.values())
        return [(why, [key for key in self.missing if self.missing[key] == why]) for why in reasons]

    def text(self) -> str:
        parts = [_comment(*self.notes)]
        parts += [
            "\n".join([_comment(why), *map(BLANKS.__getitem__, keys)]) for why, keys in self.gaps()
        ]
        keys = NUMBERS.sub(
            lambda found: f"[{' '.join(found[1].split())}]", tomli_w.dumps(self.keys)
        )
        return "\n\n".join([*filter(None, parts), keys])


def _comment(*sentences: str) -> str:
    return "\n".join(f"# {line}" for each in sentences for line in textwrap.wrap(each, 98))
