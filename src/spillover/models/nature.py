"""What a model is like, found by running it on probe images."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.engine.devices import own_randomness, without_tf32
from spillover.engine.passes import Forward
from spillover.errors import SpilloverError

# Enough to catch a coin that is tossed once for each batch.
RANDOM_TRIALS = 12
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Nature:
    random: bool = False
    batch_dependent: bool = False
    """Its answer for an image changes with the other images, so each is run alone."""
    fails_alone: bool = False
    """It cannot take a batch of one, so a lone image is run twice over."""


def _generator_states(device: torch.device) -> list[Any]:
    on_device = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    of_numpy: Any = np.random.get_state()
    of_torch = torch.get_rng_state().numpy().tobytes()
    return [random.getstate(), of_numpy[1].tobytes(), of_numpy[2], of_torch, on_device]


def examine(name: str, forward: Forward, probe: Tensor, rounding: float) -> Nature:
    """`rounding` is the relative error of the network's own number format."""

    def run(images: Tensor, seed: int) -> tuple[Tensor, bool]:
        with own_randomness(probe.device, seed), without_tf32(probe.device), torch.no_grad():
            before = _generator_states(probe.device)
            return forward(images).nan_to_num(0, 0, 0), before != _generator_states(probe.device)

    def differ(first: Tensor, second: Tensor) -> bool:
        scale = max(TOLERANCE, 8 * rounding) * max(1, float(first.abs().max()))
        return bool((first - second).abs().max() > scale)

    together, draws = run(probe, 0)
    try:
        alone = run(probe[:1], 0)[0]
    except (RuntimeError, ValueError, IndexError):
        alone = None
    moved = alone is None or differ(together[:1], alone)
    trials = range(1, RANDOM_TRIALS if draws or probe.device.type == "mps" else 1 + moved)
    if any(differ(together, run(probe, seed)[0]) for seed in trials):
        return Nature(random=True, fails_alone=alone is None)
    if alone is not None:
        return Nature(batch_dependent=moved)
    if differ(together[:1], run(probe[[0, 0]], 0)[0][:1]):
        raise SpilloverError(
            f"{name} answers differently for an image in another batch, and cannot take one image "
            "alone. Look for a BatchNorm without running statistics."
        )
    return Nature(fails_alone=True)
