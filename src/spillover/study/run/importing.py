"""Sets crafted elsewhere: what is known of them, and their pairing with clean images."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from spillover.attacks.norms import ball_around
from spillover.data.crafted import open_set, sets_in
from spillover.data.folders import unlabelled_images
from spillover.data.images import Images, ahead, load_images
from spillover.data.listing import Indices, Listing, UnlabelledError
from spillover.data.pixels import Pixels, Resize
from spillover.data.sampling import repeats, sample_order
from spillover.engine.passes import to_tensor
from spillover.errors import SpilloverError, some
from spillover.files import key_of
from spillover.models.info import ModelInfo
from spillover.study.plan.schedule import ImportRow
from spillover.study.run.sample import Sample, shard_length, shards_of
from spillover.study.run.sets import ImageSet, Piece, in_levels
from spillover.threat import LEVELS, Norm, Threat

UNKNOWN_ATTACK = "unknown"


@dataclass
class Offered:
    """A set on disk, before its images are read."""

    row: ImportRow
    path: Path
    listing: Listing
    surrogate: ModelInfo
    attack: str
    norm: Norm
    eps: float | None
    passes: float | None
    queries: float | None
    resize: Resize | None
    sources: list[str]
    """The clean image that each was made from: its name, or one with the same stem."""
    targeted: bool
    goals: Indices | None = None

    def as_set(self, images: Images, positions: Indices) -> ImageSet:
        def load(rows: range) -> list[Pixels]:
            runs = groupby(ahead(images.pixels, rows), key=lambda pixels: pixels.shape)
            return [np.stack(list(run)) for _, run in runs]

        height, width = images.sizes[0].tolist()
        pieces = [
            Piece(key_of(images.digests[r].tolist()), r.start, positions[r], partial(load, r))
            for r in shards_of(len(images), shard_length((height, width), 0, "cpu"))
        ]
        return ImageSet(
            pieces, self.row.targets, self.attack, self.norm, self.eps, self.surrogate, self.passes,
            self.queries, None if self.goals is None else self.goals[images.rows],
        )  # fmt: skip


def open_offered(rows: list[ImportRow], clean: Listing | None) -> list[Offered]:
    sets = [
        _open(row, path, clean)
        for row in rows
        for path in sets_in(Path(row.examples.path).expanduser())
    ]
    paths_of = defaultdict(set)
    for each in sets:
        paths_of[each.surrogate.name, each.attack, each.norm, each.eps].add(each.path.resolve())
    for each in sets:
        if len(paths := paths_of[each.surrogate.name, each.attack, each.norm, each.eps]) > 1:
            depth = next(
                d for d in range(1, 99) if len({p.parts[-d:] for p in paths}) == len(paths)
            )
            name = "/".join(each.path.resolve().parts[-depth:])
            each.surrogate = replace(each.surrogate, name=name)
    return sets


def _listing(path: Path, clean: Listing | None, targeted: bool) -> tuple[Listing, dict[str, Any]]:
    """A folder of images without labels takes those of the clean images."""
    try:
        return open_set(path)
    except UnlabelledError as error:
        if clean is None or not path.is_dir():
            raise UnlabelledError(f"{error} Or give their clean images as --data.") from None
    bare = unlabelled_images(path)
    rows = clean_rows(bare.names, path, clean)
    goals = clean.goals[rows] if targeted and clean.goals is not None else None
    numbering: dict[str, Any] = {"classes": clean.classes, "numbered": clean.numbered}
    return replace(bare, labels=clean.labels[rows], goals=goals, **numbering), {}


def _open(row: ImportRow, path: Path, clean: Listing | None) -> Offered:
    listing, manifest = _listing(path, clean, row.examples.targeted)
    stated, table = row.examples, row.table
    known = {f.name for f in fields(ModelInfo)} & manifest.get("surrogate", {}).keys()
    stem = path.stem if path.is_file() else path.resolve().name
    info = replace(ModelInfo(stem), **{key: manifest["surrogate"][key] for key in known})
    facts = stated.model_dump(include={"training", "arch", "family", "kind"}, exclude_none=True)
    # A manifest of format 1 names no norm.
    written = manifest.get("norm", "linf") if manifest else None
    eps, norm = stated.eps, stated.norm or written or table.norm
    if eps is None and not table.surrogates and "eps" in table.model_fields_set:
        eps, norm = table.eps[0], stated.norm or (norm if table.norm == "linf" else table.norm)
    if eps is None and norm == written:
        eps = manifest.get("eps")
    return Offered(
        row,
        path,
        listing,
        replace(info, name=stated.surrogate or info.name, **facts),
        stated.attack or manifest.get("attack", UNKNOWN_ATTACK),
        norm,
        eps and Threat.of(eps, norm).eps,
        manifest.get("passes"),
        manifest.get("queries"),
        manifest.get("resize"),
        [manifest.get("sources", {}).get(name, name) for name in listing.names],
        stated.targeted or (listing.goals is not None and bool((listing.goals >= 0).all())),
    )


def stem_of(name: str) -> str:
    return PurePosixPath(name).stem


def clean_rows(sources: Sequence[str], path: Path, clean: Listing) -> Indices:
    """The row of the clean data that each example was made from."""
    by_name = {name: row for row, name in enumerate(clean.names)}
    by_stem = defaultdict(list)
    for row, name in enumerate(clean.names):
        by_stem[stem_of(name)].append(row)
    rows, unpaired = [], []
    for source in sources:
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
            f"Each image of {path} needs one image with its stem in {clean.origin}, "
            f"and its own. Unpaired: {some(unpaired) or 'two share one'}."
        )
    return np.array(rows)


def load_alone(given: Offered, labels: Indices, seed: int, skip_corrupt: bool) -> Images:
    rows = sample_order(labels, seed)[: given.row.limit]
    images = load_images(given.listing, rows, skip_corrupt=skip_corrupt, keep_floats=True)
    return images.take(np.flatnonzero(~repeats(images)))


def shared_positions(
    given: Offered, images: Images, labels: Indices, known: dict[tuple[str, int, int], str]
) -> Indices:
    """Without clean data, examples with one stem and label count as made from one image."""
    repeats: Counter[tuple[str, int]] = Counter()
    identities = []
    for row, label in zip(images.rows, labels[images.rows].tolist(), strict=True):
        repeats[identity := (stem_of(given.sources[row]), label)] += 1
        identities.append((*identity, repeats[identity]))
        known.setdefault(identities[-1], given.sources[row])
    positions = {identity: position for position, identity in enumerate(known)}
    return np.array([positions[identity] for identity in identities])


def load_paired(
    given: Offered, labels: Indices, sample: Sample, skip_corrupt: bool
) -> tuple[Images, Indices]:
    """The examples of the sample's images, and those images' positions."""
    position_of = {row: p for p, row in enumerate(sample.images.rows[: given.row.limit].tolist())}
    positions = np.array(
        [
            position_of.get(row, -1)
            for row in clean_rows(given.sources, given.path, sample.images.listing)
        ]
    )
    rows = np.argsort(positions, kind="stable")[(positions < 0).sum() :]
    images = load_images(given.listing, rows, skip_corrupt=skip_corrupt, keep_floats=True)
    positions = positions[images.rows]
    if (differ := labels[images.rows] != sample.labels[positions]).any():
        names = some(np.array(images.names)[differ])
        raise SpilloverError(f"{given.path} and the clean data give different labels to {names}.")
    if images.shared_size != sample.size:
        raise SpilloverError(
            f"To be paired with clean images, all of {given.path} must have the study's size, "
            f"{sample.size[0]}x{sample.size[1]}. Score it without --data, or on its own."
        )
    return images, positions


def within_budget(
    given: Offered, images: ImageSet, sample: Sample, grey: bool
) -> tuple[ImageSet, list[str]]:
    """Checks the budget, or measures it if none is stated. Also gives notes."""
    lengths, rises = [], []
    for piece in images.pieces:
        change = to_tensor(in_levels(piece.load()[0]) - sample.pixels(piece.images))
        lengths.append(ball_around(change[:0], Threat(given.norm, 0), grey).length(change))
        rises.append(float(change.max()))
    levels, worst = (part.item() for part in torch.cat(lengths).max(0))
    # Cutting off fractions, in place of rounding them, can take a pixel one level further down.
    is_cut = given.norm == "linf" and max(rises) > 0 and levels == max(rises) + 1
    if is_cut and (given.eps is None or round(given.eps * LEVELS, 2) == max(rises)):
        note = (
            f"{given.path} passes its budget of {max(rises):g}/255 by one level, downward only, as "
            "images do that were truncated when saved. They are scored as they are."
        )
        return replace(images, eps=max(rises) / LEVELS), [note]
    if given.eps is None:
        return replace(images, eps=round(levels, 3) / LEVELS), []
    if levels > given.eps * LEVELS + 0.01 and not given.row.examples.lossy:
        raise SpilloverError(
            f"The example of {sample.images.names[images.images[int(worst)]]} in {given.path} is "
            f"{Threat(given.norm, levels / LEVELS)} from its clean image, past the budget of "
            f"{Threat(given.norm, given.eps)}. Check --resize; if the set was saved as JPEG, pass "
            "--lossy."
        )
    return images, []
