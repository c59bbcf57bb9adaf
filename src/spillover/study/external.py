"""Sets crafted elsewhere: what is known of them, and their pairing with clean images."""

from collections import defaultdict
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePosixPath

import numpy as np

from spillover.budgets import LEVELS, show_budget
from spillover.data.crafted import open_set, sets_in
from spillover.data.images import Images, load_images
from spillover.data.listing import Indices, Listing, spread_order
from spillover.data.pixels import Pixels, Resize
from spillover.errors import SpilloverError, some
from spillover.store.record import ModelFacts
from spillover.study.sample import Sample
from spillover.study.schedule import ExternalRow

UNKNOWN_ATTACK = "unknown"


@dataclass
class ExternalSet:
    row: ExternalRow
    path: Path
    listing: Listing
    facts: ModelFacts
    attack: str
    eps: float | None
    passes: float | None
    resize: Resize | None
    sources: list[str]
    """The clean image that each was made from: its name, or one with the same stem."""


@dataclass(frozen=True, eq=False)
class LoadedSet:
    given: ExternalSet
    images: Images
    labels: Indices
    positions: Indices | None = None
    """Of the clean images in the sample, where there is one."""
    rms: float | None = None


def open_external(rows: list[ExternalRow]) -> list[ExternalSet]:
    sets = [
        _open(row, path) for row in rows for path in sets_in(Path(row.examples.path).expanduser())
    ]
    paths_of = defaultdict(set)
    for each in sets:
        paths_of[each.facts.name, each.attack, each.eps].add(each.path.resolve())
    for each in sets:
        if len(paths := paths_of[each.facts.name, each.attack, each.eps]) > 1:
            own = each.path.resolve()
            depth = next(
                d for d in range(1, 99) if len({p.parts[-d:] for p in paths}) == len(paths)
            )
            each.facts.name = "/".join(own.parts[-depth:])
    return sets


def _open(row: ExternalRow, path: Path) -> ExternalSet:
    listing, manifest = open_set(path)
    stated = row.examples
    known = {f.name for f in fields(ModelFacts)} & manifest.get("surrogate", {}).keys()
    stem = path.stem if path.is_file() else path.resolve().name
    facts = replace(ModelFacts(stem), **{key: manifest["surrogate"][key] for key in known})
    facts = replace(
        facts,
        name=stated.surrogate or facts.name,
        **stated.model_dump(include={"training", "arch", "family", "kind"}, exclude_none=True),
    )
    sources = [manifest.get("sources", {}).get(name, name) for name in listing.names]
    return ExternalSet(
        row,
        path,
        listing,
        facts,
        stated.attack or manifest.get("attack", UNKNOWN_ATTACK),
        manifest.get("eps") if stated.eps is None else stated.eps,
        manifest.get("passes"),
        manifest.get("resize"),
        sources,
    )


def stem_of(name: str) -> str:
    return PurePosixPath(name).stem


def clean_rows(given: ExternalSet, clean: Listing) -> Indices:
    """The row of the clean data that each example was made from."""
    by_name = {name: row for row, name in enumerate(clean.names)}
    by_stem = defaultdict(list)
    for row, name in enumerate(clean.names):
        by_stem[stem_of(name)].append(row)
    rows, unpaired = [], []
    for source in given.sources:
        matches = [by_name[source]] if source in by_name else by_stem[stem_of(source)]
        if len(matches) > 1:
            folder = PurePosixPath(source).parent
            matches = [row for row in matches if PurePosixPath(clean.names[row]).parent == folder]
        if len(matches) == 1:
            rows += matches
        else:
            unpaired.append(source)
    if unpaired or len(set(rows)) < len(rows):
        raise SpilloverError(
            f"Each image of {given.path} needs one image with its stem in {clean.origin}, "
            f"and its own. Unpaired: {some(unpaired) or 'two share one'}."
        )
    return np.array(rows)


def load_alone(given: ExternalSet, labels: Indices, seed: int, skip_corrupt: bool) -> LoadedSet:
    rows = spread_order(labels, seed)[: given.row.limit]
    images = load_images(given.listing, rows, skip_corrupt=skip_corrupt, keep_floats=True)
    return LoadedSet(given, images, labels[images.rows])


def load_paired(
    given: ExternalSet, labels: Indices, sample: Sample, skip_corrupt: bool
) -> LoadedSet:
    """Also checks the labels and the budget, or measures the budget if none is stated."""
    position_of = {row: p for p, row in enumerate(sample.images.rows[: given.row.limit].tolist())}
    positions = np.array(
        [position_of.get(row, -1) for row in clean_rows(given, sample.images.listing)]
    )
    rows = np.argsort(positions, kind="stable")[(positions < 0).sum() :]
    images = load_images(given.listing, rows, skip_corrupt=skip_corrupt, keep_floats=True)
    positions, labels = positions[images.rows], labels[images.rows]
    if (differ := labels != sample.labels[positions]).any():
        names = some(np.array(images.names)[differ])
        raise SpilloverError(f"{given.path} and the clean data give different labels to {names}.")
    if images.shared_size != sample.size:
        raise SpilloverError(
            f"To be paired with clean images, all of {given.path} must have the study's size, "
            f"{sample.size[0]}x{sample.size[1]}. Score it without --data, or on its own."
        )
    largest, squares = [], []
    for index, position in enumerate(positions):
        clean = sample.images.read([position], sample.size, sample.resize)[0]
        change = in_levels(images.pixels(index)) - clean
        largest.append(float(np.abs(change).max()))
        squares.append(float(np.square(change).mean()))
    if given.eps is None:
        given.eps = round(max(largest), 3) / LEVELS
    elif max(largest) > given.eps * LEVELS + 0.01 and not given.row.examples.lossy:
        raise SpilloverError(
            f"{images.names[int(np.argmax(largest))]} of {given.path} is {max(largest):.4g}/255 "
            f"from its clean image, past the budget of {show_budget(given.eps)}. Check --resize; "
            "if the set was saved as JPEG, pass --lossy."
        )
    return LoadedSet(given, images, labels, positions, float(np.sqrt(np.mean(squares))))


def in_levels(pixels: Pixels) -> Pixels:
    return pixels.astype(np.float32) if pixels.dtype == np.uint8 else pixels * LEVELS
