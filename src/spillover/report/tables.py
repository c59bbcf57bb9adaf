"""Each table twice: its numbers, and the text that a page, a paper or a terminal shows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from spillover.analysis import frames
from spillover.analysis.intervals import Estimate
from spillover.analysis.matrices import Matrix
from spillover.analysis.summary import Summary
from spillover.names import distinct, safe_name
from spillover.report.formats import show
from spillover.report.scorecard import scorecard_of
from spillover.report.wording import STAGES, behind, claims_in_words, doubts_in_words, title_of
from spillover.threat import Threat

MARKS = "* white-box; † shared weights or architecture. Neither enters a mean."


@dataclass(frozen=True)
class Table:
    name: str
    section: str
    title: str
    caption: str
    numbers: pd.DataFrame
    shown: pd.DataFrame
    in_terminal: bool = False


def matrix_names(summary: Summary) -> list[str]:
    parts = ((m.attack, m.threat.slug if m.threat else "", m.defence) for m in summary.matrices)
    return distinct(safe_name("-".join(filter(None, each))) for each in parts)


def white_box_by_name(summary: Summary) -> pd.DataFrame:
    frame = frames.white_box_table(summary)
    return frame.set_axis(pd.Index([behind(*model) for model in frame.index], name="model"))


def _flat(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index(allow_duplicates=True)


def _text(frame: pd.DataFrame, digits: int = 1) -> pd.DataFrame:
    """An estimate's three columns become one, and budgets are written in levels."""
    frame = frame.copy()
    for name in [name for name in ("accuracy", "effect", "difference") if f"{name}_low" in frame]:
        bounds = frame.pop(f"{name}_low"), frame.pop(f"{name}_high")
        places = [3 if claim == "7" else digits for claim in frame.get("claim", frame[name])]
        frame[name] = [
            "" if pd.isna(value) else Estimate(value, low, high).show(place)
            for value, low, high, place in zip(frame[name], *bounds, places, strict=True)
        ]
    if "eps" in frame:
        threats = map(Threat, frame.pop("norm"), frame["eps"].astype(float))
        frame["eps"] = ["" if pd.isna(threat.eps) else str(threat) for threat in threats]
    if "defence" in frame and not frame["defence"].any():
        del frame["defence"]
    shown = frame.astype(object).map(lambda value: show(value, digits))
    return shown.rename(columns=lambda name: name.replace("_", " "))


def _matrix(summary: Summary, matrix: Matrix, name: str) -> Table:
    numbers, marks = frames.matrix_table(summary, matrix), frames.marks(summary, matrix)
    rows = [
        [target, *(show(v) + marks.get((target, s), "") for s, v in zip(numbers, row, strict=True))]
        for target, row in zip(numbers.index, numbers.to_numpy().tolist(), strict=True)
    ]
    count = min(len(cell.images) for cell in matrix.cells)
    caption = f"Target accuracy (%) on {count:,} images, by surrogate. " + (MARKS if marks else "")
    shown = pd.DataFrame(rows, columns=["target", *numbers])
    return Table(
        f"matrix-{name}",
        "Transfer",
        title_of(matrix),
        caption.strip(),
        _flat(numbers),
        shown,
        not summary.audit,
    )


def _means(summary: Summary) -> Iterator[Table]:
    titles = {
        "training": "Transfer by training type",
        "overall": "Strength and cost of each attack",
        "kind": "Transfer between CNNs and ViTs",
        "family": "Transfer within and across families",
        "capacity": "Transfer by capacity",
    }
    for by, title in titles.items():
        numbers = summary.means[summary.means.by == by].drop(columns="by")
        if numbers.empty:
            continue
        shown = numbers.drop(columns=["group"] if by in {"training", "overall"} else [])
        trainings = [
            shown.pop(f"{side}_training").replace("", "?") for side in ("surrogate", "target")
        ]
        if by != "overall":
            shown.insert(4, "training", trainings[0] + "→" + trainings[1])
            shown = shown.drop(columns=["rms", "passes"])
        shown = shown.rename(columns={"clean_accuracy": "clean", "noise_accuracy": "noise"})
        caption = "Means over pairs (%), with 95% intervals. Lower accuracy is stronger transfer."
        section = "Transfer" if by in {"training", "overall"} else "Architecture"
        headline = by == "training" and len(shown) > len(summary.matrices) and not summary.audit
        yield Table(f"means-{by}", section, title, caption, numbers, _text(shown), headline)


def _regimes(summary: Summary) -> Iterator[Table]:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for row in summary.regimes.itertuples():
        column = row.measure
        if row.measure != "clean":
            column += f", {row.attack} {Threat(row.norm, row.eps)}"
        spread = f" ({row.lowest_seed:.1f} to {row.highest_seed:.1f})" if row.seeds > 1 else ""
        rows[row.regime][column] = f"{row.accuracy:.1f}{spread}"
    if rows:
        shown = _flat(pd.DataFrame(rows).fillna("").rename_axis("measure"))
        caption = (
            "Accuracy (%) of the models themselves, clean and white-box, and of the targets under "
            "their examples. In brackets, the lowest and highest seed; intervals are in the CSV."
        )
        title = "Ways of training, side by side"
        yield Table("regimes", "Regimes", title, caption, summary.regimes, shown, True)


def _claims(summary: Summary) -> Table:
    numbers = claims_in_words(summary)
    shown = numbers.copy()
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
    return Table(
        "claims", "Claims", "The paper's claims, on these models", caption, numbers, _text(shown)
    )


def _audit(summary: Summary) -> Iterator[Table]:
    if not (card := scorecard_of(summary)):
        return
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
            yield Table(name, "Audit", title, caption, frame, _text(frame), True)


def _stages(summary: Summary) -> Iterator[Table]:
    rows = [
        [behind(*cell.model), cell.attack, cell.eps, cell.norm, stage, *counts]
        for cell in summary.white_box
        for stage, counts in cell.stages.items()
    ]
    if rows:
        columns = ["model", "attack", "eps", "norm", "stage", "images", "broken"]
        frame, title = pd.DataFrame(rows, columns=columns), "What each stage of the attack broke"
        caption = " ".join([STAGES, *doubts_in_words(summary)])
        yield Table("stages", "White-box", title, caption, frame, _text(frame))


def _mechanism(summary: Summary) -> Iterator[Table]:
    if len(frame := summary.correlations):
        caption = (
            f"Spearman's correlation with the success rate of {title_of(summary.matrices[0])}."
        )
        title = "Does agreement predict transfer?"
        yield Table("correlations", "Mechanism", title, caption, frame, _text(frame, 2))
    if len(frame := summary.similarities):
        caption = "Mean cosine over images, of attribution maps and of input gradients."
        title = "How alike the models are"
        yield Table(
            "similarity",
            "Mechanism",
            title,
            caption,
            frame,
            _text(frame, 3),
            not summary.record.cells,
        )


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
        "models", "Settings", "Models", "Tuning is precision x chunk size.", frame, _text(frame)
    )


def all_tables(summary: Summary) -> list[Table]:
    found = [*_audit(summary), *_regimes(summary), *_means(summary)]
    found += [
        _matrix(summary, *pair)
        for pair in zip(summary.matrices, matrix_names(summary), strict=True)
    ]
    if summary.white_box:
        numbers = _flat(white_box_by_name(summary))
        counts = sorted({len(cell.images) for cell in summary.white_box})
        images = " or ".join(f"{count:,}" for count in counts)
        caption = f"Accuracy (%) on {images} images, under attacks crafted on the model itself."
        shown = numbers.astype(object).map(show)
        found.append(
            Table(
                "white-box",
                "White-box",
                "White-box robustness",
                caption,
                numbers,
                shown,
                not summary.audit,
            )
        )
    return [*found, *_stages(summary), _claims(summary), *_mechanism(summary), _models(summary)]
