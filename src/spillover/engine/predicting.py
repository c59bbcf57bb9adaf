"""Predictions: fp32's at nearly bf16's speed, and a random model's by a seeded vote."""

import torch
from torch import Tensor

from spillover.engine.devices import own_randomness
from spillover.engine.passes import Engine
from spillover.files import number_of

CALIBRATION_IMAGES = 16
RIVALS = 5
SAFETY = 2.0
FORWARD_COST = 0.2


class Scorer:
    """Only close calls are scored twice: those within twice the largest error seen so far."""

    def __init__(self) -> None:
        self._largest_error = 0.0
        self._calibrated = 0

    def predict(self, fast: Engine, full: Engine, images: Tensor) -> Tensor:
        logits = fast.logits(images)
        settled = torch.zeros(len(images), dtype=torch.bool, device=images.device)
        best, rivals = logits.topk(min(RIVALS, logits.shape[1]))
        margin = best[:, 0] - best[:, 1]
        while True:
            # Written so that a NaN margin is close too.
            close = ~(margin > SAFETY * self._largest_error)
            close[: max(1, CALIBRATION_IMAGES - self._calibrated)] = True
            rows = (close & ~settled).nonzero()[:, 0]
            if not len(rows):
                return top_class(logits)
            logits[rows], settled[rows] = full.logits(images[rows]), True
            shift = (logits[rows].gather(1, rivals[rows]) - best[rows]).nan_to_num(0, 0, 0)
            error = float((shift - shift[:, :1]).abs().max())
            self._largest_error = max(self._largest_error, error)
            self._calibrated += len(rows)


def top_class(logits: Tensor) -> Tensor:
    best, classes = logits.max(1)
    return classes.where(best.isfinite(), -1)


def vote(engine: Engine, images: Tensor, outputs: int, votes: int, seed: int) -> Tensor:
    """The class that most draws give. An image stops drawing once its leader is out of reach."""
    tally = torch.zeros(len(images), 1 + outputs, dtype=torch.long, device=images.device)
    rows = torch.arange(len(images), device=images.device)
    for draw in range(votes):
        with own_randomness(images.device, number_of("vote", seed, draw)):
            found = top_class(engine.logits(images[rows]))
        tally[rows, 1 + found] += 1
        first, second = tally[rows].topk(2).values.unbind(1)
        if not len(rows := rows[first - second < votes - draw]):
            break
    return tally.argmax(1) - 1
