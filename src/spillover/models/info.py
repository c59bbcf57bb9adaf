"""What is known about a model beside its weights."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Training = Literal["ST", "AT"]
Kind = Literal["cnn", "vit"]
# Why a model's gradient is not trusted: it has none, the model is random, the gradient does not
# predict the loss, one of three other searches gets further, or a huge budget leaves survivors.
Doubt = Literal[
    "no gradient", "random", "unfaithful", "queries", "smoothed", "straight-through", "unbounded"
]
SAME_ANSWER = 1e-4


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """A loader fills the first part, and a study measures the second (no torch)."""

    name: str
    arch: str | None = None
    family: str | None = None
    kind: Kind | None = None
    training: Training | None = None
    classes: tuple[str, ...] | None = None
    code: str = ""
    """Identifies what decides the outputs and is not in the weights, such as a user's source."""
    seen: NDArray[np.uint64] | None = field(default=None, repr=False)
    """Digests of the images that it was trained or validated on."""
    trained: dict[str, Any] = field(default_factory=dict, repr=False)
    """How it was trained, where Spillover trained it."""
    card: dict[str, Any] = field(default_factory=dict, repr=False)
    """What its card states, if it has one."""
    source: str | None = None
    """The whole name of public weights."""
    resize: str = "crop"
    """How its own pipeline brings a photograph to its size."""
    notes: list[str] = field(default_factory=list)
    """What its loader chose, for the reader of a report."""

    key: str = ""
    """Covers everything that decides its outputs."""
    parameters: int | None = None
    size: int | None = None
    outputs: int = 0
    grey: bool = False
    weights: list[str] = field(default_factory=list)
    """A digest for each member: one, unless it is an ensemble."""
    member_archs: list[str] = field(default_factory=list)
    defences: list[dict[str, Any]] = field(default_factory=list)
    answers: list[float] = field(default_factory=list, repr=False)
    """Some of its logits on the probe images."""
    votes: int = 1
    """The draws behind each prediction: more than one only for a random model."""
    batch_dependent: bool = False
    tunings: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def stored(self) -> dict[str, Any]:
        left_out = {"classes", "code", "seen", "card", "key", "resize", "notes"}
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in left_out}

    def is_same_function(self, other: "ModelInfo") -> bool:
        if self.name == other.name:
            return True
        if not self.weights or (self.weights, self.defences) != (other.weights, other.defences):
            return False
        # The same weights can sit inside other code. Sets of format 1 recorded no answers.
        return not (self.answers and other.answers) or np.allclose(
            self.answers, other.answers, 0, SAME_ANSWER * np.abs(self.answers).max()
        )

    def shares_weights(self, other: "ModelInfo") -> bool:
        return self.name == other.name or bool(set(self.weights) & set(other.weights))

    def shares_arch(self, other: "ModelInfo") -> bool:
        return bool({self.arch, *self.member_archs} & {other.arch, *other.member_archs} - {None})


_FAMILIES = {
    "densenet": "DenseNet", "resnetrs": "ResNetRS", "resnet": "ResNet", "mobilenet": "MobileNet",
    "efficientnetv2": "EfficientNetV2", "efficientnet": "EfficientNet", "vit": "ViT",
    "nasnet": "NASNet", "deit": "DeiT", "swin": "Swin", "convnext": "ConvNeXt",
}  # fmt: skip


def family_of(arch: str) -> str:
    name = re.sub(r"^(tf|wide|legacy)_", "", arch.lower())
    known = (family for prefix, family in _FAMILIES.items() if name.startswith(prefix))
    return next(known, re.split(r"[^a-z]", name)[0] or arch)
