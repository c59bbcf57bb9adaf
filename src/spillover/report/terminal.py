"""Results as tables on standard output."""

import sys
from collections.abc import Collection
from typing import Any

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spillover.progress import show_duration
from spillover.report.formats import cell_widths, column_blocks, numeric_columns
from spillover.report.results import Results

TONES = {"pass": "green", "fail": "red"}


def console() -> Console:
    screen = Console(markup=False, emoji=False, highlight=False)
    # A pipe or a file has no width to respect.
    screen.width = screen.width if screen.is_terminal else 400
    return screen


def print_table(
    shown: pd.DataFrame, title: str = "", caption: str = "", bold: Collection[tuple[int, int]] = ()
) -> None:
    """Columns of numbers that do not fit the screen go on below."""
    screen, numeric = console(), numeric_columns(shown)
    words = (max(map(cell_len, name.split()), default=0) for name in shown.columns)
    widths = [*map(max, cell_widths(shown), words)]
    can_split = all(numeric[1:])
    blocks = column_blocks([w + 2 for w in widths], screen.width if can_split else sys.maxsize)
    if title:
        screen.print(f"\n{title}", style="bold", soft_wrap=True)
    for block in blocks:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for column in block:
            justify: Any = "right" if numeric[column] else "left"
            width = widths[column] if can_split and screen.is_terminal else None
            table.add_column(
                Text(shown.columns[column]), justify=justify, overflow="fold", width=width
            )
        for number, row in enumerate(shown.to_numpy()):
            table.add_row(*(Text(row[c], "bold" * ((number, c) in bold)) for c in block))
        screen.print(*[""] * (block is not blocks[0]), table)
    if caption:
        screen.print(caption, style="dim", soft_wrap=True)


def print_results(results: Results) -> None:
    for table in results.main_tables:
        print_table(table.shown, table.title, table.caption, table.bold)
    text = Text(f"\n{results.outline.to_text()}\n\nReport: {results.folder / 'report.html'}")
    for point in results.outline.points:
        if point.tone in TONES:
            text.highlight_words([str(point)], TONES[point.tone])
    console().print(text, soft_wrap=True)


def print_estimate(jobs: pd.DataFrame) -> None:
    total = {"stage": "total", "job": ""} | jobs[["passes", "bytes", "seconds"]].sum().to_dict()
    jobs = pd.concat([jobs, pd.DataFrame([total])])
    shown = jobs[["stage", "job"]].assign(
        images=jobs.images.map("{:,.0f}".format, na_action="ignore").fillna(""),
        passes=jobs.passes.map("{:,.0f}".format),
        disk=(jobs.bytes / 1e6).map("{:,.1f} MB".format),
        time=jobs.seconds.map(show_duration),
    )
    print_table(shown, caption="From scratch, in one process, if nothing stops early.")
