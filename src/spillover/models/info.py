"""What is known about a model beside its weights."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Precision = Literal["auto", "fp32", "bf16"]
Training = Literal["ST", "AT"]
Kind = Literal["cnn", "vit"]


@dataclass(frozen=True)
class ModelInfo:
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
    record: dict[str, Any] = field(default_factory=dict, repr=False)
    """How it was trained, where Spillover trained it."""


_FAMILIES = {
    "densenet": "DenseNet", "resnetrs": "ResNetRS", "resnet": "ResNet", "mobilenet": "MobileNet",
    "efficientnetv2": "EfficientNetV2", "efficientnet": "EfficientNet", "vit": "ViT",
    "nasnet": "NASNet", "deit": "DeiT", "swin": "Swin", "convnext": "ConvNeXt",
}  # fmt: skip


def family_of(arch: str) -> str:
    name = re.sub(r"^(tf|wide|legacy)_", "", arch.lower())
    known = (family for prefix, family in _FAMILIES.items() if name.startswith(prefix))
    return next(known, re.split(r"[^a-z]", name)[0] or arch)
