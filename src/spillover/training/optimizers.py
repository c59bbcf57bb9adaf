"""Each recipe's optimiser. Weight decay is decoupled in all of them, as in Keras."""

from typing import Any

import torch
from torch import nn

from spillover.training.recipes import Recipe


def make_optimizer(network: Any, recipe: Recipe) -> torch.optim.Optimizer:
    from timm.optim import SGDW, Muon

    rate, decay = recipe.learning_rate, recipe.weight_decay
    everything = list(network.parameters())
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = SGDW(everything, rate, momentum=0.9, weight_decay=decay)
    elif recipe.optimizer == "adamw":
        optimizer = torch.optim.AdamW(everything, rate, weight_decay=decay, fused=True)
    else:
        head = network.get_classifier()
        heads = {p for part in (head if isinstance(head, tuple) else [head]) for p in _own(part)}
        hidden = [p for p in everything if p.ndim > 1 and p not in heads]
        rest = [p for p in everything if p.ndim <= 1 or p in heads]
        groups = [{"params": hidden, "weight_decay": decay}, {"params": rest, "use_fallback": True}]
        optimizer = Muon(groups, rate, momentum=0.9, nesterov=True)
    return optimizer


def _own(part: object) -> list[nn.Parameter]:
    return list(part.parameters()) if isinstance(part, nn.Module) else []
