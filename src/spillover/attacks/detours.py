"""Gradients for a model whose own is masked: straight through, smoothed, or another model's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spillover.attacks.search import Search, Slope, Subject
from spillover.engine.devices import own_randomness
from spillover.engine.passes import Engine, Forward, Pass, Tuning, some_gradient
from spillover.errors import SpilloverError
from spillover.models import trained_format, zoo
from spillover.models.loading import load_model
from spillover.progress import say

SMOOTHING_DRAWS = 4
SURROGATES = 3
IMAGENET_SURROGATES = ("resnet18.a1_in1k",)
LEAST_AGREEMENT = 0.5
SAME = 0.99


def _carried_by(carrier: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (carrier - carrier.detach()).to(value)


class ThroughSteps(TorchFunctionMode):
    """Rounding, wherever the network does it, passes the gradient on unchanged."""

    STEPS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})

    def __init__(self, images: Tensor) -> None:
        super().__init__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.removesuffix("_") in self.STEPS and args and args[0].requires_grad:
            stepped = func(args[0].detach(), *args[1:], **(kwargs or {}))
            return args[0] if name.endswith("_") else _carried_by(args[0], stepped)
        return func(*args, **(kwargs or {}))


class PastTheFront(TorchFunctionMode):
    """Whatever comes before a learned layer that takes an image counts as the identity (BPDA)."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._images = images

    def _shaped_like(self, given: Tensor) -> Tensor | None:
        if len(given) != len(self._images):
            return None
        for images in (self._images, self._images.mean(1, keepdim=True)):
            if given.ndim == 4 and given.shape[1] == images.shape[1]:
                return F.interpolate(images, given.shape[2:], mode="bilinear")
            if given.ndim == 2 and given.numel() == images.numel():
                return images.flatten(1)
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_learned = func in (F.conv2d, F.linear) and args[1:] and isinstance(args[1], nn.Parameter)
        if is_learned and (carrier := self._shaped_like(args[0])) is not None:
            args = (_carried_by(carrier, args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def straight_through(subject: Subject, images: Tensor) -> list[Slope]:
    """The ways of passing a gradient on that give a new one, for the first of these images."""

    def forward_under(mode: Callable[[Tensor], TorchFunctionMode]) -> Forward:
        def forward(points: Tensor) -> Tensor:
            with mode(points):
                return subject.model.plain(points)

        return forward

    def gradient(forward: Forward) -> Tensor:
        with own_randomness(images.device, 0):
            return some_gradient(forward, images[:2]).flatten()

    known, found = [gradient(subject.model.plain)], []
    for forward in map(forward_under, (PastTheFront, ThroughSteps)):
        new = gradient(forward)
        if new.any() and not any(F.cosine_similarity(new, old, 0, 1e-30) > SAME for old in known):
            plain = Tuning("fp32", subject.exact.chunk, rewritten=False)
            found.append(subject.slope(Engine(subject.model.info.name, forward, plain)))
            known.append(new)
    return found


def _judged_by(subject: Subject, steer: Slope) -> Slope:
    def slope(points: Tensor, pairs: Tensor, rows: Tensor) -> Pass:
        return steer(points, pairs, rows)._replace(logits=subject.logits(subject.fast, points))

    return slope


def smoothed(search: Search) -> Slope:
    """The mean gradient over points within a budget of this one."""
    subject = search.subject
    own = subject.slope(subject.fast, -(-subject.draws // SMOOTHING_DRAWS))

    def mean(points: Tensor, pairs: Tensor, rows: Tensor) -> Pass:
        ball, dice = search.ball.of(rows), search.dice.for_now(rows)
        nearby = (
            ball.offset(dice.signed).add_(points).clamp_(0, 1) for _ in range(SMOOTHING_DRAWS)
        )
        found = [own(each, pairs, rows) for each in nearby]
        return Pass(*(torch.stack(part).mean(0) for part in zip(*found, strict=True)))

    return _judged_by(subject, mean)


def transferred(subject: Subject, names: Sequence[str], images: Tensor) -> Slope:
    surrogate = load_model(list(names), precision=subject.model.precision, device=images.device)
    surrogate.on_passes = subject.model.count_passes
    other = Subject(surrogate, images, 100, subject.seed)
    return _judged_by(subject, other.slope(other.fast))


def likeliest_surrogates(subject: Subject, images: Tensor, labels: Tensor) -> list[str]:
    """The named models that know these classes, and answer most like the subject."""
    answers, likeness = subject.logits(subject.fast, images), {}
    names = [
        name
        for name, folder in zoo.shipped().items()
        if trained_format.read_description(folder)["outputs"] == answers.shape[1]
    ]
    for name in IMAGENET_SURROGATES if answers.shape[1] == 1000 else names:
        try:
            logits = load_model(name, precision="fp32", device=images.device)(images)
        except SpilloverError as error:
            say(f"cascade cannot transfer from {name}. {error}")
            continue
        if (logits.argmax(1) == labels).float().mean() >= LEAST_AGREEMENT:
            pair = torch.stack([each.log_softmax(1).flatten() for each in (logits, answers)])
            likeness[name] = float(pair.corrcoef()[0, 1].nan_to_num(0))
    return sorted(likeness, key=likeness.__getitem__, reverse=True)[:SURROGATES]
