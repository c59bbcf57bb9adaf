"""Names of models that bring their own weights, preprocessing and classes."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from spillover.models.from_timm import is_timm_source, open_timm
from spillover.models.from_transformers import TRANSFORMERS, open_transformers
from spillover.models.info import ModelInfo
from spillover.models.preprocessing import Preprocessing


def is_published(reference: str) -> bool:
    return reference.startswith(TRANSFORMERS) or is_timm_source(reference)


def open_published(
    reference: str, folder: Path, size: int | None, classes: Sequence[str], prompt: str | None
) -> tuple[nn.Module, Preprocessing, ModelInfo]:
    """A path in the name is relative to `folder`."""
    if reference.startswith(TRANSFORMERS):
        return open_transformers(reference, folder, classes, prompt)
    return open_timm(reference, folder, size)
