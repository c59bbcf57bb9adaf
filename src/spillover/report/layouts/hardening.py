"""Did hardening work? The audited model is the result, and the first of the others the original."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from spillover.analysis.audit import CLEAN, PROPENSITY, WHITE_BOX, WORST_CASE, AuditFigures
from spillover.analysis.intervals import Estimate
from spillover.analysis.summary import Summary
from spillover.errors import some
from spillover.report import audit_words as words
from spillover.report.charts import history_panel
from spillover.report.labels import DisplayNames
from spillover.report.outline import Block, Outline, Point
from spillover.report.plot import Plot
from spillover.report.shapes import Bar, Bars, Lines


def facts_of(summary: Summary) -> dict[str, Any]:
    return (summary.record.audit or {}).get("hardening") or {}


def _original(summary: Summary) -> str:
    return str((summary.record.audit or {})["others"][0])


def _change(card: AuditFigures, other: str, measure: str, eps: float | None = None) -> Any:
    """A row in which `value` is the other model's and `audited` the result's, or None."""
    rows = card.comparison
    rows = rows[(rows.model == other) & (rows.defence == "") & (rows.measure == measure)]
    return next((row for row in rows.itertuples() if eps in (None, row.eps)), None)


def _changes(card: AuditFigures, original: str) -> Iterator[tuple[str, str, Any]]:
    """Each measure, its name with the budget, and its row."""
    budgets = [(CLEAN, None), (WORST_CASE, card.threat)]
    budgets += [(WHITE_BOX, threat) for threat, _ in words.white_box_lines(card)]
    for measure, threat in [*budgets, (PROPENSITY, card.threat)]:
        name = words.PLAIN[measure].capitalize() + f", at {threat}" * bool(threat)
        yield measure, name, _change(card, original, measure, threat.eps if threat else None)


def _has_gained(summary: Summary, card: AuditFigures) -> bool:
    """By the judges' measure. Held-out images saw only the models that it learnt from."""
    row = _change(card, _original(summary), WORST_CASE)
    return bool(row and row.difference_low > 0)


def _from_to(row: Any) -> str:
    is_unsure = row.difference_low <= 0 <= row.difference_high
    return f"from {row.value:.1f}% to {row.audited:.1f}%" + " (within noise)" * bool(is_unsure)


def _answer(card: AuditFigures, original: str, name: str, gained: bool) -> Point:
    if not gained:
        return Point(
            f"the judges show no better worst case than {name}'s, so keep that.",
            "Nothing was gained",
            "fail",
        )
    *first, last = (
        f"{words.PLAIN[measure]} {_from_to(row)}"
        for measure in (WORST_CASE, PROPENSITY, CLEAN)
        if (row := _change(card, original, measure))
    )
    changes = f"{', '.join(first)}, and {last}" if first else last
    return Point(f"At {card.threat}, hardening took {name}'s {changes}.")


def _checks(card: AuditFigures, original: str, facts: dict[str, Any]) -> Iterator[Point]:
    checks, lost = facts.get("checks") or {}, -_change(card, original, CLEAN).difference
    if lost > (allowed := facts.get("allowed_clean_loss", float("inf"))):
        text = f"it lost {lost:.1f} points on these images, more than the {allowed:g} allowed."
        yield Point(text, "Clean accuracy", "warning")
    if lines := words.white_box_lines(card):
        left = " and ".join(f"{estimate.value:.1f}% at {threat}" for threat, estimate in lines)
        yield Point(f"an attacker who has the result leaves it {left}.", "With the weights")
    if adaptive := checks.get("adaptive"):
        text, tone = f"{words.NOT_MEASURED}.", "warning"
        if row := _change(card, adaptive, PROPENSITY):
            text = f"its harm to other models goes from {row.audited:.1f}% to {row.value:.1f}%."
            tone = "warning" * (row.difference_high < 0)
        yield Point(text, "If an attacker fine-tunes it", tone)
    if leak := checks.get("label_leak"):
        found, leaks = (
            Estimate(leak["value"], leak["low"], leak["high"]),
            leak["low"] > leak["chance"],
        )
        text = (
            f"from an attack's change alone, laid over other images, it names the true class in "
            f"{found.show()} percent of cases, where chance is {leak['chance']:.1f}."
        )
        text += " Some of the gain may come from reading these attacks." * leaks
        yield Point(text, "Label leak", "warning" * leaks)


def _training(card: AuditFigures, facts: dict[str, Any], short: DisplayNames) -> Iterator[Point]:
    models, attacks = facts.get("trained_against", ()), facts.get("trained_attacks", ())
    if models and attacks:
        text = f"It was trained against {some(attacks)} from {some(map(short, models))}."
        if met := len(set(models) & set(card.resistance.surrogate)):
            text += f" The audit uses {met} of those models too, and may flatter it there."
        yield Point(text, tone="warning" * bool(met))


def outline(summary: Summary, card: AuditFigures) -> Outline:
    facts, original, short = facts_of(summary), _original(summary), DisplayNames(summary.models)
    points = [*map(words.verdict_of, card.gates), *_checks(card, original, facts)]
    points += [*_training(card, facts, short), *words.cautions(card)]
    gained = _has_gained(summary, card)
    title = f"{'Hardening of' if gained else 'Attempt to harden'} {original}"
    answer = _answer(card, original, short(original), gained)
    return Outline(title, answer, [Block(points=points, figures=["before-after"])], key=words.KEY)


def plots(summary: Summary) -> Iterator[Plot]:
    if not ((facts := facts_of(summary)) and (card := summary.audit)):
        return
    bars, after = [], "after" if _has_gained(summary, card) else "attempt"
    for _, name, row in _changes(card, _original(summary)):
        bars.append(Bar("before", None, row and row.value, heading=name))
        bars += [Bar(after, 0, row.audited)] if row else []
    adaptive = (facts.get("checks") or {}).get("adaptive", "")
    if row := _change(card, adaptive, PROPENSITY):
        bars.append(Bar("fine-tuned", 1, row.value))
    caption = "On the same images. More accuracy is safer, and so is less harm."
    yield Plot("before-after", "Scorecard", caption, Bars("percent", bars))
    if history := facts.get("history"):
        curves = {"held_out_accuracy": "clean", "held_out_transfer_accuracy": "attacked"}
        caption = "Accuracy on images held out of the hardening."
        if best := [row["share"] for row in history if row.get("best")]:
            caption += f" The chosen weights are {best[-1]:.0%} of the way to the fine-tuned ones."
        label = "percent of the way"
        history = sorted(
            (row | {label: round(100 * row["share"])} for row in history), key=itemgetter(label)
        )
        shape = Lines("accuracy (%)", [history_panel("", history, label, curves)], True, True)
        yield Plot("hardening", "Training", caption, shape)
