"""Whatever a network returns, read as logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.errors import SpilloverError
from spillover.models.squashing import LastSquash, tempered

Network = Callable[[Tensor], Any]
# What may stand between a classifier's head and its output, as autograd names it.
AFTER_A_HEAD = (
    "View", "UnsafeView", "Reshape", "Squeeze", "Softmax", "LogSoftmax", "Sigmoid", "ToCopy",
    "Clone", "Div", "Mul",
)  # fmt: skip
HEADS = ("Addmm", "Mm", "Linear")


class NotOneRowEachError(RuntimeError):
    pass


def parts_of(output: Any) -> dict[Any, Any]:
    if hasattr(output, "logits"):
        return {0: output.logits}
    if isinstance(output, Mapping):
        return {0: output["logits"]} if "logits" in output else dict(output)
    return dict(enumerate(output)) if isinstance(output, tuple | list) else {0: output}


def _scores_part(output: Any, count: int, classes: int | None) -> Any:
    """The key of the part that holds the class scores."""
    parts = parts_of(output)
    tensors = {key: t for key, t in parts.items() if isinstance(t, Tensor) and t.ndim}
    flat = {k: t for k, t in tensors.items() if t.is_floating_point() and t.shape[2:].numel() == 1}
    if not flat:
        found = [tuple(t.shape) for t in tensors.values()] or type(output).__name__
        raise SpilloverError(f"A classifier returns one score per image and class, not {found}.")
    rows = {key: t for key, t in flat.items() if len(t) == count}
    if not rows:
        raise NotOneRowEachError(f"{count} images gave {len(next(iter(flat.values())))} rows")
    for fits in (lambda t: t[0].numel() == classes, _ends_in_a_head):
        rows = {key: t for key, t in rows.items() if fits(t)} or rows
    last = {k: t for k, t in rows.items() if not any(_feeds(t, u) for u in rows.values())}
    if len({t[0].numel() for t in last.values()}) > 1:
        raise SpilloverError(
            f"The network returns {[tuple(t.shape) for t in last.values()]}, and which holds the "
            "class scores cannot be told. Name its `classes`, or return the scores alone."
        )
    return next(iter(last))


def _ends_in_a_head(scores: Tensor) -> bool:
    node: Any = scores.grad_fn
    while node is not None and node.name().startswith(AFTER_A_HEAD):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(HEADS)


def _feeds(features: Tensor, scores: Tensor) -> bool:
    if features.shape == scores.shape or not (features.requires_grad and scores.requires_grad):
        return False
    found = torch.autograd.grad(scores.sum(), features, retain_graph=True, allow_unused=True)
    return found[0] is not None


@dataclass(frozen=True)
class Readout:
    part: Any
    width: int
    form: Literal["logits", "softmax", "sigmoid"]
    hidden: bool
    """The squashing is out of sight: traced, averaged, or inside another runtime."""
    background: bool

    @property
    def outputs(self) -> int:
        return max(2, self.width - self.background)

    @classmethod
    def of(
        cls, network: Network, probe: Tensor, may_have_background: bool, classes: int | None
    ) -> "Readout":
        with LastSquash() as squash, torch.no_grad():
            output = network(probe.clone())
        traced = output
        if len(parts_of(output)) > 1:
            with torch.enable_grad():
                traced = network(probe.detach().requires_grad_().clone())
        part = _scores_part(traced, len(probe), classes)
        given = parts_of(output)[part]
        scores, seen = given.detach().reshape(len(probe), -1).float(), squash.gave(given)
        width, form = scores.shape[1], "logits"
        if _within_0_and_1(scores):
            # A logit can lie in [0,1] by chance, but not whatever the input.
            wild = torch.cat([probe * scale for scale in (0, -1, 30, -30)])
            if width > 1 and (scores.sum(1) - 1).abs().max() < 0.02:
                form = "softmax"
            elif seen or _is_squashed(parts_of(network(wild))[part].nan_to_num(0)):
                form = "sigmoid"
        background = may_have_background and width == 1001
        return cls(part, width, form, form != "logits" and not seen, background)  # type: ignore[arg-type]

    def _scores(self, given: Tensor, count: int) -> Tensor:
        scores = given.reshape(count, self.width)
        return scores.to(torch.promote_types(scores.dtype, torch.float32))

    def logits(self, network: Network, images: Tensor) -> Tensor:
        if self.hidden:
            scores = self._inverted(network, images)
        elif self.form == "logits":
            scores = self._scores(parts_of(network(images))[self.part], len(images))
        else:
            with LastSquash() as squash:
                given = parts_of(network(images))[self.part]
            is_seen = squash.gave(given)
            scores = self._scores(squash.before if is_seen else given, len(images))
            scores = scores if is_seen else self._inverse(scores)
        if self.width == 1:
            return F.pad(scores, (1, 0))
        return scores[:, 1:] if self.background else scores

    def _inverse(self, probabilities: Tensor) -> Tensor:
        tiny = torch.finfo(torch.float32).tiny
        logits = probabilities.clamp_min(tiny).log()
        return (
            logits if self.form == "softmax" else logits - (1 - probabilities).clamp_min(tiny).log()
        )

    def _inverted(self, network: Network, images: Tensor) -> Tensor:
        """Where probabilities have saturated, a cooler run of the network gives the slope."""

        def run() -> Tensor:
            given = parts_of(network(images.clone()))[self.part]
            return self._inverse(self._scores(given, len(images)))

        true = run()
        limits = (-60, 1) if self.form == "softmax" else (-60, 12)
        saturated = (true != true.clamp(*limits)).any(1, keepdim=True)
        if not saturated.any():
            return true
        with tempered(self.width):
            cool = run()
        # An average of cooled members may choose another class, and the model's own choice stands.
        top = true.gather(1, cool.argmax(1, keepdim=True))
        agrees = top * cool > 0 if self.width == 1 else top == true.amax(1, keepdim=True)
        if not torch.is_grad_enabled() or not cool.requires_grad:
            return torch.where(saturated & agrees, cool, true)
        return torch.where(saturated & agrees, cool, true).detach() + torch.where(
            saturated, cool - cool.detach(), true - true.detach()
        )


def _is_squashed(scores: Tensor) -> bool:
    """A head that starts at zero gives the same small logits for every image."""
    return _within_0_and_1(scores) and bool((scores != scores[:1]).any())


def _within_0_and_1(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-3)).all())
