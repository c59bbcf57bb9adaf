"""Held-out images choose how far to go from the original weights toward the fine-tuned ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spillover import attacks
from spillover.analysis.intervals import Z, paired
from spillover.attacks.norms import ball_around
from spillover.models.classifier import Classifier
from spillover.threat import Threat
from spillover.training.plan import Plan

SHARES = (1.0, 0.85, 0.7, 0.5, 0.3)
ATTACKED_IMAGES = 400
# Of the budget.
WHITE_BOX_SHARE = 0.25
Weights = dict[str, Tensor]


def blended(original: Weights, tuned: Weights, share: float) -> Weights:
    return {
        name: original[name].to(t).lerp(t, share) if t.is_floating_point() else t
        for name, t in tuned.items()
    }


class Trial:
    def __init__(
        self, images: Tensor, labels: Tensor, surrogates: Sequence[Classifier], threat: Threat
    ) -> None:
        self.images, self.labels, self.threat = images, labels, threat
        self.some = images[:ATTACKED_IMAGES], labels[:ATTACKED_IMAGES]
        ball = ball_around(self.some[0], threat)
        self.sets = [
            ball.rounded(attacks.mi_fgsm(surrogate, *self.some, threat.eps, norm=threat.norm))
            for surrogate in surrogates
        ]

    def outcomes(self, model: Classifier) -> dict[str, Any]:
        """Which images it gets right: clean, under every set, and white-box."""
        threat, labels = self.threat, self.some[1]
        own = attacks.cascade(model, *self.some, WHITE_BOX_SHARE * threat.eps, norm=threat.norm)
        rights = {
            "accuracy": model.predict(self.images) == self.labels,
            "transfer_accuracy": torch.stack([model.predict(s) == labels for s in self.sets]).all(
                0
            ),
            "white_box_accuracy": model.predict(own) == labels,
        }
        return {name: right.cpu().numpy() for name, right in rights.items()}


def candidates(
    plan: Plan, original: Classifier, tuned: Weights, trial: Trial, allowed_loss: float
) -> Iterator[dict[str, Any]]:
    """The original, and then shares of the way, until one gains and loses no more than allowed."""

    def row(share: float, outcomes: dict[str, Any], is_best: bool) -> dict[str, Any]:
        figures = {
            f"held_out_{name}": 100 * float(right.mean()) for name, right in outcomes.items()
        }
        return {"share": share, **figures, "best": is_best}

    before = trial.outcomes(original)
    yield row(0, before, False)
    for share in SHARES:
        network = plan.network().to(original.device).requires_grad_(False)
        network.load_state_dict(blended(original.network.state_dict(), tuned, share))
        model = plan.classifier(network.eval())
        model.precision = original.precision
        after = trial.outcomes(model)
        clean, transfer, white_box = (paired(after[name], before[name]) for name in before)
        # About a standard error is kept in hand, so that other images are likely to agree.
        reserve = min((clean.value - clean.low) / Z, allowed_loss / 3)
        is_affordable = min(clean.value - reserve, white_box.value) >= -allowed_loss
        yield row(share, after, is_best := is_affordable and transfer.low > 0)
        if is_best:
            return
