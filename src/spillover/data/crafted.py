"""Crafted sets on disk: lossless images, their labels, and a manifest of how they were made."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from spillover.data.folders import entries
from spillover.data.images import ahead
from spillover.data.label_file import labelled_images, read_label_file
from spillover.data.listing import Indices, Listing
from spillover.data.pixels import CorruptImageError, Pixels, decode, encode
from spillover.data.sources import open_data
from spillover.errors import SpilloverError
from spillover.files import read_versioned, write_atomically, write_json
from spillover.names import distinct, safe_name

FORMAT = 2
MANIFEST = "manifest.json"
LABELS = "labels.csv"
IMAGES = "images"


def _file_names(sources: Sequence[str]) -> list[str]:
    paths = [PurePosixPath(source).with_suffix("") for source in sources]
    stems = Counter(path.name.casefold() for path in paths)
    names = (path.name if stems[path.name.casefold()] == 1 else str(path) for path in paths)
    return [f"{name}.png" for name in distinct(map(safe_name, names))]


@dataclass(frozen=True)
class Export:
    title: str
    images: Callable[[], Iterable[Pixels]]
    sources: Sequence[str]
    labels: Indices
    goals: Indices | None
    facts: dict[str, Any]


def add_sets(folder: Path, exports: Sequence[Export]) -> list[str]:
    """Each set's subfolder, or "" for the top, which goes to a first set that comes alone.

    A set that the folder already holds stays where it is, and so does every other.
    """
    places = []
    for export in exports:
        top = read_manifest(folder)
        listed = top.get("sets", [])
        place = next((name for name in ["", *listed] if _may_hold(folder / name, export)), None)
        if place is None and not top and len(exports) == 1 and not (folder / IMAGES).exists():
            place = ""
        if place is None:
            # A kill can leave a subfolder listed, and empty. It is taken again.
            begun = [name for name in listed if not (folder / name / MANIFEST).exists()]
            taken = [entry.name for entry in folder.iterdir() if entry.name not in begun]
            place = distinct([*taken, safe_name(export.title)])[-1]
            if place not in listed:
                write_json(folder / MANIFEST, top | {"format": FORMAT, "sets": [*listed, place]})
        _write_set(folder / place, export)
        places.append(place)
    return places


def _may_hold(folder: Path, export: Export) -> bool:
    """Whether writing the set there would only complete it, or change nothing."""
    manifest, files = read_manifest(folder), _file_names(export.sources)
    stated = (manifest.get("surrogate", {}).get("name"), *map(manifest.get, ("attack", "eps")))
    own = export.facts["surrogate"]["name"], export.facts["attack"], export.facts["eps"]
    if stated != own or manifest["sources"] != dict(zip(files, export.sources, strict=True)):
        return False

    def is_kept(file: str, pixels: Pixels) -> bool:
        stored = _stored(folder / IMAGES / file)
        return stored is None or np.array_equal(stored, pixels)

    return all(map(is_kept, files, export.images()))


def _stored(path: Path) -> Pixels | None:
    """Its pixels, since another release of Pillow writes other bytes for the same ones."""
    try:
        return decode(path, path.name)
    except CorruptImageError:
        return None


def _write_set(folder: Path, export: Export) -> None:
    """The labels come last: a set that has them is whole."""
    files = _file_names(export.sources)
    listed = {"sources": dict(zip(files, export.sources, strict=True))}
    write_json(
        folder / MANIFEST, read_manifest(folder) | {"format": FORMAT} | export.facts | listed
    )
    (folder / IMAGES).mkdir(exist_ok=True)
    is_whole = (folder / LABELS).exists()
    for file, content in zip(files, ahead(encode, export.images()), strict=True):
        path = folder / IMAGES / file
        if not is_whole:
            path.write_bytes(content)
        elif _stored(path) is None:
            write_atomically(path, content)
    columns = {"filename": files, "label": export.labels.tolist()}
    if export.goals is not None:
        columns["targeted_label"] = export.goals.tolist()
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(
        [columns, *zip(*columns.values(), strict=True)]
    )
    write_atomically(folder / LABELS, table.getvalue())


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / MANIFEST, FORMAT) if (folder / MANIFEST).is_file() else {}


def sets_in(path: Path) -> list[Path]:
    """The path itself, or its sets if it is a folder of several."""
    if (manifest := read_manifest(path)).get("sets"):
        return [path] * ("sources" in manifest) + [path / name for name in manifest["sets"]]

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
