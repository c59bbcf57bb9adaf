"""Each target's predictions on each set. They are keyed by the very pixels that it saw."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from spillover import ranks
from spillover.data.images import Images, ahead
from spillover.data.pixels import Pixels, decode, encode
from spillover.files import key_of
from spillover.models.scoring import FORWARD_COST, to_tensor
from spillover.progress import progress
from spillover.study.crafting import Crafter
from spillover.study.external import in_levels
from spillover.study.sample import Sample, shards_of
from spillover.study.schedule import Row
from spillover.study.workspace import Workspace, own_share


@dataclass(frozen=True)
class Piece:
    """One shard of a set."""

    key: str
    rows: range
    load: Callable[[], list[Pixels]]
    """The images in order, as one array for each run of equal sizes."""


def clean_pieces(sample: Sample, limit: int | None) -> list[Piece]:
    def load(rows: range) -> list[Pixels]:
        return [sample.pixels(rows)]

    return [Piece(sample.key(rows), rows, partial(load, rows)) for rows in sample.shards(limit)]


def crafted_pieces(crafter: Crafter, row: Row) -> list[Piece]:
    jpeg = row.job.attack and row.job.attack.jpeg

    def load(rows: range) -> list[Pixels]:
        pixels = crafter.read(row.job, rows, row.eps, "pixels")
        return [np.stack([decode(encode(p, jpeg), "") for p in pixels]) if jpeg else pixels]

    return [
        Piece(
            key_of(str(crafter.read(row.job, rows, row.eps, "digest")), jpeg),
            rows,
            partial(load, rows),
        )
        for rows in crafter.sample.shards(row.job.limit)
    ]


def untouched_pieces(images: Images, shard_length: int) -> list[Piece]:
    def load(rows: range) -> list[Pixels]:
        runs = groupby(ahead(images.pixels, rows), key=lambda pixels: pixels.shape)
        return [np.stack(list(run)) for _, run in runs]

    return [
        Piece(key_of(images.digests[rows].tolist()), rows, partial(load, rows))
        for rows in shards_of(len(images), shard_length)
    ]


@dataclass(frozen=True)
class Request:
    target: str
    pieces: Sequence[Piece]
    exact: bool = False
    """For examples crafted on this very model, which may exploit its bf16 copy's rounding."""


class Scores:
    """One file for each target and shard holds that shard of every set."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._read: dict[tuple[str, int], dict[str, Pixels]] = {}

    def _job(self, target: str) -> str:
        return f"score-{self.workspace.model_key(target)}"

    def _stored(self, job: str, start: int) -> dict[str, Pixels]:
        if (job, start) not in self._read:
            self._read[job, start] = self.workspace.folder.read(job, str(start))
        return self._read[job, start]

    def predictions(self, target: str, pieces: Sequence[Piece]) -> Pixels:
        job = self._job(target)
        return np.concatenate([self._stored(job, p.rows.start)[p.key] for p in pieces])

    def run(self, requests: Iterable[Request], verb: str = "score") -> None:
        names: dict[str, str] = {}
        wanted: dict[str, dict[int, dict[str, tuple[Piece, bool]]]] = {}
        for request in requests:
            job = self._job(request.target)
            names.setdefault(job, request.target)
            for piece in request.pieces:
                shard = wanted.setdefault(job, defaultdict(dict))[piece.rows.start]
                shard[piece.key] = piece, request.exact

        def missing(unit: tuple[str, int]) -> list[tuple[Piece, bool]]:
            stored = self._stored(*unit)
            return [entry for key, entry in wanted[unit[0]][unit[1]].items() if key not in stored]

        units = [(job, start) for job in wanted for start in wanted[job]]
        share = own_share(units, lambda unit: not missing(unit))
        for job, group in groupby(share, key=lambda unit: unit[0]):
            shards = {start: missing((job, start)) for _, start in group}
            self._score(job, names[job], shards, verb)
        ranks.wait()
        if ranks.count() > 1:
            self._read.clear()

    def _score(
        self, job: str, target: str, shards: dict[int, list[tuple[Piece, bool]]], verb: str
    ) -> None:
        pieces = [piece for entries in shards.values() for piece, _ in entries]
        total, model = sum(len(piece.rows) for piece in pieces), None
        with progress(f"{verb} {target}", total) as advance:
            for start, entries in shards.items():
                stored = self._stored(job, start)
                for piece, exact in entries:
                    # Not read ahead: np.load uses ast, which is not thread-safe in Python 3.11.
                    batches = [to_tensor(pixels) for pixels in piece.load()]
                    shape = tuple(batches[0].shape[1:])
                    model = model or self.workspace.tuned(target, shape, FORWARD_COST * total)
                    found = [model.predict(batch, exact).numpy() for batch in batches]
                    stored[piece.key] = np.concatenate(found).astype(np.int32)
                    advance(len(piece.rows))
                self.workspace.folder.write(job, str(start), stored)

    def rms(self, sample: Sample, pieces: Sequence[Piece]) -> float:
        """Of the change from the clean images, in levels."""
        total = 0.0
        for piece in pieces:
            name = key_of(piece.key, sample.key(piece.rows))
            if not self.workspace.folder.has("rms", name):
                change = in_levels(piece.load()[0]) - sample.pixels(piece.rows)
                squares = np.square(change, out=change).mean((1, 2, 3))
                self.workspace.folder.write("rms", name, {"squares": squares})
            total += float(self.workspace.folder.read("rms", name)["squares"].sum())
        return float(np.sqrt(total / pieces[-1].rows.stop))
