"""Lines and points: the architecture trend (Fig. 3), budgets (Fig. 6), dose, cost, and training."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from spillover.analysis.mechanism import KINDS
from spillover.analysis.regimes import TRANSFER
from spillover.analysis.summary import Summary
from spillover.report.style import (
    GREY,
    TRAINING_COLOURS,
    Plot,
    grid,
    inches_for,
    legend_below,
    new_figure,
    series,
    short,
)
from spillover.report.wording import behind, title_of
from spillover.threat import Norm, Threat

GROUPS = ["AT→AT", "AT→ST", "ST→AT", "ST→ST"]
PANEL_TITLE = 30
FEWEST_DOSES = 3


def _line(ax: Any, x: Any, rows: pd.DataFrame, label: str, index: int, **style: Any) -> None:
    # A leading space marks a legend entry, and keeps names that start with _ from being hidden.
    ax.plot(x, rows.accuracy, label=f" {short(label, 28)}", ms=4, **series(index) | style)
    ax.vlines(x, rows.accuracy_low, rows.accuracy_high, color=series(index)["color"], lw=1)


def _with_group(means: pd.DataFrame) -> pd.DataFrame:
    trainings = (means[f"{side}_training"].replace("", "?") for side in ("surrogate", "target"))
    return means.assign(trainings=next(trainings) + "→" + next(trainings))


def architecture_trend(summary: Summary) -> Iterator[Plot]:
    if summary.means.empty:
        return
    matrix, means = summary.matrices[0], _with_group(summary.means)
    place = means[["attack", "eps", "norm", "defence"]].astype(object).fillna(-1)
    same = (place == [-1 if part is None else part for part in matrix.place]).all(axis=1)
    means = means[same & (means.by == "kind") & means.trainings.isin(GROUPS)]
    if means.trainings.nunique() < 2:
        return
    figure, (ax,) = grid(1, 1, 6, 3.2)
    for index, (kinds, rows) in enumerate(means.groupby("group")):
        _line(ax, rows.trainings.map(GROUPS.index), rows, kinds, index)
    ax.set_xticks(range(4), GROUPS)
    ax.set(
        xlabel="surrogate→target",
        ylabel="target accuracy (%)",
        ylim=(0, None),
        title=short(title_of(matrix)),
    )
    legend_below(figure, [ax])
    yield Plot(
        "architecture-trend",
        "Architecture",
        "Mean accuracy by training and kind, with 95% intervals.",
        figure,
    )


def _amounts(rows: pd.DataFrame, eps: str = "eps", norm: str = "norm") -> list[float]:
    return [threat.amount for threat in map(Threat, rows[norm], rows[eps])]


def _named_for(name: str, norm: Norm) -> str:
    return name if norm == "linf" else f"{name}-{norm}"


def white_box_curves(summary: Summary) -> Iterator[Plot]:
    cells = summary.results[(summary.results.role == "white-box") & summary.results.eps.notna()]
    cells = cells.assign(model=[*map(behind, cells.target, cells.defence)])
    cells = cells.drop_duplicates(["model", "attack", "norm", "eps"]).sort_values("eps")
    cells = cells[cells.groupby(["model", "attack", "norm"]).eps.transform("size") > 1]
    order = summary.by_training(summary.models)
    for norm, rows in cells.groupby("norm"):
        models = sorted({*zip(rows.target, rows.defence, strict=True)})
        models.sort(key=lambda model: order.index(model[0]))
        attacks = list(rows.attack.unique())
        spare = 0.3 + 0.2 * -(-len(attacks) // 3)
        figure, axes = grid(len(models), 3 if len(models) < 10 else 6, 2.7, 2.1, spare)
        for ax, model in zip(axes, models, strict=True):
            for attack, own in rows[rows.model == behind(*model)].groupby("attack"):
                index = attacks.index(attack)
                _line(ax, _amounts(own), own, attack, index, ls=["-", "--", ":"][index % 3])
            if clean := summary.clean.get(model):
                ax.axhline(summary.accuracy(clean), color=GREY, lw=0.8, label=" clean")
            title, unit = short(behind(*model), PANEL_TITLE), Threat(norm, 0).unit
            ax.set(title=title, ylim=(-3, 103), xlabel=f"budget ({unit})")
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=norm == "linf"))
        figure.supylabel("accuracy (%)", size=9)
        legend_below(figure, axes, 3)
        caption = "White-box accuracy against the budget."
        yield Plot(_named_for("white-box", norm), "White-box", caption, figure)


def transfer_curves(summary: Summary) -> Iterator[Plot]:
    means = _with_group(summary.means[summary.means.by == "training"]).dropna(subset="eps")
    panel = ["attack", "defence", "norm"]
    means = means[means.groupby(panel).eps.transform("nunique") > 1].sort_values("eps")
    if means.empty:
        return
    figure, axes = grid(means.groupby(panel).ngroups, 3, 3, 2.6)
    groups = sorted(means.trainings.unique())
    for ax, ((attack, defence, norm), rows) in zip(axes, means.groupby(panel), strict=True):
        for group, own in rows.groupby("trainings"):
            _line(ax, _amounts(own), own, group, groups.index(group))
        title = short(behind(attack, defence), PANEL_TITLE)
        ax.set(title=title, ylim=(0, 100), xlabel=f"budget ({Threat(norm, 0).unit})")
    figure.supylabel("target accuracy (%)", size=9)
    legend_below(figure, axes)
    yield Plot("transfer-by-budget", "Transfer", "Mean transfer against the budget.", figure)


def dose(summary: Summary) -> Iterator[Plot]:
    """For each architecture whose regimes all differ in their training budget."""
    regimes = summary.regimes.sort_values(["training_eps", "measure", "eps"])
    for number, (arch, rows) in enumerate(regimes.groupby("arch"), 1):
        norms = rows.training_norm[rows.training_eps > 0].unique()
        if (
            len(norms) > 1
            or not FEWEST_DOSES <= rows.training_eps.nunique() == rows.regime.nunique()
        ):
            continue
        panels = rows.groupby(rows.measure.str.startswith(TRANSFER))
        figure, axes = grid(len(panels), 2, 3.9, 3.6)
        for ax, (transfers, panel) in zip(axes, panels, strict=True):
            lines = panel.groupby(["measure", "attack", "norm", "eps"])
            for index, ((measure, attack, norm, eps), own) in enumerate(lines):
                label = f"{measure.removeprefix('transfer ')}, {attack} {Threat(norm, eps)}"
                amounts = _amounts(own, "training_eps", "training_norm")
                _line(ax, amounts, own, label if eps else measure, index)
            ax.set(
                title="examples made on it" if transfers else short(arch, PANEL_TITLE),
                ylabel="target accuracy (%)" if transfers else "its own accuracy (%)",
                xlabel=f"training budget ({Threat(norms[0], 0).unit})",
                ylim=(0, None),
            )
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=8)
        caption = "Robustness and transfer against the training budget, as means over the seeds."
        yield Plot(f"dose-{number}", "Regimes", caption, figure)


def strength_and_cost(summary: Summary) -> Iterator[Plot]:
    """Only over the pairs that every attack has, or the comparison would be of models."""
    for threat in dict.fromkeys(m.threat for m in summary.matrices if m.threat and m.threat.eps):
        rivals = [
            m
            for m in summary.matrices
            if m.threat == threat and m.pairs and all(c.passes for c in m.pairs)
        ]
        if len(rivals) < 2:
            continue
        shared = set.intersection(*({(c.surrogate, c.target) for c in m.pairs} for m in rivals))
        if not shared:
            continue
        figure, (ax,) = grid(1, 1, 6.5, 3.2, 0.3 + 0.2 * -(-len(rivals) // 3))
        for index, matrix in enumerate(rivals):
            cells = [cell for cell in matrix.pairs if (cell.surrogate, cell.target) in shared]
            row = pd.DataFrame(
                [summary.measure(cells).estimate()],
                columns=["accuracy", "accuracy_low", "accuracy_high"],
            )
            _line(
                ax,
                [np.mean([c.passes or 0 for c in cells])],
                row,
                behind(matrix.attack, matrix.defence),
                index,
                ls="",
            )
        ax.set(
            xscale="log",
            xlabel="gradient passes per image",
            ylabel="target accuracy (%)",
            ylim=(0, None),
        )
        ax.xaxis.set_major_formatter(ScalarFormatter())
        ax.xaxis.set_minor_formatter(NullFormatter())
        ax.set_xticks(
            [
                t
                for t in (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000)
                if ax.get_xlim()[0] / 2 <= t <= ax.get_xlim()[1] * 2
            ]
        )
        legend_below(figure, [ax], 3)
        caption = f"Strength against cost at {threat}: lower and further left is better."
        yield Plot(f"cost-{threat.slug}", "Transfer", caption, figure)


def agreement(summary: Summary) -> Iterator[Plot]:
    if summary.correlations.empty:
        return
    figure, axes = grid(2, 2, 3.6, 3)
    for ax, kind in zip(axes, KINDS, strict=True):
        for index, (group, rows) in enumerate(summary.similarity_and_transfer.groupby("group")):
            ax.plot(
                rows[kind],
                rows.success_rate,
                ls="",
                ms=4,
                alpha=0.8,
                label=f" {group}",
                **series(index),
            )
        rho = summary.correlations[kind][0]
        ax.set(
            xlabel=f"{kind} cosine", ylabel="success rate (%)", title=f"rank correlation {rho:.2f}"
        )
    legend_below(figure, axes)
    yield Plot("agreement", "Mechanism", "Each point is one surrogate and one target.", figure)


def audit_bars(summary: Summary) -> Iterator[Plot]:
    if not (card := summary.audit):
        return
    rivals = card.propensities[card.propensities.surrogate != card.model]
    for name, frame, column, label in (
        ("resistance", card.resistance, "accuracy", "audited model's accuracy (%)"),
        ("propensity", rivals, "success_rate", "success rate on the panel (%)"),
    ):
        if frame.empty:
            continue
        figure = new_figure(4.5 + inches_for(frame.surrogate), 0.8 + 0.26 * len(frame))
        ax, caption = figure.add_subplot(), f"{name.capitalize()}, by surrogate."
        colours = [TRAINING_COLOURS.get(training, GREY) for training in frame.training]
        ax.barh(range(len(frame)), frame[column], color=colours)
        for place, (value, training) in enumerate(zip(frame[column], frame.training, strict=True)):
            ax.text(103, place, f"{value:.0f} {training}", va="center")
        if "audited" in frame:
            ax.plot(frame.audited, range(len(frame)), "k|", ms=13, mew=2)
            caption += " The mark is the audited model's, on the same targets."
        ax.set_yticks(range(len(frame)), map(short, frame.surrogate))
        ax.set(xlim=(0, 118), xticks=range(0, 101, 20), xlabel=label, ylim=(len(frame) - 0.4, -0.6))
        yield Plot(name, "Audit", caption, figure)


def training_curves(histories: Mapping[str, list[dict[str, Any]]]) -> Iterator[Plot]:
    if not histories:
        return
    figure, axes = grid(len(histories), 3 if len(histories) < 10 else 6, 2.7, 2.0)
    curves = {"held_out_accuracy": " clean", "held_out_pgd_accuracy": " PGD at the training budget"}
    for ax, (name, history) in zip(axes, histories.items(), strict=True):
        frame = pd.DataFrame(history)
        for index, (column, label) in enumerate(curves.items()):
            if frame[column].notna().any():
                ax.plot(frame.epoch, frame[column], label=label, ms=3, **series(index))
        ax.set(title=short(name, PANEL_TITLE), ylim=(0, 103), xlabel="epoch")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.supylabel("accuracy (%)", size=9)
    legend_below(figure, axes)
    yield Plot("training", "Training", "Accuracy on images held out of training.", figure)
