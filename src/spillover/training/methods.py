"""How each method perturbs a batch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks.batch import Batch
from spillover.attacks.integrated import mig_parts
from spillover.attacks.iteration import direction, unit_mean
from spillover.attacks.norms import Ball, ball_around
from spillover.models.classifier import Classifier
from spillover.training.recipes import Method, TrainingOptions

Forward = Callable[[Tensor], Tensor]

FREE_STEP = 0.3
"""Of the budget: the paper's 0.6/255 at 2/255."""
INNER_STEPS = 7
TRADES_BETA = 6.0


class Standard:
    refines_one_view = False
    """Whether replays must see the same pixels. Otherwise each is augmented anew."""
    replays_as_graph = True

    def __init__(self, options: TrainingOptions, model: Classifier) -> None:
        self.options, self.eps = options, options.eps
        self.model = model
        """The network being trained, seen in eval mode."""
        self.perturbation: Tensor | None = None
        """What persists across batches. It changes in place, for a CUDA graph's sake."""

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        return F.cross_entropy(forward(clean), labels)

    def after_backward(self) -> None:
        pass

    def _ball(self, clean: Tensor) -> Ball:
        return ball_around(clean, self.options.threat)

    def _batch(self, images: Tensor, labels: Tensor) -> Batch:
        return Batch(self.model, self.model.engine(images.shape[1:], 0), images, labels)

    def _worst(self, clean: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> Tensor:
        """Eq. 1 from a random start. `attacks.pgd` checks its input, which would stall a GPU."""
        size, ball = self.options.step_size or self.eps / 4, self._ball(clean)
        worst = ball.start(lambda *shape: clean.new_empty(len(clean), *shape).uniform_(-1, 1))
        for _ in range(INNER_STEPS):
            worst = ball.step(worst, gradient_at(worst), size)
        return worst


class Free(Standard):
    """Eqs. 4-6 (Shafahi et al., 2019)."""

    refines_one_view = True

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        if self.perturbation is None:
            self.perturbation = torch.zeros_like(clean)
        if replay == 0:
            self.ball = self._ball(clean)
        # Eq. 4: the loop's one backward pass gives this gradient as well as the weights'.
        self.perturbed = (clean + self.perturbation).clamp_(0, 1).requires_grad_()
        return F.cross_entropy(forward(self.perturbed), labels)

    def after_backward(self) -> None:
        assert self.perturbed.grad is not None and self.perturbation is not None
        size = self.options.step_size or FREE_STEP * self.eps
        stepped = self.ball.step(self.perturbed.detach(), self.perturbed.grad, size)  # Eq. 5
        torch.sub(stepped, self.ball.clean, out=self.perturbation)  # Eq. 6


class FreeIntegrated(Standard):
    """Each replay trains one MIG step further from the clean batch than the last."""

    refines_one_view = True

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        if replay == 0:
            self.current, self.momentum = clean, torch.zeros_like(clean)
        else:
            batch = self._batch(self.current, labels)
            self.momentum += unit_mean(direction(mig_parts(self.options.path_points), batch))
            size = self.options.step_size or self.eps / self.options.replays
            self.current = self._ball(clean).step(self.current, self.momentum, size)
        return F.cross_entropy(forward(self.current), labels)


class Madry(Standard):
    """Madry et al., 2018."""

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        worst = self._worst(clean, self._batch(clean, labels).gradient)
        return F.cross_entropy(forward(worst), labels)


class Trades(Standard):
    """Zhang et al., 2019: the clean loss, plus the divergence from the worst neighbour."""

    def loss(self, forward: Forward, clean: Tensor, labels: Tensor, replay: int) -> Tensor:
        # Not under no_grad: older autocasts would cache the weights' casts without gradients.
        anchor = self.model(clean).detach()

        def gradient_at(images: Tensor) -> Tensor:
            images = images.detach().requires_grad_()
            return torch.autograd.grad(_divergence(anchor, self.model(images)), images)[0]

        worst = self._worst(clean, gradient_at)
        natural, perturbed = forward(torch.cat([clean, worst])).chunk(2)
        return F.cross_entropy(natural, labels) + TRADES_BETA * _divergence(natural, perturbed)


def _divergence(natural: Tensor, perturbed: Tensor) -> Tensor:
    return F.kl_div(
        perturbed.log_softmax(1), natural.log_softmax(1), reduction="batchmean", log_target=True
    )


METHODS: dict[Method, type[Standard]] = {
    "standard": Standard,
    "free": Free,
    "free-ig": FreeIntegrated,
    "pgd": Madry,
    "trades": Trades,
}


def passes_per_update(method: Method, options: TrainingOptions) -> float:
    """Gradient passes per image."""
    path = options.path_points * (options.replays - 1) / options.replays
    return 1 + {"pgd": INNER_STEPS, "trades": INNER_STEPS + 1, "free-ig": path}.get(method, 0)
