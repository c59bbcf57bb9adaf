"""Crafted sets on disk: lossless images, their labels, and a manifest of how they were made."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from spillover.data.folders import entries
from spillover.data.images import ahead
from spillover.data.label_file import labelled_images, read_label_file
from spillover.data.listing import Indices, Listing
from spillover.data.pixels import Pixels, encode
from spillover.data.sources import open_data
from spillover.errors import SpilloverError
from spillover.files import read_versioned, write_atomically, write_json
from spillover.names import distinct, safe_name

FORMAT = 1
MANIFEST = "manifest.json"
LABELS = "labels.csv"
IMAGES = "images"


def _file_names(sources: Sequence[str]) -> list[str]:
    paths = [PurePosixPath(source).with_suffix("") for source in sources]
    stems = Counter(path.name.casefold() for path in paths)
    names = (path.name if stems[path.name.casefold()] == 1 else str(path) for path in paths)
    return [f"{name}.png" for name in distinct(map(safe_name, names))]


def write_set(
    folder: Path,
    images: Iterable[Pixels],
    sources: Sequence[str],
    labels: Indices,
    facts: dict[str, Any],
) -> None:
    """The labels come last: a set that has them is whole."""
    files = _file_names(sources)
    listed = dict(zip(files, sources, strict=True))
    write_json(folder / MANIFEST, {"format": FORMAT, **facts, "sources": listed})
    (folder / IMAGES).mkdir(exist_ok=True)
    for file, content in zip(files, ahead(encode, images), strict=True):
        (folder / IMAGES / file).write_bytes(content)
    table = io.StringIO()
    rows = [("filename", "label"), *zip(files, labels.tolist(), strict=True)]
    csv.writer(table, lineterminator="\n").writerows(rows)
    write_atomically(folder / LABELS, table.getvalue())


def write_index(folder: Path, subfolders: Sequence[str]) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, "sets": list(subfolders)})


def remove_sets(folder: Path) -> None:
    """Only the files that a manifest lists, so nothing of the user's goes with them."""
    manifest = read_manifest(folder)
    if not manifest:
        return
    (folder / LABELS).unlink(missing_ok=True)
    for name in manifest.get("sets", ()):
        remove_sets(folder / Path(name).name)
    for file in manifest.get("sources", ()):
        (folder / IMAGES / Path(file).name).unlink(missing_ok=True)
    (folder / MANIFEST).unlink()
    for emptied in (IMAGES, *manifest.get("sets", ())):
        with suppress(OSError):
            (folder / Path(emptied).name).rmdir()


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / MANIFEST, FORMAT) if (folder / MANIFEST).is_file() else {}


def sets_in(path: Path) -> list[Path]:
    """The path itself, or its sets if it is a folder of several."""
    if names := read_manifest(path).get("sets"):
        return [path / name for name in names]

    def is_imagenet_set(folder: Path) -> bool:
        return any(re.fullmatch(r"n\d{8}", e.name) and e.is_dir() for e in entries(folder))

    folders = [entry for entry in entries(path) if entry.is_dir()] if path.is_dir() else []
    return folders if folders and all(map(is_imagenet_set, folders)) else [path]


def open_set(path: Path) -> tuple[Listing, dict[str, Any]]:
    manifest = read_manifest(path)
    if not manifest:
        return open_data(path), manifest
    if not (path / LABELS).exists():
        raise SpilloverError(f"{path} has no {LABELS}. Run its `craft` command again to finish it.")
    listing = labelled_images(read_label_file(path / LABELS), path / IMAGES)
    classes = tuple(manifest["classes"]) if manifest.get("classes") else None
    return replace(listing, classes=classes), manifest
