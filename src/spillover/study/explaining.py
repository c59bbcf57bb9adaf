"""Attributions and input gradients of each model, and how alike they are between models."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover import attacks, ranks
from spillover.data.pixels import Pixels
from spillover.files import key_of
from spillover.models.scoring import as_floats, to_tensor
from spillover.progress import progress
from spillover.study.attack_plans import VERSION
from spillover.study.sample import Sample, shards_of
from spillover.study.schedule import Schedule
from spillover.study.workspace import Workspace, own_share

SHOWN_IMAGES = 4
MAPS = ("attribution", "gradient")


class Explainer:
    def __init__(self, workspace: Workspace, sample: Sample, schedule: Schedule) -> None:
        assert schedule.config.explain is not None
        self.workspace, self.sample, self.models = workspace, sample, schedule.explained
        self.path_points = schedule.config.explain.path_points
        self.count = sample.count(schedule.explain_limit)
        # Comparing them holds a shard of every model at once, so these shards are short.
        self.shards = shards_of(self.count, max(SHOWN_IMAGES, sample.shard_length // 4))

    def _place(self, name: str, rows: range) -> tuple[str, str]:
        key = key_of(VERSION, self.workspace.model_key(name), self.path_points)
        return f"explain-{key}", self.sample.key(rows)

    def run(self) -> None:
        folder, shape = self.workspace.folder, self.sample.shape
        units = [(name, rows) for name in self.models for rows in self.shards]
        share = own_share(units, lambda unit: folder.has(*self._place(*unit)))
        for name, group in groupby(share, key=lambda unit: unit[0]):
            shards = [rows for _, rows in group]
            model = self.workspace.tuned(name, shape, self.count * self.path_points)
            # bf16 blurs the gradients of ST models more than AT models', and would bias the test.
            model.pin(shape, replace(model.engine(shape, 0).tuning, dtype="fp32"))
            with progress(f"explain {name}", sum(map(len, shards))) as advance:
                for rows in shards:
                    images = as_floats(to_tensor(self.sample.pixels(rows)))
                    labels = torch.from_numpy(self.sample.labels[rows])
                    maps = attacks.integrated_gradients(model, images, labels, self.path_points)
                    gradients = attacks.input_gradients(model, images, labels)
                    arrays = dict(zip(MAPS, map(_unit, (maps.sum(1), gradients)), strict=True))
                    folder.write(*self._place(name, rows), arrays)
                    advance(len(rows))
        ranks.wait()

    def pictures(self) -> dict[str, Pixels]:
        """Cosines as models x models x images, and the first images' maps."""
        cosines: dict[str, list[Tensor]] = {kind: [] for kind in MAPS}
        pictures = {"explained_images": self.sample.pixels(self.shards[0])[:SHOWN_IMAGES]}
        for rows in self.shards:
            stored = [self.workspace.folder.read(*self._place(name, rows)) for name in self.models]
            for kind in MAPS:
                maps = np.stack([arrays[kind] for arrays in stored])
                vectors = torch.from_numpy(maps).flatten(2).float()
                cosines[kind].append(torch.einsum("aif,bif->abi", vectors, vectors))
                if kind == "attribution":
                    pictures.setdefault("attributions", maps[:, :SHOWN_IMAGES])
        return pictures | {f"{kind}_cosine": torch.cat(cosines[kind], 2).numpy() for kind in MAPS}


def _unit(maps: Tensor) -> Pixels:
    vectors = F.normalize(maps.flatten(1).double(), eps=1e-300)
    return vectors.view_as(maps).to(torch.float16).numpy()
