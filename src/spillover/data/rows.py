"""Images that have row numbers and no names, with their labels in an array or a list."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spillover.data.columns import goal_column
from spillover.data.listing import (
    NO_CLASS,
    Indices,
    Listing,
    UnlabelledError,
    number_with_goals,
    real_goals,
)
from spillover.data.pixels import Stored, check_shape
from spillover.data.splits import Use, by_split_column
from spillover.errors import SpilloverError

Stream = Callable[[Indices], Iterator[Stored]]


def row_listing(
    origin: str,
    columns: Mapping[str, Any],
    stream: Stream,
    classes: Any = None,
    use: Use = "evaluate",
) -> Listing:
    """The first column is the labels. Others may give each row's split or its goal."""
    cells = {name: _cells(values, f"{origin}: {name}") for name, values in columns.items()}
    label, *others = cells
    given = cells.pop(label)
    for name in others:
        if len(cells[name]) != len(given):
            raise SpilloverError(
                f"{origin} has {len(given)} {label} but {len(cells[name])} {name}."
            )
    goal = goal_column(others, label)
    aimed = cells.pop(goal) if goal else []
    named = any(isinstance(cell, str) for cell in given)
    if named:
        labels, goals, classes = number_with_goals(
            [None if cell is None else str(cell) for cell in given],
            [cell if isinstance(cell, str) else None for cell in aimed],
        )
    elif all(cell is None or _is_whole(cell) for cell in given):
        labels, goals = _numbers(given), _numbers(aimed)
        if classes is not None:
            classes = tuple(map(str, _cells(classes, f"{origin}: classes")))
    else:
        raise SpilloverError(f"{origin}: labels must be one whole number or name per image.")
    is_blank = all(cell is None or cell in ("", NO_CLASS) for cell in aimed)
    aims = None if is_blank else real_goals(labels, goals)
    at_depth = _at_true_depth(stream, len(given))

    def read(rows: Indices, _: str | None) -> Listing:
        if unlabelled := [row for row in rows.tolist() if given[row] is None]:
            raise UnlabelledError(f"{origin}: row {unlabelled[0]} has no label.")
        return Listing(
            origin,
            [f"row-{row:07d}" for row in rows.tolist()],
            labels[rows],
            lambda chosen: at_depth(rows[chosen]),
            classes,
            numbered=not named,
            goals=None if aims is None else aims[rows],
        )

    return by_split_column(origin, use, len(given), cells, read)


def _cells(values: Any, what: str) -> list[Any]:
    """Plain numbers and text, whatever held them."""
    cells = []
    for cell in values.tolist() if hasattr(values, "tolist") else values:
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        cell = cell[0] if isinstance(cell, list | tuple) and len(cell) == 1 else cell
        if not isinstance(cell, str | bytes | int | float | None):
            raise SpilloverError(f"{what} must be one whole number or name per image.")
        try:
            cells.append(cell.decode() if isinstance(cell, bytes) else cell)
        except UnicodeDecodeError:
            raise SpilloverError(f"{what} holds {cell!r}, which is not UTF-8 text.") from None
    # pandas marks a missing name with NaN.
    return [None if cell != cell else cell for cell in cells]


def _is_whole(cell: Any) -> bool:
    return isinstance(cell, int | float) and abs(cell) < 2**63 and cell == int(cell)


def _numbers(cells: list[Any]) -> Indices:
    return np.array([cell if _is_whole(cell) else NO_CLASS for cell in cells], dtype=np.int64)


def _at_true_depth(stream: Stream, count: int) -> Stream:
    """uint16 often holds 8-bit values. The whole set decides, since one image may just be dark."""

    def is_wide(image: Stored) -> bool:
        return isinstance(image, np.ndarray) and image.dtype == np.uint16

    @cache
    def has_16_bits() -> bool:
        return any(is_wide(image) and np.max(image) > 255 for image in stream(np.arange(count)))  # type: ignore[arg-type]

    def narrowed(rows: Indices) -> Iterator[Stored]:
        for image in stream(rows):
            yield np.asarray(image, np.uint8) if is_wide(image) and not has_16_bits() else image

    return narrowed


def as_stored(image: Any, name: str) -> Stored:
    """An image as a program holds it: a tensor, an array, a Pillow image, a path or a file."""
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path") or b""
    if isinstance(image, Image.Image | bytes | Path):
        return image
    if isinstance(image, str):
        return Path(image)
    if hasattr(image, "detach"):
        check_shape(tuple(image.shape), name)
        image = image.detach().cpu()
        # NumPy has no bfloat16.
        image = image.float() if image.is_floating_point() and image.itemsize < 4 else image
    array = np.asarray(image)
    check_shape(array.shape, name)
    return array
