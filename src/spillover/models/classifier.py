"""A network with its preprocessing inside: [0,1] NCHW floats in, logits out."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from spillover.errors import SpilloverError, first_line
from spillover.models.engine import Engine, Forward, Shape, Tuning, probe_images
from spillover.models.info import ModelInfo, Precision
from spillover.models.outputs import Readout
from spillover.models.preprocessing import Preprocessing
from spillover.models.rewrite import rewrite
from spillover.models.scoring import Scorer
from spillover.models.tuning import Tuner


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode for a while; each layer then gets its own mode back."""
    training = [module for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Classifier(nn.Module):
    """Calling it runs the network's own layers, in eval mode, so hooks on them work. Images
    may be on any device, and the logits come back to it.

    Attacks and `predict` run on a tuned private copy instead, unless the precision is fp32.
    `passes` counts the images whose gradient was taken, on either path.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing | None = None,
        info: ModelInfo | None = None,
        precision: Precision = "fp32",
        may_have_background: bool = False,
    ) -> None:
        super().__init__()
        self.training = False
        self.network = network
        self.preprocessing = (preprocessing or Preprocessing()).to(self.device).eval()
        self.info = info or ModelInfo(type(network).__name__)
        self.precision = precision
        self.passes = 0
        self.on_passes: Callable[[int], None] | None = None
        self._may_have_background = may_have_background
        self._readout: Readout | None = None
        self.forget_copies()

    def forget_copies(self) -> None:
        self._checksum: object = None
        self._copies: dict[torch.dtype, nn.Module] = {}
        self._tuner = Tuner()
        self._scorer = Scorer()

    def __getstate__(self) -> dict[str, Any]:
        # Packed weights can be neither copied nor pickled; they are rebuilt on demand.
        return {**self.__dict__, "_copies": {}, "_tuner": Tuner(), "_checksum": None}

    def _tensors(self) -> Iterator[Tensor]:
        return chain(self.network.parameters(), self.network.buffers())

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self._tensors()), torch.device("cpu"))

    @property
    def size(self) -> int | None:
        return self.preprocessing.size

    def _own_dtype(self, images: Tensor) -> Tensor:
        floats = (t.dtype for t in self._tensors() if t.is_floating_point())
        return images.to(next(floats, images.dtype))

    def readout(self, shape: Shape) -> Readout:
        """Found once, by running the network: its outputs' form, and whether it wants grey."""
        if self._readout is not None:
            return self._readout
        probe, stated = probe_images(shape, 2, self.device), self.preprocessing.grey
        failures = []
        for grey in (stated, True):
            self.preprocessing.grey = grey
            try:
                with torch.no_grad(), evaluating(self.network):
                    self._readout = Readout.of(
                        self.network,
                        self._own_dtype(self.preprocessing(probe)),
                        self._may_have_background,
                    )
                    return self._readout
            except (RuntimeError, AssertionError) as error:
                failures.append(error)
        self.preprocessing.grey = stated
        raise SpilloverError(
            f"{self.info.name} cannot run on images of shape {tuple(shape)}: "
            f"{first_line(failures[0])}"
        ) from failures[0]

    def _plain(self, images: Tensor) -> Tensor:
        readout = self.readout(images.shape[1:])
        with evaluating(self.network):
            return readout.logits(self.network, self._own_dtype(self.preprocessing(images)))

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            # On the input, so that a loss on hidden features is counted too.
            images = images.view_as(images)
            images.register_hook(lambda gradient: self.count_passes(len(gradient)))
        return self._plain(images.to(self.device)).to(images.device)

    def count_passes(self, count: int) -> None:
        self.passes += count
        if self.on_passes:
            self.on_passes(count)

    def forward_for(self, tuning: Tuning) -> Forward:
        if not tuning.rewritten:
            return self._plain
        dtype = torch.bfloat16 if tuning.dtype == "bf16" else torch.float32
        if dtype not in self._copies:
            self._copies[dtype] = rewrite(self.network, dtype, self.device)
        network: Callable[[Tensor], Any] = self._copies[dtype]
        if tuning.compiled:
            network = torch.compile(network, dynamic=False)

        def tuned(images: Tensor) -> Tensor:
            ready = self.preprocessing(images).to(dtype, memory_format=torch.channels_last)
            return self.readout(images.shape[1:]).logits(network, ready)

        return tuned

    def engine(self, shape: Shape, passes: float) -> Engine:
        """The quickest trusted way to run a job of this many gradient passes."""
        self.readout(shape)
        if self.precision != "fp32":
            # Copies must not outlive an edit to the weights, even one that bypasses autograd.
            sums = [tensor.detach().sum().float() for tensor in self._tensors()]
            checksum = (self.device, torch.stack(sums).tolist() if sums else None)
            if self._checksum not in (None, checksum):
                self.forget_copies()
            self._checksum = checksum
        return self._tuner.engine(self, tuple(shape), passes)

    def tuning_for(self, shape: Shape, passes: float) -> Tuning:
        """For this job alone, whatever ran before it."""
        self.readout(shape)
        return self._tuner.choose(self, tuple(shape), passes).tuning

    def pin(self, shape: Shape, tuning: Tuning) -> None:
        """Use a run's recorded tuning from now on."""
        self._tuner.pin(self, tuple(shape), tuning)

    def predict(self, images: Tensor, exact: bool = False) -> Tensor:
        """The class that fp32 predicts for each image, or -1 where its logits are not finite.

        Images are uint8, or floats in [0,1]. `exact` skips the bf16 first look.
        """
        with torch.no_grad():
            return self._scorer.predict(self, images, exact).to(images.device)

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.network.state_dict().values():
            if isinstance(tensor, Tensor):
                tensor = tensor.int_repr() if tensor.is_quantized else tensor
                digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:20]


class _MeanLogits(nn.Module):
    def __init__(self, members: Sequence[Classifier]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self.members]).mean(0)


class Ensemble(Classifier):
    """Several models as one surrogate: the mean of their logits."""

    def __init__(self, members: Sequence[Classifier]) -> None:
        first = members[0].info
        shared: dict[str, Any] = {
            fact: getattr(first, fact)
            for fact in ("family", "kind", "training")
            if all(getattr(member.info, fact) == getattr(first, fact) for member in members)
        }
        info = ModelInfo("+".join(member.info.name for member in members), classes=first.classes)
        super().__init__(_MeanLogits(members), None, replace(info, **shared), members[0].precision)
        self.members = tuple(members)

    def forget_copies(self) -> None:
        super().forget_copies()
        for member in getattr(self, "members", ()):
            member.forget_copies()

    def forward_for(self, tuning: Tuning) -> Forward:
        forwards = [member.forward_for(tuning) for member in self.members]
        return lambda images: torch.stack([forward(images) for forward in forwards]).mean(0)
