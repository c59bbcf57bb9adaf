"""Images in one folder per class."""

import os
import unicodedata
from pathlib import Path

from spillover.data.listing import Listing, UnlabelledError, in_memory, number_classes
from spillover.data.pixels import SUFFIXES
from spillover.errors import SpilloverError, some


def is_stray(name: str) -> bool:
    """Left by an operating system or a notebook, not by the user."""
    return name.startswith(".") or name in {"__MACOSX", "__pycache__"}


def entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_stray(entry.name))


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES and not is_stray(name)


def image_files(folder: Path) -> list[str]:
    """Paths below the folder, relative to it, in an order that no file system changes."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_stray(name)]
        relative = Path(parent).relative_to(folder).as_posix()
        prefix = "" if relative == "." else f"{relative}/"
        found += [prefix + name for name in files if is_image(name)]
    return sorted(found)


def class_folders(folder: Path) -> Listing:
    files = image_files(folder)
    loose = [name for name in files if "/" not in name]
    if loose:
        raise UnlabelledError(
            f"{folder} has images without a label ({some(loose, 3)}). Put each in its class's "
            "folder, or add a CSV with the columns filename and label."
        )
    if not files:
        raise SpilloverError(
            f"{folder} holds no images. Data is class folders, images with a CSV, Parquet, "
            ".npz, or a CIFAR or MNIST folder from torchvision."
        )
    labels, classes = number_classes(
        unicodedata.normalize("NFC", name.partition("/")[0]) for name in files
    )
    paths = [folder / name for name in files]
    return Listing(str(folder), files, labels, in_memory(paths), classes, numbered=False)
