"""Which of a surrogate's layers an objective works on, chosen from one probing pass."""

from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from spillover.attacks.structure import Graph, after_each_pass
from spillover.engine.devices import own_randomness
from spillover.engine.passes import Shape, probe_images
from spillover.errors import SpilloverError, nearest
from spillover.models.classifier import Classifier

PROBES = 3
# Shares of the network's depth: where a ResNet-50's second stage ends, and too early a stage.
MIDDLE, EARLIEST = 0.4, 0.15


class Layer(NamedTuple):
    name: str
    """Under the model's `network`."""
    module: nn.Module
    side: int
    """Of its feature map, if it belongs to a stage."""
    depth: float
    """From 0 at the input to 1 at the logits."""
    is_narrow: bool
    """No path goes around it."""
    input_width: int


def layers_of(model: Classifier, shape: Shape) -> list[list[Layer]]:
    """For each member, the layers that run once and give a row for each image, as they finish."""
    # A model's first call probes it, and those passes must not be seen here.
    model.nature(shape)
    names = {module: name for name, module in model.network.named_modules()}
    return [_probed(member, names, shape) for member in dict.fromkeys(model.members)]


def _probed(model: Classifier, names: dict[nn.Module, str], shape: Shape) -> list[Layer]:
    outputs: dict[nn.Module, tuple[Node | None, torch.Size]] = {}
    calls: Counter[nn.Module] = Counter()
    layers: list[Layer] = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        calls[module] += 1
        if isinstance(output, Tensor) and output.shape[:1] == (PROBES,):
            outputs[module] = output.grad_fn, output.shape

    def read(graph: Graph, ready: Tensor) -> None:
        whole = max(1, graph.depth.get(graph.end, 0))
        for module, (node, size) in outputs.items():
            if calls[module] == 1 and node in graph.depth:
                place = graph.side_of(node, size), graph.depth[node] / whole, node in graph.narrows
                layers.append(Layer(names[module], module, *place, ready.shape[-1]))

    with ExitStack() as hooks, torch.enable_grad(), own_randomness(model.device, 0):
        for module in model.network.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(note))
        hooks.enter_context(after_each_pass(model, read))
        model.plain(probe_images(shape, PROBES, model.device).requires_grad_())
    return layers


def middle_layers(model: Classifier, shape: Shape, stated: str | None) -> list[str]:
    """The stated layer, or else one of each member."""
    members = layers_of(model, shape)
    if stated is None:
        return [_middle(layers, model.info.name) for layers in members]
    if stated not in (known := [layer.name for layers in members for layer in layers]):
        raise SpilloverError(
            f"{model.info.name} has no layer '{stated}' that runs once and gives features for "
            f"each image.{nearest(stated, known)}"
        )
    return [stated]


def _middle(layers: list[Layer], whose: str) -> str:
    """The end of the last stage but two, as in the papers' ResNets. Without stages, by depth."""
    inner = [layer for layer in reversed(layers) if layer.is_narrow and 0 < layer.depth < 1]
    if not inner:
        raise SpilloverError(
            f"{whose} has no middle layer that the whole of an image goes through."
        )
    third = sorted({layer.side for layer in inner} - {0})[2:3]
    if ends := [layer for layer in inner if layer.side in third and layer.depth >= EARLIEST]:
        # The outermost, since the next stage may begin at this size.
        return min(ends, key=lambda layer: layer.name.count(".")).name
    return min(inner, key=lambda layer: abs(layer.depth - MIDDLE)).name
