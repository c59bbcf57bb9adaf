"""Ways round a final softmax or sigmoid, which saturates and leaves no gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

WIDEST_SOFTMAX, WIDEST_SIGMOID = 30.0, 10.0


class LastSquash(TorchFunctionMode):
    """Remembers the last softmax or sigmoid that Python calls, and what went into it."""

    FUNCTIONS = (F.softmax, torch.softmax, Tensor.softmax, torch.sigmoid, Tensor.sigmoid)
    before: Tensor
    after: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and func in self.FUNCTIONS:
            self.before, self.after = args[0], result
        return result

    def gave(self, scores: Tensor) -> bool:
        if self.after is None:
            return False
        return (self.after.data_ptr(), self.after.numel()) == (scores.data_ptr(), scores.numel())


class _Tempered(TorchDispatchMode):
    """Works below autograd and TorchScript. Both backward passes read only the cooled result."""

    def __init__(self, width: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.width = width

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        squashes = func in (torch.ops.aten._softmax.default, torch.ops.aten.sigmoid.default)
        scores = args[0] if squashes else None
        if scores is not None and 0 < scores.ndim <= 3:
            is_lone = self.width == 1 == scores.ndim
            if func is torch.ops.aten.sigmoid.default and (
                is_lone or scores.shape[-1] == self.width
            ):
                # Squeezed smoothly, so that a nearer score still reads as nearer.
                args = (scores.asinh().clamp(-WIDEST_SIGMOID, WIDEST_SIGMOID),)
            elif len(args) > 1 and scores.shape[args[1]] == max(2, self.width):
                spread = scores.amax(args[1], True) - scores.amin(args[1], True)
                args = (scores / (spread / WIDEST_SOFTMAX).clamp_min(1), *args[1:])
        return func(*args, **(kwargs or {}))


@contextmanager
def tempered(width: int) -> Iterator[None]:
    """Cools every softmax and sigmoid over `width` scores until it no longer saturates."""
    with torch.jit.optimized_execution(False), _Tempered(width):  # type: ignore[attr-defined]
        yield
