"""A network with its defences and preprocessing inside: [0,1] NCHW floats in, logits out."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from spillover.engine.devices import Precision, own_randomness, upload
from spillover.engine.passes import Engine, Forward, Shape, Tuning, has_gradient, probe_images
from spillover.engine.predicting import FORWARD_COST, top_class, vote
from spillover.engine.runner import Cast, Runner, StandIn
from spillover.errors import SpilloverError, first_line
from spillover.models.defences import Defence
from spillover.models.info import ModelInfo
from spillover.models.nature import Nature, examine
from spillover.models.outputs import Network, Readout
from spillover.models.preprocessing import Preprocessing

VOTES = 15


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode for a while, by the layers' own `train`; each then gets its own mode back."""
    # Frozen TorchScript has no modes, and an exported program refuses to change its own.
    modes = [(layer, getattr(layer, "training", False)) for layer in network.modules()]
    if switches := any(mode for _, mode in modes):
        with suppress(NotImplementedError):
            network.eval()
    try:
        yield
    finally:
        for layer, mode in modes if switches else ():
            if getattr(layer, "training", mode) != mode:
                layer.train(mode)


def _differentiable[Module: nn.Module](module: Module) -> Module:
    """Weights made under inference_mode cannot enter a backward pass, but their copies can."""
    if not any(tensor.is_inference() for tensor in chain(module.parameters(), module.buffers())):
        return module
    with torch.inference_mode(False):
        return copy.deepcopy(module)


class Classifier(nn.Module):
    """Calling it runs the network's own layers, in eval mode, so hooks on them work. Images
    may be on any device, and the logits come back to it.

    Attacks and `predict` run on a tuned private copy instead, unless the precision is fp32 or a
    layer has a hook. `passes` counts the images whose gradient was taken, on either path, and
    `queries` those that an attack or a caller only ran forward.
    """

    # These change with use, and decide no output.
    UNWATCHED = ("training", "passes", "queries", "on_passes", "_runner")

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing | None = None,
        info: ModelInfo | None = None,
        precision: Precision = "fp32",
        may_have_background: bool = False,
        defences: Sequence[Defence] = (),
    ) -> None:
        super().__init__()
        self.training = False
        self.network = _differentiable(network)
        self.preprocessing = (
            _differentiable(preprocessing or Preprocessing()).to(self.device).eval()
        )
        self._defences = nn.ModuleList(defences).eval()
        self.info = info or ModelInfo(type(network).__name__)
        self.precision = precision
        self.passes = self.queries = 0
        self.on_passes: Callable[[int], None] | None = None
        self._counting = True
        self._may_have_background = may_have_background
        self._probed: tuple[Readout, Nature] | None = None
        self._runner: Runner | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Packed weights can be neither copied nor pickled; they are rebuilt on demand.
        return {**self.__dict__, "_runner": None}

    def forget_copies(self) -> None:
        self._runner = None

    @property
    def runner(self) -> Runner:
        self._runner = self._runner or Runner(self, self.info.name)
        return self._runner

    @property
    def members(self) -> tuple["Classifier", ...]:
        return (self,)

    @property
    def defences(self) -> list[Defence]:
        return [defence for defence in self._defences if isinstance(defence, Defence)]

    def _tensors(self) -> Iterator[Tensor]:
        return chain(self.network.parameters(), self.network.buffers())

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self._tensors()), torch.device("cpu"))

    @property
    def size(self) -> int | None:
        return self.preprocessing.size

    @property
    def grey(self) -> bool:
        return self.preprocessing.grey

    def _own_dtype(self, fallback: torch.dtype) -> torch.dtype:
        return next((t.dtype for t in self._tensors() if t.is_floating_point()), fallback)

    def _ready(self, images: Tensor, dtype: torch.dtype, **layout: Any) -> Tensor:
        for defence in self._defences:
            images = defence(images)
        # A network may work in place, so it never gets the caller's own tensor.
        is_callers = not self.preprocessing.normalises
        ready: Tensor = self.preprocessing(images).to(dtype, copy=is_callers, **layout)
        return ready

    @torch.inference_mode(False)
    def _probe(self, shape: Shape) -> tuple[Readout, Nature]:
        if self._probed is None:
            probe, dtype = probe_images(shape, 2, self.device), self._own_dtype(torch.float32)
            with evaluating(self.network), own_randomness(self.device, 0):
                readout = self._find_readout(probe, dtype)

                def forward(images: Tensor) -> Tensor:
                    return readout.logits(self.network, self._ready(images, dtype))

                nature = examine(self.info.name, forward, probe, torch.finfo(dtype).eps)
            self._probed = readout, nature
        return self._probed

    def _find_readout(self, probe: Tensor, dtype: torch.dtype) -> Readout:
        """A network that cannot give one row for each colour image may want grey ones."""
        stated, failures = self.preprocessing.grey, []
        classes = len(self.info.classes or ()) or None
        for self.preprocessing.grey in (stated, True):
            try:
                ready = self._ready(probe, dtype)
                return Readout.of(self.network, ready, self._may_have_background, classes)
            except SpilloverError:
                self.preprocessing.grey = stated
                raise
            except (RuntimeError, AssertionError, ValueError) as error:
                failures.append(error)
        self.preprocessing.grey = stated
        raise SpilloverError(
            f"{self.info.name} cannot run on images of shape {tuple(probe.shape[1:])}: "
            f"{first_line(failures[0])}"
        ) from failures[0]

    def readout(self, shape: Shape) -> Readout:
        return self._probe(shape)[0]

    def nature(self, shape: Shape) -> Nature:
        return self._probe(shape)[1]

    def has_gradient(self, shape: Shape) -> bool:
        with own_randomness(self.device, 0):
            return has_gradient(self.plain, probe_images(shape, 2, self.device))

    def votes(self, shape: Shape) -> int:
        """The draws behind one prediction."""
        stated = [d.votes for m in {self, *self.members} for d in m.defences if d.votes]
        return max(stated, default=VOTES) if self.nature(shape).random else 1

    def _logits(
        self, network: Network, images: Tensor, dtype: torch.dtype, **layout: Any
    ) -> Tensor:
        readout, nature = self._probe(images.shape[1:])
        ready = self._ready(images, dtype, **layout)
        if nature.batch_dependent:
            return torch.cat([readout.logits(network, image.clone()) for image in ready.split(1)])
        if nature.fails_alone and len(ready) == 1:
            return readout.logits(network, torch.cat([ready, ready]))[:1]
        return readout.logits(network, ready)

    def forward(self, images: Tensor) -> Tensor:
        if self._counting:
            self.count_queries(len(images))
        if self._counting and images.requires_grad and torch.is_grad_enabled():
            # On the input, so that a loss on hidden features is counted too.
            images = images.view_as(images)
            images.register_hook(self._count_as_passes)
        with evaluating(self.network):
            # An ensemble's members cast for themselves, after their preprocessing.
            dtype = self._own_dtype(images.dtype) if self in self.members else images.dtype
            return self._logits(self.network, images.to(self.device), dtype).to(images.device)

    def _count_as_passes(self, gradient: Tensor) -> None:
        self.count_passes(len(gradient))
        self.queries = max(0, self.queries - len(gradient) * len(self.members))

    def count_passes(self, count: int) -> None:
        self.passes += count * len(self.members)
        if self.on_passes:
            self.on_passes(count * len(self.members))

    def count_queries(self, count: int) -> None:
        self.queries += count * len(self.members)

    def plain(self, images: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        """A call that is not counted."""
        counting, self._counting = self._counting, False
        try:
            logits: Tensor = functional_call(self, weights, images) if weights else self(images)
        finally:
            self._counting = counting
        return logits

    def on_weights(self, cast: Cast) -> Forward:
        """The same layers and their hooks, with stand-ins for the weights during each call."""
        stand_ins = {old: new for each in self.members for old, new in cast(each.network).items()}
        named = chain(self.named_parameters(), self.named_buffers())
        weights = {name: stand_ins[tensor] for name, tensor in named if tensor in stand_ins}
        return partial(self.plain, weights=weights)

    def through(self, stand_in: StandIn, dtype: torch.dtype) -> Forward:
        """The same function, with a stand-in for the network."""
        network = stand_in(self.network)
        return lambda x: self._logits(network, x, dtype, memory_format=torch.channels_last)

    def engine(self, shape: Shape, passes: float) -> Engine:
        """The quickest trusted way to run a job of this many gradient passes."""
        self._probe(shape)
        return self.runner.engine(tuple(shape), passes)

    def intact_in_bf16(self, shape: Shape, passes: float) -> Engine | None:
        self._probe(shape)
        return self.runner.intact_in_bf16(tuple(shape), passes)

    def tuning_for(self, shape: Shape, passes: float) -> Tuning:
        """For this job alone, whatever ran before it."""
        self._probe(shape)
        return self.runner.choose(tuple(shape), passes).tuning

    def pin(self, shape: Shape, tuning: Tuning) -> None:
        """Use a run's recorded tuning from now on."""
        self.runner.pin(tuple(shape), tuning)

    @torch.inference_mode(False)
    @torch.no_grad()
    def predict(self, images: Tensor, exact: bool = False, seed: int = 0) -> Tensor:
        """The class that fp32 predicts for each image, or -1 where its logits are not finite.

        Images are uint8, or floats in [0,1]. `exact` skips the bf16 first look. A random model
        predicts the class that most of its seeded draws give.
        """
        if not len(images):
            return torch.zeros(0, dtype=torch.long, device=images.device)
        shape, here = tuple(images.shape[1:]), upload(images, self.device)
        fast = self.engine(shape, FORWARD_COST * len(images) * self.votes(shape))
        full = self.runner.exact(fast, shape)
        if self.nature(shape).random:
            found = vote(full, here, self.readout(shape).outputs, self.votes(shape), seed)
        elif exact or fast.tuning.dtype == "fp32" or not full.tuning.rewritten:
            found = top_class(full.logits(here))
        else:
            found = self.runner.scorer.predict(fast, full, here)
        return found.to(images.device)


class _MeanLogits(nn.Module):
    def __init__(self, members: Sequence[Classifier]) -> None:
        super().__init__()
        self.training = False
        self.members = nn.ModuleList(members)
        self.members.training = False

    def forward(self, images: Tensor) -> Tensor:
        members: Any = self.members
        return torch.stack([member.plain(images) for member in members]).mean(0)


class Ensemble(Classifier):
    """Several models as one: the mean of their logits. Each member's pass counts."""

    def __init__(self, members: Sequence[Classifier], defences: Sequence[Defence] = ()) -> None:
        first = members[0].info
        shared: dict[str, Any] = {
            fact: getattr(first, fact)
            for fact in ("family", "kind", "training", "resize")
            if all(getattr(member.info, fact) == getattr(first, fact) for member in members)
        }
        info = ModelInfo("+".join(member.info.name for member in members), classes=first.classes)
        info = replace(info, **shared)
        super().__init__(_MeanLogits(members), None, info, members[0].precision, False, defences)
        self._members = tuple(members)

    @property
    def members(self) -> tuple[Classifier, ...]:
        return self._members

    @property
    def grey(self) -> bool:
        return all(member.grey for member in self.members)

    def through(self, stand_in: StandIn, dtype: torch.dtype) -> Forward:
        forwards = [member.through(stand_in, dtype) for member in self.members]

        def mean(images: Tensor) -> Tensor:
            return torch.stack([forward(images) for forward in forwards]).mean(0)

        return lambda images: self._logits(mean, images, images.dtype)
