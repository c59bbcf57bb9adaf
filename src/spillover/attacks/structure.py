"""A network's structure, read from autograd's record of a pass, so that no layer's name matters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from graphlib import TopologicalSorter
from operator import and_, or_
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from spillover.models.classifier import Classifier

# An operation, and which of its outputs.
Value = tuple[Node, int]
MULTIPLYING = ("ConvolutionBackward", "AddmmBackward", "MmBackward", "BmmBackward", "Baddbmm")


class Join(NamedTuple):
    """Where a branch meets the path that it left, in a sum or a concatenation."""

    node: Node
    slot: int
    """The branch's place among the node's inputs."""
    branch: Node
    skip: Node
    is_projected: bool


class Attention(NamedTuple):
    softmax: Node
    projections: set[Node]
    """The layers that give its queries, keys and values."""


class Graph:
    """The operations between a network's input and its logits."""

    def __init__(self, start: Node, logits: Tensor) -> None:
        self.end = get_gradient_edge(logits).node
        self.inputs: dict[Node, dict[int, Value]] = {start: {}}
        """In the order of the pass. Weights are left out."""
        self.depth = {start: 0}
        """The most convolutions and linear layers on a path from the input."""
        self._bits: dict[Value, int] = {}
        self._upstream = {start: 0}
        for node, edges in _in_order(self.end, start):
            inputs = {slot: edge for slot, edge in enumerate(edges) if edge[0] in self.inputs}
            if inputs:
                self.inputs[node], values = inputs, inputs.values()
                self.depth[node] = max(self.depth[n] for n, _ in values) + self.is_layer(node)
                lines = (self._bit(value) | self._upstream[value[0]] for value in values)
                self._upstream[node] = reduce(or_, lines)

    def _bit(self, value: Value) -> int:
        return self._bits.setdefault(value, 1 << len(self._bits))

    def follows(self, node: Node, earlier: Node, output: int = 0) -> bool:
        return bool(self._upstream[node] & self._bits.get((earlier, output), 0))

    def named(self, *prefixes: str) -> list[Node]:
        return [node for node in self.inputs if node.name().startswith(prefixes)]

    def is_layer(self, node: Node) -> bool:
        return len(self.inputs[node]) == 1 and node.name().startswith(MULTIPLYING)

    def last_layer(self, node: Node) -> Node:
        """The convolution or linear layer that a value comes from, or else the input."""
        while self.inputs[node] and not self.is_layer(node):
            node = max(
                (source for source, _ in self.inputs[node].values()), key=self.depth.__getitem__
            )
        return node

    def side_of(self, node: Node, shape: Sequence[int]) -> int:
        """The side of a stage's feature map, and 0 for anything else, such as a pooled one."""
        if len(shape) != 4 or shape[2] > 1:
            return shape[2] if len(shape) == 4 else 0
        return node in self.narrows and any(self.follows(join.node, node) for join in self.joins)

    @cached_property
    def joins(self) -> list[Join]:
        """A concatenation counts only where there are no sums, as in a DenseNet."""
        dense = (join for join in self._joins("CatBackward") if not join.is_projected)
        return list(self._joins("AddBackward")) or list(dense)

    def _joins(self, kind: str) -> Iterator[Join]:
        for node in self.named(kind):
            inputs = self.inputs[node]
            for slot, (branch, _) in inputs.items():
                shallower = [v for v in inputs.values() if self.depth[v[0]] < self.depth[branch]]
                if shallower:
                    skip = next((v for v in shallower if self.follows(branch, *v)), None)
                    yield Join(node, slot, branch, (skip or shallower[0])[0], skip is None)

    @cached_property
    def attentions(self) -> list[Attention]:
        """Each softmax whose weights soon multiply other features."""
        products = [node for node in self.named(*MULTIPLYING) if not self.is_layer(node)]
        found = []
        for softmax in self.named("SoftmaxBackward", "SafeSoftmaxBackward"):
            # One layer may stand between, as in talking heads.
            near = [p for p in products if abs(self.depth[p] - self.depth[softmax]) <= 1]
            if mixing := [product for product in near if self.follows(product, softmax)]:
                own = mixing + [product for product in near if self.follows(softmax, product)]
                factors = {source for node in own for source, _ in self.inputs[node].values()}
                unmixed = (f for f in factors - {softmax} if not self.follows(f, softmax))
                layers = set(filter(self.is_layer, map(self.last_layer, unmixed)))
                found.append(Attention(softmax, layers))
        return found

    @cached_property
    def narrows(self) -> set[Node]:
        """The operations that every path from the input to the logits goes through."""
        on_every_path: dict[Node, int] = {}
        for place, (node, inputs) in enumerate(self.inputs.items()):
            before = [on_every_path[source] for source, _ in inputs.values()] or [0]
            on_every_path[node] = reduce(and_, before) | 1 << place
        chosen = on_every_path.get(self.end, 0)
        return {node for place, node in enumerate(self.inputs) if chosen >> place & 1}


def _in_order(end: Node, start: Node) -> Iterator[tuple[Node, Any]]:
    edges: dict[Node, Any] = {start: ()}
    waiting = [end]
    while waiting:
        if (node := waiting.pop()) not in edges:
            edges[node] = node.next_functions
            waiting += [source for source, _ in edges[node] if source]
    sources = {node: [source for source, _ in own if source] for node, own in edges.items()}
    return ((node, edges[node]) for node in TopologicalSorter(sources).static_order())


@contextmanager
def after_each_pass(model: Classifier, read: Callable[[Graph, Tensor], None]) -> Iterator[None]:
    """Hand `read` the graph and the network's input, between a forward pass and its backward."""
    entered: list[tuple[Node, Tensor]] = []

    def enter(layer: Any, inputs: Any, ready: Tensor) -> None:
        entered[:] = [(get_gradient_edge(ready).node, ready)] if ready.requires_grad else []

    def leave(layer: Any, inputs: Any, logits: Tensor) -> None:
        if entered and logits.requires_grad:
            start, ready = entered.pop()
            read(Graph(start, logits), ready)

    with model.preprocessing.register_forward_hook(enter), model.register_forward_hook(leave):
        yield
