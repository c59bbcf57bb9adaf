"""NumPy's arrays on disk, alone or in an archive. The header is judged before anything is read."""

import math
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from spillover.data.columns import LABEL_KEYS
from spillover.data.listing import Indices, Listing
from spillover.data.pixels import Stored, check_shape
from spillover.data.rows import row_listing
from spillover.data.splits import ALL_SPLITS, Use, by_split
from spillover.errors import SpilloverError, first_line, some

MOST_ROWS = 20_000_000
MOST_COLUMN_BYTES = 2**29


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SpilloverError:
        raise
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise SpilloverError(f"Cannot read {path}: {first_line(error)}") from None


class Array:
    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member = path, member
        self.name = f"{member} of {path}" if member else str(path)
        with self._opened() as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = getattr(np.lib.format, f"read_array_header_{1 if old else 2}_0")
            self.shape, self.fortran, self.dtype = read_header(file)
            self.start = file.tell()

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with reading(self.path):
            if self.member is None:
                with self.path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as zipped, zipped.open(f"{self.member}.npy") as npy:
                    yield npy

    def column(self) -> Any:
        if not self.shape or math.prod(self.shape[1:]) != 1:
            raise SpilloverError(f"{self.name} must be one whole number or name per image.")
        if self.shape[0] > MOST_ROWS or self.shape[0] * self.dtype.itemsize > MOST_COLUMN_BYTES:
            raise SpilloverError(
                f"{self.name} is past the limit of {MOST_ROWS:,} rows and "
                f"{MOST_COLUMN_BYTES >> 20} MiB. Save a part of it."
            )
        with self._opened() as file:
            return np.lib.format.read_array(file)

    def stream(self, rows: Indices) -> Iterator[Stored]:
        """Image by image: np.load would hold the whole array."""
        with self._opened() as file:
            if self.fortran:
                yield from self._strided(file, rows)
                return
            length = math.prod(self.shape[1:]) * self.dtype.itemsize
            for row in rows.tolist():
                file.seek(self.start + row * length)
                yield np.frombuffer(file.read(length), self.dtype).reshape(self.shape[1:])

    def _strided(self, file: IO[bytes], rows: Indices) -> Iterator[Stored]:
        """In column order each image is spread over the whole file, so the file is mapped."""
        with tempfile.TemporaryFile() as unpacked:
            if self.member is not None:
                shutil.copyfileobj(file, unpacked)
                file = unpacked
            mapped = np.memmap(file, self.dtype, "r", self.start, self.shape, "F")
            yield from (np.array(mapped[row]) for row in rows)


def array_images(
    images: Array, columns: dict[str, Array], classes: Array | None = None, use: Use = "evaluate"
) -> Listing:
    """The first of the columns is the labels."""
    labels = next(iter(columns.values()))
    if len(images.shape) < 3 or images.shape[:1] != labels.shape[:1]:
        raise SpilloverError(
            f"{images.path} has labels shaped {labels.shape} for images shaped {images.shape}."
        )
    if images.dtype.kind not in "buif":
        raise SpilloverError(f"{images.name} holds {images.dtype}, not pixels.")
    check_shape(images.shape[1:], f"Each image in {images.name}")
    cells = {name: array.column() for name, array in columns.items()}
    return row_listing(str(images.path), cells, images.stream, classes and classes.column(), use)


def npy_images(images: Path, labels: Path | None = None) -> Listing:
    array = Array(images)
    if len(array.shape) < 3:
        raise SpilloverError(
            f"{images} is shaped {array.shape}, so it holds no images. Give --data their file."
        )
    return array_images(array, {"labels": Array(labels or _labels_beside(images))})


def npy_folder(folder: Path, files: list[Path], use: Use) -> Listing:
    def read(chosen: list[Path]) -> Listing:
        if len(chosen) != 1:
            raise SpilloverError(
                f"{folder} has {len(chosen)} arrays of images among "
                f"{some(file.name for file in files)}. Give --data the one to use."
            )
        return npy_images(chosen[0])

    stacks = [file for file in files if len(Array(file).shape) >= 3]
    return by_split(
        folder, use, ((min(_words(f) & ALL_SPLITS, default=None), f) for f in stacks), read
    )


def _words(path: Path) -> set[str]:
    """Of x_test, testX and Xtest alike."""
    splits = "|".join(sorted(ALL_SPLITS, key=len, reverse=True))
    spaced = re.sub(rf"(?<![a-z])([xy]?)({splits})([xy]?)(?![a-z])", r"\1 \2 \3", path.stem.lower())
    return set(re.findall(r"[^\W_]+", spaced))


def _labels_beside(images: Path) -> Path:
    """The file whose name says labels, and otherwise says the most of what the images' does."""
    fitting = {
        file: len(rest)
        for file in sorted(images.parent.glob("[!.]*.npy"))
        if file != images
        and _words(file) & set(LABEL_KEYS)
        and (rest := _words(file) - {*LABEL_KEYS, "true"}) <= _words(images)
    }
    best = [file for file, shared in fitting.items() if shared == max(fitting.values())]
    if len(best) != 1:
        found = f"has several ({some(file.name for file in best)})" if best else "has none"
        raise SpilloverError(
            f"{images} needs one file of labels beside it, and {found}. Name the two alike, as in "
            "images.npy and labels.npy, or x_test.npy and y_test.npy."
        )
    return best[0]
