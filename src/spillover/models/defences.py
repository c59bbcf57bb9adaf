"""Defences that need no weights: functions of [0,1] images, in front of a model."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from spillover.data.pixels import decode, encode
from spillover.engine.devices import own_randomness
from spillover.engine.dice import Dice
from spillover.engine.passes import has_gradient, probe_images
from spillover.errors import SpilloverError, first_line
from spillover.files import key_of
from spillover.named import Named, arguments_for, described
from spillover.threat import LEVELS

BLOCK = 8


def _dice(images: Tensor) -> Dice:
    """One number from torch's generator, so that a seed fixes each image's draws by itself."""
    return Dice(images.detach(), int(torch.randint(2**31, (), device="cpu")))


def jpeg(images: Tensor, quality: Annotated[int, Field(ge=1, le=100)] = 75) -> Tensor:
    levels = (images.detach() * LEVELS).round().clamp(0, LEVELS).byte().expand(-1, 3, -1, -1)
    pixels = levels.permute(0, 2, 3, 1).cpu().numpy()
    decoded = torch.from_numpy(np.stack([decode(encode(each, quality), "") for each in pixels]))
    return decoded.permute(0, 3, 1, 2)[:, : images.shape[1]].to(images) / LEVELS


def bit_depth(images: Tensor, bits: Annotated[int, Field(ge=1, le=8)] = 4) -> Tensor:
    """Feature squeezing (Xu et al., 2018)."""
    top = (1 << bits) - 1
    return (images * top).round() / top


def resize_pad(images: Tensor) -> Tensor:
    """Xie et al., 2018: from 299, enlarge to 310-330 and pad to 331, in proportion to the size."""
    size, *corner = _dice(images).uniform(3).unbind(1)
    sources = []
    for side, place in zip(images.shape[2:], corner, strict=True):
        canvas = max(side + 1, round(side * 331 / 299))
        inner = ((310 + (21 * size).floor()) * side / 299).round().clamp(max=canvas)[:, None]
        offset = (place[:, None] * (canvas - inner + 1)).floor()
        nearest = ((torch.arange(canvas).to(images) - offset) * side / inner).floor().long()
        # One past the end is the padding.
        sources.append(nearest.where((nearest >= 0) & (nearest < side), side))
    each = torch.arange(len(images), device=images.device)[:, None, None]
    padded = F.pad(images, (0, 1, 0, 1))[each, :, sources[0][:, :, None], sources[1][:, None]]
    return F.interpolate(padded.permute(0, 3, 1, 2), images.shape[2:], mode="bilinear")


def feature_distillation(images: Tensor) -> Tensor:
    """Liu et al., 2019: each channel's 8 x 8 DCT, quantised by 25 in the low 4 x 4, else 30."""
    height, width = images.shape[2:]
    index = torch.arange(BLOCK).to(images)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / BLOCK)
    basis = F.normalize(basis, dim=1)
    quantiser = torch.where(torch.maximum(index[:, None], index) < 4, 25, 30) / LEVELS
    padded = F.pad(images, (0, -width % BLOCK, 0, -height % BLOCK), mode="replicate")
    blocks = padded.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).transpose(3, 4)
    kept: Tensor = basis.T @ ((basis @ blocks @ basis.T / quantiser).round() * quantiser) @ basis
    return kept.transpose(3, 4).reshape(padded.shape)[..., :height, :width].clamp(0, 1)


def smoothing(
    images: Tensor,
    sigma: Annotated[float, Field(gt=0)] = 0.25,
    votes: Annotated[int, Field(ge=1, le=100_000)] = 100,
) -> Tensor:
    """One draw of randomised smoothing (Cohen et al., 2019). A prediction takes `votes` draws."""
    return images + sigma * _dice(images).normal(*images.shape[1:])


BUILT_IN: dict[str, Callable[..., Tensor]] = {
    function.__name__.replace("_", "-"): function
    for function in (jpeg, bit_depth, resize_pad, feature_distillation, smoothing)
}


class Defence(nn.Module):
    """Where its function has no gradient, the gradient passes straight through."""

    def __init__(self, named: Any) -> None:
        super().__init__()
        self.named = named if isinstance(named, Named) else Named.checked(named, "defence")
        found = self.named.find("defence", BUILT_IN)
        self.name, self.function = found.name, found.function
        self._recorded_name = self.named.recorded_name(found)
        self.arguments = arguments_for(found, ("images",), self.named.given)
        self.key = key_of(found.name, found.source, repr(sorted(self.arguments.items())))
        self.votes: int | None = None if found.source else self.arguments.get("votes")
        self._differentiable: bool | None = None

    def describe(self) -> dict[str, Any]:
        return described(self._recorded_name, self.arguments)

    def _defended(self, images: Tensor) -> Tensor:
        result = self.function(images.clone(), **self.arguments)
        if not isinstance(result, Tensor) or result.ndim != 4 or len(result) != len(images):
            raise SpilloverError(f"The defence {self.name} must return a batch of images.")
        return result

    def _examine(self, images: Tensor) -> bool:
        probe = probe_images(images.shape[1:], 2, images.device).to(images.dtype)
        with own_randomness(images.device, 0):
            try:
                result = self._defended(probe)
            except Exception as error:
                raise SpilloverError(
                    f"The defence {self.name} failed: {first_line(error)}"
                ) from error
            if not result.is_floating_point() or not result.abs().max() < LEVELS / 8:
                raise SpilloverError(f"The defence {self.name} must return floats in [0,1].")
            return has_gradient(self._defended, probe)

    def forward(self, images: Tensor) -> Tensor:
        if self._differentiable is None:
            self._differentiable = self._examine(images)
        if self._differentiable:
            return self._defended(images).to(images)
        result = self._defended(images.detach()).detach().to(images)
        if not images.requires_grad:
            return result
        if result.shape != images.shape:
            images = F.interpolate(images, result.shape[2:], mode="bilinear")
            images = images.mean(1, keepdim=True) if result.shape[1] == 1 else images
        return result + (images - images.detach())
