"""The tables of a report."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from spillover.analysis import frames
from spillover.analysis.claims import NOT_TESTABLE
from spillover.analysis.matrices import Matrix
from spillover.analysis.summary import Summary
from spillover.report.formats import show
from spillover.report.labels import (
    MEASURES,
    DisplayNames,
    behind,
    file_names,
    title_of,
    training_pairs,
)
from spillover.report.leaderboard import leaderboard_tables
from spillover.report.scorecard import scorecard_of
from spillover.report.table import MARKS, Table, as_text
from spillover.report.wording import STAGES, claims_in_words, doubts_in_words
from spillover.threat import Threat

FILE_ONLY = ""
HEADLINES = ("scorecard", "comparison")
UNTARGETED = ["accuracy", "success_rate", "clean_accuracy", "noise_accuracy"]


def white_box_by_name(summary: Summary) -> pd.DataFrame:
    frame = frames.white_box_table(summary)
    return frame.set_axis(pd.Index([behind(*model) for model in frame.index], name="model"))


def _flat(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index(allow_duplicates=True)


def _matrix(summary: Summary, matrix: Matrix, name: str) -> Table:
    numbers, marks = frames.matrix_table(summary, matrix), frames.marks(summary, matrix)
    short = DisplayNames(summary.models)
    rows = [
        [short(t), *(show(v) + marks.get((t, s), "") for s, v in zip(numbers, row, strict=True))]
        for t, row in zip(numbers.index, numbers.to_numpy().tolist(), strict=True)
    ]
    count = min(len(cell.images) for cell in matrix.cells)
    caption = f"The targets' {MEASURES[matrix.measured]} (%) on {count:,} images, by surrogate."
    return Table(
        f"matrix-{name}", "Transfer", title_of(matrix), caption + f" {MARKS}" * bool(marks),
        _flat(numbers), pd.DataFrame(rows, columns=["target", *map(short, numbers)]),
        not (summary.audit or summary.boards),
    )  # fmt: skip


def _means(summary: Summary) -> Iterator[Table]:
    titles = {
        "training": "Transfer by training type",
        "overall": "Strength and cost of each attack",
        "kind": "Transfer between CNNs and ViTs",
        "family": "Transfer within and across families",
        "capacity": "Transfer by capacity",
    }
    overall = (summary.means.by == "overall").sum()
    surrogates = {cell.surrogate for matrix in summary.matrices for cell in matrix.pairs}
    for by, title in titles.items():
        numbers = summary.means[summary.means.by == by].drop(columns="by")
        if numbers.empty:
            continue
        shown = numbers.drop(columns=["surrogate_training", "target_training"])
        shown.loc[shown.targeted_success.notna(), UNTARGETED] = float("nan")
        if by in {"training", "overall"}:
            del shown["group"]
        if by != "overall":
            shown = shown.drop(columns=["rms", "passes"])
            if (numbers.surrogate_training + numbers.target_training).any():
                shown.insert(4, "training", training_pairs(numbers))
        shown = shown.rename(columns={"clean_accuracy": "clean", "noise_accuracy": "noise"})
        caption = "Means over pairs (%), with 95% intervals."
        caption += " Lower accuracy is stronger transfer." * bool(shown.accuracy.notna().any())
        section = "Transfer" if by in {"training", "overall"} else "Architecture"
        is_thin = section == "Architecture" and len(surrogates) == 1
        if by != "overall" and (len(numbers) <= overall or is_thin):
            # It would only repeat the overall mean, or the matrix.
            section = FILE_ONLY
        headline = (by, section) == ("training", "Transfer") and not summary.boards
        yield Table(f"means-{by}", section, title, caption, numbers, as_text(shown), headline)


def _regimes(summary: Summary) -> Iterator[Table]:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for row in summary.regimes.itertuples():
        column = row.measure
        if row.measure != "clean":
            column += f", {row.attack} {Threat(row.norm, row.eps)}"
        value = row.accuracy if pd.isna(row.targeted_success) else row.targeted_success
        column += "" if pd.isna(row.targeted_success) else " (targeted success)"
        spread = f" ({row.lowest_seed:.1f} to {row.highest_seed:.1f})" if row.seeds > 1 else ""
        rows[row.regime][column] = f"{value:.1f}{spread}"
    if rows:
        shown = _flat(pd.DataFrame(rows).fillna("").rename_axis("measure"))
        caption = (
            "Accuracy (%) of the models themselves, clean and white-box, and of the targets under "
            "their examples. In brackets, the lowest and highest seed; intervals are in the CSV."
        )
        title = "Ways of training, side by side"
        yield Table("regimes", "Regimes", title, caption, summary.regimes, shown, True)


def _claims(summary: Summary) -> Iterator[Table]:
    numbers = claims_in_words(summary)
    shown = numbers[numbers.verdict != NOT_TESTABLE].copy()
    if shown.empty:
        return
    part = shown.pop("part")
    shown["statement"] = shown.statement.where(part == "", "… " + part)
    for name in ("units", "pairs"):
        agree = shown.pop(f"{name}_agree").astype(str) + " of " + shown[name].astype(str)
        shown[f"{name} agreeing"] = agree.where(shown.pop(name) > 0, "")
    if len(summary.matrices) < 2:
        shown = shown.drop(columns=["attack", "eps", "norm"])
    caption = (
        "An effect above zero favours the claim: points of accuracy, or a cosine in claim 7. A "
        "verdict needs an interval that excludes zero and three or more units, with three in four "
        "agreeing. Units are twin architectures in claims 1 to 4."
    )
    if summary.pools_twins:
        caption += " There, all the AT models of one architecture count as one twin."
    title = "The paper's claims, on these models"
    yield Table("claims", "Claims", title, caption, numbers, as_text(shown))


def _audit(summary: Summary) -> Iterator[Table]:
    if not (card := scorecard_of(summary)):
        return
    short = DisplayNames(summary.models)
    how = f"Per image, the worst of {', '.join(card.attacks)} at {card.threat}."
    robust = f", and under cascade at {Threat('linf', card.robust_eps)}" if card.robust_eps else ""
    parts = {
        "scorecard": (card.summary(), f"Scorecard of {card.model}", f"{card.n:,} images."),
        "comparison": (
            card.comparison.assign(norm=card.norm),
            "Side by side",
            f"On the same images. The difference is {card.model} (audited) less the other model.",
        ),
        "panel": (card.panel, "The panel", f"Each member's accuracy (%) clean{robust}."),
        "resistance": (card.resistance, "Resistance: its accuracy under each surrogate", how),
        "propensity": (
            card.propensities,
            "Propensity: each surrogate's success rate, beside the audited model's",
            f"{how} Both figures of a row are on the same targets: those related to neither.",
        ),
    }
    for name, (frame, title, caption) in parts.items():
        if len(frame):
            yield Table(
                name, "Scorecard", title, caption, frame, as_text(frame, short), name in HEADLINES
            )


def _white_box(summary: Summary) -> Iterator[Table]:
    if not summary.white_box:
        return
    frame, short = frames.white_box_table(summary), DisplayNames(summary.models)
    counts = sorted({len(cell.images) for cell in summary.white_box})
    images = " or ".join(f"{count:,}" for count in counts)
    caption = f"Accuracy (%) on {images} images, under attacks crafted on the model itself."
    rows = [[short(*model), *map(show, row.tolist())] for model, row in frame.iterrows()]
    yield Table(
        "white-box", "White-box", "White-box robustness", caption,
        _flat(white_box_by_name(summary)), pd.DataFrame(rows, columns=["model", *frame]),
        not (summary.audit or summary.boards),
    )  # fmt: skip


def _stages(summary: Summary) -> Iterator[Table]:
    rows = [
        [behind(*cell.model), cell.attack, cell.eps, cell.norm, stage, *counts]
        for cell in summary.white_box
        for stage, counts in cell.stages.items()
    ]
    if rows:
        columns = ["model", "attack", "eps", "norm", "stage", "images", "broken"]
        frame, title = pd.DataFrame(rows, columns=columns), "What each stage of the attack broke"
        short = DisplayNames(behind(*cell.model) for cell in summary.white_box)
        caption = " ".join([STAGES, *doubts_in_words(summary)])
        yield Table("stages", "White-box", title, caption, frame, as_text(frame, short))


def _mechanism(summary: Summary) -> Iterator[Table]:
    if len(frame := summary.correlations):
        caption = (
            f"Spearman's correlation with the success rate of {title_of(summary.matrices[0])}."
        )
        title = "Does agreement predict transfer?"
        yield Table("correlations", "Mechanism", title, caption, frame, as_text(frame, digits=2))
    if len(frame := summary.similarities):
        caption = "Mean cosine over images, of attribution maps and of input gradients."
        title = "How alike the models are"
        shown, is_alone = as_text(frame, DisplayNames(summary.models), 3), not summary.record.cells
        yield Table("similarity", "Mechanism", title, caption, frame, shown, is_alone)


def _models(summary: Summary) -> Table:
    def tuning(chosen: dict[str, Any]) -> str:
        return f"{chosen['dtype']} x {chosen['chunk']}" + ("" if chosen["rewritten"] else " plain")

    rows = [
        [
            m.name, m.training, m.source or m.arch, m.family, m.kind,
            m.parameters and f"{m.parameters:,}",
            m.size and str(m.size), " ".join(digest[:8] for digest in m.weights),
            "; ".join(map(tuning, m.tunings)),
        ]
        for m in summary.models.values()
    ]  # fmt: skip
    columns = [
        "model",
        "training",
        "arch",
        "family",
        "kind",
        "parameters",
        "size",
        "weights",
        "tuning",
    ]
    frame = pd.DataFrame(rows, columns=columns)
    return Table(
        "models", "Settings", "Models", "Tuning is precision x chunk size.", frame, as_text(frame)
    )


def all_tables(summary: Summary) -> list[Table]:
    """An audit's panel is a means to an end, so nothing is claimed or averaged about it."""
    if summary.audit:
        found = list(_audit(summary))
    else:
        found = [*leaderboard_tables(summary), *_regimes(summary), *_means(summary)]
        found += _claims(summary)
    names = file_names(summary.matrices)
    found += [_matrix(summary, *pair) for pair in zip(summary.matrices, names, strict=True)]
    return [*found, *_white_box(summary), *_stages(summary), *_mechanism(summary), _models(summary)]
