"""The layout of the folder that `train` writes (no torch)."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from spillover.errors import SpilloverError
from spillover.files import owning, read_versioned

FORMAT = 1
DESCRIPTION = "model.json"
BEST = "best.safetensors"
LAST = "last.safetensors"
SEEN = "seen.npy"
CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.csv"
SPLIT = "split.json"
JUDGING = "judging"
"""The run folder that sets a hardened model beside its original."""


def owned(folder: Path) -> AbstractContextManager[None]:
    return owning(folder, DESCRIPTION, "a trained model")


def is_trained(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def read_description(folder: Path) -> dict[str, Any]:
    if not is_trained(folder):
        raise SpilloverError(f"{folder} is not a trained model: it has no {DESCRIPTION}.")
    return read_versioned(folder / DESCRIPTION, FORMAT)


def read_finished(folder: Path) -> dict[str, Any]:
    record = read_description(folder)
    if record.get("hardening", {}).get("gained") is False:
        raise SpilloverError(f"Hardening gained nothing in {folder}, so it holds no model.")
    if not record["finished"]:
        raise SpilloverError(
            f"The training of {folder} has not finished. Run its command again to resume it."
        )
    return record
