"""How do examples transfer between these models, and what do the models themselves resist?"""

import numpy as np
import pandas as pd

from spillover.analysis.claims import NOT_TESTABLE
from spillover.analysis.matrices import UNKNOWN, Matrix
from spillover.analysis.regimes import TRANSFER, doses
from spillover.analysis.summary import Summary
from spillover.report.labels import DisplayNames, file_names, suffix_for, title_of
from spillover.report.outline import Block, Outline, Point
from spillover.report.wording import doubts_in_words
from spillover.store.record import WORST
from spillover.threat import Threat

MOST_NAMED = 3
KEY = (
    "Intervals are 95%, and cover the sampling of images, not of models. ST is standard training; "
    "AT is adversarial training."
)


def outline(summary: Summary) -> Outline:
    """A run without transfer is a white-box table, or an explanation, or only trained models."""
    doubts = [Point(text, tone="warning") for text in doubts_in_words(summary)[:MOST_NAMED]]
    regimes, table = _regimes(summary), ["regimes"] * bool(len(summary.regimes))
    if summary.matrices:
        title, main = "Transfer study", file_names(summary.matrices)[0]
        points = [*regimes, *twins(summary), *_transfer(summary, summary.matrices[0])]
        figure = "dose-1" if regimes else "training-types" if twins(summary) else f"heatmap-{main}"
        table = table or ["means-training" if twins(summary) else f"matrix-{main}"]
    elif points := [*regimes, *_white_box(summary)]:
        title, table = "White-box robustness", table or ["white-box"]
        first = min(summary.white_box, key=lambda cell: cell.goals is not None)
        figure = "dose-1-robustness" if regimes else f"robustness{suffix_for(first)}"
    elif summary.record.explained:
        title, figure = "Attributions", "attributions"
    else:
        title, figure = "Training", "training"
    points += [*doubts, *_mechanism(summary)]
    answer, *rest = points or [Point("The models were trained; nothing was measured on them.")]
    blocks = [Block(points=rest, figures=[figure]), Block(tables=table)]
    return Outline(title, answer, blocks, key=KEY * bool(summary.record.cells))


def twins(summary: Summary) -> list[Point]:
    parts = [
        f"{abs(row.effect):.1f} points {'less' if row.effect >= 0 else 'more'}{{}} on {targets} "
        f"targets ({{}}{row.verdict})"
        for row, targets in zip(summary.claims.head(2).itertuples(), ("AT", "ST"), strict=True)
        if row.verdict != NOT_TESTABLE
    ]
    if not parts or summary.pools_twins:
        return []
    first = parts[0].format(" accuracy than their standard (ST) twins", "the paper's claim is ")
    effects = ", and ".join([first, *(part.format("", "") for part in parts[1:])])
    return [Point(f"Adversarially trained (AT) surrogates left {effects}.")]


def _regimes(summary: Summary) -> list[Point]:
    """For each dose: the smallest training budget beside the one that differs most from it."""
    points = []
    for rows in doses(summary.regimes):
        transfers = rows[rows.measure.str.startswith(TRANSFER)]
        rows = transfers if len(transfers) else rows[rows.measure == "white-box"]
        if rows.empty:
            continue
        line = ["measure", "attack", "norm", "eps"]
        main = rows.sort_values(["measure", "eps"], ascending=[True, False]).iloc[0]
        rows = rows[(rows[line] == main[line]).all(axis=1)].reset_index()
        if len(rows) < 2:
            continue
        first, other = (
            rows.iloc[0],
            rows.iloc[(rows.accuracy[1:] - rows.accuracy[0]).abs().idxmax()],
        )
        under = f"{main.attack} at {Threat(main.norm, main.eps)}"
        opening = f"Under white-box {under}, {main.arch} kept"
        if len(transfers):
            targets = main.measure.removeprefix(f"{TRANSFER} ").replace(UNKNOWN, "the")
            opening = f"Examples crafted on {main.arch} ({under}) left {targets} targets"
        points.append(
            Point(
                f"{opening} {first.accuracy:.1f}% accuracy {_trained(first)}, and "
                f"{other.accuracy:.1f}% {_trained(other)}."
            )
        )
    return points


def _trained(row: pd.Series) -> str:
    budget = Threat(row.training_norm, row.training_eps)
    return f"after training at {budget}" if row.training_eps else "after standard training"


def _transfer(summary: Summary, matrix: Matrix) -> list[Point]:
    cells = matrix.pairs or [cell for cell in matrix.cells if cell.role == "transfer"]
    short, measured = DisplayNames(summary.models), matrix.measured
    clean, noise = (
        np.mean([summary.control(c, role, measured) for c in cells]) for role in ("clean", "noise")
    )
    whose = f"{short(cells[0].target)}'s"
    whose = whose if len({cell.target for cell in cells}) == 1 else "the targets' mean"
    what = "the targeted success" if matrix.targeted else f"{whose} accuracy"
    sentences = [
        f"Transferred examples ({title_of(matrix)}) took {what}"
        + ("" if np.isnan(clean) else f" from {clean:.1f}%")
        + f" to {summary.measure(cells, measured).value:.1f}%"
        + ("." if np.isnan(noise) else f"; random noise of that budget gave {noise:.1f}%.")
    ]
    harm = pd.Series({(c.surrogate, c.target): summary.harm(c) for c in cells})
    # Surrogates may face different targets, so each is compared with the others on its own.
    lead = (harm - harm.groupby(level=1).transform("mean")).groupby(level=0).mean()
    if lead.max() > 0:
        sentences.append(
            f"The strongest surrogate was {short(lead.idxmax())}, by {lead.max():.1f} points over "
            "the mean surrogate on the same targets."
        )
    return [*map(Point, sentences)]


def _white_box(summary: Summary) -> list[Point]:
    """For each norm and aim, the models that held best at the largest budget."""
    short, points = DisplayNames(summary.models), []
    aims = sorted(
        dict.fromkeys((c.goals is not None, c.norm) for c in summary.white_box),
        key=lambda aim: aim[0],
    )
    for aim in aims:
        own = [cell for cell in summary.white_box if (cell.goals is not None, cell.norm) == aim]
        budget = max(cell.eps or 0 for cell in own)
        cells = sorted((cell for cell in own if (cell.eps or 0) == budget), key=summary.harm)
        worst = sorted({cell.model: cell for cell in cells}.values(), key=summary.harm)
        cell, clean = worst[0], summary.control(worst[0], "clean")
        attack = "attacks, the worst for each image," if cell.attack == WORST else cell.attack
        attack = f"white-box {attack}" + f" at {cell.threat}" * bool(cell.threat)
        best, last = (abs(summary.harm(each)) for each in (cell, worst[-1]))
        if cell.goals is None:
            text = f"{short(*cell.model)} kept {best:.1f}% accuracy under {attack}"
            text += "" if np.isnan(clean) else f", from {clean:.1f}% clean"
        else:
            text = f"On {short(*cell.model)}, {attack} had a targeted success of {best:.1f}%"
        if len(worst) > 1:
            text += f"; none of {len(worst)} models held better, and the weakest had {last:.1f}%"
        points.append(Point(f"{text}."))
    return points


def _mechanism(summary: Summary) -> list[Point]:
    alike, names = summary.similarities, summary.record.explained
    if alike.empty:
        return [Point(f"The maps show which pixels {name} relies on.") for name in names]
    means = alike[~alike.same_arch].groupby("trainings").attribution.mean()
    sentence = f"The models' attributions had a mean cosine of {alike.attribution.mean():.2f}."
    if {"AT-AT", "ST-ST"} <= set(means.index):
        sentence = (
            f"Attributions had a mean cosine of {means['AT-AT']:.2f} between AT models and "
            f"{means['ST-ST']:.2f} between ST models."
        )
    if len(summary.correlations) and not np.isnan(rho := summary.correlations.attribution[0]):
        sentence += f" Its rank correlation with the success rate, over pairs, was {rho:.2f}."
    return [Point(sentence)]
