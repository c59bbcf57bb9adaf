"""Which reader a path needs, and which of its splits serves training or evaluation."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from spillover.data import arrays
from spillover.data.folders import class_folders, entries, is_image
from spillover.data.label_file import LabelFile, NoHeaderError, labelled_images, read_label_file
from spillover.data.listing import Listing, UnlabelledError
from spillover.data.parquet import parquet_images
from spillover.errors import SpilloverError, some

Use = Literal["train", "evaluate"]
SPLITS: dict[Use, tuple[str, ...]] = {
    "train": ("train", "training"),
    # Validation comes first only where the test split has no labels, as in ImageNet.
    "evaluate": ("test", "testing", "val", "valid", "validation"),
}
ALL_SPLITS = {*SPLITS["train"], *SPLITS["evaluate"]}
BUILT_IN = "builtin:digits"


def open_data(data: Any, use: Use = "evaluate") -> Listing:
    if not isinstance(data, str | os.PathLike):
        return arrays.dataset_images(data)
    if data == BUILT_IN:
        return arrays.digits()
    path = Path(data).expanduser()
    if not path.exists():
        raise SpilloverError(f"{path} does not exist.")
    if path.is_dir():
        return _folder(path, use)
    match path.suffix.lower():
        case ".npz":
            return arrays.npz_images(path, SPLITS[use])
        case ".parquet":
            return parquet_images([path], str(path))
        case ".csv" | ".tsv" | ".txt":
            return labelled_images(read_label_file(path), path.parent)
    raise SpilloverError(f"{path} is not a folder, a CSV of labels, Parquet or .npz.")


def _folder(folder: Path, use: Use) -> Listing:
    if downloaded := arrays.torchvision_images(folder, train=use == "train"):
        return downloaded
    inside = entries(folder)
    folders = [entry for entry in inside if entry.is_dir()]
    shards = [entry for entry in inside if entry.suffix.lower() == ".parquet"]
    if len(folders) == 1 and not shards:
        shards = sorted(folders[0].glob("[!.]*.parquet"))
    tables = _label_files(inside)
    if shards and not tables:
        return _by_split(folder, use, shards, lambda chosen: parquet_images(chosen, str(folder)))
    if tables:
        return _by_split(folder, use, list(tables), lambda chosen: _one_table(tables, chosen))
    splits = [entry for entry in folders if entry.name.lower() in ALL_SPLITS]
    if any(entry.name.lower() in SPLITS["evaluate"] for entry in splits) or splits == folders != []:
        return _by_split(folder, use, splits, lambda chosen: _folder(chosen[0], use))
    # Kaggle keeps LOC_val_solution.csv four levels above the flat validation folder.
    if any(is_image(entry.name) for entry in inside):
        for parent in folder.resolve().parents[:4]:
            if (solution := parent / "LOC_val_solution.csv").exists():
                return labelled_images(read_label_file(solution), folder)
    return class_folders(folder)


def _label_files(inside: list[Path]) -> dict[Path, LabelFile]:
    tables, headless = {}, []
    for entry in inside:
        if entry.suffix.lower() in {".csv", ".tsv"} and "submission" not in entry.name:
            try:
                tables[entry] = read_label_file(entry)
            except NoHeaderError as error:
                headless.append(error)
    # Beside several class folders, a CSV of something else does no harm.
    if headless and not tables and sum(entry.is_dir() for entry in inside) < 2:
        raise headless[0]
    return tables


def _one_table(tables: dict[Path, LabelFile], chosen: list[Path]) -> Listing:
    folder = chosen[0].parent
    if len(chosen) > 1:
        raise SpilloverError(
            f"{folder} has several label files ({some(path.name for path in chosen)}). "
            "Give --data the one to use."
        )
    split = _split_of(chosen[0])
    for place in (folder / "ILSVRC/Data/CLS-LOC" / str(split), folder / str(split)):
        # Kaggle's training CSV lists only the images that have boxes.
        if place.is_dir() and chosen[0].name == "LOC_train_solution.csv":
            return class_folders(place)
        if place.is_dir() and not any("/" in name for name in tables[chosen[0]].names):
            return labelled_images(tables[chosen[0]], place)
    return labelled_images(tables[chosen[0]], folder)


def _split_of(path: Path) -> str | None:
    words = re.split(r"[^a-z]+", path.stem.lower())
    return next((word for word in words if word in ALL_SPLITS), None)


def _by_split(folder: Path, use: Use, parts: list[Path], read: Any) -> Listing:
    present = {_split_of(part) for part in parts}
    if not present & set(SPLITS["evaluate"]):
        unsplit: Listing = read(parts)
        return unsplit
    candidates = [split for split in SPLITS[use] if split in present]
    if not candidates:
        raise SpilloverError(f"{folder} has no train split.")
    for split in candidates:
        try:
            listing: Listing = read([part for part in parts if _split_of(part) == split])
        except UnlabelledError:
            if split == candidates[-1]:
                raise
        else:
            break
    return replace(listing, split=split)
