"""What the figures share. Colours are Okabe and Ito's, and marks differ in shape too."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX<>"
TRAINING_COLOURS = {"ST": COLOURS[0], "AT": COLOURS[1]}
GREY = "#777777"
WIDE_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Microsoft YaHei", "Arial Unicode MS")
LONGEST_LABEL = 44
DPI = 130


@dataclass(frozen=True)
class Plot:
    name: str
    section: str
    caption: str
    figure: Figure

    def render(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        metadata = {"CreationDate": None} if kind == "pdf" else {}
        self.figure.savefig(buffer, format=kind, dpi=DPI, metadata=metadata)
        # Laying out costs as much as drawing, and the next format can keep this layout.
        self.figure.set_layout_engine(None)
        return buffer.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    style: Any = {
        "font.family": ["DejaVu Sans", *(name for name in WIDE_FONTS if name in installed)],
        "font.size": 9,
        "axes.titlesize": 9,
        "text.parse_math": False,
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
    with mpl.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def short(name: str, longest: int = LONGEST_LABEL) -> str:
    """Cut in the middle: names differ at their ends."""
    name, half = " ".join(name.split()), longest // 2
    return name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}"


def inches_for(names: Any, font_size: float = 9) -> float:
    return max((len(short(name)) for name in names), default=0) * font_size * 0.0082


def grid(
    count: int, across: int, width: float, height: float, spare: float = 0.5
) -> tuple[Figure, list[Any]]:
    """`count` panels of this size each, with `spare` inches below for a legend."""
    columns = min(count, across)
    rows = -(-count // columns)
    figure = new_figure(max(5, columns * width), rows * height + spare)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend_below(figure: Figure, axes: list[Any], across: int = 4) -> None:
    entries = {line.get_label(): line for ax in axes for line in (*ax.lines, *ax.collections)}
    entries = {label[1:]: line for label, line in entries.items() if label.startswith(" ")}
    figure.legend(
        list(entries.values()),
        [f" {label}" for label in entries],
        loc="outside lower center",
        ncols=across,
    )
