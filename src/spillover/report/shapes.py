"""What a figure shows, as plain data. Equal data draws an equal figure, so it is drawn once."""

from collections.abc import Sequence
from typing import NamedTuple

from spillover.store.record import Array


class Line(NamedTuple):
    label: str
    series: int
    """Picks its colour and marker."""
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    stroke: str = "-"


class Panel(NamedTuple):
    title: str
    xlabel: str
    lines: list[Line]
    clean: float | None = None
    """Drawn as a level."""


class Lines(NamedTuple):
    ylabel: str
    panels: list[Panel]
    to_100: bool = False
    whole_x: bool = False
    ticks: Sequence[str] = ()
    """Names for x = 0, 1 and so on."""


class Dot(NamedTuple):
    label: str
    series: int
    x: float
    y: float
    low: float
    high: float


class Dots(NamedTuple):
    """Named points over a logarithmic axis."""

    xlabel: str
    ylabel: str
    dots: list[Dot]


class Bar(NamedTuple):
    label: str
    series: int | None
    """None is grey."""
    value: float | None
    """In percent; None if it was not measured."""
    low: float | None = None
    high: float | None = None
    heading: str = ""
    """A line of text above the bar."""
    mark: float | None = None


class Bars(NamedTuple):
    xlabel: str
    bars: list[Bar]


class Heatmap(NamedTuple):
    title: str
    rows: list[str]
    columns: list[str]
    values: Array
    outlines: list[tuple[int, int, str]]
    """A row, a column and a stroke."""
    row_groups: Sequence[str]
    column_groups: Sequence[str]


class Heatmaps(NamedTuple):
    scale: str
    dark_is_high: bool
    panels: list[Heatmap]


class Strip(NamedTuple):
    label: str
    tiles: Sequence[Array]
    """In RGB, or heat from 0 to 1."""
    captions: Sequence[str] = ()


class Sheet(NamedTuple):
    columns: list[list[Strip]]
    tile_inches: float = 0.95


Shape = Lines | Dots | Bars | Heatmaps | Sheet
