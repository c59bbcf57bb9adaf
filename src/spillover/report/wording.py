"""What the analysis's numbers are called, and the finding in plain words."""

import numpy as np
import pandas as pd

from spillover.analysis import claims
from spillover.analysis.matrices import Matrix
from spillover.analysis.summary import Summary
from spillover.report.scorecard import audit_sentences, scorecard_of
from spillover.store.record import WORST

MOST_NAMED = 3
STATEMENTS = {
    "1": "AT surrogates transfer better than their ST twins to AT targets",
    "2": "AT surrogates transfer better than their ST twins to ST targets",
    "3": "AT→AT is the strongest of the four groups, and ST→AT the weakest",
    "4": "The advantage holds for every pairing of CNNs and ViTs",
    "5": "Among ST models, transfer is stronger within a family",
    "6a": "MIG transfers better than PGD",
    "6b": "mig-shared is no weaker than mig (within 1 point)",
    "7": "AT models' attributions agree more than ST models' do",
}
STAGES = (
    "Steps go to the images that came close. Later stages run on every image if the gradient is in "
    "doubt, and otherwise on those whose own gradient did not predict the loss."
)
DOUBTS = {
    "no gradient": "it has none, so the figure rests on other gradients and on queries",
    "random": "the model is random",
    "unfaithful": "it does not predict how the loss changes",
    "queries": "a few queries get nearly as far",
    "smoothed": "a smoothed gradient gets further",
    "straight-through": "a straight-through gradient gets further",
    "unbounded": "even a huge budget leaves images standing",
}


def doubts_in_words(summary: Summary) -> list[str]:
    doubted = {(c.attack, c.model): c.doubts for c in summary.white_box if c.doubts}
    return [
        f"{attack} did not trust the gradient of {behind(*model)}: "
        f"{'; '.join(DOUBTS[doubt] for doubt in doubts)}."
        for (attack, model), doubts in doubted.items()
    ]


def behind(name: str, defence: str) -> str:
    return f"{name} behind {defence}" if defence else name


def title_of(matrix: Matrix) -> str:
    threat = f"at {matrix.threat}" if matrix.threat else "attack"
    return behind(f"{matrix.attack} {threat}", matrix.defence)


def claims_in_words(summary: Summary) -> pd.DataFrame:
    frame = summary.claims.assign(part=summary.claims.part.str.replace(">", "is stronger than"))
    frame.insert(2, "statement", frame.claim.map(STATEMENTS))
    return frame


def finding(summary: Summary) -> list[str]:
    if card := scorecard_of(summary):
        return audit_sentences(card)
    main = _transfer(summary, summary.matrices[0]) if summary.matrices else _white_box(summary)
    return _twins(summary) + main + doubts_in_words(summary)[:MOST_NAMED] + _mechanism(summary)


def _twins(summary: Summary) -> list[str]:
    return [
        f"On {targets} targets, adversarially trained (AT) surrogates left "
        f"{abs(row.effect):.1f} points {'less' if row.effect >= 0 else 'more'} "
        "accuracy than their standard (ST) twins, and were stronger in "
        f"{row.units_agree} of {row.units} architectures ({row.pairs_agree} of "
        f"{row.pairs} pairs). The paper's claim is {row.verdict}."
        for row, targets in zip(summary.claims.head(2).itertuples(), ("AT", "ST"), strict=True)
        if row.verdict != claims.NOT_TESTABLE
    ]


def _transfer(summary: Summary, matrix: Matrix) -> list[str]:
    cells = matrix.pairs or [cell for cell in matrix.cells if cell.role == "transfer"]
    clean, noise = (
        np.mean([summary.control_accuracy(c, role) for c in cells]) for role in ("clean", "noise")
    )
    whose = f"{cells[0].target}'s" if len({c.target for c in cells}) == 1 else "the targets' mean"
    sentences = [
        f"Transferred examples ({title_of(matrix)}) took {whose} accuracy"
        + ("" if np.isnan(clean) else f" from {clean:.1f}%")
        + f" to {summary.measure(cells).value:.1f}%"
        + ("." if np.isnan(noise) else f"; random noise of that budget left {noise:.1f}%.")
    ]
    left = pd.Series({(c.surrogate, c.target): summary.accuracy(c) for c in cells})
    # Surrogates may face different targets, so each is compared with the others on its own.
    lead = (left.groupby(level=1).transform("mean") - left).groupby(level=0).mean()
    if lead.max() > 0:
        sentences.append(
            f"The strongest surrogate was {lead.idxmax()}: it left {lead.max():.1f} points "
            "less than the mean surrogate did on the same targets."
        )
    return sentences


def _white_box(summary: Summary) -> list[str]:
    sentences = []
    for norm in dict.fromkeys(cell.norm for cell in summary.white_box):
        own = [cell for cell in summary.white_box if cell.norm == norm]
        budget = max(cell.eps or 0 for cell in own)
        cells = sorted((c for c in own if (c.eps or 0) == budget), key=summary.accuracy)
        worst = {cell.model: cell for cell in reversed(cells)}
        for cell in sorted(worst.values(), key=summary.accuracy, reverse=True)[:MOST_NAMED]:
            clean = summary.control_accuracy(cell, "clean")
            attack = "attacks, the worst for each image," if cell.attack == WORST else cell.attack
            sentences.append(
                f"{behind(*cell.model)} kept {summary.accuracy(cell):.1f}% accuracy under "
                f"white-box {attack}"
                + (f" at {cell.threat}" if cell.threat else "")
                + ("." if np.isnan(clean) else f", from {clean:.1f}% clean.")
            )
    return sentences


def _mechanism(summary: Summary) -> list[str]:
    alike, names = summary.similarities, summary.record.explained
    if alike.empty:
        return [f"The maps show which pixels {names[0]} relies on."] if names else []
    means = alike[~alike.same_arch].groupby("trainings").attribution.mean()
    sentence = f"The models' attributions had a mean cosine of {alike.attribution.mean():.2f}."
    if {"AT-AT", "ST-ST"} <= set(means.index):
        sentence = (
            f"Attributions had a mean cosine of {means['AT-AT']:.2f} between AT models and "
            f"{means['ST-ST']:.2f} between ST models."
        )
    if len(summary.correlations) and not np.isnan(rho := summary.correlations.attribution[0]):
        sentence += f" Its rank correlation with the success rate, over pairs, was {rho:.2f}."
    return [sentence]
