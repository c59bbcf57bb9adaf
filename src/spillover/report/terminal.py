"""Results as tables on standard output."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spillover.progress import show_duration
from spillover.report.formats import numeric_columns
from spillover.report.results import Results
from spillover.report.tables import all_tables
from spillover.report.wording import finding

MOST_COLUMNS = 18
MOST_ROWS = 80


def console() -> Console:
    screen = Console(markup=False, emoji=False, highlight=False)
    # A pipe or a file has no width to respect.
    screen.width = screen.width if screen.is_terminal else 400
    return screen


def print_table(shown: pd.DataFrame, title: str = "", caption: str = "") -> None:
    screen, table = (
        console(),
        Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)),
    )
    for column, numeric in zip(shown.columns, numeric_columns(shown), strict=True):
        table.add_column(Text(column), justify="right" if numeric else "left", overflow="fold")
    for row in shown.to_numpy():
        table.add_row(*map(Text, row))
    if title:
        screen.print(f"\n{title}", style="bold", soft_wrap=True)
    screen.print(table)
    if caption:
        screen.print(caption, style="dim", soft_wrap=True)


def print_results(results: Results) -> None:
    for table in all_tables(results.summary):
        if (
            table.in_terminal
            and table.shown.shape[1] <= MOST_COLUMNS
            and len(table.shown) <= MOST_ROWS
        ):
            print_table(table.shown, table.title, table.caption)
    lines = ["", *finding(results.summary), "", f"Report: {results.folder / 'report.html'}"]
    console().print("\n".join(lines), soft_wrap=True)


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
