"""The record of a study: per-image predictions, what is known of its models, and its pictures.

predictions.parquet is written last and names its pictures, so a kill cannot leave them at odds.
"""

import hashlib
import io
import json
import tomllib
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spillover.errors import SpilloverError
from spillover.files import write_atomically
from spillover.models.info import Doubt, ModelInfo
from spillover.store.run_folder import PICTURES, RunFolder, read_arrays, write_arrays
from spillover.threat import Threat

PREDICTIONS = "predictions.parquet"
METADATA_KEY = b"spillover"
ROWS_PER_GROUP = 1_000_000
CLEAN, NOISE, WORST = "clean", "noise", "worst"

Role = Literal["clean", "noise", "transfer", "white-box"]
Array = NDArray[Any]


@dataclass(eq=False)
class Cell:
    """One target's predictions on one set of images."""

    surrogate: str
    target: str
    attack: str
    eps: float | None
    role: Role
    images: Array
    """Positions in the record's images."""
    predictions: Array
    """-1 where the logits were not finite."""
    rms: float | None = None
    passes: float | None = None
    goals: Array | None = None
    """The classes that a targeted attack aimed at."""
    norm: str = "linf"
    defence: str = ""
    queries: float | None = None
    stages: dict[str, list[int]] = field(default_factory=dict)
    """For each stage of the attack: the images that it met, and those that it broke."""
    doubts: list[Doubt] = field(default_factory=list)
    """Why the attack did not trust the model's gradient."""
    ssim: float | None = None
    seconds: float | None = None
    """Of crafting, per image, on the clock of whichever machine crafted each shard."""

    @property
    def threat(self) -> Threat | None:
        return None if self.eps is None else Threat("l2" if self.norm == "l2" else "linf", self.eps)

    @property
    def model(self) -> tuple[str, str]:
        """The function that was scored: the target, and the defence in front of it."""
        return self.target, self.defence


@dataclass
class Record:
    models: dict[str, ModelInfo]
    images: list[str]
    labels: Array
    cells: list[Cell]
    classes: list[str] = field(default_factory=list)
    attacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By label: the attack's name and all its parameters."""
    settings: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    audit: dict[str, Any] | None = None
    explained: list[str] = field(default_factory=list)
    gallery: list[int] = field(default_factory=list)
    """The cells whose first images are among the pictures."""
    pictures: dict[str, Array] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)
    """Of each image's pixels as they were read. Format 1 has none."""
    trained_here: list[str] = field(default_factory=list)
    """The models that the study itself trained."""
    count_clean_errors: bool = False

    def correct(self, cell: Cell) -> Array:
        right: Array = cell.predictions == self.labels[cell.images]
        return right


_IN_COLUMNS = {"images", "predictions", "goals"}


def write_record(folder: RunFolder, record: Record) -> None:
    digest = hashlib.sha256()
    for name, array in record.pictures.items():
        digest.update(name.encode() + array.tobytes())
    pictures = folder.path / PICTURES / f"{digest.hexdigest()[:20]}.npz"
    if record.pictures:
        write_arrays(pictures, record.pictures)
    cells = record.cells
    summary = {f.name: getattr(record, f.name) for f in fields(Record) if f.name != "pictures"}
    summary |= {
        "pictures_key": pictures.stem,
        "models": [model.stored() for model in record.models.values()],
        "labels": record.labels.tolist(),
        "cells": [
            {name: value for name, value in vars(cell).items() if name not in _IN_COLUMNS}
            | {"n": len(cell.images), "targeted": cell.goals is not None}
            for cell in cells
        ],
    }
    buffer, step = io.BytesIO(), max(1, ROWS_PER_GROUP // max(1, len(record.images)))
    with pq.ParquetWriter(buffer, _rows(record, []).schema, compression="zstd") as writer:
        for start in range(0, len(cells), step):
            writer.write_table(_rows(record, cells[start : start + step]))
        writer.add_key_value_metadata({METADATA_KEY: json.dumps(summary)})
    write_atomically(folder.path / PREDICTIONS, buffer.getvalue())
    for older in set(pictures.parent.glob(f"{'[0-9a-f]' * 20}.npz")) - {pictures}:
        older.unlink()


def _rows(record: Record, cells: list[Cell]) -> Any:
    def joined(arrays: list[Array]) -> Array:
        return np.concatenate([np.zeros(0, np.int32), *arrays]).astype(np.int32)

    owner = joined([np.full(len(cell.images), index) for index, cell in enumerate(cells)])
    images = joined([cell.images for cell in cells])

    def text(values: list[str], rows: Array) -> Any:
        return pa.array(values, pa.string()).dictionary_encode().take(rows)

    def of_cells(*names: str) -> dict[str, Any]:
        return {name: text([getattr(cell, name) for cell in cells], owner) for name in names}

    goals = joined([np.full(len(c.images), -1) if c.goals is None else c.goals for c in cells])
    return pa.table(
        {
            **of_cells("surrogate", "target", "attack"),
            "eps": pa.array([cell.eps for cell in cells], pa.float64()).take(owner),
            "image": text(record.images, images),
            "image_index": images,
            "label": record.labels[images].astype(np.int32),
            "prediction": joined([cell.predictions for cell in cells]),
            "goal": pa.array(goals, mask=goals < 0),
            **of_cells("norm", "defence"),
            "digest": text(record.digests, images),
        }
    )


def read_record(folder: RunFolder) -> Record:
    folder.check()
    path = folder.path / PREDICTIONS
    if not path.exists():
        raise SpilloverError(f"{folder.path} has not finished. Run its command again to resume it.")
    try:
        file = pq.ParquetFile(path)
        summary = json.loads(file.metadata.metadata[METADATA_KEY])
        table = file.read(["image_index", "prediction", "goal"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        raise SpilloverError(f"{path} is damaged. Run its command again to rewrite it.") from None
    images, predictions, goals = (column.fill_null(-1).to_numpy() for column in table.columns)
    cells, start = [], 0
    for entry in summary["cells"]:
        rows = slice(start, start := start + entry.pop("n"))
        aimed = goals[rows] if entry.pop("targeted") else None
        cells.append(Cell(**entry, images=images[rows], predictions=predictions[rows], goals=aimed))
    summary |= {
        "models": {facts["name"]: ModelInfo(**facts) for facts in summary["models"]},
        "labels": np.array(summary["labels"], dtype=np.int64),
        "cells": cells,
        "pictures": read_arrays(folder.pictures(summary.pop("pictures_key"))),
    }
    record = Record(**summary)
    if "digests" not in summary:
        _from_format_1(record)
    if "trained_here" not in summary and "train" in tomllib.loads(record.settings):
        record.trained_here = [name for name, model in record.models.items() if model.trained]
    if "attributions" not in record.pictures:
        record.explained = []
    return record


def _from_format_1(record: Record) -> None:
    """It called a cell white-box whenever its two models had some weights in common."""
    for cell in record.cells:
        if cell.role == "clean":
            cell.norm = ""
        elif cell.role == "white-box":
            surrogate, target = record.models[cell.surrogate], record.models[cell.target]
            cell.role = "white-box" if surrogate.is_same_function(target) else "transfer"
