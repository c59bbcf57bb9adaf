"""Attacks on the plain gradient: FGSM, PGD, and their momentum variants.

In targeted mode, `labels` are the classes to reach.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from spillover.attacks.inputs import checked
from spillover.attacks.iteration import Batch, Budget, bounds, iterate
from spillover.attacks.randomness import Dice
from spillover.budgets import parse_budget

PGD_REACH = 2.5


def fgsm(
    model: nn.Module, images: Tensor, labels: Tensor, eps: Budget, *, targeted: bool = False
) -> Tensor:
    """One step of the whole budget (Goodfellow et al., 2015)."""
    return iterate(model, images, labels, Batch.gradient, eps=[eps], steps=1, targeted=targeted)[0]


def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 20,
    *,
    step_size: Budget | None = None,
    random_start: bool = True,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Eq. 1 from a random start, with steps of 2.5 eps / steps (Madry et al., 2018)."""
    return iterate(
        model, images, labels, Batch.gradient, eps=[eps], steps=steps, step_size=step_size,
        reach=PGD_REACH, random_start=random_start, targeted=targeted, seed=seed,
    )[0]  # fmt: skip


def pgd_paper(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 20,
    *,
    targeted: bool = False,
) -> Tensor:
    """Eq. 1 as the paper runs it: steps of eps / steps, no random start. Weaker than `pgd`."""
    return iterate(
        model, images, labels, Batch.gradient, eps=[eps], steps=steps, targeted=targeted
    )[0]


def pgd_until_broken(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Sequence[float],
    broken: Callable[[Tensor, Tensor], Tensor],
    steps: int = 20,
    *,
    step_size: Budget | None = None,
    random_start: bool = True,
    seed: int = 0,
) -> list[tuple[Tensor, int]]:
    """`pgd` for white-box tables, at ascending budgets: the examples and passes for each.

    An image once broken takes no more steps, and is carried to every larger budget. Such
    examples transfer poorly, so they serve only to measure the model that they were made on.
    """
    model, images, labels = checked(model, images, labels)
    crafted, standing, table = images.clone(), ~broken(images, labels), []
    for budget in eps:
        before = model.passes
        (attacked,) = iterate(
            model, images[standing], labels[standing], Batch.gradient, eps=[budget], steps=steps,
            step_size=step_size, reach=PGD_REACH, random_start=random_start, seed=seed,
            broken=broken,
        )  # fmt: skip
        crafted[standing] = attacked
        standing[standing.clone()] = ~broken(attacked, labels[standing])
        table.append((crafted.clone(), model.passes - before))
    return table


def mi_fgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Momentum over L1-normalised gradients (Dong et al., 2018)."""
    return iterate(
        model, images, labels, Batch.gradient, eps=[eps], steps=steps, momentum=momentum,
        targeted=targeted,
    )[0]  # fmt: skip


def ni_fgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Nesterov momentum: the gradient is taken one step ahead (Lin et al., 2020)."""

    def ahead(batch: Batch) -> Tensor:
        if batch.momentum is None:
            return batch.gradient()
        lead = momentum * parse_budget(eps) / steps
        return batch.gradient(torch.add(batch.current, batch.momentum, alpha=lead))

    return iterate(
        model, images, labels, ahead, eps=[eps], steps=steps, momentum=momentum, targeted=targeted
    )[0]


def vmi_fgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    neighbours: int = 20,
    radius: float = 1.5,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Variance tuning (Wang and He, 2021), with neighbours within `radius` times the budget."""

    def tuned(batch: Batch) -> Tensor:
        gradient, variance = batch.gradient(), batch.carried
        if batch.step < steps - 1:
            batch.carried = -gradient
            for _ in range(neighbours):
                offset = batch.dice.signed(*images.shape[1:]) * radius * parse_budget(eps)
                batch.carried += batch.gradient(batch.current + offset) / neighbours
        return gradient if variance is None else gradient + variance

    return iterate(
        model, images, labels, tuned, eps=[eps], steps=steps, passes_per_step=neighbours + 1,
        momentum=momentum, targeted=targeted, seed=seed,
    )[0]  # fmt: skip


def noise(images: Tensor, eps: Budget, seed: int = 0) -> Tensor:
    """The control: every pixel moves by the whole budget, in a random direction."""
    budget = parse_budget(eps)
    signs = torch.where(Dice(images, seed).uniform(*images.shape[1:]) < 0.5, -budget, budget)
    return (images + signs).clamp_(*bounds(images, budget))
