"""fp32's predictions at nearly bf16's speed: only the close calls are scored twice."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from spillover.models.devices import upload
from spillover.models.engine import Engine

if TYPE_CHECKING:
    from spillover.models.classifier import Classifier

CALIBRATION_IMAGES = 16
RIVALS = 5
SAFETY = 2.0
FORWARD_COST = 0.2


class Scorer:
    """A call is close when its margin is within twice the largest error seen on this model."""

    def __init__(self) -> None:
        self._largest_error = 0.0
        self._calibrated = 0
        self._faithful: bool | None = None

    def _is_faithful(self, model: "Classifier", full: Engine, images: Tensor) -> bool:
        """The fp32 copy has the last word, so it is held to the network itself once."""
        if self._faithful is None:
            with _without_tf32(images.device):
                expected = model(as_floats(images[:2]))
            self._faithful = torch.allclose(_logits(full, images[:2]), expected, 1e-3, 1e-3)
        return self._faithful

    def predict(self, model: "Classifier", images: Tensor, exact: bool) -> Tensor:
        if not len(images):
            return torch.zeros(0, dtype=torch.long)
        fast = model.engine(images.shape[1:], FORWARD_COST * len(images))
        tuning = replace(fast.tuning, dtype="fp32", compiled=False)
        full = Engine(fast.name, model.forward_for(tuning), tuning)
        images = upload(images, model.device)
        if tuning.rewritten and not self._is_faithful(model, full, images):
            tuning = replace(tuning, rewritten=False)
            fast = full = Engine(fast.name, model.forward_for(tuning), tuning)
        if exact or fast.tuning.dtype == "fp32":
            return _top(_logits(full, images))

        logits = _logits(fast, images)
        settled = torch.zeros(len(images), dtype=torch.bool, device=model.device)
        best, rivals = logits.topk(min(RIVALS, logits.shape[1]))
        margin = best[:, 0] - best[:, 1]
        while True:
            # Written so that a NaN margin is close too.
            close = ~(margin > SAFETY * self._largest_error)
            close[: max(1, CALIBRATION_IMAGES - self._calibrated)] = True
            rows = (close & ~settled).nonzero()[:, 0]
            if not len(rows):
                return _top(logits)
            logits[rows], settled[rows] = _logits(full, images[rows]), True
            shift = (logits[rows].gather(1, rivals[rows]) - best[rows]).nan_to_num(0, 0, 0)
            error = float((shift - shift[:, :1]).abs().max())
            self._largest_error = max(self._largest_error, error)
            self._calibrated += len(rows)


def as_floats(images: Tensor) -> Tensor:
    return images.contiguous() / 255 if images.dtype == torch.uint8 else images.contiguous()


def to_tensor(pixels: NDArray[Any]) -> Tensor:
    """N x H x W x 3 pixels as NCHW, in the same type."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def _logits(engine: Engine, images: Tensor) -> Tensor:
    with _without_tf32(images.device):
        chunks = engine.in_chunks(len(images), lambda rows: engine.logits(as_floats(images[rows])))
        return torch.cat([logits for _, logits in chunks])


def _without_tf32(device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def _top(logits: Tensor) -> Tensor:
    best, classes = logits.max(1)
    return classes.where(best.isfinite(), -1)
