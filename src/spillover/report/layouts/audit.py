"""What can an attacker do to this model, and with it? And what should its owner do next?"""

from spillover.analysis.audit import AuditFigures
from spillover.analysis.summary import Summary
from spillover.report import audit_words as words
from spillover.report.labels import DisplayNames, counted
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
    points = []
    if len(ranking := card.robustness_ranking) > 1:
        weaker = (ranking < ranking[card.model]).sum()
        points.append(
            f"Attacked with the weights at {card.robust_threat}, it keeps more accuracy than "
            f"{weaker or 'none'} of {counted(len(ranking) - 1, 'other model')}."
        )
    if len(card.propensities) > 1:
        worse = (card.propensities.difference > 0).sum()
        points.append(
            f"It does less harm to others than {worse or 'none'} of "
            f"{counted(len(card.propensities) - 1, 'other model')}."
        )
    return [Point(" ".join(points))] if points else []
