"""The field's input transformations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks import warps
from spillover.attacks.batch import Batch, Views
from spillover.attacks.blocks import change_each_block, shuffle_and_rotate
from spillover.attacks.combining import Pool, combinable, within
from spillover.attacks.inputs import at_least_one
from spillover.attacks.iteration import Gradient, Part
from spillover.attacks.norms import per_image
from spillover.engine.dice import Dice
from spillover.errors import SpilloverError

OPS_RADII = 6


def warped_copies(count: int, warp: Callable[[Tensor, Dice], Tensor]) -> Part:
    """Views that a warp makes from images and their dice."""

    def views(batch: Batch) -> Views:
        return Views(count, warp=lambda images, row, number: warp(images, batch.chunk.dice))

    return Part(views, passes=count)


@combinable(source="Xie et al., 2019", version=2)
def dim(*, probability: float = 0.5, growth: float = 1.1) -> Part:
    """Diverse inputs: random resizing and padding."""
    within(0, 1, probability=probability)
    within(1, 10, growth=growth)
    return warped_copies(1, partial(warps.resize_and_pad, probability=probability, growth=growth))


@combinable(source="Dong et al., 2019", seeded=False)
def tim(*, kernel_size: int = 15) -> Part:
    """Translation invariance: the gradient under a Gaussian of 3 sigmas."""
    at_least_one(kernel_size=kernel_size)

    def smoothed(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        channels = at.shape[1]
        bell = torch.linspace(-3, 3, kernel_size).square().div(-2).softmax(0).to(at)
        across = bell.expand(channels, 1, 1, kernel_size)
        along_rows = F.conv2d(gradient(at), across, padding="same", groups=channels)
        return F.conv2d(along_rows, across.mT, padding="same", groups=channels)

    return Part(rule=smoothed)


def _halved(images: Tensor, times: Tensor) -> Tensor:
    return images * per_image(0.5**times)


@combinable(source="Lin et al., 2020", seeded=False)
def sim(*, scales: int = 5) -> Part:
    """Scale invariance: the mean loss over x, x/2, x/4, ..."""
    at_least_one(scales=scales)
    views = Views(scales, warp=lambda points, row, view: _halved(points, view))
    return Part(lambda batch: views, passes=scales)


@combinable(source="Wang et al., 2021")
def admix(
    *, pool: Pool | None = None, mixes: int = 3, portion: float = 0.2, scales: int = 5
) -> Part:
    """SIM on the image plus a portion of images of other classes.

    Those come from `pool`, a pair of images and labels. Without one they come from `images`,
    and only then does a result depend on its batch.
    """
    at_least_one(mixes=mixes, scales=scales)
    if pool and len(pool[1].unique()) < 2:
        raise SpilloverError("Admix mixes in other classes, so its pool needs at least two.")

    def mixed(batch: Batch) -> Views:
        assert pool
        others, other_labels = pool
        foreign = batch.labels[:, None, None] != other_labels
        chosen = (batch.dice.uniform(mixes, len(others)) + foreign).argmax(-1)

        def warp(points: Tensor, row: Tensor, view: Tensor) -> Tensor:
            return _halved(points + portion * others[chosen[row, view // scales]], view % scales)

        return Views(mixes * scales, warp=warp)

    return Part(mixed, passes=mixes * scales)


@combinable(source="Wang et al., 2024", version=2)
def bsr(*, copies: int = 20, blocks: int = 3, degrees: float = 24.0) -> Part:
    """Block shuffle and rotation."""
    at_least_one(blocks=blocks, copies=copies)
    return warped_copies(copies, partial(shuffle_and_rotate, blocks=blocks, degrees=degrees))


@combinable(source="Wang et al., 2023")
def sia(*, copies: int = 20, blocks: int = 3) -> Part:
    """Structure invariance: each block of a random grid changes in its own way."""
    at_least_one(blocks=blocks, copies=copies)
    return warped_copies(copies, partial(change_each_block, blocks=blocks))


@combinable(source="Long et al., 2022")
def ssa(*, copies: int = 20, spread: float = 0.5, sigma: float = 1.0) -> Part:
    """Spectrum simulation: noise of `sigma` budgets, and each frequency scaled by 1 +- `spread`."""
    at_least_one(copies=copies)
    within(0, 1, spread=spread)
    within(0, 100, sigma=sigma)

    def simulated(batch: Batch) -> Views:
        def place(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
            dice, shape = batch.chunk.dice, images.shape[1:]
            noisy = images.add(dice.normal(*shape), alpha=sigma * batch.ball.per_pixel)
            return warps.scaled_spectrum(noisy, 1 + spread * dice.signed(*shape))

        # The authors take the gradient at the new image, not through the scaling.
        return Views(copies, place)

    return Part(simulated, passes=copies)


@combinable(source="Guo et al., 2025")
def ops(*, samples: int = 900, radius: float = 3.0) -> Part:
    """The image, and samples with noise of up to `radius` budgets under chains of operations."""
    at_least_one(samples=samples)
    within(0, 100, radius=radius)

    def sampled(batch: Batch) -> Views:
        def warp(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
            dice = batch.chunk.dice
            share = (1 + warps.pick(dice, OPS_RADII, 1, 1, 1)) / OPS_RADII
            noise = dice.signed(*images.shape[1:]) * share * (radius * batch.ball.per_pixel)
            return images.where(per_image(number == 0), warps.chain_of_moves(images + noise, dice))

        return Views(1 + samples, warp=warp)

    return Part(sampled, passes=1 + samples)


@combinable(source="Wei et al., 2022")
def patchout(*, patches: int = 130, grid: int = 14) -> Part:
    """Each gradient sees and moves only some patches of the perturbation."""
    at_least_one(patches=patches, grid=grid)
    within(1, grid**2, patches=patches)

    def on_some_patches(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
        chosen = (batch.dice.uniform(grid**2).argsort(1) < patches).view(-1, 1, grid, grid)
        mask = F.interpolate(chosen.to(at), at.shape[2:])
        return gradient(batch.clean.lerp(at, mask)) * mask

    return Part(rule=on_some_patches)
