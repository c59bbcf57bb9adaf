"""The field's input-transformation baselines, each on MI-FGSM's momentum."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.attacks import warps
from spillover.attacks.inputs import at_least_one, checked
from spillover.attacks.iteration import Batch, Budget, Views, iterate, per_image
from spillover.errors import SpilloverError


def dim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    probability: float = 0.5,
    growth: float = 1.1,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Diverse inputs: random resizing and padding (Xie et al., 2019)."""

    def diverse(batch: Batch) -> Tensor:
        warp = warps.resize_and_pad(batch.dice, probability, growth)
        return batch.gradient(views=Views(warp=warp))

    return iterate(
        model, images, labels, diverse, eps=[eps], steps=steps, momentum=momentum,
        targeted=targeted, seed=seed,
    )[0]  # fmt: skip


def tim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    kernel_size: int = 15,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Translation invariance: the gradient under a Gaussian of 3 sigmas (Dong et al., 2019)."""
    at_least_one(kernel_size=kernel_size)

    def smoothed(batch: Batch) -> Tensor:
        gradient = batch.gradient()
        channels = gradient.shape[1]
        bell = torch.linspace(-3, 3, kernel_size).square().div(-2).softmax(0).to(gradient)
        across = bell.expand(channels, 1, 1, kernel_size)
        gradient = F.conv2d(gradient, across, padding="same", groups=channels)
        return F.conv2d(gradient, across.mT, padding="same", groups=channels)

    return iterate(
        model, images, labels, smoothed, eps=[eps], steps=steps, momentum=momentum,
        targeted=targeted,
    )[0]  # fmt: skip


def _halved(images: Tensor, times: Tensor) -> Tensor:
    return images * per_image(0.5**times)


def sim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    scales: int = 5,
    momentum: float = 1.0,
    targeted: bool = False,
) -> Tensor:
    """Scale invariance: the mean loss over x, x/2, x/4, ... (Lin et al., 2020)."""
    views = Views(scales, warp=lambda points, row, view: _halved(points, view))
    return iterate(
        model, images, labels, lambda batch: batch.gradient(views=views), eps=[eps], steps=steps,
        passes_per_step=scales, momentum=momentum, targeted=targeted,
    )[0]  # fmt: skip


def admix(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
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
    model, others, other_labels = checked(model, *(pool or (images, labels)))
    others, other_labels = others.to(model.device), other_labels.to(model.device)
    if len(images) and len(other_labels.unique()) < 2:
        raise SpilloverError("Admix mixes in other classes, so its pool needs at least two.")

    def mixed(batch: Batch) -> Tensor:
        foreign = batch.labels[:, None, None] != other_labels
        chosen = (batch.dice.uniform(mixes, len(others)) + foreign).argmax(-1)

        def warp(points: Tensor, row: Tensor, view: Tensor) -> Tensor:
            return _halved(points + portion * others[chosen[row, view // scales]], view % scales)

        return batch.gradient(views=Views(mixes * scales, warp=warp))

    return iterate(
        model, images, labels, mixed, eps=[eps], steps=steps, passes_per_step=mixes * scales,
        momentum=momentum, targeted=targeted, seed=seed,
    )[0]  # fmt: skip


def bsr(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = 10,
    *,
    copies: int = 20,
    blocks: int = 3,
    degrees: float = 24.0,
    momentum: float = 1.0,
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Block shuffle and rotation (Wang et al., 2024)."""
    at_least_one(blocks=blocks)

    def shuffled(batch: Batch) -> Tensor:
        warp = warps.shuffle_and_rotate(batch.dice, copies, blocks, degrees)
        return batch.gradient(views=Views(copies, warp=warp))

    return iterate(
        model, images, labels, shuffled, eps=[eps], steps=steps, passes_per_step=copies,
        momentum=momentum, targeted=targeted, seed=seed,
    )[0]  # fmt: skip
