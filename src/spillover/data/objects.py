"""Data given from Python: a pair, columns, a DataLoader, or a Hugging Face Dataset."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spillover.data.arrays import dataset_images, image_and_label_keys, indexed_images
from spillover.data.columns import side_columns
from spillover.data.listing import Indices, Listing
from spillover.data.npy import npy_images
from spillover.data.pixels import Stored
from spillover.data.rows import as_stored, row_listing
from spillover.data.splits import ALL_SPLITS, Use, by_split
from spillover.errors import SpilloverError


def object_images(data: Any, use: Use, rows: list[int] | None = None) -> Listing:
    origin = type(data).__name__
    if hasattr(data, "dataset") and hasattr(data, "batch_sampler"):
        return _loader(data, use)
    if _is_plain_table(data):
        return _hugging_face(data if rows is None else data.select(rows), use)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        data = data.to_dict("list")
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        if ALL_SPLITS & data.keys():
            parts = [(split, part) for split, part in data.items() if split in ALL_SPLITS]
            return by_split(origin, use, parts, lambda chosen: object_images(chosen[0], use))
        image, label = image_and_label_keys(data, origin)
        columns = {key: data[key] for key in (label, *side_columns(data, label))}
        return _columns(origin, data[image], columns, data.get("classes"), use)
    if isinstance(data, tuple | list) and len(data) == 2:
        if all(isinstance(part, str | os.PathLike) for part in data):
            return npy_images(*(Path(part).expanduser() for part in data))
        if _are_labels(data[1]):
            return _columns("(images, labels)", data[0], {"labels": data[1]}, None, use)
    return dataset_images(data, use, rows)


def _are_labels(second: Any) -> bool:
    """As against the second of two (image, label) rows."""
    if isinstance(second, tuple | list | range):
        return all(np.isscalar(cell) or getattr(cell, "ndim", None) == 0 for cell in second)
    return hasattr(second, "shape")


def _columns(origin: str, images: Any, columns: dict[str, Any], classes: Any, use: Use) -> Listing:
    labels = next(iter(columns.values()))
    counts = _length(images), _length(labels)
    if counts[0] != counts[1] or not counts[0]:
        raise SpilloverError(
            f"{origin} has {counts[0]} images and {counts[1]} labels. Give a batch of images, "
            "and one label for each."
        )
    by_position = getattr(images, "iloc", images)

    def stream(rows: Indices) -> Iterator[Stored]:
        return (as_stored(by_position[row], f"Row {row} of {origin}") for row in rows.tolist())

    return row_listing(origin, columns, stream, classes, use)


def _length(batch: Any) -> int:
    is_scalar = getattr(batch, "ndim", None) == 0 or not hasattr(batch, "__len__")
    return 0 if is_scalar else len(batch)


def _is_plain_table(data: Any) -> bool:
    """A Hugging Face Dataset whose rows no transform changes."""
    form = getattr(data, "format", None)
    return hasattr(data, "cast_column") and isinstance(form, dict) and form["type"] != "custom"


def _hugging_face(table: Any, use: Use) -> Listing:
    """Labels come by the column and images as stored, so only the sample is decoded."""
    origin, table = type(table).__name__, table.with_format(None)
    pictures = [name for name, kind in table.features.items() if type(kind).__name__ == "Image"]
    image, label = image_and_label_keys(table.features, origin, pictures)
    columns = table.select_columns([label, *side_columns(table.features, label)])[:]
    images = table.select_columns([image])
    if image in pictures:
        images = images.cast_column(image, replace(table.features[image], decode=False))

    def stream(rows: Indices) -> Iterator[Stored]:
        return (as_stored(images[row][image], f"Row {row} of {origin}") for row in rows.tolist())

    classes = getattr(table.features[label], "names", None)
    return row_listing(origin, {label: columns[label]} | columns, stream, classes, use)


def _loader(loader: Any, use: Use) -> Listing:
    """The rows that it draws, in the dataset's order, so that shuffling changes no sample."""
    from torch.utils.data import IterableDataset, default_collate, default_convert

    dataset, collate = loader.dataset, loader.collate_fn
    if isinstance(dataset, IterableDataset):
        return dataset_images(dataset)
    rows = _drawn_rows(loader)
    if collate in (default_collate, default_convert):
        return object_images(dataset, use, None if rows == list(range(len(dataset))) else rows)

    def collated(row: int) -> Any:
        if loader.batch_sampler is None:
            return collate(dataset[row])
        return _only_row(collate([dataset[row]]))

    # The dataset's class names are left behind, as the function may renumber the labels.
    return indexed_images("DataLoader", collated, rows, use)


def _only_row(batch: Any) -> Any:
    def first(part: Any) -> Any:
        return part[0] if _length(part) == 1 else part

    if isinstance(batch, Mapping):
        return {key: first(part) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        return batch[0] if len(batch) == 1 else [first(part) for part in batch]
    return batch


def _drawn_rows(loader: Any) -> list[int]:
    import torch

    # Reading the plain sampler where there is one keeps the images that drop_last would lose.
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    sampler = loader.batch_sampler if own_batches else loader.sampler

    def draw() -> list[int]:
        return sorted({row for drawn in sampler for row in np.ravel(drawn).tolist()})

    with torch.random.fork_rng(devices=[]):
        rows, again = draw(), draw()
    if rows != again or getattr(sampler, "num_replicas", 1) > 1:
        raise SpilloverError(
            f"The DataLoader's {type(sampler).__name__} gives other images on each pass or in each "
            "process, so no result could be repeated. Give loader.dataset, and a `limit`."
        )
    return rows
