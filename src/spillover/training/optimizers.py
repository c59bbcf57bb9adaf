"""Each recipe's optimiser. Weight decay is decoupled in all of them, as in Keras."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spillover.engine.devices import has_native_bf16
from spillover.training.recipes import Recipe


def make_optimizer(network: Any, recipe: Recipe) -> torch.optim.Optimizer:
    from timm.optim import Muon

    rate, decay = recipe.learning_rate, recipe.weight_decay
    everything = [p for p in network.parameters() if p.requires_grad]
    capturable = everything[0].is_cuda
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = _DecoupledSgd(everything, rate, decay)
    elif recipe.optimizer == "adamw":
        optimizer = torch.optim.AdamW(
            everything, rate, weight_decay=decay, fused=True, capturable=capturable
        )
    else:
        heads = {p for layer in classifier_layers(network) for p in layer.parameters()}
        hidden = [p for p in everything if p.ndim > 1 and p not in heads]
        rest = [p for p in everything if p.ndim <= 1 or p in heads]
        groups = [{"params": hidden, "weight_decay": decay}, {"params": rest, "use_fallback": True}]
        optimizer = Muon(groups, rate, momentum=0.9, nesterov=True, capturable=capturable)
    return optimizer


class _DecoupledSgd(torch.optim.SGD):
    """Unlike timm's SGDW, it takes its rate as a tensor, which a CUDA graph needs."""

    def __init__(self, parameters: list[nn.Parameter], rate: float, decay: float) -> None:
        super().__init__(parameters, rate, momentum=0.9, fused=True)
        self.decay = decay

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        learning = [p for p in group["params"] if p.grad is not None]
        torch._foreach_mul_(learning, 1 - group["lr"] * self.decay)
        super().step()


class _Fp32ForBf16(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {
            k: torch.float32 if v is torch.bfloat16 else v for k, v in (kwargs or {}).items()
        }
        return func(*args, **options)


def step(optimizer: torch.optim.Optimizer, rate: float | Tensor, device: torch.device) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
    # timm's Muon orthogonalises in bf16, which is many times slower where it is emulated.
    with nullcontext() if has_native_bf16(device) else _Fp32ForBf16():
        optimizer.step()


def classifier_layers(network: Any) -> Sequence[nn.Linear | nn.Conv2d]:
    """Distilled networks have two heads."""
    if not hasattr(network, "get_classifier"):
        return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1:]
    head = network.get_classifier()
    parts = (
        part
        for part in (head if isinstance(head, tuple) else [head])
        if isinstance(part, nn.Module)
    )
    return [m for part in parts for m in part.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
