"""Whatever a network returns, read as logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spillover.errors import SpilloverError

Network = Callable[[Tensor], Any]


def unwrap(output: Any) -> Tensor:
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.shape[2:].numel() != 1:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
        raise SpilloverError(f"A classifier returns one score per image and class, not {found}.")
    return output if output.ndim == 2 else output.reshape(len(output), -1)


class _LastSquash(TorchFunctionMode):
    """Remembers the last softmax or sigmoid. Its input keeps the gradient that it saturates."""

    FUNCTIONS = (F.softmax, torch.softmax, Tensor.softmax, torch.sigmoid, Tensor.sigmoid)
    before: Tensor | None = None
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


@dataclass(frozen=True)
class Readout:
    outputs: int
    probabilities: bool
    background: bool

    @classmethod
    def of(cls, network: Network, probe: Tensor, may_have_background: bool) -> "Readout":
        with _LastSquash() as squash:
            scores = unwrap(network(probe))
        width = scores.shape[1]
        sums_to_one = (scores >= 0).all() and ((scores.float().sum(1) - 1).abs() < 1e-4).all()
        background = may_have_background and width == 1001
        return cls(max(2, width - background), squash.gave(scores) or bool(sums_to_one), background)

    def logits(self, network: Network, images: Tensor) -> Tensor:
        scores = self._unsquashed(network, images) if self.probabilities else network(images)
        scores = unwrap(scores)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if scores.shape[1] == 1:
            return F.pad(scores, (1, 0))
        return scores[:, 1:] if self.background else scores

    @staticmethod
    def _unsquashed(network: Network, images: Tensor) -> Tensor:
        with _LastSquash() as squash:
            scores = unwrap(network(images))
        if squash.gave(scores):
            return unwrap(squash.before)
        return scores.float().clamp_min(torch.finfo(torch.float32).tiny).log()
