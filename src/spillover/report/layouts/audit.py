"""What can an attacker do to this model, and with it? And what should its owner do next?"""

from spillover.analysis.audit import AuditFigures
from spillover.analysis.summary import Summary
from spillover.report import audit_words as words
from spillover.report.labels import DisplayNames
from spillover.report.layouts.advice import next_steps
from spillover.report.outline import Block, Outline, Point
from spillover.threat import Threat


def outline(summary: Summary, card: AuditFigures) -> Outline:
    points = [*map(words.verdict_of, card.gates), *words.statements(card), *words.cautions(card)]
    blocks = [Block(points=points, figures=["exposure"])]
    if card.threat:
        blocks.append(Block(f"What {card.threat} means", [_meaning(card.threat)], ["examples"]))
    blocks.append(Block("Among other models", _standing(card), ["standing", "propensity"]))
    answer = words.answer(card, DisplayNames(summary.models)(card.model))
    steps = next_steps(card, summary.record.settings)
    return Outline(f"Audit of {card.model}", answer, blocks, steps, words.KEY)


def _meaning(threat: Threat) -> Point:
    if threat.norm == "linf":
        return Point(
            f"A budget of {threat} lets the attacker move each colour of each pixel by up to "
            f"{threat.amount:.6g} of its 255 levels."
        )
    return Point(
        f"A budget of {threat} limits the whole change: with colours from 0 to 1, the squares of "
        f"the changes add up to {threat.eps**2:.3g} at most."
    )


def _standing(card: AuditFigures) -> list[Point]:
    """A tie takes the worse rank."""
    sentences = []
    if len(ranking := card.robustness_ranking) > 1:
        sentences.append(
            f"Attacked with the weights at {card.robust_threat}, it ranks "
            f"{(ranking >= ranking[card.model]).sum()} of {len(ranking)} models for accuracy."
        )
    if (count := len(card.propensities)) > 1:
        sentences.append(
            f"It ranks {(card.propensities.difference <= 0).sum()} of {count} for least harm to "
            "others."
        )
    return [Point(" ".join(sentences))] if sentences else []
