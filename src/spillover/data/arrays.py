"""Images held as arrays: .npz files, torchvision's downloads, mlxtend's digits, any Dataset."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spillover.data.listing import Indices, Listing, in_memory, number_classes
from spillover.data.pixels import Stored
from spillover.errors import SpilloverError, first_line, import_extra

DIGITS = tuple("0123456789")
TORCHVISION_FOLDERS = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}


def _listing(origin: str, labels: Any, stream: Any, classes: Any = None) -> Listing:
    labels = np.asarray(labels)
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    names = [f"row-{row:07d}" for row in range(len(labels))]
    if labels.ndim == 1 and labels.dtype.kind in "US":
        numbers, classes = number_classes(labels.astype(str).tolist())
        return Listing(origin, names, numbers, stream, classes, numbered=False)
    if labels.ndim != 1 or (labels != np.round(labels)).any():
        raise SpilloverError(f"{origin}: labels must be one whole number or name per image.")
    classes = None if classes is None else tuple(map(str, classes))
    return Listing(origin, names, labels.astype(np.int64), stream, classes)


def npz_images(path: Path, splits: tuple[str, ...]) -> Listing:
    pairs: list[tuple[str, str, str | None]]
    pairs = [("images", "labels", None), ("x", "y", None), ("X", "y", None)]
    for split in reversed(splits):
        pairs.insert(0, (f"x_{split}", f"y_{split}", split))
        pairs.insert(0, (f"{split}_images", f"{split}_labels", split))
    try:
        with np.load(path) as arrays:
            pair = next((pair for pair in pairs if {*pair[:2]} <= {*arrays}), None)
            if pair is None:
                raise ValueError(f"it needs the arrays images and labels, and has {arrays.files}")
            labels, classes = arrays[pair[1]], arrays.get("classes")
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise SpilloverError(f"Cannot read {path}: {first_line(error)}") from None

    def stream(rows: Indices) -> Iterator[Stored]:
        # Read image by image: np.load would hold the whole array.
        with zipfile.ZipFile(path) as archive, archive.open(f"{pair[0]}.npy") as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = getattr(np.lib.format, f"read_array_header_{1 if old else 2}_0")
            shape, fortran, dtype = read_header(file)
            if len(shape) < 3 or shape[0] != len(labels) or dtype.hasobject:
                raise SpilloverError(f"{path} has {len(labels)} labels for images shaped {shape}.")
            if fortran:
                yield from np.load(path)[pair[0]][rows]
                return
            start, length = file.tell(), int(np.prod(shape[1:])) * dtype.itemsize
            for row in rows:
                file.seek(start + int(row) * length)
                yield np.frombuffer(file.read(length), dtype).reshape(shape[1:])

    return replace(_listing(str(path), labels, stream, classes), split=pair[2])


def torchvision_images(folder: Path, train: bool) -> Listing | None:
    """A download of torchvision's, given as its own folder or as the root above it."""
    found = [
        (candidate, kind)
        for name, kind in {**TORCHVISION_FOLDERS, "MNIST": "MNIST"}.items()
        for candidate in (folder.resolve(), folder / name)
        if candidate.name == name and (candidate / ("raw" if kind == "MNIST" else "")).is_dir()
    ]
    if not found:
        return None
    if len(found) > 1:
        raise SpilloverError(f"{folder} holds several data sets. Name one, such as {found[0][0]}.")
    import torchvision

    place, kind = found[0]
    try:
        # torchvision checks CIFAR's checksums before it unpickles anything.
        dataset = getattr(torchvision.datasets, kind)(place.parent, train=train)
    except RuntimeError:
        raise SpilloverError(f"{place} is incomplete or damaged. Download it again.") from None
    classes = DIGITS if kind == "MNIST" else dataset.classes
    listing = _listing(str(place), dataset.targets, in_memory(np.asarray(dataset.data)), classes)
    return replace(listing, split="train" if train else "test")


def digits() -> Listing:
    """The 5,000 MNIST digits that come with mlxtend."""
    import pandas as pd

    package = Path(str(import_extra("mlxtend", "demo").__file__)).parent
    # mlxtend's own reader takes several seconds.
    table = pd.read_csv(package / "data/data/mnist_5k.csv.gz", header=None).to_numpy(np.uint8)
    return _listing("digits", table[:, -1], in_memory(table[:, :-1].reshape(-1, 28, 28)), DIGITS)


def dataset_images(dataset: Any) -> Listing:
    """Anything indexed that gives (image, label): a torch Dataset, or a list of pairs."""
    origin = type(dataset).__name__
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SpilloverError(f"Data is a path or an indexed Dataset with a length, not {origin}.")

    def item(row: int) -> tuple[Any, Any]:
        entry = dataset[row]
        if not isinstance(entry, tuple | list) or len(entry) < 2:
            raise SpilloverError(f"{origin} must give (image, label) pairs.")
        return entry[0], entry[1]

    def stream(rows: Indices) -> Iterator[Stored]:
        for row in rows.tolist():
            image = item(row)[0]
            yield image if isinstance(image, Image.Image) else _array(image)

    # Only torchvision's own classes are known to return `targets` as they stand.
    stock = type(dataset).__module__.startswith("torchvision.")
    untransformed = getattr(dataset, "target_transform", None) is None
    if stock and untransformed and hasattr(dataset, "targets"):
        labels = dataset.targets
    else:
        labels = [_array(item(row)[1]) for row in range(len(dataset))]
    classes = getattr(dataset, "classes", None) if untransformed else None
    return _listing(origin, labels, stream, classes)


def _array(value: Any) -> Any:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
