"""What every attack checks before it starts."""

from typing import Any

import torch
from torch import Tensor, nn

from spillover.errors import SpilloverError
from spillover.models.classifier import Classifier

Budget = float | str
MOST_OF_A_COUNT = 100_000


def checked(model: nn.Module, images: Tensor, labels: Any) -> tuple[Classifier, Tensor, Tensor]:
    if not isinstance(model, nn.Module):
        raise SpilloverError("An attack takes an nn.Module. For a name, call load_model first.")
    if not isinstance(images, Tensor) or images.ndim != 4:
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise SpilloverError(f"Images are a tensor of shape (N, C, H, W), not {found}.")
    if not images.is_floating_point():
        raise SpilloverError(f"Images are floats in [0,1], not {images.dtype}: divide by 255.")
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        raise SpilloverError(f"Labels are class numbers, not {str(labels)[:60]}.") from None
    if labels.shape != images.shape[:1] or (labels.is_floating_point() and len(labels)):
        raise SpilloverError(
            f"Labels are one class number for each of the {len(images)} images, not "
            f"{labels.dtype} of shape {tuple(labels.shape)}."
        )
    images = images.detach().to(torch.promote_types(images.dtype, torch.float32))
    if len(images):
        _check_range(*map(float, images.aminmax()))
        outputs = classifier.readout(images.shape[1:]).outputs
        low, high = map(int, labels.aminmax())
        if low < 0 or high >= outputs:
            raise SpilloverError(
                f"Labels run from {low} to {high}, but the model's are 0 to {outputs - 1}."
            )
    return classifier, images, labels.long().to(images.device)


def _check_range(low: float, high: float) -> None:
    if low >= -1e-6 and high <= 1 + 1e-6:
        return
    if low >= 0 and high > 8:
        advice = "They look like 0-255 values: divide by 255."
    else:
        advice = "If they are normalised, undo that: normalisation belongs inside the model."
    raise SpilloverError(f"Images must lie in [0,1]; these span {low:.3g} to {high:.3g}. {advice}")


def at_least_one(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or not 1 <= count <= MOST_OF_A_COUNT:
            raise SpilloverError(
                f"{name} must be a whole number from 1 to {MOST_OF_A_COUNT:,}, not {count!r}."
            )
