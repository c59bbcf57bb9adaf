"""Images in one folder per class."""

import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spillover.data.listing import Listing, UnlabelledError, in_memory, number_classes
from spillover.data.pixels import SUFFIXES
from spillover.data.splits import ALL_SPLITS
from spillover.errors import SpilloverError, some

STORAGE = {
    "image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "data", "dataset",
    "part", "batch", "shard", "chunk", "fold", "set", "unknown", "unlabeled", "unlabelled",
    *ALL_SPLITS,
}  # fmt: skip
DATA_SUFFIXES = {".csv", ".tsv", ".parquet", ".npy"}


def is_stray(name: str) -> bool:
    """Left by an operating system or a notebook, not by the user."""
    return name.startswith(".") or name in {"__MACOSX", "__pycache__"}


def is_storage(name: str) -> bool:
    """A folder such as images or train_part2, whose name says nothing of a class."""
    words = re.findall(r"[^\W\d_]+", name.casefold())
    return bool(words) and set(words) <= STORAGE


def entries(folder: Path) -> list[Path]:
    with os.scandir(folder) as found:
        inside = [entry for entry in found if not is_stray(entry.name)]
    for entry in inside:
        _refuse_dangling(entry)
    return sorted(folder / entry.name for entry in inside)


def _refuse_dangling(entry: os.DirEntry[str]) -> None:
    """It may have been a class, a split or a shard. A lost image is refused when it is read."""
    if not entry.is_symlink() or is_image(entry.name) or Path(entry).exists():
        return
    suffix = Path(entry).suffix
    if suffix in DATA_SUFFIXES or not re.fullmatch(r"\.[a-z]{2,4}", suffix):
        raise SpilloverError(
            f"{entry.path} is a link to {Path(entry).readlink()}, which does not exist, so images "
            "may be missing. Mend the link or remove it."
        )


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES and not is_stray(name)


def image_files(folder: Path) -> list[str]:
    """Paths below the folder, relative to it, in an order that no file system changes."""
    return sorted(
        prefix + entry.name
        for prefix, _, inside in _walk(folder)
        for entry in inside or ()
        if is_image(entry.name)
    )


def _walk(folder: Path) -> Iterator[tuple[str, Path, list[os.DirEntry[str]] | None]]:
    """Each folder's relative and real path, and its files (None if it cannot be read).

    A link is followed once, and never back to a folder that it was reached through.
    """
    followed = set()
    waiting: deque[tuple[str, tuple[Path, ...]]] = deque([("", (folder.resolve(),))])
    while waiting:
        prefix, trail = waiting.popleft()
        try:
            with os.scandir(folder / prefix) as found:
                inside = [entry for entry in found if not is_stray(entry.name)]
        except PermissionError:
            yield prefix, trail[-1], None
            continue
        files = []
        for entry in sorted(inside, key=lambda entry: entry.name):
            if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                files.append(entry)
                continue
            place = trail[-1] / entry.name
            real = place.resolve() if entry.is_symlink() else place
            if place in followed or any(above.is_relative_to(real) for above in trail):
                continue
            if entry.is_symlink():
                followed.add(place)
            waiting.append((f"{prefix}{entry.name}/", (*trail, real)))
        yield prefix, trail[-1], files


def _class_files(folder: Path) -> list[str]:
    """Here a folder's place is its label, so none may be lost, or be reached by two ways."""
    files, reached = [], dict[Path, str]()
    for prefix, real, inside in _walk(folder):
        if inside is None:
            raise SpilloverError(f"{folder / prefix} cannot be read. Check its permissions.")
        for entry in inside:
            _refuse_dangling(entry)
        images = [prefix + entry.name for entry in inside if is_image(entry.name)]
        first = reached.setdefault(real, prefix)
        if images and first.partition("/")[0] != prefix.partition("/")[0]:
            raise SpilloverError(
                f"Through a link, {folder / first} and {folder / prefix} are one folder, whose "
                "images would have two labels. Remove the link."
            )
        files += images
    return sorted(files)


def unlabelled_images(folder: Path) -> Listing:
    """Every image below the folder, with the label 0: for sets that take theirs from clean data."""
    files = image_files(folder)
    paths = [folder / name for name in files]
    return Listing(str(folder), files, np.zeros(len(files), np.int64), in_memory(paths))


def class_folders(folder: Path) -> Listing:
    files = _class_files(folder)
    loose = [name for name in files if "/" not in name]
    if loose:
        raise UnlabelledError(
            f"{folder} has images without a label ({some(loose, 3)}). Put each in its class's "
            "folder, or add a CSV with the columns filename and label."
        )
    if not files:
        raise SpilloverError(
            f"{folder} holds no images. Data is class folders, images with a CSV, Parquet, "
            ".npz, a pair of .npy files, or a CIFAR or MNIST folder from torchvision."
        )
    labels, classes = number_classes(
        unicodedata.normalize("NFC", name.partition("/")[0]) for name in files
    )
    if len(classes) == 1 and is_storage(classes[0]):
        raise UnlabelledError(
            f"{folder} has all its images in {classes[0]}, which is no class. If that holds class "
            "folders, give it to --data. If not, add a CSV with the columns filename and label."
        )
    paths = [folder / name for name in files]
    return Listing(str(folder), files, labels, in_memory(paths), classes, numbered=False)
