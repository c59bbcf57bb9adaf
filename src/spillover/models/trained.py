"""The folder that `train` writes: weights, preprocessing, class names and how it was trained."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spillover.errors import SpilloverError
from spillover.files import read_versioned, write_atomically
from spillover.models.architectures import find_architecture, kind_of
from spillover.models.checkpoints import load_strictly, read_weights
from spillover.models.info import ModelInfo
from spillover.models.preprocessing import Preprocessing

FORMAT = 1
DESCRIPTION = "model.json"
BEST = "best.safetensors"
LAST = "last.safetensors"
SEEN = "seen.npy"


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    portable = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}
    write_atomically(path, safetensors.torch.save(portable))


def write_seen(path: Path, digests: NDArray[np.uint64]) -> None:
    buffer = io.BytesIO()
    np.save(buffer, np.unique(digests))
    write_atomically(path, buffer.getvalue())


def read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise SpilloverError(f"{folder} is not a trained model: it has no {DESCRIPTION}.")
    return read_versioned(folder / DESCRIPTION, FORMAT)


def open_trained(
    folder: Path, name: str, weights: str = BEST
) -> tuple[nn.Module, Preprocessing, ModelInfo]:
    record = read_description(folder)
    if not record["finished"]:
        raise SpilloverError(
            f"The training of {folder} has not finished. Run its command again to resume it."
        )
    architecture = find_architecture(record["arch"])
    preprocessing = Preprocessing(**record["preprocessing"])
    network = architecture.build(record["outputs"], record["preprocessing"]["size"])
    load_strictly(network, read_weights(folder / weights), folder / weights)
    info = ModelInfo(
        name,
        architecture.name,
        architecture.family,
        kind_of(network),
        record["training"],
        tuple(record["classes"]) if record["classes"] else None,
        seen=np.load(folder / record["seen"]),
        record=record,
    )
    return network, preprocessing, info
