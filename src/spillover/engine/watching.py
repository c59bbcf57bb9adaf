"""Whether a network is still the one that a tuned copy was made from."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

_PLAIN = (bool, int, float, str, type(None))


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    return every_module._has_any_global_hook() or any(map(has_own_hooks, modules))


def _tensors(layers: list[nn.Module]) -> list[Tensor]:
    held = (chain(m._parameters.values(), m._buffers.values(), vars(m).values()) for m in layers)
    return [value for value in chain.from_iterable(held) if isinstance(value, Tensor)]


def _settings(layers: list[nn.Module]) -> list[Any]:
    return [
        value
        for layer in layers
        for name, value in [("", type(layer)), *vars(layer).items()]
        # Most of a layer's attributes are its tables of hooks.
        if not isinstance(value, dict)
        and name not in getattr(type(layer), "UNWATCHED", ("training",))
        and _is_setting(value)
    ]


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, _PLAIN) or callable(value)


class Snapshot:
    """The weights themselves: an edit through `.data` leaves no trace, and can keep any sum."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = list(network.modules())
        self._settings = _settings(self._layers)
        self._tensors = [tensor.detach().clone() for tensor in _tensors(self._layers)]

    def matches(self, network: nn.Module) -> bool:
        layers = list(network.modules())
        if layers != self._layers or _settings(layers) != self._settings:
            return False
        tensors = _tensors(layers)
        return len(tensors) == len(self._tensors) and all(
            (now.device, now.dtype) == (then.device, then.dtype) and torch.equal(now, then)
            for now, then in zip(tensors, self._tensors, strict=True)
        )
