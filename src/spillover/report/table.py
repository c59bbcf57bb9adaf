"""A table twice: its numbers, and the text that a page, a paper or a terminal shows."""

from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from spillover.analysis.intervals import Estimate
from spillover.report.formats import show
from spillover.report.labels import DisplayNames
from spillover.threat import Threat

MARKS = "* white-box; † shared weights or architecture. Neither enters a mean."
NAME_COLUMNS = ("surrogate", "target", "model", "member", "first", "second")


@dataclass(frozen=True)
class Table:
    name: str
    section: str
    title: str
    caption: str
    numbers: pd.DataFrame
    shown: pd.DataFrame
    in_terminal: bool = False
    bold: Collection[tuple[int, int]] = ()
    """Rows and columns of `shown`."""


def as_text(
    frame: pd.DataFrame, short: DisplayNames | None = None, digits: int = 1
) -> pd.DataFrame:
    """An estimate's three columns become one, budgets are in levels, and names are short."""
    frame = frame.copy()
    for name in [column.removesuffix("_low") for column in frame if column.endswith("_low")]:
        bounds = frame.pop(f"{name}_low"), frame.pop(f"{name}_high")
        places = [3 if claim == "7" else digits for claim in frame.get("claim", frame[name])]
        frame[name] = [
            "" if pd.isna(value) else Estimate(value, low, high).show(place)
            for value, low, high, place in zip(frame[name], *bounds, places, strict=True)
        ]
    if "eps" in frame:
        threats = map(Threat, frame.pop("norm"), frame["eps"].astype(float))
        frame["eps"] = ["" if pd.isna(threat.eps) else str(threat) for threat in threats]
    if short:
        frame = frame.assign(**{n: frame[n].map(short) for n in NAME_COLUMNS if n in frame})
    cells = [[show(value, digits) for value in row] for row in frame.to_numpy(object)]
    shown = pd.DataFrame(cells, columns=[name.replace("_", " ") for name in frame], dtype=object)
    return shown.loc[:, (shown != "").any()] if cells else shown
