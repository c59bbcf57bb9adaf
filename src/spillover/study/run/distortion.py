"""How far each example is from its clean image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.data.pixels import Pixels
from spillover.engine.passes import to_tensor
from spillover.study.run.sets import in_levels
from spillover.threat import LEVELS

# The window and constants of Wang et al. (2004).
WINDOW, SIGMA = 11, 1.5
C1, C2 = (0.01 * LEVELS) ** 2, (0.03 * LEVELS) ** 2
VALUES_AT_ONCE = 2**18


def distortion(examples: Pixels, clean: Pixels) -> dict[str, Pixels]:
    """For each image: the mean square of its change in levels, and its SSIM if the window fits."""
    examples = in_levels(examples)
    change = examples - clean
    found = {"squares": np.square(change, out=change).mean((1, 2, 3))}
    if min(clean.shape[1:3]) >= WINDOW:
        step = max(1, VALUES_AT_ONCE // clean[0].size)
        parts = (to_tensor(each).float().split(step) for each in (examples, in_levels(clean)))
        found["ssim"] = torch.cat([*map(_ssim, *parts)]).numpy()
    return found


def _ssim(first: Tensor, second: Tensor) -> Tensor:
    # Centred, so that float32 keeps the variance of a bright, flat region.
    middle = LEVELS / 2
    x, y = first - middle, second - middle
    mean_x, mean_y, squares, product = _blurred(torch.cat([x, y, x * x + y * y, x * y], 1)).chunk(
        4, 1
    )
    structure = (2 * (product - mean_x * mean_y) + C2) / (squares - mean_x**2 - mean_y**2 + C2)
    mean_x, mean_y = mean_x + middle, mean_y + middle
    luminance = (2 * mean_x * mean_y + C1) / (mean_x**2 + mean_y**2 + C1)
    return (luminance * structure).mean((1, 2, 3))


def _blurred(maps: Tensor) -> Tensor:
    """Wherever the whole window fits."""
    weights = torch.softmax(-((torch.arange(WINDOW) - WINDOW // 2) ** 2) / (2 * SIGMA**2), 0)
    channels = maps.shape[1]
    across = weights.to(maps).expand(channels, 1, 1, WINDOW)
    return F.conv2d(F.conv2d(maps, across, groups=channels), across.mT, groups=channels)
