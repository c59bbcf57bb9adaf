"""A group of images under attack, and the mean gradient over their views."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks.norms import Ball, per_image
from spillover.engine.devices import own_randomness
from spillover.engine.dice import Dice
from spillover.engine.passes import Engine, NoGradientError, Pass, log_odds_against
from spillover.errors import SpilloverError, nearest
from spillover.files import number_of
from spillover.models.classifier import Classifier

# Takes a chunk of images, and for each its row in the batch and the number of its view.
ViewFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

CHUNKS_PER_GROUP = 4
SMALLEST_LOG_SCALE = -30.0
RANDOM_MODEL_DRAWS = 8


@dataclass(frozen=True)
class Views:
    """The `count` versions of each image whose gradients are averaged."""

    count: int = 1
    place: ViewFunction | None = None
    """Moves the image to where the gradient is taken."""
    warp: ViewFunction | None = None
    """Transforms it on the way to the model; the gradient flows back through this."""

    def then(self, inner: "Views") -> "Views":
        """Every one of the inner views, of every one of these."""

        def both(first: ViewFunction | None, second: ViewFunction | None) -> ViewFunction | None:
            def view(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
                images = first(images, row, number // inner.count) if first else images
                return second(images, row, number % inner.count) if second else images

            return view if first or second else None

        count = self.count * inner.count
        return Views(count, both(self.place, inner.place), both(self.warp, inner.warp))


class Seen(NamedTuple):
    """What an attack's own loss is given, for a chunk of views."""

    logits: Tensor
    features: Mapping[str, Tensor]
    labels: Tensor
    rows: Tensor
    """Each view's image in `batch`."""
    batch: "Batch"


@dataclass(frozen=True)
class Objective:
    """What an attack raises: its own `loss` for each view, on logits or on the named `layers`.

    Without one it is a function of the log-odds u against the label, whose gradient is that of u
    times a slope. `log_slope` gives the slope's logarithm, which cannot underflow.
    """

    loss: Callable[[Seen], Tensor] | None = None
    layers: Sequence[str] = ()
    log_slope: Callable[[Tensor], Tensor] = torch.zeros_like


CROSS_ENTROPY = Objective(log_slope=F.logsigmoid)
# Minus the label's softmax probability p, whose slope is p (1 - p).
FALLING_PROBABILITY = Objective(log_slope=lambda odds: F.logsigmoid(odds) + F.logsigmoid(-odds))
ITSELF = Views()


class Batch:
    def __init__(
        self, model: Classifier, engine: Engine, images: Tensor, labels: Tensor, seed: int = 0
    ) -> None:
        self.model, self.engine, self._seed = model, engine, seed
        self.current, self.labels = images.to(model.device).contiguous(), labels.to(model.device)
        self.clean, self.dice = self.current, Dice(self.current, seed)
        self.is_random = model.nature(images.shape[1:]).random
        self.ball: Ball
        self.step, self.steps = 0, 1
        self.momentum: Tensor | None = None
        self.carried: dict[str, Any] = {}
        """Whatever a part wants back at the next step, under a name of its own."""
        self.looks_wrong = torch.zeros_like(self.labels, dtype=torch.bool)
        """By the latest pass, which may be in bf16 and is not rounded."""
        self._gradients, self._magnitude = 0, self.current.new_zeros(())

    def gradient(
        self, at: Tensor | None = None, views: Views = ITSELF, objective: Objective = CROSS_ENTROPY
    ) -> Tensor:
        """The objective's mean gradient over the views, and over a random model's draws.

        One too small for fp32 is scaled up.
        """
        images = self.current if at is None else at
        draws = -(-RANDOM_MODEL_DRAWS // views.count) if self.is_random else 1
        is_single = views.count * draws == 1
        total = torch.empty_like(images) if is_single else torch.zeros_like(images)
        log_scale = images.new_full((len(images),), -math.inf)
        for chunk, row, found in self._passes(images, views, objective, draws):
            slope = objective.log_slope(found.loss.to(images.dtype))
            if is_single:
                total[chunk], log_scale[chunk] = found.gradient, slope
                self.looks_wrong[chunk] = found.logits.argmax(1) != self.labels[chunk]
                continue
            # A running maximum per image keeps the views' weights in range, as in a softmax.
            own = slice(chunk.start // views.count, (chunk.stop - 1) // views.count + 1)
            row = row - own.start
            highest = log_scale[own].scatter_reduce(0, row, slope, "amax")
            total[own] *= per_image((log_scale[own] - highest).exp())
            total[own].index_add_(0, row, found.gradient * per_image((slope - highest[row]).exp()))
            log_scale[own] = highest
        total *= per_image(log_scale.clamp_min(SMALLEST_LOG_SCALE).exp() / (views.count * draws))
        self._magnitude += torch.linalg.vector_norm(total, 1)
        return total

    def _passes(
        self, images: Tensor, views: Views, objective: Objective, draws: int
    ) -> Iterator[tuple[slice, Tensor, Pass]]:
        pairs = torch.arange(len(images) * views.count, device=images.device)
        rows, numbers = pairs // views.count, pairs % views.count

        def one_chunk(draw: int, chunk: slice) -> Pass:
            row, number = rows[chunk], numbers[chunk]
            points = images[chunk] if views.count == 1 else images.index_select(0, row)
            points = views.place(points, row, number) if views.place else points
            warp = views.warp and (lambda x: views.warp(x, row, number))  # type: ignore[misc]

            def own_loss(logits: Tensor, labels: Tensor) -> Tensor:
                return objective.loss(Seen(logits, features, labels, row, self))  # type: ignore[misc]

            loss = own_loss if objective.loss else log_odds_against
            seed = self.is_random and number_of(self._seed, self._gradients, draw)
            with own_randomness(images.device, seed) if self.is_random else nullcontext():
                return engine.gradient(points, self.labels[row], warp, loss)

        self._gradients += 1
        with self._watching(objective.layers) as features:
            engine = self.model.runner.honouring_hooks(self.engine)
            for draw in range(draws):
                for chunk, found in engine.in_chunks(len(pairs), partial(one_chunk, draw)):
                    self.model.count_passes(len(found.loss))
                    yield chunk, rows[chunk], found

    @contextmanager
    def _watching(self, layers: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        features: dict[str, Tensor] = {}
        known = dict(self.model.network.named_modules()) if layers else {}

        def keep(name: str, layer: Any, inputs: Any, output: Tensor) -> None:
            # Cloned, because an activation that follows may work in place.
            features[name] = output.clone()

        with ExitStack() as hooks:
            for name in layers:
                if name not in known:
                    whose = self.model.info.name
                    raise SpilloverError(f"{whose} has no layer '{name}'.{nearest(name, known)}")
                hooks.enter_context(known[name].register_forward_hook(partial(keep, name)))
            yield features

    def features(self, layer: str, images: Tensor) -> Tensor:
        """A layer's output, without a gradient. It may be called from inside a loss."""
        with self._watching([layer]) as features, torch.no_grad():
            self.model(images)
        return features[layer]

    def refuse_broken_gradients(self) -> None:
        name = self.model.info.name
        if not self._magnitude.isfinite():
            raise NoGradientError(name, "its logits or gradients are not finite")
        if not self._magnitude and not self.model.has_gradient(self.current.shape[1:]):
            raise NoGradientError(name, "it is zero on every pixel")

    def keep(self, rows: Tensor) -> None:
        self.current, self.clean = self.current[rows], self.clean[rows]
        self.labels, self.looks_wrong = self.labels[rows], self.looks_wrong[rows]
        self.dice, self.ball = self.dice.of(rows), self.ball.of(rows)


def batches(
    model: Classifier, images: Tensor, labels: Tensor, passes_each: float, seed: int = 0
) -> Iterator[tuple[slice, Batch]]:
    """Groups of a few chunks, so that working memory does not grow with the input."""
    if not len(images):
        return
    engine = model.engine(images.shape[1:], passes_each * len(images))
    size = CHUNKS_PER_GROUP * engine.chunk
    for start in range(0, len(images), size):
        rows = slice(start, start + size)
        # Cloned, because tensors made under inference_mode cannot enter a backward pass.
        batch = Batch(model, engine, images[rows].clone(), labels[rows].clone(), seed)
        yield rows, batch
        batch.refuse_broken_gradients()
