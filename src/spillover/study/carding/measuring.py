"""What the user's images say about the candidates, written into a draft."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from spillover.analysis.intervals import wilson
from spillover.data.evidence import likely_fault, settle_order
from spillover.data.images import Images
from spillover.data.labels import LabelSpace, readings
from spillover.data.listing import Indices, Listing
from spillover.errors import SpilloverError, some
from spillover.models.feeding import Feeding
from spillover.progress import say
from spillover.study.carding.candidates import Candidate
from spillover.study.carding.draft import Draft
from spillover.study.run.trials import UNTRIED, UNUSABLE, Finding, Trials, race

Contest = dict[Candidate, Trials]


def measure(draft: Draft, candidates: Sequence[Candidate], images: Images) -> None:
    say(f"Trying sizes, normalisations and channel orders on {len(images)} images.")
    contest = {
        each: Trials(each.model, images, images.labels, "crop", (each.size, each.size))
        for each in candidates
    }
    outputs = contest[candidates[0]].outputs
    orders = readings(images.listing, LabelSpace(outputs))
    shown = {order: labels[images.rows] for order, labels in orders.items()}

    def right_under(labels: Indices) -> int:
        (winner, *_), finding = _contest(contest, labels, "mean" not in draft.keys)
        return int(contest[winner].right(finding.choice).sum())

    labels = max(shown.values(), key=right_under)
    (winner, *tied), finding = _contest(contest, labels, "mean" not in draft.keys)
    predictions = contest[winner].predict(finding.choice, np.arange(len(labels)))
    draft.evidence = pd.DataFrame(_evidence(contest)).sort_values(
        ["accuracy", "images"], ascending=False, ignore_index=True
    )
    settle_architecture(draft, winner, tied)
    if fault := likely_fault(labels, predictions, outputs):
        reason = f"Nothing that was tried classifies these images. The likely cause is {fault}."
        draft.leave(reason, "mean", "std", "size")
        return
    usual = contest[winner].stated
    _settle_colouring(draft, usual, finding.colourings)
    _settle_size(draft, (usual.size, contest[winner].own_side), finding.sizings)
    with suppress(SpilloverError):  # Without names, a study asks for the order itself.
        order = settle_order(shown, predictions, images.listing.origin)
        draft.keys |= _classes(images.listing, orders[order], outputs)
    accuracy = wilson(predictions == labels).show()
    draft.notes.append(f"Clean accuracy on {len(labels)} images: {accuracy}.")


def settle_architecture(draft: Draft, chosen: Candidate, others: Sequence[Candidate]) -> None:
    draft.keys |= chosen.fit.keys | ({"size": chosen.fit.size} if chosen.fit.size else {})
    if others:
        draft.notes.append(
            f"The weights also fit {some(other.name for other in others)}, which nothing here "
            f"tells from {chosen.name}. That is the plainest of them."
        )


def _contest(
    contest: Contest, labels: Indices, any_colouring: bool
) -> tuple[list[Candidate], Finding]:
    """The candidates that none beats, and how to feed the first of them."""

    def search(candidate: Candidate) -> Finding:
        trials = contest[candidate]
        return trials.search(trials.stated, candidate.fit.size is None, any_colouring)

    for trials in contest.values():
        trials.labels = labels
    plainest = next(iter(contest))
    found = search(plainest).choice
    entrants = [(each, feeding) for each in contest for feeding in (found, contest[each].stated)]
    chance = 1 / contest[plainest].outputs
    left = race(entrants, lambda e, rows: contest[e[0]].right(e[1], rows), len(labels), chance)
    unbeaten = list(dict.fromkeys(candidate for candidate, _ in left))
    return unbeaten, search(unbeaten[0])


def _settle_colouring(draft: Draft, usual: Feeding, unbeaten: list[Feeding]) -> None:
    """Among unlike ties, only what is published for the architecture can be chosen."""
    choice, *ties = unbeaten
    is_usual = replace(choice, size=usual.size) == usual
    if not is_usual and any(tie.bgr == choice.bgr and not tie.resembles(choice) for tie in ties):
        listed = (f"{each.colouring} (mean {[*each.mean]}, std {[*each.std]})" for each in unbeaten)
        draft.leave(f"These do about equally well: {'; '.join(listed)}.", "mean", "std")
        return
    draft.keys |= {key: value for key, value in choice.keys().items() if key != "size"}
    if ties:
        others = "; ".join(tie.colouring for tie in ties)
        draft.notes.append(f"These images do not tell {choice.colouring} from: {others}.")


def _settle_size(draft: Draft, likely: tuple[int | None, ...], unbeaten: list[Feeding]) -> None:
    choice, *ties = (each.size for each in unbeaten)
    if ties and choice not in likely:
        draft.leave(f"These sizes do about equally well: {some([choice, *ties])}.", "size")
        return
    draft.keys["size"] = choice
    if ties:
        draft.notes.append(f"These images do not tell size {choice} from: {some(ties)}.")


def _classes(listing: Listing, outputs_of_rows: Indices, outputs: int) -> dict[str, Any]:
    """The data's names in the model's order, if it names every output."""
    names = dict(zip(outputs_of_rows.tolist(), listing.labels.tolist(), strict=True))
    if listing.classes is None or len(names) != outputs:
        return {}
    return {"classes": [listing.classes[names[output]] for output in range(outputs)]}


def _evidence(contest: Contest) -> Iterator[dict[str, Any]]:
    for candidate, trials in contest.items():
        for feeding, predictions in trials.predictions.items():
            if (predictions != UNUSABLE).all():
                rows = np.flatnonzero(predictions != UNTRIED)
                accuracy, low, high = wilson(trials.right(feeding, rows))
                yield {
                    "architecture": candidate.name, "size": feeding.size,
                    "normalisation": feeding.normalisation, "channels": feeding.keys()["channels"],
                    "images": len(rows), "accuracy": accuracy, "low": low, "high": high,
                }  # fmt: skip
