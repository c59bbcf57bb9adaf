"""A frozen convolution for CPUs: weights packed once, activation fused, a quick input gradient.

oneDNN's backward kernels are slow on three-channel stems and on strided depthwise layers in
bf16. Every input gradient is also a forward convolution, so it is computed as one.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame, pad_same
from torch import Tensor, nn

from spillover.engine import winograd

Activation = Literal["none", "relu", "hardtanh"]
CHANNELS_LAST = torch.channels_last


class _Packed:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        padding: Sequence[int],
        stride: Sequence[int],
        groups: int,
        activation: Activation = "none",
    ) -> None:
        self.weight, self.bias, self.activation = weight, bias, activation
        self.geometry = (list(padding), list(stride), [1, 1], groups)
        self.limits = [0.0, 6.0] if activation == "hardtanh" else []
        self._suits_winograd = winograd.suits(weight, list(padding), list(stride), groups)
        self._packed: Tensor | None = None

    @cached_property
    def _winograd(self) -> winograd.Winograd:
        return winograd.Winograd(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=CHANNELS_LAST)
        if self._suits_winograd and winograd.fills(x):
            # Detached, since torch forbids in-place work on a view that a Function returns.
            y = self._winograd(x).detach()
            y = y if self.bias is None else y.add_(self.bias[:, None, None])
            return y if self.activation == "none" else y.clamp_(*self.limits or [0])
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(
                self.weight.contiguous(memory_format=CHANNELS_LAST), *self.geometry, list(x.shape)
            )
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(
            x, self._packed, self.bias, *self.geometry, self.activation, self.limits, ""
        )
        return result


def supported(conv: nn.Module) -> bool:
    return (
        type(conv) in (nn.Conv2d, Conv2dSame)
        and isinstance(conv, nn.Conv2d)
        and conv.dilation == (1, 1)
        and conv.padding_mode == "zeros"
        and conv.stride[0] == conv.stride[1]
        and not isinstance(conv.padding, str)
        and all(pad < size for pad, size in zip(conv.padding, conv.kernel_size, strict=True))
    )


class FrozenConvolution:
    """Stands in for a Conv2d's forward. `gain` scales the input gradient by channel."""

    def __init__(self, conv: Any, activation: Activation, gain: Tensor | None = None) -> None:
        self.same = isinstance(conv, Conv2dSame)
        self.weight, self.groups, self.stride = conv.weight, conv.groups, conv.stride[0]
        self.padding = (0, 0) if self.same else conv.padding
        self.activation, self.gain = activation, gain
        self.forward = _Packed(
            conv.weight, conv.bias, self.padding, conv.stride, conv.groups, activation
        )
        self.by_phase = self.stride > 1 and self.groups == 1 and conv.in_channels <= 4
        self.native = self.stride > 1 and self.groups == 1 and not self.by_phase
        self._transposed: _Packed | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.same:
            x = pad_same(x, self.weight.shape[2:], (self.stride, self.stride))
        result: Tensor = _Convolve.apply(x, self) if x.requires_grad else self.forward(x)
        return result

    def input_gradient(self, grad: Tensor, shape: torch.Size) -> Tensor:
        stride, (top, left), (height, width) = self.stride, self.padding, shape[2:]
        if self.native:
            x = torch.empty(shape, dtype=grad.dtype, memory_format=CHANNELS_LAST)
            result: Tensor = torch.ops.aten.convolution_backward(
                grad, x, self.weight, None, [stride] * 2, [top, left], [1, 1], False, [0, 0], 1,
                [True, False, False],
            )[0]  # fmt: skip
            return result
        self._transposed = self._transposed or self._transpose()
        if self.by_phase:
            padded = F.pixel_shuffle(self._transposed(grad).contiguous(), stride)
            bottom, right = height + top - padded.shape[2], width + left - padded.shape[3]
            return F.pad(padded, (-left, right, -top, bottom))
        if stride > 1:
            rows = height + 2 * top - self.weight.shape[2] + 1
            columns = width + 2 * left - self.weight.shape[3] + 1
            spread = grad.new_zeros(len(grad), rows, columns, grad.shape[1]).permute(0, 3, 1, 2)
            spread[:, :, ::stride, ::stride] = grad
            grad = spread
        return self._transposed(grad)

    def _transpose(self) -> _Packed:
        weight, stride = self.weight, self.stride
        outputs, inputs, height, width = weight.shape
        if self.by_phase:
            # Each of the stride x stride pixel phases has a small kernel of its own.
            weight = F.pad(weight, (0, -width % stride, 0, -height % stride))
            weight = F.pixel_unshuffle(weight.contiguous(), stride).transpose(0, 1).flip(2, 3)
            return _Packed(weight, None, [size - 1 for size in weight.shape[2:]], (1, 1), 1)
        weight = weight.unflatten(0, (self.groups, outputs // self.groups)).transpose(1, 2)
        weight = weight.reshape(self.groups * inputs, -1, height, width).flip(2, 3)
        if self.gain is not None:
            weight = (weight * self.gain.view(-1, 1, 1, 1)).to(weight.dtype)
        padding = (height - 1 - self.padding[0], width - 1 - self.padding[1])
        return _Packed(weight, None, padding, (1, 1), self.groups)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: FrozenConvolution) -> Tensor:
        y = conv.forward(x)
        ctx.conv, ctx.shape = conv, x.shape
        if conv.activation != "none":
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.conv.activation == "relu":
            grad = torch.ops.aten.threshold_backward(grad, ctx.saved_tensors[0], 0)
        elif ctx.conv.activation == "hardtanh":
            grad = torch.ops.aten.hardtanh_backward(grad, ctx.saved_tensors[0], 0, 6)
        return ctx.conv.input_gradient(grad, ctx.shape), None


class NormaliseAndRectify(torch.autograd.Function):
    """BatchNorm and ReLU before a convolution that applies the norm's gain to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Any) -> Tensor:
        y = F.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
        ).relu_()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # In place: the convolution that made this gradient is its only other holder.
        torch.ops.aten.threshold_backward(grad, ctx.saved_tensors[0], 0, grad_input=grad)
        return grad, None
