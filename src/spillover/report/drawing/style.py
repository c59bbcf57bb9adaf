"""What the figures share. Colours are Okabe and Ito's, and marks differ in shape too."""

import io
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from rich.cells import cell_len

from spillover.report.drawing.fonts import OWN_FONT, family_of

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX<>"
GREY = "#8c949c"
LONGEST_LABEL = 36
# A figure of this width is still legible on a phone.
INCHES = 5.0


class ShownFigure(Figure):
    """A notebook shows it even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def styled(fonts: Sequence[str] = ()) -> AbstractContextManager[None]:
    style: Any = {
        "font.family": [OWN_FONT, *map(family_of, fonts)],
        "font.size": 9.5,
        "axes.titlesize": 9.5,
        "figure.labelsize": 9.5,
        "text.parse_math": False,
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
    return mpl.rc_context(style)


def new_figure(width: float, height: float) -> Figure:
    return ShownFigure((width, height), layout="constrained")


def colour(series: int | None) -> str:
    return GREY if series is None else COLOURS[series % len(COLOURS)]


def marks(series: int) -> dict[str, Any]:
    return {"color": colour(series), "marker": MARKERS[series % len(MARKERS)]}


def short(name: str, longest: int = LONGEST_LABEL) -> str:
    """Cut in the middle: names differ at their ends."""
    name, half = " ".join(name.split()), longest // 2
    return name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}"


def inches_for(names: Iterable[str]) -> float:
    return 0.076 * max((cell_len(short(name)) for name in names), default=0)
