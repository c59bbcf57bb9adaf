"""Attacks on the plain gradient: FGSM, PGD, and their momentum variants.

In targeted mode, `labels` are the classes to reach. In L2 a step follows the gradient itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spillover.attacks.batch import Batch
from spillover.attacks.combining import combinable
from spillover.attacks.declaring import Outcome, declare
from spillover.attacks.inputs import Budget, at_least_one, checked
from spillover.attacks.iteration import Gradient, Part, iterate
from spillover.attacks.norms import Ball, ball_around
from spillover.engine.dice import Dice
from spillover.engine.predicting import top_class
from spillover.threat import Norm, Threat

PGD_REACH = 2.5


@declare(lambda a: 1, source="Goodfellow et al., 2015")
def fgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    *,
    norm: Norm = "linf",
    targeted: bool = False,
) -> Tensor:
    """One step of the whole budget."""
    return iterate(model, images, labels, eps, steps=1, norm=norm, targeted=targeted)


def pgd_until_broken(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    threats: Sequence[Threat],
    in_8_bits: bool,
    **options: Any,
) -> list[Outcome]:
    """An image once broken takes no more steps, and is carried to every larger budget.

    Such examples transfer poorly, so they serve only to measure the model they were made on.
    """
    classifier, images, labels = checked(model, images, labels)
    shape = tuple(images.shape[1:])
    # Once, since each request for an engine compares every weight.
    exact = classifier.runner.exact(classifier.engine(shape, len(images)), shape)

    def broken(ball: Ball, crafted: Tensor, labels: Tensor) -> Tensor:
        classifier.count_queries(len(crafted))
        scored = ball.rounded(crafted) if in_8_bits else crafted
        return top_class(exact.logits(scored.to(classifier.device))).to(labels.device) != labels

    # On a random model, an early stop would be a lucky draw.
    stops = not classifier.nature(images.shape[1:]).random
    crafted, table = images.clone(), []
    standing = torch.ones_like(labels, dtype=torch.bool)
    for threat in threats:
        passes, queries = classifier.passes, classifier.queries
        if stops and standing.any():
            ball = ball_around(images[standing], threat, classifier.grey)
            standing[standing.clone()] = ~broken(ball, crafted[standing], labels[standing])
        crafted[standing] = iterate(
            classifier, images[standing], labels[standing], threat.eps, reach=PGD_REACH,
            broken=broken if stops else None, **options,
        )  # fmt: skip
        spent = classifier.passes - passes, classifier.queries - queries
        table.append(Outcome(crafted.clone(), *spent))
    return table


@declare(lambda a: a.steps, table=pgd_until_broken, source="Madry et al., 2018")
def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 20,
    *,
    norm: Norm = "linf",
    step_size: Budget | None = None,
    random_start: bool = True,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Eq. 1 from a random start, with steps of 2.5 eps / steps."""
    return iterate(
        model, images, labels, eps, steps=steps, norm=norm, step_size=step_size, reach=PGD_REACH,
        random_start=random_start, targeted=targeted, seed=seed,
    )  # fmt: skip


@declare(lambda a: a.steps, source="Madry et al., 2018")
def pgd_paper(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 20,
    *,
    norm: Norm = "linf",
    targeted: bool = False,
) -> Tensor:
    """Eq. 1 as the paper runs it: steps of eps / steps, no random start. Weaker than `pgd`."""
    return iterate(model, images, labels, eps, steps=steps, norm=norm, targeted=targeted)


@combinable(source="Dong et al., 2018", seeded=False)
def mi_fgsm() -> list[Part]:
    """Momentum over L1-normalised gradients, which every combination has."""
    return []


@combinable(source="Lin et al., 2020", seeded=False)
def ni_fgsm(*, momentum: float) -> Part:
    """Nesterov momentum: the gradient is taken one step ahead."""

    def ahead(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        lead = momentum * batch.pixel_step
        return gradient(at if batch.momentum is None else torch.add(at, batch.momentum, alpha=lead))

    return Part(rule=ahead)


@combinable(source="Wang and He, 2021")
def vmi_fgsm(*, steps: int, neighbours: int = 20, radius: float = 1.5) -> Part:
    """Variance tuning, with neighbours within `radius` times the budget."""
    at_least_one(neighbours=neighbours)

    def tuned(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        own, variance = gradient(at), batch.carried.get("variance", 0)
        if batch.step < steps - 1:
            nearby = (at + radius * batch.ball.offset(batch.dice.signed) for _ in range(neighbours))
            batch.carried["variance"] = sum(map(gradient, nearby)) / neighbours - own
        return own.add(variance)

    return Part(rule=tuned, passes=1 + neighbours * (steps - 1) / steps)


def noise(
    images: Tensor, eps: Budget, seed: int = 0, *, norm: Norm = "linf", grey: bool = False
) -> Tensor:
    """The control: the whole budget, spread evenly over the pixels with random signs."""
    ball = ball_around(images, Threat.of(eps, norm), grey)
    signs = torch.where(Dice(images, seed).uniform(*images.shape[1:]) < 0.5, -1, 1)
    return ball.step(images, signs.to(images), ball.eps)
