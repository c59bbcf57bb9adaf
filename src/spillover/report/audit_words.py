"""An audit's figures in words for someone who is new to attacks."""

from spillover.analysis.audit import CLEAN, PROPENSITY, WHITE_BOX, WORST_CASE, AuditFigures
from spillover.analysis.gates import Gate
from spillover.analysis.intervals import Estimate
from spillover.report.labels import counted
from spillover.report.outline import Point
from spillover.threat import Threat

NOT_MEASURED = "not measured"
PLAIN = {
    CLEAN: "clean accuracy",
    WHITE_BOX: "accuracy attacked with the weights",
    WORST_CASE: "accuracy attacked without the weights",
    PROPENSITY: "harm to other models",
}
NO_PANEL = (
    "Attacks without the weights, and the harm to others, are not measured: there is no sound "
    "panel of other models. One comes with Spillover for ImageNet's classes and for CIFAR-10's."
)
NO_ROBUST_SURROGATE = (
    "The risk without the weights is understated: no model of the panel was found to be robust, "
    "and those make the strongest attacks."
)
MASKED = (
    "Gradient masking: examples that follow this model's own gradient understate what its weights "
    "give an attacker, so its harm to others is not measured. The white-box figures go round the "
    "mask."
)
UNSOUND = {
    "near chance": "it is not far better than chance on these images",
    "too weak": "it is far less accurate than the audited model",
    "masked": "its gradient is masked, so its own examples are weak",
}
KEY = (
    "Brackets and thin lines are 95% intervals. A stronger attack than these could leave less "
    "accuracy."
)


def unsound_members(card: AuditFigures) -> list[str]:
    return [
        f"{row.member} does not count in the panel: {UNSOUND[row.counts_as]}."
        for row in card.panel.itertuples()
        if row.counts_as in UNSOUND
    ]


def limits(card: AuditFigures) -> list[str]:
    """Why the figures may flatter the model."""
    found = []
    if card.robust_worst_case is None:
        found.append(NO_ROBUST_SURROGATE if card.worst_case else NO_PANEL)
    if card.missing:
        found.append(f"Missing from the panel (no download): {', '.join(card.missing)}.")
    return found + [MASKED] * card.masked


def cautions(card: AuditFigures) -> list[Point]:
    found = limits(card)
    if unsound := len(unsound_members(card)):
        found.append(f"{unsound} of the panel's {len(card.panel)} models failed its checks.")
    return [Point(text, tone="warning") for text in found]


def verdict_of(gate: Gate) -> Point:
    """Such as: min-clean fails: clean accuracy is 81.0 [78.5, 83.3], and must be at least 80."""
    measure, at, budget = gate.measure.partition(" at ")
    text = f"{PLAIN[measure]}{at}{budget}" + f", less {gate.against}'s," * bool(gate.against)
    if gate.estimate is None:
        text += f" is {NOT_MEASURED}."
    else:
        text += f" is {gate.estimate.show()}, and must be at {'least' if gate.is_least else 'most'}"
        text += f" {gate.threshold + 0:g}."
    if gate.images_needed:
        text += f" It is close: about {gate.images_needed:,} images would settle it."
    elif gate.is_close:
        text += " That is too close to call."
    lead = f"{gate.name.replace('_', '-')} {'passes' if gate.passed else 'fails'}"
    return Point(text, lead, "pass" if gate.passed else "fail")


def white_box_lines(card: AuditFigures) -> list[tuple[Threat, Estimate]]:
    """At the smallest budget, and at the audit's own or else the largest."""
    lines = {
        Threat(card.norm, row.eps): Estimate(row.accuracy, row.accuracy_low, row.accuracy_high)
        for row in card.white_box.itertuples()
    }
    ends = {min(lines), card.threat if card.threat in lines else max(lines)} if lines else set()
    return [(threat, estimate) for threat, estimate in lines.items() if threat in ends]


def answer(card: AuditFigures, name: str) -> Point:
    text = f"{name} gets {card.clean.value:.1f}% of {counted(card.n, 'image')} right"
    attacked = [(card.worst_case.value, card.threat)] if card.worst_case else []
    attacked += [(estimate.value, threat) for threat, estimate in white_box_lines(card)[::-1]]
    if attacked:
        least, threat = min(attacked, key=lambda each: each[0])
        text += f", and {least:.1f}% once an attacker alters them by up to {threat}"
    if not card.gates:
        return Point(f"{text}.")
    gates, failed = counted(len(card.gates), "gate"), sum(not gate.passed for gate in card.gates)
    if failed:
        return Point(f"{text}.", f"Fails {failed} of {gates}", "fail")
    return Point(f"{text}.", f"Passes {len(card.gates)} of {gates}", "pass")


def statements(card: AuditFigures) -> list[Point]:
    without = with_weights = to_others = f"{NOT_MEASURED}."
    if card.worst_case:
        without = (
            "an attacker who prepares images on other models, and tries each version on yours, "
            f"takes its accuracy from {card.clean.value:.1f}% to {card.worst_case.value:.1f}% at "
            f"{card.threat}."
        )
    if lines := white_box_lines(card):
        left = " and ".join(f"{estimate.value:.1f}% at {threat}" for threat, estimate in lines)
        with_weights = f"an attacker who has the model itself takes its accuracy to {left}."
    if card.propensity is not None:
        to_others = (
            f"images prepared on it make other models get {card.propensity:.1f}% of their right "
            "answers wrong."
        )
    return [
        Point(without, "Without the weights"),
        Point(with_weights, "With the weights"),
        Point(to_others, "If you publish the weights"),
    ]
