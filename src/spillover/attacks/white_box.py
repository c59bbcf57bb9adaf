"""The default white-box attack, `cascade`, and two of its stages by themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from spillover.attacks import detours
from spillover.attacks.declaring import Outcome, declare
from spillover.attacks.inputs import Budget, at_least_one, checked
from spillover.attacks.narrowing import RIVALS, Narrowing, restart
from spillover.attacks.search import Search, Slope, Subject, joined
from spillover.attacks.squares import try_squares
from spillover.attacks.survey import FURTHER, doubts_about
from spillover.engine.passes import NoGradientError
from spillover.engine.predicting import FORWARD_COST
from spillover.engine.threads import free_cores
from spillover.models.info import Doubt
from spillover.threat import Norm, Threat

USUAL_PASSES = 30
FIRST_STEPS, STEPS = 20, 100
FIRST_QUERIES, QUERIES = 500, 5000
# Shares of its gap that an image must have closed, for the long searches and for the last.
HOPEFUL, NEAR = 0.3, 0.8
ENOUGH_SURVIVORS = 4
FIRST_SAMPLE = 32


class Cascade:
    """One group of images, at ascending budgets."""

    def __init__(
        self, subject: Subject, images: Tensor, labels: Tensor, threats: Sequence[Threat],
        in_8_bits: bool,
    ) -> None:  # fmt: skip
        self.subject, self.images, self.labels = subject, images, labels
        self.searches = [Search(subject, images, labels, t, in_8_bits) for t in threats]
        self.logits = self.searches[0].begin()
        self.narrowing = Narrowing(self.searches[0], self.logits)
        self.has_gradient = subject.has_gradient(images)

    def _ascending(self, work: Callable[[Search], None]) -> None:
        for smaller, search in pairwise([None, *self.searches]):
            assert search
            if smaller:
                search.inherit(smaller)
            if search.threat.eps and search.standing.any():
                work(search)

    def follow_gradient(self) -> None:
        self._ascending(lambda s: self.narrowing.run(s, s.left()) if self.has_gradient else None)

    def survey(self) -> dict[str, Any]:
        """At the largest budget that leaves enough to try. Its doubts hold for every budget."""
        searches = [search for search in self.searches if search.threat.eps]
        doubts: list[Doubt] = ["no gradient"] * (not self.has_gradient)
        doubts += ["random"] * self.subject.is_random
        if searches and not doubts:
            telling = (s for s in reversed(searches) if s.standing.sum() >= ENOUGH_SURVIVORS)
            with (search := next(telling, searches[0])).stage("survey"):
                doubts = doubts_about(search, self.narrowing)
        sample = self.images[:FIRST_SAMPLE], self.labels[:FIRST_SAMPLE]
        surrogates = detours.likeliest_surrogates(self.subject, *sample) if doubts else []
        return {"doubts": doubts, "surrogates": surrogates}

    def go_further(self, doubts: list[Doubt], surrogates: list[str]) -> None:
        """With doubts about the model, on every image; otherwise where its gradient failed."""
        is_trusted = self.has_gradient and not doubts
        self._ascending(partial(self._other_stages, is_trusted, surrogates))

    def _other_stages(self, is_trusted: bool, surrogates: list[str], search: Search) -> None:
        doubted = (self.narrowing.unfaithful | (not is_trusted)).nonzero()[:, 0]
        subject, left = self.subject, partial(search.left, doubted)
        before = self.narrowing.clean_margin

        def closer(share: float, earlier: Tensor) -> Tensor:
            """Those that have closed this share of their gap, or whose margin never moved."""
            gain = search.margin - before
            is_hopeful = gain >= -share * before
            if is_trusted:
                # A long search is worth its cost only where the short one gained something.
                is_hopeful &= gain > FURTHER * (earlier - before)
            return left()[(is_hopeful | (gain <= 0))[left()]]

        def follow(name: str, slopes: Callable[[], list[Slope]]) -> None:
            with search.stage(name, left()):
                for slope in slopes() if len(left()) else ():
                    Narrowing(search, self.logits, slope).run(search, left(), is_booked=False)

        if len(left()) and (ways := detours.straight_through(subject, self.images[left()])):
            follow("straight-through", lambda: ways)
        if self.has_gradient:
            follow("smoothed", lambda: [detours.smoothed(search)])
        if surrogates:
            follow("transfer", lambda: [detours.transferred(subject, surrogates, self.images)])
        if self.has_gradient:
            # Each step on a random model takes many passes.
            short, long = (2, 0) if subject.is_random else (RIVALS, RIVALS)
            earlier = search.margin.clone()
            with search.stage("restarts", left()):
                restart(search, self.logits, left(), FIRST_STEPS, short)
                restart(search, self.logits, closer(HOPEFUL, earlier), STEPS, long)
        earlier = search.margin.clone()
        with search.stage("square", left()):
            # Afresh as well as from the best point, since the best point can be a trap.
            try_squares(search, left(), FIRST_QUERIES)
            try_squares(search, left(), FIRST_QUERIES, from_best=True)
            if not (subject.is_random and self.has_gradient):
                try_squares(search, closer(HOPEFUL, earlier), QUERIES)
                try_squares(search, closer(NEAR, earlier), QUERIES, from_best=True)


@torch.inference_mode(False)
@torch.no_grad()
def cascade_survey(
    model: nn.Module, images: Tensor, labels: Tensor, threats: Sequence[Threat], in_8_bits: bool,
    seed: int = 0, norm: Norm = "linf",
) -> dict[str, Any]:  # fmt: skip
    """On the first images, or on all of them if those leave too few standing."""
    model, images, labels = checked(model, images, labels)
    subject = Subject(model, images[:FIRST_SAMPLE], USUAL_PASSES, seed)
    for count in (FIRST_SAMPLE, len(images)):
        group = Cascade(subject, *subject.own(images[:count], labels[:count]), threats, in_8_bits)
        group.follow_gradient()
        if count >= len(images) or group.searches[0].standing.sum() >= ENOUGH_SURVIVORS:
            break
    return group.survey()


@torch.inference_mode(False)
@torch.no_grad()
@free_cores.only()
def cascade_table(
    model: nn.Module, images: Tensor, labels: Tensor, threats: Sequence[Threat], in_8_bits: bool,
    seed: int = 0, norm: Norm = "linf", survey: dict[str, Any] | None = None,
) -> list[Outcome]:  # fmt: skip
    """Without a `survey`, it is made on the first images that leave any standing."""
    model, images, labels = checked(model, images, labels)
    if not len(images):
        return [Outcome(images.clone(), 0, 0) for _ in threats]
    subject, outcomes = Subject(model, images, USUAL_PASSES * len(threats), seed), []
    for group in subject.groups(images, labels):
        cascade = Cascade(subject, *group, threats, in_8_bits)
        cascade.follow_gradient()
        if cascade.searches[0].standing.any():
            survey = survey or cascade.survey()
            cascade.go_further(**survey)
        outcomes.append([search.outcome(images.device) for search in cascade.searches])
    return list(map(joined, zip(*outcomes, strict=True)))


@declare(lambda a: USUAL_PASSES, needs_gradient=False, table=cascade_table, survey=cascade_survey)
def cascade(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    *,
    norm: Norm = "linf",
    seed: int = 0,
) -> Tensor:
    """As strong as AutoAttack, in a few dozen passes an image where the gradient is sound.

    It tests whether it is. If not, it goes on to other gradients, transfer, restarts and Square.
    An image stops at its first break, so these examples measure a model and transfer poorly.
    """
    return cascade_table(model, images, labels, [Threat.of(eps, norm)], False, seed)[0].examples


@torch.inference_mode(False)
@torch.no_grad()
@free_cores.only()
def _alone(
    stage: Callable[[Search, Tensor], None], passes: float, model: nn.Module, images: Tensor,
    labels: Tensor, threat: Threat, seed: int,
) -> Tensor:  # fmt: skip
    model, images, labels = checked(model, images, labels)
    if not len(images) or not threat.eps:
        return images.clone()
    subject, crafted = Subject(model, images, passes, seed), []
    for group in subject.groups(images, labels):
        search = Search(subject, *group, threat, False)
        stage(search, search.begin())
        crafted.append(search.best.to(images.device))
    return torch.cat(crafted)


@declare(lambda a: a.steps * (1 + a.rivals), source="Croce and Hein, 2020")
def apgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    steps: int = STEPS,
    *,
    norm: Norm = "linf",
    rivals: Annotated[int, Field(ge=0)] = RIVALS,
    seed: int = 0,
) -> Tensor:
    """APGD's steps (Croce and Hein, 2020) on the margin: toward any class, then each rival."""
    at_least_one(steps=steps)

    def stage(search: Search, logits: Tensor) -> None:
        if not search.subject.has_gradient(search.ball.clean):
            raise NoGradientError(search.subject.model.info.name, "it is zero or absent")
        restart(search, logits, search.left(), steps, rivals)

    return _alone(stage, steps, model, images, labels, Threat.of(eps, norm), seed)


@declare(lambda a: 0, needs_gradient=False, source="Andriushchenko et al., 2020")
def square(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    queries: int = QUERIES,
    *,
    norm: Norm = "linf",
    seed: int = 0,
) -> Tensor:
    """Random search over squares (Andriushchenko et al., 2020). It needs only the logits."""
    at_least_one(queries=queries)

    def stage(search: Search, logits: Tensor) -> None:
        try_squares(search, search.left(), queries)

    return _alone(stage, FORWARD_COST * queries, model, images, labels, Threat.of(eps, norm), seed)
