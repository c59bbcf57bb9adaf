"""The `card` command, as a Python function."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spillover.data.evidence import FEWEST_IMAGES
from spillover.data.images import Images
from spillover.data.sampling import choose_images
from spillover.data.sources import open_data
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError
from spillover.files import write_atomically
from spillover.models.architectures import Architecture
from spillover.models.checkpoints import read_checkpoint, take_normalisation
from spillover.models.feeding import IMAGENET
from spillover.models.identifying import Fit, identify
from spillover.models.keras_files import KERAS_FILES
from spillover.study.carding.candidates import Candidate, load_distinct, load_keys
from spillover.study.carding.draft import Draft
from spillover.study.carding.measuring import measure, settle_architecture
from spillover.study.run.trials import MOST_IMAGES


@torch.inference_mode(False)
@free_cores.only()
def card(
    weights: str | os.PathLike[str],
    data: Any = None,
    *,
    out: str | os.PathLike[str],
    entry: str | None = None,
    device: str | None = None,
    skip_corrupt: bool = False,
    force: bool = False,
) -> Draft:
    """Find the architecture that the weights fit, measure how to feed it, and write the card.

    `entry` chooses among several sets of weights in the file. `force` replaces an existing card.
    """
    source, draft = Path(weights).expanduser().absolute(), Draft(Path(out).expanduser())
    _check_destination(draft.path, force)
    images = None if data is None else _sample(data, skip_corrupt, draft)
    draft.keys = {"weights": str(source)} | ({"entry": entry} if entry else {})
    if source.suffix.lower() in (".onnx", *KERAS_FILES):
        candidates = _whole(draft, device)
    else:
        candidates = load_distinct(_fits(source, entry, draft), draft.keys, device)
    if not candidates:
        draft.leave("Measuring needs the architecture.", "mean", "std", "size")
    elif images is None or len(images) < FEWEST_IMAGES:
        settle_architecture(draft, candidates[0], candidates[1:])
        reason = f"Measuring needs --data with {FEWEST_IMAGES} or more labelled images."
        draft.leave(reason, "mean", "std")
        if "size" not in draft.keys:
            draft.keys["size"] = candidates[0].size
            draft.notes.append("The size is the architecture's usual one, and was not measured.")
    else:
        measure(draft, candidates, images)
    folder = draft.path.absolute().parent.resolve()
    located = source.parent.resolve() / source.name
    if located.drive == folder.drive:
        draft.keys["weights"] = Path(os.path.relpath(located, folder)).as_posix()
    _check_destination(draft.path, force)
    write_atomically(draft.path, draft.text())
    return draft


def _check_destination(path: Path, force: bool) -> None:
    if path.suffix.lower() != ".toml" or path.is_dir():
        raise SpilloverError(f"A model card is a .toml file, which {path} is not.")
    if path.exists() and not force:
        raise SpilloverError(f"{path} exists. Give another --out, or --force to replace it.")


def _sample(data: Any, skip_corrupt: bool, draft: Draft) -> Images:
    listing = open_data(data)
    rows = np.arange(len(listing.names))
    images, notes = choose_images(listing, rows, MOST_IMAGES, 0, [], skip_corrupt)
    draft.notes += notes
    return images


def _fits(source: Path, entry: str | None, draft: Draft) -> list[Fit]:
    held, notes = read_checkpoint(source, entry)
    weights, mean, std = take_normalisation(held)
    draft.notes += notes
    if mean and std:
        draft.keys |= {"mean": [round(m, 6) for m in mean], "std": [round(s, 6) for s in std]}
    try:
        return identify(weights)
    except SpilloverError as reason:
        draft.leave(f"{reason} Name a function that builds your network.", "arch")
        return []


def _whole(draft: Draft, device: str | None) -> list[Candidate]:
    """An ONNX or Keras file holds its own architecture, and often its size."""
    keys: dict[str, Any] = draft.keys | {"mean": IMAGENET[0], "std": IMAGENET[1]}
    try:
        size = load_keys(keys, device).size
    except SpilloverError as reason:
        if not (keys["weights"].endswith(".h5") and Path(keys["weights"]).is_file()):
            raise
        draft.leave(f"{reason} Name its network, as in keras:DenseNet121.", "arch")
        return []
    usual = Architecture(Path(keys["weights"]).name, None, size or 224, *IMAGENET)
    return [Candidate(Fit(usual, size=size), load_keys(keys | {"size": usual.size}, device))]
