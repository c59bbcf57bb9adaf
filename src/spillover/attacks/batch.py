"""A group of images under attack, and the mean gradient over their views."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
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


class Chunk:
    """The views that go through the model in one pass."""

    def __init__(self, views: Views, rows: Tensor, numbers: Tensor, dice: Dice) -> None:
        self.rows, self._numbers, self._views, self._images_dice = rows, numbers, views, dice

    @cached_property
    def dice(self) -> Dice:
        """For a view function: each view draws its own numbers, and only when its turn comes."""
        return self._images_dice.of_views(self.rows, self._numbers)

    def placed(self, images: Tensor) -> Tensor:
        points, place = images.index_select(0, self.rows), self._views.place
        return place(points, self.rows, self._numbers) if place else points

    def warped(self, points: Tensor) -> Tensor:
        warp = self._views.warp
        return warp(points, self.rows, self._numbers) if warp else points

    def preview(self, images: Tensor) -> Tensor:
        """Before the pass: its views of other images, one for each image of the batch."""
        shown = self.warped(self.placed(images))
        vars(self).pop("dice", None)
        return shown

    def finish(self) -> None:
        if "dice" in vars(self):
            self._images_dice.catch_up(self.dice)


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
    during: Callable[[Chunk], AbstractContextManager[Any]] | None = None
    """Surrounds each pass, which then runs on intact layers."""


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
        self.chunk: Chunk
        self.step, self.steps, self.targeted = 0, 1, False
        self.pixel_step = 0.0
        """A step's length when it is spread evenly."""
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

        def one_chunk(draw: int, span: slice) -> Pass:
            self.chunk = chunk = Chunk(views, rows[span], numbers[span], self.dice)

            def own_loss(logits: Tensor, labels: Tensor) -> Tensor:
                # A copy, because the loss may run the model again.
                return objective.loss(Seen(logits, dict(features), labels, chunk.rows, self))  # type: ignore[misc]

            loss = own_loss if objective.loss else log_odds_against
            with self._seeded(draw), objective.during(chunk) if objective.during else nullcontext():
                points = images[span] if views is ITSELF else chunk.placed(images)
                warp = chunk.warped if views.warp else None
                return engine.gradient(points, self.labels[chunk.rows], warp, loss)

        self._gradients += 1
        with self.watching(objective.layers) as features:
            runner = self.model.runner
            engine = (runner.intact if objective.during else runner.honouring_hooks)(self.engine)
            for draw in range(draws):
                for span, found in engine.in_chunks(len(pairs), partial(one_chunk, draw)):
                    self.model.count_passes(len(found.loss))
                    yield span, rows[span], found
        self.chunk.finish()

    def logits(self, images: Tensor) -> Tensor:
        """Without a gradient. They count as queries."""
        self.model.count_queries(len(images))
        with self._seeded():
            return self.engine.logits(images).to(images.dtype)

    def _seeded(self, draw: int = 0) -> AbstractContextManager[None]:
        """A random model's draws."""
        if not self.is_random:
            return nullcontext()
        return own_randomness(self.current.device, number_of(self._seed, self._gradients, draw))

    @contextmanager
    def replacing(
        self, layers: Sequence[str], replacement: Callable[[str, Tensor], Tensor]
    ) -> Iterator[None]:
        """For a while, each layer's output is what `replacement` makes of its name and output."""
        known, whose = dict(self.model.network.named_modules()) if layers else {}, self.model.info

        def hook(name: str, layer: Any, inputs: Any, output: Any) -> Tensor:
            if not isinstance(output, Tensor):
                raise SpilloverError(f"The layer '{name}' of {whose.name} gives no single tensor.")
            if output.dtype == torch.bfloat16:
                return replacement(name, output.float()).bfloat16()
            return replacement(name, output)

        with ExitStack() as hooks:
            for name in layers:
                if name not in known:
                    hint = nearest(name, known)
                    raise SpilloverError(f"{whose.name} has no layer '{name}'.{hint}")
                hooks.enter_context(known[name].register_forward_hook(partial(hook, name)))
            yield

    @contextmanager
    def watching(self, layers: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        """Gives the layers' latest outputs, by name."""
        features: dict[str, Tensor] = {}

        def keep(name: str, output: Tensor) -> Tensor:
            features[name] = output
            # The network gets a copy, because an activation that follows may work in place.
            return output.clone()

        with self.replacing(layers, keep):
            yield features

    def outputs(self, layers: Sequence[str], images: Tensor) -> dict[str, Tensor]:
        """The layers' outputs, without a gradient. It may be called from inside a loss."""
        with self.watching(layers) as features, torch.no_grad(), self._seeded():
            self.model.runner.intact(self.engine).forward(images)
        self.model.count_queries(len(images))
        return features

    def features(self, layer: str, images: Tensor) -> Tensor:
        return self.outputs([layer], images)[layer]

    def feature_gradients(self, layers: Sequence[str], images: Tensor) -> list[Tensor]:
        """Of the label's logit, at each layer. It counts as a pass, though it stops there."""
        forward = self.model.runner.intact(self.engine).forward

        def one_chunk(rows: slice) -> Sequence[Tensor]:
            with self.watching(layers) as features, torch.enable_grad(), self._seeded():
                logits = forward(images[rows].detach().requires_grad_())
                own = logits.gather(1, self.labels[rows, None]).sum()
                return torch.autograd.grad(own, [features[name] for name in layers])

        found = [gradients for _, gradients in self.engine.in_chunks(len(images), one_chunk)]
        self.model.count_passes(len(images))
        return [torch.cat(chunks) for chunks in zip(*found, strict=True)]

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
    model: Classifier,
    images: Tensor,
    labels: Tensor,
    passes_each: float,
    seed: int = 0,
    engine: Engine | None = None,
) -> Iterator[tuple[slice, Batch]]:
    """Groups of a few chunks, so that working memory does not grow with the input."""
    if not len(images):
        return
    engine = engine or model.engine(images.shape[1:], passes_each * len(images))
    size = CHUNKS_PER_GROUP * engine.chunk
    for start in range(0, len(images), size):
        rows = slice(start, start + size)
        # Cloned, because tensors made under inference_mode cannot enter a backward pass.
        batch = Batch(model, engine, images[rows].clone(), labels[rows].clone(), seed)
        yield rows, batch
        batch.refuse_broken_gradients()
