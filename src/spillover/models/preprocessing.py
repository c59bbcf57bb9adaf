"""Resizing and normalising, inside the model, so that a budget means the same for all."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LUMA = (0.299, 0.587, 0.114)


class Preprocessing(nn.Module):
    """`mean` and `std` are in the network's own order of channels."""

    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(
        self,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        size: int | None = None,
        crop: float = 1.0,
        grey: bool = False,
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.mean, self.std = [float(m) for m in mean], [float(s) for s in std]
        self.size, self.crop, self.grey, self.bgr = size, crop, grey, bgr
        self.normalises = any(self.mean) or any(s != 1 for s in self.std)
        scale = 1 / torch.tensor(self.std).view(-1, 1, 1)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", -torch.tensor(self.mean).view(-1, 1, 1) * scale, False)
        self.register_buffer("luma", torch.tensor(LUMA).view(3, 1, 1), persistent=False)

    def settings(self) -> dict[str, Any]:
        usual = {name: getattr(self, name) for name in ("mean", "std", "size", "crop", "grey")}
        return usual | ({"bgr": True} if self.bgr else {})

    def forward(self, images: Tensor) -> Tensor:
        if self.grey and images.shape[1] == 3:
            images = (images * self.luma).sum(1, keepdim=True)
        elif self.bgr:
            images = images.flip(1)
        height, width = images.shape[-2:]
        if self.crop < 1 or (self.size is not None and height != width):
            side = round(min(height, width) * self.crop)
            top, left = (height - side) // 2, (width - side) // 2
            images = images[..., top : top + side, left : left + side]
        if self.size is not None and images.shape[-1] != self.size:
            shrinks = images.shape[-1] > self.size
            images = F.interpolate(images, self.size, mode="bicubic", antialias=shrinks)
        return (images * self.scale).add_(self.shift) if self.normalises else images
