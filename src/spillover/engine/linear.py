"""A frozen linear layer for CPUs. On AMD's, oneDNN in fp32 is up to twice as fast as MKL."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

# Any number of rows runs; this only picks the layout of the weights.
USUAL_ROWS = 1024


def _packed(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)
    return packed


def _product(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return result


class FrozenLinear:
    """Stands in for a Linear's forward."""

    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias, self.packed = layer.weight, layer.bias, _packed(layer.weight)

    @cached_property
    def transposed(self) -> Tensor:
        return _packed(self.weight.T)

    def __call__(self, x: Tensor) -> Tensor:
        return _Multiply.apply(x, self)  # type: ignore[no-any-return]


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        # Detached, since torch forbids in-place work on a view that a Function returns.
        return _product(x.contiguous(), layer.packed, layer.bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _product(grad.contiguous(), ctx.layer.transposed), None
