"""Images under a white-box attack at one budget: the best point of each, and which still stand."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from spillover.attacks.batch import RANDOM_MODEL_DRAWS
from spillover.attacks.declaring import Outcome
from spillover.attacks.norms import ball_around
from spillover.engine.devices import own_randomness
from spillover.engine.dice import Dice
from spillover.engine.passes import Engine, Pass, as_floats, has_gradient, margin_toward
from spillover.engine.predicting import top_class
from spillover.files import number_of
from spillover.models.classifier import Classifier
from spillover.threat import Threat

# A random model's image is left alone only when this many fresh draws in a row are wrong.
CONFIRMING_DRAWS = 16
GROUP_VALUES = 2**22

# Takes points, for each its label and rival, and its image's row in the search.
Slope = Callable[[Tensor, Tensor, Tensor], Pass]


def margin_of(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong class's logit less the label's: above 0 for a broken image."""
    index = labels[:, None]
    return logits.scatter(1, index, -math.inf).amax(1) - logits.gather(1, index)[:, 0]


class Subject:
    """The model under attack: counted, and averaged over seeded draws if it is random."""

    def __init__(self, model: Classifier, images: Tensor, passes_each: float, seed: int) -> None:
        self.model, self.seed, self.shape = model, seed, tuple(images.shape[1:])
        self.fast = model.engine(self.shape, passes_each * len(images))
        self.exact = model.runner.exact(self.fast, self.shape)
        self.is_random = model.nature(self.shape).random
        self.draws = RANDOM_MODEL_DRAWS if self.is_random else 1
        self._drawn = 0

    def groups(self, images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Large, because the last stages meet only a few images of each."""
        size = max(self.fast.chunk, GROUP_VALUES // math.prod(self.shape))
        return map(self.own, images.split(size), labels.split(size))

    def own(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Copied, because tensors made under inference_mode cannot enter a backward pass."""
        device = self.model.device
        return images.to(device, copy=True).contiguous(), labels.to(device, copy=True)

    def fresh_draw(self) -> AbstractContextManager[Any]:
        if not self.is_random:
            return nullcontext()
        self._drawn += 1
        return own_randomness(self.model.device, number_of("attack", self.seed, self._drawn))

    def _one_draw(self, engine: Engine, points: Tensor) -> Tensor:
        self.model.count_queries(len(points))
        with self.fresh_draw():
            return engine.logits(points).to(points.dtype)

    def logits(self, engine: Engine, points: Tensor) -> Tensor:
        return torch.stack([self._one_draw(engine, points) for _ in range(self.draws)]).mean(0)

    def is_wrong(self, points: Tensor, labels: Tensor) -> Tensor:
        wrong = torch.ones_like(labels, dtype=torch.bool)
        for _ in range(CONFIRMING_DRAWS if self.is_random else 1):
            if len(rows := wrong.nonzero()[:, 0]):
                wrong[rows] = top_class(self._one_draw(self.exact, points[rows])) != labels[rows]
        return wrong

    def has_gradient(self, images: Tensor) -> bool:
        with self.fresh_draw():
            return any(has_gradient(self.model.plain, one) for one in images[:8].split(1))

    def slope(self, engine: Engine, draws: int | None = None) -> Slope:
        def one_draw(points: Tensor, pairs: Tensor) -> list[Tensor]:
            def one_chunk(rows: slice) -> Pass:
                return engine.gradient(points[rows], pairs[rows], loss=margin_toward)

            self.model.count_passes(len(points))
            with self.fresh_draw():
                chunks = [found for _, found in engine.in_chunks(len(points), one_chunk)]
            return [torch.cat(part).to(points.dtype) for part in zip(*chunks, strict=True)]

        def mean(points: Tensor, pairs: Tensor, rows: Tensor) -> Pass:
            total, count = one_draw(points, pairs), draws or self.draws
            for _ in range(count - 1):
                torch._foreach_add_(total, one_draw(points, pairs))
            loss, gradient, logits = total
            return Pass(loss / count, gradient.nan_to_num_(0, 0, 0), logits / count)

        return mean


class Search:
    def __init__(
        self, subject: Subject, clean: Tensor, labels: Tensor, threat: Threat, in_8_bits: bool
    ) -> None:
        self.subject, self.labels, self.threat, self.in_8_bits = subject, labels, threat, in_8_bits
        self.ball, self.dice = (
            ball_around(clean, threat, subject.model.grey),
            Dice(clean, subject.seed),
        )
        self.best, self.margin = clean.clone(), clean.new_full(labels.shape, -math.inf)
        self.standing = torch.ones_like(labels, dtype=torch.bool)
        self._stages: dict[str, tuple[int, int]] = {}
        self._passes = self._queries = 0

    def left(self, among: Tensor | None = None) -> Tensor:
        """The rows that still stand."""
        return self.standing.nonzero()[:, 0] if among is None else among[self.standing[among]]

    def as_scored(self, rows: Tensor, points: Tensor) -> Tensor:
        return (
            as_floats(self.ball.of(rows).rounded(points)).to(points) if self.in_8_bits else points
        )

    def offer(self, rows: Tensor, points: Tensor, logits: Tensor) -> Tensor:
        """Keeps each image's best point, and gives the margins. A row may come more than once.

        A break counts only once fp32 confirms it, on the pixels that will be scored.
        """
        margin = margin_of(logits, self.labels[rows]).nan_to_num(math.inf, math.inf, -math.inf)
        standing = self.standing[rows]
        highest = self.margin.scatter_reduce(0, rows, margin, "amax")
        self._keep(
            rows, points, standing & (margin > self.margin[rows]) & (margin == highest[rows])
        )
        self.margin = highest
        if len(suspects := (standing & (margin >= 0)).nonzero()[:, 0]):
            rows = rows[suspects]
            scored = self.as_scored(rows, points[suspects])
            wrong = self.subject.is_wrong(scored, self.labels[rows])
            self._keep(rows, scored, wrong)
            self.standing[rows[wrong]] = False
        return margin

    def _keep(self, rows: Tensor, points: Tensor, chosen: Tensor) -> None:
        """One point for each image, since a racing write could mix two."""
        places = chosen.nonzero()[:, 0]
        last = torch.full_like(self.labels, -1).scatter_reduce(0, rows[places], places, "amax")
        places = last[last >= 0]
        self.best[rows[places]] = points[places]

    def begin(self) -> Tensor:
        """Sets aside the images that are wrong as they are, and gives the clean logits."""
        with self.stage("clean"):
            logits = self.subject.logits(self.subject.fast, self.ball.clean)
            self.offer(self.left(), self.ball.clean, logits)
        return logits

    def inherit(self, smaller: "Search") -> None:
        """What breaks an image within a smaller budget breaks it within this one."""
        taken = self.standing & (~smaller.standing | (smaller.margin > self.margin))
        self.best[taken], self.margin[taken] = smaller.best[taken], smaller.margin[taken]
        self.standing &= smaller.standing

    @contextmanager
    def stage(self, name: str, rows: Tensor | None = None) -> Iterator[None]:
        """Books what is spent inside it, and what breaks among these rows."""
        model, before = self.subject.model, int(self.standing.sum())
        passes, queries = model.passes, model.queries
        yield
        self._passes += model.passes - passes
        self._queries += model.queries - queries
        if rows is not None and len(rows):
            self._stages[name] = len(rows.unique()), before - int(self.standing.sum())

    def outcome(self, device: torch.device) -> Outcome:
        return Outcome(self.best.to(device), self._passes, self._queries, self._stages)


def joined(groups: Sequence[Outcome]) -> Outcome:
    stages: dict[str, tuple[int, int]] = {}
    for name, (met, broke) in (item for group in groups for item in group.stages.items()):
        earlier = stages.get(name, (0, 0))
        stages[name] = earlier[0] + met, earlier[1] + broke
    examples = torch.cat([group.examples for group in groups])
    return Outcome(examples, sum(g.passes for g in groups), sum(g.queries for g in groups), stages)
