"""Networks that another runtime computes, as torch modules: ONNX and Keras."""

import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spillover.errors import SpilloverError, first_line, import_extra
from spillover.models.info import Kind

KERAS_SETTINGS = ("torch", "channels_last", "float32")


def _is_channels_last(shape: Any) -> bool:
    return shape[1] not in (1, 3) and shape[3] in (1, 3)


class OnnxNetwork(nn.Module):
    """Forward only. A file with a fixed batch size, or with NHWC input, is fed as it expects."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        runtime = import_extra("onnxruntime", "onnx")
        try:
            self.session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        except Exception as error:
            raise SpilloverError(f"{path} is not a whole ONNX model: {first_line(error)}") from None
        (self.input, *others) = self.session.get_inputs()
        if others or len(self.input.shape) != 4 or self.input.type != "tensor(float)":
            raise SpilloverError(f"{path} must take one input: a batch of float32 images.")
        self.channels_last = _is_channels_last(self.input.shape)
        # Large models keep their weights in a file beside the graph, which names it.
        graph = path.read_bytes()
        beside = [p for p in sorted(path.parent.iterdir()) if p.is_file() and p != path]
        digest = hashlib.sha256(graph)
        for part in beside:
            if b"location\x12" in graph and part.name.encode() in graph:
                digest.update(part.read_bytes())
        self.register_buffer("digest", torch.tensor(list(digest.digest()), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor:
        array = images.detach().cpu().numpy()
        array = array.transpose(0, 2, 3, 1) if self.channels_last else array
        size = self.input.shape[0] if isinstance(self.input.shape[0], int) else len(array)
        filled = np.resize(array, (-(-len(array) // size) * size, *array.shape[1:]))
        try:
            outputs = [
                self.session.run(None, {self.input.name: filled[start : start + size]})[0]
                for start in range(0, len(filled), size)
            ]
        except Exception as error:
            raise RuntimeError(" ".join(str(error).split())) from None
        return torch.from_numpy(np.concatenate(outputs)[: len(array)]).to(images.device)


def import_keras() -> Any:
    """Keras takes its backend from the environment, once, as it is imported."""
    chosen, os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND"), "torch"
    try:
        keras = import_extra("keras", "keras")
    finally:
        del os.environ["KERAS_BACKEND"]
        os.environ.update({} if chosen is None else {"KERAS_BACKEND": chosen})
    found = keras.backend.backend(), keras.backend.image_data_format(), keras.backend.floatx()
    if found != KERAS_SETTINGS:
        raise SpilloverError(
            f"Keras is set to {', '.join(found)}, and must be set to {', '.join(KERAS_SETTINGS)}. "
            "Set KERAS_BACKEND=torch before anything imports keras; ~/.keras/keras.json holds "
            "the other two."
        )
    return keras


class KerasNetwork(nn.Module):
    """Holds the weights itself, in the model's order. Keras would list them by names that count
    the layers made so far, which would give one file many digests.
    """

    def __init__(self, model: Any, source: object) -> None:
        super().__init__()
        keras = import_keras()
        # A subclassed model declares no input.
        shape = getattr(model, "input_shape", (None, None, None, 3))
        types = [tensor.dtype for tensor in getattr(model, "inputs", ())]
        is_batch = isinstance(shape, tuple) and len(shape) in (3, 4)
        if not is_batch or not all("float" in each for each in types):
            raise SpilloverError(f"{source} must take one input: a batch of float images.")
        self.name, self.shape = model.name, shape[1:]
        self.channels_first = len(shape) == 4 and not _is_channels_last(shape)
        height, width = shape[2:4] if self.channels_first else shape[1:3]
        if height != width:
            raise SpilloverError(f"{source} takes {height}x{width} images, and not square ones.")
        self.size: int | None = height
        self.weights = nn.ParameterList(variable.value for variable in model.weights)
        layers = [type(layer).__name__ for layer in model._flatten_layers()]
        self.kind: Kind | None = "cnn" if sum("Conv2D" in name for name in layers) > 1 else None
        self.kind = "vit" if any("Attention" in name for name in layers) else self.kind

        # A function, so that a copy of this module shares the graph and brings its own weights.
        def run(weights: Iterable[Tensor], images: Tensor) -> Any:
            pairs = zip(model.weights, weights, strict=True)
            with keras.device(str(images.device)), keras.StatelessScope(pairs):
                return model(images, training=False)

        self._run = run

    def forward(self, images: Tensor) -> Any:
        images = images if self.channels_first else images.permute(0, 2, 3, 1)
        images = images.squeeze(3) if len(self.shape) == 2 else images
        sides = zip(self.shape, images.shape[1:], strict=False)
        if images.ndim - 1 != len(self.shape) or any(a not in (None, b) for a, b in sides):
            raise ValueError(f"its Keras input has the shape {self.shape}")
        return self._run(self.weights, images)


def adapted(network: Any) -> Any:
    """A Keras model passes for an nn.Module, but takes other images. The rest are unchanged."""
    is_keras = "keras" in sys.modules and isinstance(network, sys.modules["keras"].Model)
    return KerasNetwork(network, network.name) if is_keras else network
