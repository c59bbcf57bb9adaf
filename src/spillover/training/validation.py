"""Scores on held-out training images, and what they mean for the best model and for stopping."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from spillover.attacks import pgd
from spillover.data.images import Images
from spillover.engine.passes import as_floats, to_tensor
from spillover.models.classifier import Classifier
from spillover.threat import Threat
from spillover.training.loader import Loader

ATTACKED_IMAGES = 500
PGD_STEPS = 10
MIN_DELTA = 0.01
# A collapse loses over half of the best PGD accuracy, by more than this many standard errors.
COLLAPSE_ERRORS = 3
# Of the best lead over chance so far. Always naming the commonest class is robust, and useless.
LEAST_LEAD_SHARE = 0.6

Metrics = dict[str, Any]


def validate(
    model: Classifier, held_out: Images, loader: Loader, threat: Threat | None, bf16: bool = False
) -> Metrics:
    """With `bf16`, the attack runs as the training does. Every answer is fp32's."""
    chunk = model.engine((3, *loader.size), 0).chunk
    labels = torch.from_numpy(held_out.labels).to(model.device)
    loss, predictions, robust = 0.0, [], []
    for start in range(0, len(held_out), chunk):
        rows = range(start, min(len(held_out), start + chunk))
        pixels = to_tensor(held_out.read(rows, loader.size, loader.resize))
        images, truth = as_floats(pixels.to(model.device)), labels[rows]
        with torch.no_grad():
            logits = model(images)
        loss += float(F.cross_entropy(logits, truth, reduction="sum"))
        predictions += logits.argmax(1).tolist()
        if threat and start < ATTACKED_IMAGES and math.isfinite(loss):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
                attacked = pgd(model, images, truth, threat.eps, PGD_STEPS, norm=threat.norm)
            robust += (model.predict(attacked) == truth).tolist()
    right = int((held_out.labels == predictions).sum())
    guessed = np.bincount(held_out.labels, minlength=logits.shape[1])[predictions].mean()
    return {
        "held_out_loss": loss / len(held_out),
        "held_out_accuracy": 100 * right / len(held_out),
        "held_out_chance": float(100 * guessed / len(held_out)),
        "held_out_pgd_accuracy": 100 * sum(robust) / len(robust) if robust else None,
    }


def collapsed(history: Sequence[Metrics], held_out: int) -> bool:
    """Catastrophic overfitting: the model has learnt to beat its own training attack only."""
    *earlier, latest = (row["held_out_pgd_accuracy"] for row in history)
    if latest is None or not earlier:
        return False
    best = max(earlier)
    variance = (best * (100 - best) + latest * (100 - latest)) / min(held_out, ATTACKED_IMAGES)
    return bool(latest < best / 2 and best - latest > COLLAPSE_ERRORS * math.sqrt(variance))


def best_epoch(history: Sequence[Metrics], by_loss: bool) -> int:
    """By clean loss where early stopping watches it; else by clean plus PGD accuracy."""
    best, bar = 0, -math.inf
    for index, row in enumerate(history):
        if by_loss:
            better = row["held_out_loss"] < history[best]["held_out_loss"] - MIN_DELTA
        else:
            bar = max(bar, LEAST_LEAD_SHARE * _lead(row))
            new, old = ((_lead(r) >= bar, _accuracy(r)) for r in (row, history[best]))
            better = new >= old
        best = index if better else best
    return best


def _lead(row: Metrics) -> float:
    """Over guessing each class as often as the model names it. Format 1 did not record that."""
    return float(max(0, row["held_out_accuracy"] - row.get("held_out_chance", 0)))


def _accuracy(row: Metrics) -> float:
    return float(row["held_out_accuracy"] + (row["held_out_pgd_accuracy"] or 0))
