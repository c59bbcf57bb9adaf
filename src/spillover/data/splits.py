"""Which split serves training or evaluation, whether files, folders or a column name it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from spillover.data.columns import SPLIT_FLAGS, heading, names_splits
from spillover.data.listing import Indices, Listing, UnlabelledError
from spillover.errors import SpilloverError

Use = Literal["train", "evaluate"]
SPLITS: dict[Use, tuple[str, ...]] = {
    "train": ("train", "training"),
    # Validation comes first only where the test split has no labels, as in ImageNet.
    "evaluate": ("test", "testing", "val", "valid", "validation"),
}
ALL_SPLITS = {*SPLITS["train"], *SPLITS["evaluate"]}
# A folder of one of the added names may well be a class; a cell of a split column is not.
IN_COLUMNS = {
    **dict.fromkeys(SPLITS["train"], "train"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
}
YES, NO = {"true", "yes", "1"}, {"false", "no", "0"}


def split_of(path: Path) -> str | None:
    words = re.split(r"[^a-z]+", path.stem.lower())
    return next((word for word in words if word in ALL_SPLITS), None)


def by_split[Part](
    origin: object,
    use: Use,
    parts: Iterable[tuple[str | None, Part]],
    read: Callable[[list[Part]], Listing],
) -> Listing:
    """Reads the parts of the split that serves `use`, or all of them if none is for evaluation."""
    parts = list(parts)
    present = {split for split, _ in parts}
    if not present & set(SPLITS["evaluate"]):
        listing = read([part for _, part in parts])
        is_training = listing.split is None and bool(present & set(SPLITS["train"]))
        return only_training(listing) if is_training and use == "evaluate" else listing
    candidates = [split for split in SPLITS[use] if split in present]
    if not candidates:
        raise SpilloverError(f"{origin} has no train split.")
    for split in candidates:
        try:
            listing = read([part for its, part in parts if its == split])
        except UnlabelledError:
            if split == candidates[-1]:
                raise
        else:
            break
    return replace(listing, split=split)


def only_training(listing: Listing) -> Listing:
    return listing.noting(
        f"The images are from a training split, as {listing.origin} has no other beside it. A "
        "model that was trained on them scores higher than it would on new images."
    )


def by_split_column(
    origin: object,
    use: Use,
    count: int,
    columns: Mapping[str, Sequence[Any]],
    read: Callable[[Indices, str | None], Listing],
) -> Listing:
    """Reads the rows of the split that serves `use`, or all of them if no column gives splits."""
    found = {
        name: splits for name, cells in columns.items() if (splits := _splits(origin, name, cells))
    }
    if not found:
        return read(np.arange(count), None)
    (name, splits), *others = found.items()
    for other, differing in others:
        if differing != splits:
            raise SpilloverError(f"{origin} has two splits, in {name} and {other}. Remove one.")
    rows = defaultdict(list)
    for row, split in enumerate(splits):
        rows[split].append(row)
    listing = by_split(
        origin, use, zip(rows, rows, strict=True), lambda one: read(np.array(rows[one[0]]), one[0])
    )
    if len(rows) == 1:
        return listing
    return listing.noting(
        f"By its column {name}, {len(listing.names):,} of the {count:,} rows of {origin} are the "
        f"{listing.split} split, which was used."
    )


def _splits(origin: object, name: str, cells: Sequence[Any]) -> list[str] | None:
    """Each row's split, if that is what the column holds."""
    word = {cell: heading(cell) for cell in dict.fromkeys(cells)}
    words = set(word.values())
    if heading(name) in SPLIT_FLAGS and words <= YES | NO and words & YES and words & NO:
        yes, no = SPLIT_FLAGS[heading(name)]
        return [yes if word[cell] in YES else no for cell in cells]
    if words <= IN_COLUMNS.keys():
        return [IN_COLUMNS[word[cell]] for cell in cells]
    is_meant = "split" in heading(name) or (names_splits(name) and words & IN_COLUMNS.keys())
    if is_meant and len(words) > 1:
        odd = next(cell for cell in word if word[cell] not in IN_COLUMNS)
        raise SpilloverError(
            f"{origin}: the column {name} holds '{odd}', so which rows to use cannot be known. "
            "Write train, val or test in every row, or remove the column to use them all."
        )
    return None
