"""Another library's image processor as a Preprocessing, measured from what it does to probes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from spillover.errors import SpilloverError, first_line
from spillover.models.preprocessing import Preprocessing

# Takes an RGB image, and gives the network's input for it: channels, height, width.
Processor = Callable[[Image.Image], Tensor]
PROBE_SIDE = 512
# What fp32 holds of a mean, so that a published 0.485 comes back as 0.485 on every machine.
DIGITS = 6


class Measured(NamedTuple):
    preprocessing: Preprocessing
    """For an image that is already cropped."""
    crop_fraction: float
    """The share of a photograph's shorter side that the processor keeps."""
    squashes: bool
    """It keeps that share of the longer side too."""


def measure(processor: Processor, source: str) -> Measured:
    """Settings are never read: each processor has its own, and some ignore those they have."""
    try:
        return _measure(processor)
    except Exception as error:
        raise SpilloverError(
            f"{source} prepares images in a way that is not a square crop, a mean and a std "
            f"({first_line(error)}). Wrap it in a `factory`, in a model card: "
            "`spillover card` starts one."
        ) from error


def _measure(processor: Processor) -> Measured:
    black, white, red = (
        processor(Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), colour)).double()
        for colour in ("black", "white", "red")
    )
    size = black.shape[-1]
    if black.shape not in ((1, size, size), (3, size, size)):
        raise ValueError(f"it gives the shape {tuple(black.shape)}")
    shift, scale, of_red = (x[:, size // 2, size // 2] for x in (black, white - black, red - black))
    if not (scale > 0).all():
        raise ValueError("it scales each image by itself")
    mean, std = ([float(f"{x:.{DIGITS}g}") + 0 for x in xs] for xs in (-shift / scale, 1 / scale))
    grey, bgr = len(mean) == 1, bool((of_red / scale).argmax() == 2)

    ramp = np.arange(256).repeat(PROBE_SIDE // 256) / 255
    across, down = np.meshgrid(ramp, ramp)

    def share_of_width(image: Image.Image) -> float:
        """Its grey rises evenly from left to right, so the slope afterwards is the share kept."""
        levels = 255 * (processor(image)[0, size // 2] - shift[0]) / scale[0]
        return round(float(np.polyfit(np.arange(size) / size, levels.numpy(), 1)[0]) / 256, 3)

    square = _image(across, across, across)
    fraction = share_of_width(square)
    squashes = share_of_width(square.resize((2 * PROBE_SIDE, PROBE_SIDE))) > 0.75 * fraction

    probe = _image(0.2 + 0.6 * across, 0.9 - 0.5 * down, 0.7 * across * down)
    pixels = torch.from_numpy(np.array(probe)).permute(2, 0, 1)[None] / 255
    ours = Preprocessing(mean, std, size, fraction, grey, bgr)(pixels)[0]
    error = float(((ours - processor(probe)) / scale[:, None, None]).abs().max())
    # Resamplers round differently, and may place a crop a pixel apart.
    if not error < 2 / 255 + 0.5 / size:
        raise ValueError(f"a probe image comes out {255 * error:.0f} levels of 255 away")
    return Measured(Preprocessing(mean, std, size, 1.0, grey, bgr), min(1.0, fraction), squashes)


def _image(*channels: np.ndarray) -> Image.Image:
    return Image.fromarray((255 * np.stack(channels, -1)).round().astype(np.uint8))
