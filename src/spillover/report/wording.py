"""What the paper's claims and an attack's doubts are called."""

import pandas as pd

from spillover.analysis.summary import Summary
from spillover.report.labels import DisplayNames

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
    short = DisplayNames(summary.models)
    doubted = {(c.attack, c.model): c.doubts for c in summary.white_box if c.doubts}
    return [
        f"{attack} did not trust the gradient of {short(*model)}: "
        f"{'; '.join(DOUBTS[doubt] for doubt in doubts)}."
        for (attack, model), doubts in doubted.items()
    ]


def claims_in_words(summary: Summary) -> pd.DataFrame:
    frame = summary.claims.assign(part=summary.claims.part.str.replace(">", "is stronger than"))
    frame.insert(2, "statement", frame.claim.map(STATEMENTS))
    return frame
