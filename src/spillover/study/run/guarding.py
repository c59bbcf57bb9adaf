"""A user's attack runs on seeded batches, and what it returns is held to the budget."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spillover.attacks.batch import CHUNKS_PER_GROUP
from spillover.attacks.norms import Ball, ball_around
from spillover.blame import place_of
from spillover.engine.devices import own_randomness
from spillover.errors import SpilloverError, first_line
from spillover.models.classifier import Classifier
from spillover.threat import LEVELS, Threat

TOLERANCE = 1e-6


def guarded(
    name: str,
    attack: Callable[[Tensor, Tensor], Sequence[Any]],
    model: Classifier,
    images: Tensor,
    labels: Tensor,
    threats: Sequence[Threat],
    seed: int,
) -> list[Tensor]:
    size, parts = CHUNKS_PER_GROUP * model.engine(images.shape[1:], 0).chunk, []
    for clean, truth in zip(images.split(size), labels.split(size), strict=True):
        own_seed = seed + int((clean * LEVELS).round().long().sum())
        try:
            with own_randomness(model.device, own_seed), torch.enable_grad():
                sets = dict(zip(threats, attack(clean.clone(), truth.clone()), strict=True))
        except Exception as error:
            kind = "" if isinstance(error, SpilloverError) else f" with {type(error).__name__}"
            raise SpilloverError(
                f"The attack {name} failed{kind}: {first_line(error)}{place_of(error)}"
            ) from error
        parts.append(
            [_within(name, sets[t], ball_around(clean, t, model.grey), t) for t in threats]
        )
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _within(name: str, crafted: Any, ball: Ball, threat: Threat) -> Tensor:
    if not isinstance(crafted, Tensor) or crafted.shape != ball.clean.shape:
        raise SpilloverError(f"The attack {name} must return a tensor shaped like its images.")
    result: Tensor = crafted.detach().to(ball.clean)
    if not (result.min() >= -TOLERANCE and result.max() <= 1 + TOLERANCE):
        raise SpilloverError(f"The attack {name} returned pixels that are NaN or outside [0,1].")
    if (reach := float(ball.length(result - ball.clean).max())) > ball.eps * 1.00001 + TOLERANCE:
        raise SpilloverError(
            f"The attack {name} moved an image by {Threat(threat.norm, reach)}, past its budget "
            f"of {threat}."
        )
    return result.clamp(0, 1)
