"""Each target's predictions on each set. They are keyed by the very pixels that it saw."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from spillover.data.listing import Indices
from spillover.data.pixels import Pixels
from spillover.engine.passes import to_tensor
from spillover.engine.predicting import FORWARD_COST
from spillover.study.plan.schedule import Model
from spillover.study.run.sets import ImageSet, Piece
from spillover.study.run.workspace import Advance, Workspace, complete

Scores = dict[tuple[ImageSet, Model], Indices]


def score(workspace: Workspace, sets: Iterable[ImageSet], verb: str = "score") -> Scores:
    scores: Scores = {}
    tasks: dict[str, Scoring] = {}
    wanted = []
    for each in sets:
        for target in each.targets:
            if each.predictions is not None:
                scores[each, target] = each.predictions
                continue
            task = tasks.setdefault(workspace.model_key(target), Scoring(workspace, target, verb))
            task.add(each)
            wanted.append((each, target, task))
    complete(list(tasks.values()))
    return scores | {(each, target): task.predictions(each) for each, target, task in wanted}


class Scoring:
    """One file for each target and shard holds that shard of every set."""

    def __init__(self, workspace: Workspace, target: Model, verb: str) -> None:
        self.workspace, self.target, self.title = workspace, target, f"{verb} {target}"
        self.job = f"score-{workspace.model_key(target)}"
        self._wanted: dict[int, dict[str, Piece]] = defaultdict(dict)
        self._exact: set[str] = set()
        self._read: dict[int, dict[str, Pixels]] = {}

    def add(self, images: ImageSet) -> None:
        for piece in images.pieces:
            self._wanted[piece.start][piece.key] = piece
        # Examples crafted on these weights may exploit the rounding of their bf16 copy.
        info = self.workspace.lineup.info[self.target]
        if images.surrogate and images.surrogate.shares_weights(info):
            self._exact |= {piece.key for piece in images.pieces}

    @property
    def shards(self) -> list[int]:
        return list(self._wanted)

    def _missing(self, start: int) -> list[Piece]:
        wanted = self._wanted[start]
        if not wanted.keys() <= self._read.get(start, {}).keys():
            self._read[start] = self.workspace.folder.read(self.job, str(start))
        return [piece for key, piece in wanted.items() if key not in self._read[start]]

    def images_left(self, start: int) -> int:
        return sum(len(piece.images) for piece in self._missing(start))

    def run(self, shards: list[int], advance: Advance) -> None:
        workspace, model = self.workspace, None
        votes = workspace.lineup.info[self.target].votes
        passes = FORWARD_COST * votes * sum(map(self.images_left, shards))
        for start in shards:
            for piece in self._missing(start):
                batches = [to_tensor(pixels) for pixels in piece.load()]
                model = model or workspace.tuned(self.target, tuple(batches[0].shape[1:]), passes)
                exact, seed = piece.key in self._exact, workspace.config.seed
                found = [model.predict(batch, exact, seed).numpy() for batch in batches]
                self._read[start][piece.key] = np.concatenate(found).astype(np.int32)
                advance(len(piece.images))
            workspace.folder.write(self.job, str(start), self._read[start])

    def predictions(self, images: ImageSet) -> Indices:
        for piece in images.pieces:
            if piece.key not in self._read.get(piece.start, {}):
                # Another rank scored it.
                self._read[piece.start] = self.workspace.folder.read(self.job, str(piece.start))
        return np.concatenate([self._read[piece.start][piece.key] for piece in images.pieces])
