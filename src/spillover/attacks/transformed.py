"""The field's input-transformation baselines, each on MI-FGSM's momentum."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.attacks import warps
from spillover.attacks.batch import Batch, Views
from spillover.attacks.declaring import declare
from spillover.attacks.inputs import Budget, at_least_one, checked
from spillover.attacks.iteration import Gradient, Part, iterate
from spillover.attacks.norms import per_image
from spillover.errors import SpilloverError
from spillover.threat import Norm


@declare(lambda a: a.steps)
def dim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    norm: Norm = "linf",
    probability: float = 0.5,
    growth: float = 1.1,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Diverse inputs: random resizing and padding (Xie et al., 2019)."""

    def diverse(batch: Batch) -> Views:
        return Views(warp=warps.resize_and_pad(batch.dice, probability, growth))

    return iterate(
        model, images, labels, eps, Part(diverse), steps=steps,
        norm=norm, momentum=momentum, targeted=targeted, seed=seed,
    )  # fmt: skip


@declare(lambda a: a.steps)
def tim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    norm: Norm = "linf",
    kernel_size: int = 15,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Translation invariance: the gradient under a Gaussian of 3 sigmas (Dong et al., 2019)."""
    at_least_one(kernel_size=kernel_size)

    def smoothed(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        channels = at.shape[1]
        bell = torch.linspace(-3, 3, kernel_size).square().div(-2).softmax(0).to(at)
        across = bell.expand(channels, 1, 1, kernel_size)
        along_rows = F.conv2d(gradient(at), across, padding="same", groups=channels)
        return F.conv2d(along_rows, across.mT, padding="same", groups=channels)

    return iterate(
        model, images, labels, eps, Part(rule=smoothed), steps=steps,
        norm=norm, momentum=momentum, targeted=targeted,
    )  # fmt: skip


def _halved(images: Tensor, times: Tensor) -> Tensor:
    return images * per_image(0.5**times)


@declare(lambda a: a.steps * a.scales)
def sim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    norm: Norm = "linf",
    scales: int = 5,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Scale invariance: the mean loss over x, x/2, x/4, ... (Lin et al., 2020)."""
    at_least_one(scales=scales)
    views = Views(scales, warp=lambda points, row, view: _halved(points, view))
    return iterate(
        model, images, labels, eps, Part(lambda batch: views, passes=scales), steps=steps,
        norm=norm, momentum=momentum, targeted=targeted,
    )  # fmt: skip


@declare(lambda a: a.steps * a.mixes * a.scales, needs_pool=True)
def admix(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    norm: Norm = "linf",
    pool: tuple[Tensor, Tensor] | None = None,
    mixes: int = 3,
    portion: float = 0.2,
    scales: int = 5,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """SIM on the image plus a portion of images of other classes (Wang et al., 2021).

    Those come from `pool`, a pair of images and labels. Without one they come from `images`,
    and only then does a result depend on its batch.
    """
    at_least_one(mixes=mixes, scales=scales)
    model, others, other_labels = checked(model, *(pool or (images, labels)))
    others, other_labels = others.to(model.device), other_labels.to(model.device)
    if len(images) and len(other_labels.unique()) < 2:
        raise SpilloverError("Admix mixes in other classes, so its pool needs at least two.")

    def mixed(batch: Batch) -> Views:
        foreign = batch.labels[:, None, None] != other_labels
        chosen = (batch.dice.uniform(mixes, len(others)) + foreign).argmax(-1)

        def warp(points: Tensor, row: Tensor, view: Tensor) -> Tensor:
            return _halved(points + portion * others[chosen[row, view // scales]], view % scales)

        return Views(mixes * scales, warp=warp)

    return iterate(
        model, images, labels, eps, Part(mixed, passes=mixes * scales), steps=steps,
        norm=norm, momentum=momentum, targeted=targeted, seed=seed,
    )  # fmt: skip


@declare(lambda a: a.steps * a.copies)
def bsr(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    norm: Norm = "linf",
    copies: int = 20,
    blocks: int = 3,
    degrees: float = 24.0,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Block shuffle and rotation (Wang et al., 2024)."""
    at_least_one(blocks=blocks, copies=copies)

    def shuffled(batch: Batch) -> Views:
        return Views(copies, warp=warps.shuffle_and_rotate(batch.dice, copies, blocks, degrees))

    return iterate(
        model, images, labels, eps, Part(shuffled, passes=copies), steps=steps,
        norm=norm, momentum=momentum, targeted=targeted, seed=seed,
    )  # fmt: skip
