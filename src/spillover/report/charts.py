"""A study's charts: training types, the trend of Fig. 3, budgets (Fig. 6), dose and training."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from spillover.analysis.intervals import wilson
from spillover.analysis.matrices import usual_measure
from spillover.analysis.mechanism import KINDS
from spillover.analysis.regimes import TRANSFER, doses
from spillover.analysis.summary import Summary
from spillover.report.labels import (
    MEASURES,
    DisplayNames,
    behind,
    suffix_for,
    title_of,
    training_pairs,
)
from spillover.report.plot import Plot
from spillover.report.shapes import Bar, Bars, Line, Lines, Panel
from spillover.store.record import Cell
from spillover.threat import Threat

GROUPS = ["AT→AT", "AT→ST", "ST→AT", "ST→ST"]
TRAINING_SERIES = {"ST": 0, "AT": 1}
MOST_LINES = 7
STROKES = ("-", "--", ":")


def _line(label: str, series: int, x: Any, rows: pd.DataFrame, y: str = "accuracy") -> Line:
    values = (rows[f"{y}{end}"].tolist() for end in ("", "_low", "_high"))
    return Line(label, series, list(x), *values)


def _main_means(summary: Summary, by: str) -> pd.DataFrame:
    """Of the main matrix, among models whose training is known."""
    means = summary.means.assign(trainings=training_pairs(summary.means))
    place = means[["attack", "eps", "norm", "defence"]].astype(object).fillna(-1)
    same = (place == [-1 if part is None else part for part in summary.matrices[0].place]).all(
        axis=1
    )
    return means[same & (means.by == by) & means.trainings.isin(GROUPS)]


def training_types(summary: Summary) -> Iterator[Plot]:
    if summary.means.empty or summary.matrices[0].targeted:
        return
    means, bars, last = _main_means(summary, "training"), [], ""
    if means.surrogate_training.nunique() < 2:
        return
    for row in means.sort_values(["target_training", "surrogate_training"]).itertuples():
        heading = f"{row.target_training} targets, {row.clean_accuracy:.1f}% clean"
        heading = heading.removesuffix(", nan% clean") * (row.target_training != last)
        label, series = f"from {row.surrogate_training}", TRAINING_SERIES[row.surrogate_training]
        bars.append(Bar(label, series, row.accuracy, row.accuracy_low, row.accuracy_high, heading))
        last = row.target_training
    caption = f"The accuracy left by {title_of(summary.matrices[0])}: shorter is stronger transfer."
    yield Plot("training-types", "Transfer", caption, Bars("target accuracy (%)", bars))


def architecture_trend(summary: Summary) -> Iterator[Plot]:
    if summary.means.empty:
        return
    if (means := _main_means(summary, "kind")).surrogate_training.nunique() < 2:
        return
    matrix = summary.matrices[0]
    lines = [
        _line(kinds, index, rows.trainings.map(GROUPS.index), rows, matrix.measured)
        for index, (kinds, rows) in enumerate(means.groupby("group"))
    ]
    panel, measure = Panel(title_of(matrix), "surrogate→target", lines), MEASURES[matrix.measured]
    caption = f"Mean {measure} by training and kind, with 95% intervals."
    shape = Lines(f"{measure} (%)", [panel], ticks=GROUPS)
    yield Plot("architecture-trend", "Architecture", caption, shape)


def _amounts(rows: pd.DataFrame, eps: str = "eps", norm: str = "norm") -> list[float]:
    return [threat.amount for threat in map(Threat, rows[norm], rows[eps])]


def _curve(summary: Summary, label: str, series: int, cells: Sequence[Cell]) -> Line:
    points = sorted(
        (cell.threat.amount, *wilson(summary.outcomes(cell, usual_measure(cell))[1]))
        for cell in cells
        if cell.threat
    )
    x, y, low, high = zip(*points, strict=True)
    return Line(label, series, x, y, low, high, STROKES[series % len(STROKES)])


def white_box(summary: Summary) -> Iterator[Plot]:
    """For each norm and aim: the models together, and a panel for each with its attacks."""
    short, order = DisplayNames(summary.models), summary.by_training(summary.models)
    groups: dict[Any, dict[tuple[str, str], list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(
        summary.white_box, key=lambda c: (c.goals is not None, order.index(c.target))
    ):
        if cell.threat:
            groups[suffix_for(cell), cell.threat.norm, usual_measure(cell)][cell.model].append(cell)
    for (suffix, norm, measured), models in groups.items():
        xlabel, ylabel = f"budget ({Threat(norm, 0).unit})", f"{MEASURES[measured]} (%)"
        if not summary.audit:
            yield _models_together(summary, models, f"robustness{suffix}", xlabel, ylabel)
        attacks = list(dict.fromkeys(cell.attack for cells in models.values() for cell in cells))
        panels = []
        for model, cells in models.items():
            by_attack = ([cell for cell in cells if cell.attack == attack] for attack in attacks)
            lines = [_curve(summary, c[0].attack, i, c) for i, c in enumerate(by_attack) if c[1:]]
            clean = summary.control(cells[0], "clean", measured)
            panels += [Panel(short(*model), xlabel, lines, clean)] if lines else []
        if panels:
            caption = f"White-box {MEASURES[measured]} against the budget."
            shape = Lines(ylabel, panels, True, norm == "linf")
            yield Plot(f"white-box{suffix}", "White-box", caption, shape)


def _models_together(
    summary: Summary, models: Mapping[tuple[str, str], list[Cell]], name: str, x: str, y: str
) -> Plot:
    short = DisplayNames(summary.models)
    strongest = {short(*model): summary.strongest(cells) for model, cells in models.items()}
    if len(models) <= MOST_LINES and all(len(cells) > 1 for cells in strongest.values()):
        lines = [_curve(summary, label, i, own) for i, (label, own) in enumerate(strongest.items())]
        shape = Lines(y, [Panel("", x, lines)], True, x.endswith("255)"))
        return Plot(name, "White-box", "Each model under the strongest attack on it.", shape)
    last = {label: cells[-1] for label, cells in strongest.items()}
    threats = {cell.threat for cell in last.values()}
    bars = [
        Bar(
            label + f", {cell.threat}" * (len(threats) > 1),
            TRAINING_SERIES.get(summary.target(cell).training or ""),
            *wilson(summary.outcomes(cell, usual_measure(cell))[1]),
            mark=summary.control(cell, "clean", usual_measure(cell)),
        )
        for label, cell in last.items()
    ]
    at = f" at {threats.pop()}" if len(threats) == 1 else ""
    caption = f"Each model under the strongest attack on it{at}. The mark is on clean images."
    return Plot(name, "White-box", caption, Bars(y, bars))


def transfer_curves(summary: Summary) -> Iterator[Plot]:
    means = summary.means[summary.means.by == "training"].dropna(subset="eps")
    means, place = means.assign(trainings=training_pairs(means)), ["attack", "defence", "norm"]
    means = means[means.groupby(place).eps.transform("nunique") > 1].sort_values("eps")
    groups = sorted(means.trainings.unique())
    for targeted, own in means.groupby(means.targeted_success.notna()):
        measured, panels = "targeted_success" if targeted else "accuracy", []
        for (attack, defence, norm), rows in own.groupby(place):
            lines = [
                _line(group, groups.index(group), _amounts(points), points, measured)
                for group, points in rows.groupby("trainings")
            ]
            panels.append(Panel(behind(attack, defence), f"budget ({Threat(norm, 0).unit})", lines))
        shape = Lines(f"{measured.replace('_', ' ')} (%)", panels, True)
        name = "transfer-by-budget" + "-targeted" * bool(targeted)
        yield Plot(name, "Transfer", "Mean transfer against the budget.", shape)


def dose(summary: Summary) -> Iterator[Plot]:
    for number, rows in enumerate(doses(summary.regimes), 1):
        xlabel = f"training budget ({Threat(rows.training_norm.iloc[-1], 0).unit})"
        for is_own, panel in rows.groupby(~rows.measure.str.startswith(TRANSFER)):
            curves, lines = panel.groupby(["measure", "attack", "norm", "eps"]), []
            for index, ((measure, attack, norm, eps), own) in enumerate(curves):
                label = f"{measure.removeprefix('transfer ')}, {attack} {Threat(norm, eps)}"
                amounts = _amounts(own, "training_eps", "training_norm")
                lines.append(_line(label if eps else measure, index, amounts, own))
            ylabel = "its own accuracy (%)" if is_own else "target accuracy (%)"
            caption = "Its robustness" if is_own else "What examples crafted on it leave,"
            caption += " against the training budget, as means over the seeds."
            shape = Lines(ylabel, [Panel(rows.arch.iloc[0], xlabel, lines)])
            yield Plot(f"dose-{number}{'-robustness' * bool(is_own)}", "Regimes", caption, shape)


def agreement(summary: Summary) -> Iterator[Plot]:
    if summary.correlations.empty:
        return
    groups = list(summary.similarity_and_transfer.groupby("group"))
    panels = [
        Panel(
            f"rank correlation {summary.correlations[kind][0]:.2f}",
            f"{kind} cosine",
            [
                Line(group, index, rows[kind].tolist(), rows.success_rate.tolist(), stroke="")
                for index, (group, rows) in enumerate(groups)
            ],
        )
        for kind in KINDS
    ]
    shape = Lines(f"{'targeted ' * summary.matrices[0].targeted}success rate (%)", panels)
    yield Plot("agreement", "Mechanism", "Each point is one surrogate and one target.", shape)


def history_panel(
    title: str, history: list[dict[str, Any]], x: str, curves: Mapping[str, str]
) -> Panel:
    lines = [
        Line(label, index, [row[x] for row in rows], [row[column] for row in rows])
        for index, (column, label) in enumerate(curves.items())
        if (rows := [row for row in history if row.get(column) is not None])
    ]
    return Panel(title, x, lines)


def training_curves(histories: Mapping[str, list[dict[str, Any]]]) -> Iterator[Plot]:
    curves = {"held_out_accuracy": "clean", "held_out_pgd_accuracy": "PGD at the training budget"}
    panels = [
        history_panel(name, rows, "epoch", curves) for name, rows in histories.items() if rows
    ]
    if panels:
        shape = Lines("accuracy (%)", panels, True, True)
        yield Plot("training", "Training", "Accuracy on images held out of training.", shape)
