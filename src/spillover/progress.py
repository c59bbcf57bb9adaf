"""Progress bars and notices, on standard error."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

LOG_EVERY_SECONDS = 30
BAR_AND_COUNTS = 32

# Names come from users, so nothing printed is read as markup.
console = Console(
    stderr=True,
    markup=False,
    emoji=False,
    highlight=False,
    quiet=os.environ.get("RANK", "0") != "0",
)


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


@contextmanager
def shown(is_shown: bool) -> Iterator[None]:
    """Silences bars and notices for a while. The report keeps the notes that matter."""
    was_quiet, console.quiet = console.quiet, console.quiet or not is_shown
    try:
        yield
    finally:
        console.quiet = was_quiet


def show_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. A log file gets a line now and then instead."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    half = max(8, (console.width - BAR_AND_COUNTS) // 2)
    brief = title if len(title) <= 2 * half else f"{title[: half - 1]}…{title[-half:]}"
    task = bar.add_task(brief, total=total, completed=done)
    logged = time.monotonic()

    def advance(count: float) -> None:
        nonlocal logged
        bar.advance(task, count)
        if not console.is_terminal and time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged = time.monotonic()
            state = bar.tasks[0]
            left = f", {show_duration(state.time_remaining)} left" if state.time_remaining else ""
            say(f"{title}: {state.completed:.0f}/{total}{left}")

    with bar:
        yield advance
        bar.update(task, completed=round(bar.tasks[0].completed))
