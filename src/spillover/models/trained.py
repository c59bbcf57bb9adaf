"""The weights in a trained model's folder: writing them, and opening them as a network."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spillover.files import write_atomically
from spillover.models.architectures import find_architecture, kind_of
from spillover.models.checkpoints import load_strictly, read_weights
from spillover.models.info import ModelInfo, family_of
from spillover.models.preprocessing import Preprocessing
from spillover.models.trained_format import read_finished


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    portable = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}
    write_atomically(path, safetensors.torch.save(portable))


def write_seen(path: Path, digests: NDArray[np.uint64]) -> None:
    buffer = io.BytesIO()
    np.save(buffer, np.unique(digests))
    write_atomically(path, buffer.getvalue())


def open_trained(
    folder: Path, name: str, weights: str, build: Callable[[str | None], nn.Module]
) -> tuple[nn.Module, Preprocessing, ModelInfo]:
    """`build` gives the network of a model that no architecture's name describes, by its origin."""
    record = read_finished(folder)
    start = record.get("start", {})
    preprocessing = Preprocessing(**record["preprocessing"])
    if "origin" in start:
        network, arch = build(start["origin"]), record["arch"]
    else:
        architecture = find_architecture(record["arch"])
        network = architecture.build(record["outputs"], record["preprocessing"]["size"])
        arch = architecture.name
    load_strictly(network, read_weights(folder / weights), folder / weights)
    info = ModelInfo(
        name,
        arch,
        family_of(arch),
        kind_of(network),
        record["training"],
        tuple(record["classes"]) if record["classes"] else None,
        seen=np.load(folder / record["seen"]),
        trained=record,
        resize=start.get("resize", "crop"),
    )
    return network, preprocessing, info
