"""The record of a study: per-image predictions and what is known of its models.

It is one file, predictions.parquet, so that a kill cannot leave its parts at odds.
"""

import hashlib
import io
import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spillover.errors import SpilloverError
from spillover.files import write_atomically
from spillover.store.run_folder import RunFolder

PREDICTIONS = "predictions.parquet"
METADATA_KEY = b"spillover"
PICTURES = "pictures"
ROWS_PER_GROUP = 1_000_000

Role = Literal["clean", "noise", "transfer", "white-box"]
Array = NDArray[Any]


@dataclass
class ModelFacts:
    name: str
    training: str | None = None
    arch: str | None = None
    family: str | None = None
    kind: str | None = None
    parameters: int | None = None
    size: int | None = None
    weights: list[str] = field(default_factory=list)
    """A digest for each member: one, unless it is an ensemble."""
    member_archs: list[str] = field(default_factory=list)
    trained: dict[str, Any] = field(default_factory=dict)
    tunings: list[dict[str, Any]] = field(default_factory=list)

    def shares_weights(self, other: "ModelFacts") -> bool:
        return self.name == other.name or bool(set(self.weights) & set(other.weights))

    def shares_arch(self, other: "ModelFacts") -> bool:
        return bool({self.arch, *self.member_archs} & {other.arch, *other.member_archs} - {None})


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


@dataclass
class Record:
    models: dict[str, ModelFacts]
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

    def correct(self, cell: Cell) -> Array:
        right: Array = cell.predictions == self.labels[cell.images]
        return right


_IN_COLUMNS = {"images", "predictions", "goals"}
_NOT_IN_METADATA = {"models", "images", "labels", "cells", "pictures"}


def _pictures_key(pictures: dict[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in pictures.items():
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()[:20]


def write_record(folder: RunFolder, record: Record) -> None:
    pictures_key = _pictures_key(record.pictures)
    if record.pictures:
        folder.write(PICTURES, pictures_key, record.pictures)
    cells = record.cells
    summary = {f.name: getattr(record, f.name) for f in fields(Record)}
    summary = {name: value for name, value in summary.items() if name not in _NOT_IN_METADATA}
    summary |= {
        "pictures_key": pictures_key,
        "models": [asdict(model) for model in record.models.values()],
        "images": record.images,
        "labels": record.labels.tolist(),
        "cells": [
            {name: value for name, value in vars(cell).items() if name not in _IN_COLUMNS}
            | {"n": len(cell.images), "targeted": cell.goals is not None}
            for cell in cells
        ],
    }
    metadata = {METADATA_KEY: json.dumps(summary)}
    buffer = io.BytesIO()
    step = max(1, ROWS_PER_GROUP // max(1, len(record.images)))
    schema = _rows(record, []).schema
    with pq.ParquetWriter(buffer, schema, compression="zstd") as writer:
        for start in range(0, len(cells), step):
            writer.write_table(_rows(record, cells[start : start + step]))
        writer.add_key_value_metadata(metadata)
    write_atomically(folder.path / PREDICTIONS, buffer.getbuffer())


def _rows(record: Record, cells: list[Cell]) -> Any:
    def joined(arrays: list[Array]) -> Array:
        return np.concatenate([np.zeros(0, np.int32), *arrays]).astype(np.int32)

    owner = joined([np.full(len(cell.images), index) for index, cell in enumerate(cells)])
    images = joined([cell.images for cell in cells])

    def text(values: list[str], rows: Array) -> Any:
        return pa.array(values, pa.string()).dictionary_encode().take(rows)

    columns = {
        name: text([getattr(cell, name) for cell in cells], owner)
        for name in ("surrogate", "target", "attack")
    }
    goals = joined([np.full(len(c.images), -1) if c.goals is None else c.goals for c in cells])
    return pa.table(
        columns
        | {
            "eps": pa.array([cell.eps for cell in cells], pa.float64()).take(owner),
            "image": text(record.images, images),
            "image_index": images,
            "label": record.labels[images].astype(np.int32),
            "prediction": joined([cell.predictions for cell in cells]),
            "goal": pa.array(goals, mask=goals < 0),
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
    except (pa.ArrowException, KeyError, TypeError):
        raise SpilloverError(f"{path} is damaged. Run its command again to rewrite it.") from None
    images, predictions, goals = (column.fill_null(-1).to_numpy() for column in table.columns)
    cells, start = [], 0
    for entry in summary["cells"]:
        rows = slice(start, start := start + entry.pop("n"))
        aimed = goals[rows] if entry.pop("targeted") else None
        cells.append(Cell(**entry, images=images[rows], predictions=predictions[rows], goals=aimed))
    summary |= {
        "models": {facts["name"]: ModelFacts(**facts) for facts in summary["models"]},
        "labels": np.array(summary["labels"], dtype=np.int64),
        "cells": cells,
        "pictures": folder.read(PICTURES, summary.pop("pictures_key")),
    }
    return Record(**summary)
