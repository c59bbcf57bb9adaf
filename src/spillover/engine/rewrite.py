"""A private, frozen copy of a network that gives the same function for less."""

import copy
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, get_notrace_functions, get_notrace_modules
from torch import Tensor, fx, nn

from spillover.engine import convolution
from spillover.engine.convolution import Activation, FrozenConvolution, NormaliseAndRectify
from spillover.engine.devices import has_native_bf16, suit_device
from spillover.engine.linear import FrozenLinear

ACTIVATIONS: dict[type, Activation] = {nn.ReLU: "relu", nn.ReLU6: "hardtanh"}
NO_OPERATION = (nn.Identity, nn.Dropout, nn.Dropout2d)


def rewrite(network: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    network = copy.deepcopy(network).eval().requires_grad_(False)
    follower = sole_followers(network)
    folded = _fold_norms(follower)
    for module in _castable(network):
        module._apply(partial(_cast, dtype=dtype), recurse=False)
    suit_device(network, device)
    is_x86 = torch.backends.cpu.get_cpu_capability() in {"AVX2", "AVX512"}
    has_kernels = dtype == torch.float32 or has_native_bf16(device)
    if device.type == "cpu" and is_x86 and has_kernels and torch.backends.mkldnn.is_available():
        _freeze_convolutions(network, follower, folded)
        for layer in network.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                layer.forward = FrozenLinear(layer)  # type: ignore[method-assign,assignment]
    return network


def cast_weights(network: nn.Module, dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """For each tensor that `rewrite` would cast, its stand-in."""
    return {
        tensor: _cast(tensor.detach(), dtype).requires_grad_(tensor.requires_grad)
        for module in _castable(network)
        for tensor in chain(module.parameters(False), module.buffers(False))
    }


def _castable(network: nn.Module) -> list[nn.Module]:
    """Norms keep fp32 statistics: rounding a mean shifts every pixel the same way."""
    return [module for module in network.modules() if not isinstance(module, nn.BatchNorm2d)]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, memory_format=layout)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        whole = (BatchNormAct2d, Conv2dSame, *get_notrace_modules())
        return isinstance(m, whole) or super().is_leaf_module(m, module_qualified_name)


def sole_followers(network: nn.Module) -> dict[Any, Any]:
    """Layer A maps to B when each runs once, and nothing but B reads A's output.

    The proof is the traced data flow. A network that cannot be traced, such as one that
    branches on its input, proves nothing, and nothing in it is folded.
    """
    tracer = _Tracer(autowrap_functions=tuple(get_notrace_functions()))
    try:
        nodes = list(tracer.trace(nn.Sequential(network)).nodes)
    except Exception:
        return {}
    layer = {n: tracer.root.get_submodule(n.target) for n in nodes if n.op == "call_module"}
    # A layer inside a leaf, or whose tensors are read directly, has uses that are not calls.
    uses = Counter(inner for module in layer.values() for inner in module.modules())
    owners = Counter(id(p) for module in network.modules() for p in module.parameters(False))
    for node in nodes:
        if node.op == "get_attr":
            uses[tracer.root.get_submodule(node.target.rpartition(".")[0])] += 2

    def private(node: fx.Node) -> bool:
        module = layer.get(node)
        return (
            module is not None
            and all(uses[inner] == 1 for inner in module.modules())
            and all(owners[id(p)] == 1 for p in module.parameters())
        )

    followers = {}
    for node in filter(private, nodes):
        after = node
        while len(after.users) == 1:
            (after,) = after.users
            if type(layer.get(after)) not in NO_OPERATION:
                if private(after):
                    followers[layer[node]] = layer[after]
                break
    return followers


def _is_frozen_norm(module: Any) -> bool:
    plain = type(module) is nn.BatchNorm2d or (
        type(module) is BatchNormAct2d and type(module.drop) in NO_OPERATION
    )
    return plain and module.running_var is not None and module.affine


def _gain(norm: Any) -> Tensor:
    gain: Tensor = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return gain


def _unchanged(x: Tensor) -> Tensor:
    return x


def _fold_norms(follower: dict[Any, Any]) -> set[Any]:
    folded = set()
    for conv, norm in follower.items():
        if type(conv) in (nn.Conv2d, Conv2dSame) and _is_frozen_norm(norm):
            gain, bias = _gain(norm), 0 if conv.bias is None else conv.bias
            conv.weight.mul_(gain.view(-1, 1, 1, 1))
            conv.bias = nn.Parameter((bias - norm.running_mean) * gain + norm.bias, False)
            norm.forward = norm.act.__call__ if type(norm) is BatchNormAct2d else _unchanged
            folded.add(norm)
    return folded


def _chain(module: Any, follower: dict[Any, Any]) -> Iterator[Any]:
    """The layers that a module's output passes through alone, a norm's own activation included."""
    while True:
        if type(module) is BatchNormAct2d and type(module.act) not in NO_OPERATION:
            yield module.act
        if (module := follower.get(module)) is None:
            return
        yield module


def _freeze_convolutions(network: nn.Module, follower: dict[Any, Any], folded: set[Any]) -> None:
    gains: dict[Any, Tensor] = {}
    for norm in filter(_is_frozen_norm, follower.keys() - folded):
        after_norm = _chain(norm, follower)
        relu, conv = next(after_norm), next(after_norm, None)
        is_plain = type(conv) is nn.Conv2d and conv.stride == (1, 1) and convolution.supported(conv)
        if is_plain and ACTIVATIONS.get(type(relu)) == "relu":
            gains[conv] = _gain(norm)
            norm.forward = partial(_normalise_and_rectify, norm=norm)
            relu.forward = _unchanged
    for conv in filter(convolution.supported, network.modules()):
        after: Any = next((m for m in _chain(conv, follower) if m not in folded), None)
        activation = ACTIVATIONS.get(type(after), "none")
        if activation != "none":
            after.forward = _unchanged
        conv.forward = FrozenConvolution(conv, activation, gains.get(conv))


def _normalise_and_rectify(x: Tensor, norm: Any) -> Any:
    return NormaliseAndRectify.apply(x, norm)
