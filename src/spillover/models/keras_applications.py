"""Weights for a network of `keras.applications`, which is the form of the paper's released CNNs."""

import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spillover.data.listing import natural_key
from spillover.errors import SpilloverError, nearest
from spillover.models import keras_resnet_rs, zoo
from spillover.models.adapters import KerasNetwork
from spillover.models.architectures import find_architecture
from spillover.models.feeding import IMAGENET
from spillover.models.hub import explained
from spillover.models.info import ModelInfo, family_of
from spillover.models.keras_files import loading, read_hdf5, settled
from spillover.models.preprocessing import Preprocessing
from spillover.models.processors import measure

KERAS = "keras:"
PAPER_SIZE = 224
HEAD = re.compile(r"(predictions|conv_preds|logits|head_dense)/[^/]+$", re.IGNORECASE)


def open_application(
    arch: str, path: Path, size: int | None
) -> tuple[KerasNetwork, Preprocessing, ModelInfo]:
    name = arch.removeprefix(KERAS)
    with loading(path) as keras:
        build = _builder(keras, name)
        if path.suffix == ".keras":
            raise SpilloverError(f"{path} holds its own architecture. Take `arch` out of the card.")
        with read_hdf5(path) as file:
            is_wrapped, outputs, count = _layout(file.get("model_weights", file))
        size = size or (PAPER_SIZE if is_wrapped and name in zoo.PAPER else None)
        shape = size and (size, size, 3)
        model = build(weights=None, input_shape=shape, classes=outputs, classifier_activation=None)
        with explained(f"fit {path} to {name}"):
            # Keras 3 would pass over the weights of layers that the network lacks.
            if count != len(model.weights):
                raise ValueError(f"it holds {count} tensors, and not {len(model.weights)}")
            (keras.Sequential([model]) if is_wrapped else model).load_weights(path)
        _square_a_stored_std(keras, model)
        network = settled(model, path)

    def processor(image: Any) -> torch.Tensor:
        pixels = np.array(image.resize((PAPER_SIZE, PAPER_SIZE)), np.float32)
        ready = sys.modules[build.__module__].preprocess_input(pixels)
        return torch.from_numpy(ready.copy()).permute(2, 0, 1)

    preprocessing = measure(processor, arch).preprocessing
    preprocessing.size = network.size or PAPER_SIZE
    # By timm's name, so that the twin of a released model is recognised.
    twin = find_architecture(name).name if name in zoo.PAPER else name.lower()
    info = ModelInfo(path.stem, twin, family_of(twin), network.kind, code=f"{KERAS}{name}")
    return network, preprocessing, info


def _builder(keras: Any, name: str) -> Callable[..., Any]:
    known: dict[str, Callable[..., Any]] = dict(
        inspect.getmembers(keras.applications, inspect.isfunction)
    )
    known |= keras_resnet_rs.BUILDERS
    if name not in known:
        hint = " The paper's ViTs cannot be read." if name in zoo.PAPER else nearest(name, known)
        raise SpilloverError(f"'{name}' is not a network of keras.applications.{hint}")
    return known[name]


def _layout(group: Any) -> tuple[bool, int, int]:
    """Whether an outer model wraps the network, as in the paper's files; outputs; tensors."""
    names: list[str] = []
    group.visit(names.append)
    shapes = {name: group[name].shape for name in names if hasattr(group[name], "shape")}
    if "layers" in group:
        # Keras 3 names a layer by its class and its rank, and numbers its weights.
        shapes = {name: shape for name, shape in shapes.items() if name.startswith("layers/")}
        layers = {name.split("/")[1] for name in shapes}
        dense = [name for name in shapes if name.split("/")[-3].startswith("dense")]
        last = dense or [name for name in shapes if name.split("/")[-3].startswith("conv2d")]
        heads = sorted(last, key=natural_key)[-1:]
    else:
        layers = {name.split("/")[0] for name in shapes}
        heads = list(filter(HEAD.search, shapes))
    if not heads:
        raise ValueError("it has no classifier of keras.applications (include_top=True)")
    return len(layers) == 1, shapes[heads[0]][-1], len(shapes)


def _square_a_stored_std(keras: Any, model: Any) -> None:
    """EfficientNet's ImageNet weights hold a std where a variance belongs. Keras makes up for it
    with a layer that has no weights, and that it adds only when it downloads them itself.
    """
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            mean, variance, count = layer.get_weights()
            if np.allclose(variance, IMAGENET[1]):
                layer.set_weights([mean, variance**2, count])
