"""Parquet in the Hugging Face layout: an image column, a label column, any number of shards."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spillover.data.columns import LABEL_KEYS, find_column, side_columns
from spillover.data.listing import Indices, Listing
from spillover.data.pixels import Stored
from spillover.data.rows import row_listing
from spillover.data.splits import Use
from spillover.errors import SpilloverError, first_line


def parquet_images(files: list[Path], origin: str, use: Use = "evaluate") -> Listing:
    shards = [_open(file) for file in files]
    image, wanted, classes = _layout(shards[0].schema_arrow, files[0])
    for file, shard in zip(files, shards, strict=True):
        if _layout(shard.schema_arrow, file) != (image, wanted, classes):
            raise SpilloverError(f"{file} has other columns or classes than {files[0]}.")
    columns = {
        name: [value for shard in shards for value in shard.read([name])[name].to_pylist()]
        for name in wanted
    }

    def stream(rows: Indices) -> Iterator[Stored]:
        end = 0
        for shard in shards:
            for group in range(shard.num_row_groups):
                start, end = end, end + shard.metadata.row_group(group).num_rows
                if not len(_between(rows, start, end)):
                    continue
                for batch in shard.iter_batches(64, [group], [image]):
                    chosen = _between(rows, start, start + len(batch)) - start
                    start += len(batch)
                    for cell in batch[image].take(chosen).to_pylist():
                        yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    return row_listing(origin, columns, stream, classes, use)


def _between(rows: Indices, start: int, end: int) -> Indices:
    return rows[np.searchsorted(rows, start) : np.searchsorted(rows, end)]


def _open(file: Path) -> Any:
    try:
        return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except pa.ArrowException as error:
        raise SpilloverError(f"{file} is not a whole Parquet file: {first_line(error)}") from None


def _layout(schema: Any, file: Path) -> tuple[str, list[str], tuple[str, ...] | None]:
    """The column of images, the label's and those read with it, and the class names."""
    label = find_column(schema.names, LABEL_KEYS)
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    wanted = [label, *side_columns(flat, label)] if label else []
    images = [
        field.name
        for field in schema
        if (field.type in (pa.binary(), pa.large_binary()) and field.name not in wanted)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if len(images) != 1 or label is None:
        raise SpilloverError(
            f"{file} needs one column of images and one named label; it has "
            f"{', '.join(schema.names)}."
        )
    kind = schema.field(label).type
    if pa.types.is_nested(kind) or pa.types.is_floating(kind):
        raise SpilloverError(f"{file}: {label} must hold one class per image, not {kind}.")
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names")
    return images[0], wanted, tuple(names) if names else None
