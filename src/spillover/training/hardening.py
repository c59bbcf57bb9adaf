"""The method `harden`: learn to ignore fresh examples from a panel, and to answer as before."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks import warps
from spillover.attacks.batch import Batch, Views
from spillover.attacks.iteration import Part, iterate
from spillover.attacks.norms import ball_around
from spillover.models.classifier import Classifier
from spillover.threat import Threat
from spillover.training.methods import Forward, Standard
from spillover.training.recipes import TrainingOptions

STEPS, REACH = 4, 1.5
WARPED_SHARE = 0.5
PASSES = STEPS * (1 + WARPED_SHARE)
EXAMPLE_WEIGHT = 0.5
DISTILLED = 0.5
OWN_BUDGET = 0.25
"""Of the budget: the step on its own gradient that keeps a robust model robust."""


@dataclass(frozen=True)
class Hardening:
    original: Classifier
    surrogates: Sequence[Classifier]
    keys: Sequence[str]
    """Of the surrogates."""
    is_robust: bool


def _warped(batch: Batch) -> Views:
    return Views(warp=warps.affine(batch.dice, 1, 1.0))


def transferable(
    surrogate: Classifier, clean: Tensor, labels: Tensor, threat: Threat, warped: bool, seed: int
) -> Tensor:
    """A few steps with momentum: cheap, since each example is used once."""
    return iterate(
        surrogate, clean, labels, threat.eps, *[Part(_warped)] * warped, steps=STEPS * (1 + warped),
        norm=threat.norm, reach=REACH, momentum=1.0, seed=seed,
    )  # fmt: skip


class Harden(Standard):
    """Both halves of a batch aim at one target, so nothing is won by reading the perturbation."""

    refines_one_view = True
    replays_as_graph = False

    def __init__(self, options: TrainingOptions, model: Classifier, hardening: Hardening) -> None:
        super().__init__(options, model)
        self.hardening = hardening
        self.near: Tensor

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        if replay == 0:
            self._prepare(clean, labels)
        self.near = self.near.detach().requires_grad_(self.hardening.is_robust)
        logits = forward(torch.cat([self.near, self.examples])).chunk(2)
        near, transferred = (F.cross_entropy(half, self.target) for half in logits)
        return near.lerp(transferred, EXAMPLE_WEIGHT)

    def _prepare(self, clean: Tensor, labels: Tensor) -> None:
        surrogates, seed = self.hardening.surrogates, int(torch.randint(2**31, ()))
        surrogate, warped = surrogates[seed % len(surrogates)], torch.rand(()) < WARPED_SHARE
        with torch.autocast(clean.device.type, enabled=False), torch.no_grad():
            threat = self.options.threat
            self.examples = transferable(surrogate, clean, labels, threat, bool(warped), seed)
            before = self.hardening.original.engine(clean.shape[1:], 0).logits(clean).softmax(1)
        self.target = F.one_hot(labels, before.shape[1]).to(before).lerp(before, DISTILLED)
        self.near = clean
        self.ball = ball_around(
            clean, Threat(threat.norm, OWN_BUDGET * threat.eps), self.model.grey
        )

    def after_backward(self) -> None:
        """As in Free AT, the update's own backward pass gives the next replay's step."""
        if self.near.grad is not None:
            self.near = self.ball.step(self.near.detach(), self.near.grad, self.ball.eps)
