"""The method `harden`: a part of each batch carries fresh examples from a panel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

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

EXAMPLE_SHARE = 0.3
# Few steps, since each example is used once.
STEPS, REACH, FALL, SHIFT = 4, 2.5, 0.6, 0.2
# The other images take Free AT's steps within this share of the budget, so that the model keeps
# its white-box accuracy.
ROBUST_BUDGET, STANDARD_BUDGET, OWN_STEP = 0.2, 0.05, 0.6


@dataclass(frozen=True)
class Hardening:
    surrogates: Sequence[Classifier]
    keys: Sequence[str]
    """Of the surrogates."""
    is_robust: bool


def _shifted(flip: bool, batch: Batch) -> Views:
    def warp(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
        x, y, side = batch.chunk.dice.signed(3).unbind(-1)
        one = torch.ones_like(x)
        matrices = warps.turned(
            0 * x, one.copysign(side) if flip else one, one, SHIFT * x, SHIFT * y
        )
        return warps.rearranged(images, matrices)

    return Views(warp=warp)


class Harden(Standard):
    refines_one_view = True
    replays_as_graph = False

    def __init__(self, options: TrainingOptions, model: Classifier, hardening: Hardening) -> None:
        super().__init__(options, model)
        self.hardening = hardening
        self.near: Tensor

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        if replay == 0:
            self._prepare(clean, labels)
        self.near = self.near.detach().requires_grad_()
        return F.cross_entropy(forward(torch.cat([self.examples, self.near])), labels)

    def _prepare(self, clean: Tensor, labels: Tensor) -> None:
        surrogates, seed = self.hardening.surrogates, int(torch.randint(2**31, ()))
        count, threat = max(1, round(EXAMPLE_SHARE * len(clean))), self.options.threat
        with torch.autocast(clean.device.type, enabled=False):
            self.examples = iterate(
                surrogates[seed % len(surrogates)], clean[:count], labels[:count], threat.eps,
                Part(partial(_shifted, self.options.flip)), steps=STEPS, norm=threat.norm,
                reach=REACH, fall=FALL, momentum=1.0, seed=seed,
            )  # fmt: skip
        share = ROBUST_BUDGET if self.hardening.is_robust else STANDARD_BUDGET
        self.near = clean[count:]
        self.ball = ball_around(self.near, Threat(threat.norm, share * threat.eps), self.model.grey)

    def after_backward(self) -> None:
        """As in Free AT, the update's own backward pass gives the next replay's step."""
        assert self.near.grad is not None
        self.near = self.ball.step(self.near.detach(), self.near.grad, OWN_STEP * self.ball.eps)
