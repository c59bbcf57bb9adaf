"""A whole Keras model from a .keras or .h5 file, without running any code that it names."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from spillover.errors import SpilloverError, import_extra, some
from spillover.files import key_of
from spillover.models.adapters import KerasNetwork, import_keras
from spillover.models.hub import explained
from spillover.models.info import ModelInfo

KERAS_FILES = (".keras", ".h5", ".hdf5")
HOLDS_CODE = {
    "Lambda": "a Lambda layer",
    "__lambda__": "a Python lambda",
    "TorchModuleWrapper": "a pickled torch module",
    "TFSMLayer": "a TensorFlow program",
}


@contextmanager
def loading(path: Path) -> Iterator[Any]:
    """Gives Keras, set to make tensors on the CPU that can enter a backward pass."""
    keras = import_keras()
    if not path.is_file():
        raise SpilloverError(f"{path} does not exist.")
    if not (zipfile.is_zipfile if path.suffix == ".keras" else _h5py().is_hdf5)(path):
        raise SpilloverError(
            f"{path} is truncated, or is not a Keras file. Download or copy it again. A "
            'TensorFlow checkpoint must be converted first, by model.save_weights("NAME.h5").'
        )
    with explained(f"load {path}"), keras.device("cpu"), torch.inference_mode(False):
        yield keras


def _h5py() -> Any:
    return import_extra("h5py", "keras")


def read_hdf5(path: Path) -> Any:
    return _h5py().File(path, "r")


def settled(model: Any, path: Path) -> KerasNetwork:
    for layer in model._flatten_layers():
        # Half precision is a way to train. Here it would flush small gradients to zero.
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
        # A Normalization keeps copies of its statistics, made before they were loaded or cast.
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    return KerasNetwork(model, path)


def open_keras_file(path: Path) -> tuple[KerasNetwork, ModelInfo]:
    with loading(path) as keras:
        graph = _graph(path)
        # What it was compiled with is never built.
        graph.pop("compile_config", None)
        if code := list(dict.fromkeys(_code_in(graph))):
            raise SpilloverError(
                f"{path} cannot be loaded without running code: it holds {some(code)}. Save it "
                "with Keras's own layers alone, such as Rescaling. If you trust it, load it in a "
                "`factory`."
            )
        network = settled(keras.saving.load_model(path, compile=False, safe_mode=True), path)
    return network, ModelInfo(path.stem, kind=network.kind, code=key_of(graph))


def _graph(path: Path) -> Any:
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    with read_hdf5(path) as file:
        if "model_config" not in file.attrs:
            raise SpilloverError(
                f'{path} holds weights alone. Name their network, as in arch = "keras:ResNet50".'
            )
        return json.loads(file.attrs["model_config"])


def _code_in(node: Any) -> Iterator[str]:
    """Keras's safe mode can be switched off for a whole process, and its refusals run to pages."""
    if isinstance(node, dict):
        kind, package = str(node.get("class_name")), str(node.get("module", "keras")).split(".")[0]
        if kind in HOLDS_CODE:
            yield HOLDS_CODE[kind]
            return
        if "class_name" in node and package != "keras":
            yield f"the custom object {node['config'] if kind == 'function' else kind}"
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _code_in(child)
