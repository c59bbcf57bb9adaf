"""The leaderboard as a table, and as a figure of strength against cost."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from spillover.analysis import frames
from spillover.analysis.intervals import Estimate
from spillover.analysis.leaderboard import Board
from spillover.analysis.summary import Summary
from spillover.report.formats import show
from spillover.report.labels import MEASURES, DisplayNames, behind, counted
from spillover.report.plot import Plot
from spillover.report.shapes import Bar, Bars, Dot, Dots
from spillover.report.table import MARKS, Table


def name_of(board: Board, kind: str) -> str:
    parts = kind, board.threat.slug if board.threat else "", "targeted" * board.targeted
    return "-".join(filter(None, parts))


def at_budget(board: Board) -> str:
    return f" at {board.threat}" if board.threat else ""


def with_targets(board: Board) -> pd.DataFrame:
    """The table, then a column for each target and defence under its full name."""
    targets = board.by_target.set_axis([behind(*model) for model in board.columns], axis=1)
    return pd.concat([board.table, targets], axis=1)


def _significant(value: float) -> str:
    options = {"precision": 2, "fractional": False, "trim": "-"}
    return "" if np.isnan(value) else np.format_float_positional(value, **options)  # type: ignore[arg-type]


def _table(summary: Summary, board: Board) -> Table:
    rows, short, baseline = board.table, DisplayNames(summary.models), board.baseline.name

    def estimates(name: str) -> list[str]:
        ends = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        return [Estimate(*each).show() for each in ends]

    spreads = [
        f"{row.seeds} ({row.lowest_seed:.1f} to {row.highest_seed:.1f})" * (row.seeds > 1)
        for row in rows.itertuples()
    ]
    # Each is a heading, its cells, and the values of which the highest is bold.
    columns = [
        ("attack", rows.attack, None),
        ("mean", estimates("success_rate"), rows.success_rate),
        ("difference", np.where(rows.attack == baseline, "", estimates("difference")), None),
        ("seeds", spreads, None),
        ("passes", [show(count).removesuffix(".0") for count in rows.passes], None),
        ("seconds", rows.seconds.map(_significant), None),
        ("RMS", rows.rms.map(show), None),
        ("SSIM", [show(value, 3) for value in rows.ssim], None),
        ("defended", rows.defended.map(show), rows.defended),
    ]
    marks = [frames.mark(summary, board.example(model)) for model in board.columns]
    for index, (model, mark) in enumerate(zip(board.columns, marks, strict=True)):
        rates = board.by_target[index]
        columns.append((short(*model) + mark, rates.map(show), rates))
    columns = [column for column in columns if any(column[1])]
    bold = {
        (int(row), index)
        for index, (*_, values) in enumerate(columns)
        if values is not None
        for row in np.flatnonzero(values.round(6) == values.round(6).max())
    }
    shown = pd.DataFrame([list(cells) for _, cells, _ in columns], [name for name, *_ in columns]).T
    caption = _caption(board, short) + f" {MARKS}" * any(marks)
    title = f"{'Targeted attacks' if board.targeted else 'Attacks'}{at_budget(board)}"
    name = name_of(board, "leaderboard")
    return Table(name, "Leaderboard", title, caption, with_targets(board), shown, True, bold)


def _caption(board: Board, short: DisplayNames) -> str:
    surrogates = list(dict.fromkeys(place.surrogate for place in board.averaged))
    source = short(surrogates[0]) if len(surrogates) == 1 else f"{len(surrogates)} surrogates"
    sentences = [
        f"{MEASURES[board.measured].capitalize()} (%) from {source}, on "
        f"{counted(len(board.images), 'image')}. The difference is from {board.baseline.name}, "
        "image by image. Costs are per image."
    ]
    if any(place.defence for place in board.places) and not board.averaged[0].defence:
        sentences.append("The mean is over undefended targets.")
    if board.is_among_relatives:
        sentences.append(
            "Every target is related to its surrogate, so here they do enter the mean."
        )
    if board.left_out:
        sentences.append(f"Left out, as run on other models: {', '.join(board.left_out)}.")
    return " ".join(sentences)


def leaderboard_tables(summary: Summary) -> list[Table]:
    return [_table(summary, board) for board in summary.boards]


def strength_and_cost(summary: Summary) -> Iterator[Plot]:
    """As bars, where fewer than two attacks have a count of passes."""
    for board in summary.boards:
        dots = [
            Dot(entry.name, int(not entry.is_baseline), passes, *board.means[entry].rate())
            for entry, passes in zip(board.entries, board.table.passes, strict=True)
        ]
        name, measure = name_of(board, "cost"), f"mean {MEASURES[board.measured]} (%)"
        counts = [dot for dot in dots if dot.x > 0]
        if len(counts) > 1:
            caption = f"Strength against cost{at_budget(board)}: higher and further left is better."
            if uncounted := [dot.label for dot in dots if dot not in counts]:
                caption += f" No passes were counted for {', '.join(uncounted)}."
            yield Plot(
                name, "Leaderboard", caption, Dots("gradient passes per image", measure, counts)
            )
        else:
            bars = [Bar(dot.label, dot.series, dot.y, dot.low, dot.high) for dot in dots]
            yield Plot(name, "Leaderboard", f"Strength{at_budget(board)}.", Bars(measure, bars))
