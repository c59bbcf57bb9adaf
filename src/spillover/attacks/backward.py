"""Changes to the surrogate's backward pass. They hook one pass's graph and edit no layer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from spillover.attacks.combining import combinable, within
from spillover.attacks.iteration import Part
from spillover.attacks.structure import Graph, after_each_pass
from spillover.errors import SpilloverError
from spillover.models.classifier import Classifier

# Hooks a model's graph, given the network's input. It says whether it found anything to change.
Reroute = Callable[[Classifier, Graph, Tensor], bool]
Gradients = Sequence[Any]
RECTIFIED = "spillover.rectified"
# A fused kernel has no softmax of its own to hook.
UNFUSED = partial(sdpa_kernel, SDPBackend.MATH)
# The authors' values. A block of a ViT or a Mixer has two branches, which share their 0.6.
RESNET_DECAY, TRANSFORMER_DECAY = 0.2, 0.6**0.5


def rerouting(
    reroute: Reroute, refusal: str, mode: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Part:
    """An ensemble is refused only if none of its members has anything to change."""

    @contextmanager
    def change(model: Classifier) -> Iterator[None]:
        found: set[bool] = set()

        def read(member: Classifier, graph: Graph, ready: Tensor) -> None:
            found.add(reroute(member, graph, ready))

        def refuse(layer: Any, inputs: Any, logits: Tensor) -> None:
            if found == {False}:
                raise SpilloverError(f"{refusal}, and {model.info.name} has none.")

        # After a few passes, TorchScript may fuse operations out of the graph.
        as_written = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with mode(), as_written, ExitStack() as hooks:
            for member in dict.fromkeys(model.members):
                hooks.enter_context(after_each_pass(member, partial(read, member)))
            hooks.enter_context(model.register_forward_hook(refuse))
            yield

    return Part(change=change, hooks_in_bf16=True)


def _change_input_gradient(node: Node, slot: int, change: Callable[[Tensor], Tensor]) -> None:
    def hook(inputs: Gradients, outputs: Gradients) -> Gradients:
        return (*inputs[:slot], change(inputs[slot]), *inputs[slot + 1 :])

    node.register_hook(hook)


def _replace_derivative(node: Node, derivative: Callable[[Tensor], Tensor]) -> None:
    node.register_hook(lambda inputs, outputs: (derivative(outputs[0]),))


@combinable(source="Wu et al., 2020", seeded=False, version=2)
def sgm(*, decay: float | None = None) -> Part:
    """Skip gradients: the gradient through each residual branch is scaled by `decay`."""
    if decay is not None:
        within(0, 1, decay=decay)

    def favour_skips(model: Classifier, graph: Graph, ready: Tensor) -> bool:
        usual = TRANSFORMER_DECAY if graph.named("NativeLayerNorm", "Gelu") else RESNET_DECAY
        scale = usual if decay is None else decay
        pools = graph.named("MaxPool")
        # As in the authors' code, a block that opens a stage is left whole.
        inner = [
            join
            for join in graph.joins
            if not join.is_projected and not (join.skip in pools and "Add" in join.node.name())
        ]
        for join in inner or graph.joins:
            _change_input_gradient(join.node, join.slot, lambda gradient: gradient * scale)
        return bool(graph.joins)

    return rerouting(favour_skips, "sgm changes residual branches")


class _Rectifiers(TorchFunctionMode):
    """Notes in the graph what enters each ReLU and ReLU6, which autograd forgets."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        kind, limits = name.rstrip("_"), (*args[1:3], *map(options.get, ("min_val", "max_val")))
        is_capped = kind == "relu6" or (kind == "hardtanh" and limits[:2] == (0, 6))
        tracked = args and getattr(args[0], "requires_grad", False) and torch.is_grad_enabled()
        if not ((kind == "relu" or is_capped) and tracked):
            return func(*args, **options)
        before, cap = args[0].clone(), 6 if is_capped else None
        if args[0]._is_view() and (name != kind or options.get("inplace")):
            # In place on a view, autograd would fold the ReLU into a copy.
            result = args[0].copy_(after := before.clamp(0, cap))
        else:
            result = after = func(*args, **options)
        after.grad_fn.metadata[RECTIFIED] = before.detach(), cap
        return result


@combinable(source="Wang et al., 2023", seeded=False)
def bpa(*, temperature: float = 10.0) -> Part:
    """Late ReLUs take SiLU's derivative, and the first max-pool takes a softmax's."""
    within(1e-3, 1e3, temperature=temperature)

    def soften(model: Classifier, graph: Graph, ready: Tensor) -> bool:
        nodes: Iterable[Any] = graph.inputs
        seen = {node: node.metadata.pop(RECTIFIED) for node in nodes if RECTIFIED in node.metadata}
        shapes = {node: before.shape for node, (before, _) in seen.items()}
        for node in _late(graph, shapes):
            _replace_derivative(node, partial(_through_silu, *seen[node]))
        pools: list[Any] = graph.named("MaxPool2D")
        pools = [pool for pool in pools if set(pool._saved_dilation) == {1}]
        for pool in (pool for pool in pools if graph.depth[pool] == graph.depth[pools[0]]):
            size = pool._saved_kernel_size
            window = [
                (2 * each)[:2] for each in (size, pool._saved_stride or size, pool._saved_padding)
            ]
            through = partial(_through_soft_pool, pool._saved_self.detach(), temperature, *window)
            _replace_derivative(pool, through)
        return bool(shapes or pools)

    return rerouting(soften, "bpa changes ReLUs and max-pooling", _Rectifiers)


def _late(graph: Graph, shapes: dict[Node, torch.Size]) -> list[Node]:
    """Those past the first block of the last stage but one. A stage is a size of feature map."""
    sides = {node: side for node, shape in shapes.items() if (side := graph.side_of(node, shape))}
    if not sides:
        return list(shapes)
    side = sorted(set(sides.values()))[:2][-1]
    first = min((node for node in sides if sides[node] == side), key=graph.depth.__getitem__)
    ends = (graph.depth[join.node] for join in graph.joins if graph.follows(join.node, first))
    end = min(ends, default=graph.depth[first])
    return [node for node in shapes if graph.depth[node] > end] or list(shapes)


def _through_silu(before: Tensor, cap: float | None, gradient: Tensor) -> Tensor:
    """ReLU6 is one ReLU less another, and each is softened."""
    rising: Tensor = torch.ops.aten.silu_backward(gradient, before)
    return rising if cap is None else rising - _through_silu(before - cap, None, gradient)


def _through_soft_pool(
    before: Tensor,
    temperature: float,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    gradient: Tensor,
) -> Tensor:
    """The gradient of a log-sum-exp over each window. Like the authors, it pads with zeros."""
    ends = [(count - 1) * step + 1 for count, step in zip(gradient.shape[2:], stride, strict=True)]
    (top, left), (height, width) = padding, before.shape[2:]
    bottom, right = ends[0] + size[0] - 1 - height - top, ends[1] + size[1] - 1 - width - left
    padded = F.pad(before, (left, right, top, bottom))
    # For each place in a window, that pixel of every window.
    places = [
        (..., slice(row, row + ends[0], stride[0]), slice(column, column + ends[1], stride[1]))
        for row, column in product(range(size[0]), range(size[1]))
    ]
    highest = reduce(torch.maximum, (padded[place] for place in places))
    weights = [(padded[place] - highest).mul_(temperature).exp_() for place in places]
    share, total = gradient / reduce(torch.add, weights), torch.zeros_like(padded)
    for place, weight in zip(places, weights, strict=True):
        total[place].addcmul_(weight, share)
    return F.pad(total, (-left, -right, -top, -bottom))


@combinable(source="Wei et al., 2022", seeded=False)
def pna() -> Part:
    """Pay no attention: no gradient flows through the attention weights."""

    def detach_weights(model: Classifier, graph: Graph, ready: Tensor) -> bool:
        for attention in graph.attentions:
            _replace_derivative(attention.softmax, torch.zeros_like)
        return bool(graph.attentions)

    return rerouting(detach_weights, "pna changes attention", UNFUSED)


@combinable(source="Zhang et al., 2023", seeded=False)
def tgr(*, attention: float = 0.25, qkv: float = 0.75, mlp: float = 0.5) -> Part:
    """Token gradient regularisation: three kinds of gradient shrink and lose their extremes."""
    within(0, 1, attention=attention, qkv=qkv, mlp=mlp)

    def regularise(model: Classifier, graph: Graph, ready: Tensor) -> bool:
        images = 1 if model.nature(ready.shape[1:]).batch_dependent else len(ready)
        # torch's own attention puts the tokens before the images, as may the blocks around it.
        stock = [layer for layer in model.modules() if isinstance(layer, nn.MultiheadAttention)]
        for each in graph.attentions:
            _change_input_gradient(each.softmax, 0, partial(_without_extreme_lines, attention))
        for layer in {layer for each in graph.attentions for layer in each.projections}:
            layer.register_prehook(partial(_without_extreme_tokens, qkv, images, bool(stock)))
        for layer in _feed_forward_ends(graph):
            tokens_first = any(not each.batch_first for each in stock)
            layer.register_prehook(partial(_without_extreme_tokens, mlp, images, tokens_first))
        return bool(graph.attentions)

    return rerouting(regularise, "tgr changes attention", UNFUSED)


def _feed_forward_ends(graph: Graph) -> set[Node]:
    """The last layers of residual branches that follow some attention, and hold none."""

    def attentions_before(node: Node) -> int:
        return sum(graph.follows(node, each.softmax) for each in graph.attentions)

    return {
        graph.last_layer(join.branch)
        for join in graph.joins
        if not join.is_projected
        and 0 < attentions_before(join.skip) == attentions_before(join.branch)
    }


def _without_extreme_lines(scale: float, gradient: Tensor) -> Tensor:
    """Each head loses the row and the column of its largest entry, and of its smallest."""
    flat, (rows, columns) = gradient.flatten(-2), gradient.shape[-2:]
    extremes = torch.stack([flat.argmax(-1), flat.argmin(-1)], -1)
    by_row = flat.new_full((*flat.shape[:-1], rows), scale).scatter_(-1, extremes // columns, 0)
    by_column = flat.new_ones((*flat.shape[:-1], columns)).scatter_(-1, extremes % columns, 0)
    return gradient * by_row[..., :, None] * by_column[..., None, :]


def _without_extreme_tokens(
    scale: float, images: int, tokens_first: bool, gradients: Gradients
) -> tuple[Tensor]:
    """Each channel of each image loses its largest token and its smallest."""
    (gradient,) = gradients
    if gradient.ndim == 4:
        tokens, axis = gradient.flatten(2), 2
    else:
        layout, axis = ((-1, images), 0) if tokens_first else ((images, -1), 1)
        tokens = gradient.reshape(*layout, gradient.shape[-1])
    extremes = torch.cat([tokens.argmax(axis, True), tokens.argmin(axis, True)], axis)
    return ((tokens * scale).scatter_(axis, extremes, 0).reshape(gradient.shape),)
