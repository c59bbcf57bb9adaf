"""Which reader a path or an object needs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spillover.data import arrays, discovery
from spillover.data.folders import class_folders, entries, image_files, is_image, is_storage
from spillover.data.label_file import LabelFile, labelled_images, read_label_file
from spillover.data.listing import Listing, UnlabelledError
from spillover.data.npy import npy_folder, npy_images
from spillover.data.objects import object_images
from spillover.data.parquet import parquet_images
from spillover.data.splits import ALL_SPLITS, SPLITS, by_split, split_of
from spillover.data.splits import Use as Use
from spillover.errors import SpilloverError, some

BUILT_IN = "builtin:digits"
KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")


def open_data(data: Any, use: Use = "evaluate") -> Listing:
    if not isinstance(data, str | os.PathLike):
        return object_images(data, use)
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
        case ".npy":
            return npy_images(path)
        case ".parquet":
            return parquet_images([path], str(path), use)
        case suffix if suffix in discovery.LISTS:
            return labelled_images(read_label_file(path), path.parent, use)
    raise SpilloverError(f"{path} is not a folder, a file of labels, Parquet, .npz or .npy.")


def _folder(folder: Path, use: Use) -> Listing:
    if downloaded := arrays.torchvision_images(folder, train=use == "train"):
        return downloaded
    inside = entries(folder)
    if tables := discovery.label_tables(inside):
        return _from_tables(folder, use, tables)
    folders = [entry for entry in inside if entry.is_dir()]
    shards = [entry for entry in inside if entry.suffix.lower() == ".parquet"]
    if len(folders) == 1 and not shards:
        shards = [entry for entry in entries(folders[0]) if entry.suffix == ".parquet"]
    if shards:
        return _by_name(folder, use, shards, lambda files: parquet_images(files, str(folder), use))
    # Text files are many things, so one is the labels only where the folders give none.
    try:
        listing = _from_layout(folder, use, inside, folders)
    except UnlabelledError as error:
        lists, reasons = discovery.label_lists(folder, inside)
        if lists:
            return _from_tables(folder, use, lists)
        raise UnlabelledError(" ".join([str(error), *reasons[:3]])) from None
    names = listing.classes or ()
    if not listing.numbered and (len(names) == 1 or all(map(is_storage, names))):
        lists, _ = discovery.label_lists(folder, inside)
        if lists:
            return _from_tables(folder, use, lists)
    return discovery.noting_unread(listing, inside)


def _from_layout(folder: Path, use: Use, inside: list[Path], folders: list[Path]) -> Listing:
    for depth in range(len(KAGGLE_IMAGES.parts)):
        if (images := folder.joinpath(*KAGGLE_IMAGES.parts[depth:])).is_dir():
            return _folder(images, use)
    splits = [entry for entry in folders if entry.name.lower() in ALL_SPLITS]
    if any(entry.name.lower() in SPLITS["evaluate"] for entry in splits) or splits == folders != []:
        return _by_name(folder, use, splits, lambda chosen: _folder(chosen[0], use))
    # Kaggle keeps LOC_val_solution.csv four levels above the flat validation folder.
    if folder.resolve().name != "test" and any(is_image(entry.name) for entry in inside):
        for parent in (*folder.absolute().parents[:4], *folder.resolve().parents[:4]):
            if (solution := parent / "LOC_val_solution.csv").exists():
                return labelled_images(read_label_file(solution), folder)
    stacks = [entry for entry in inside if entry.suffix == ".npy"]
    if stacks and not image_files(folder):
        return npy_folder(folder, stacks, use)
    return class_folders(folder)


def _from_tables(folder: Path, use: Use, tables: dict[Path, LabelFile]) -> Listing:
    def read(chosen: list[Path]) -> Listing:
        if len(chosen) > 1:
            raise SpilloverError(
                f"{folder} has several label files ({some(path.name for path in chosen)}). "
                "Give --data the one to use."
            )
        table = tables[chosen[0]]
        place = _images_of(table)
        # Kaggle's training CSV lists only the images that have boxes.
        if place != folder and table.path.name == "LOC_train_solution.csv":
            return class_folders(place)
        listing = labelled_images(table, place, use)
        discovery.check_against_folders(table, listing, place)
        return discovery.noting_doubt(listing, table)

    return _by_name(folder, use, list(tables), read)


def _images_of(table: LabelFile) -> Path:
    """The folder of the table's own split if there is one, since splits often reuse names."""
    folder, split = table.path.parent, split_of(table.path)
    if split is None:
        return folder
    for place in (folder / KAGGLE_IMAGES / split, folder / split):
        if place.is_dir() and not any("/" in name for name in table.names):
            return place
    return folder


def _by_name(
    folder: Path, use: Use, parts: list[Path], read: Callable[[list[Path]], Listing]
) -> Listing:
    return by_split(folder, use, ((split_of(part), part) for part in parts), read)
