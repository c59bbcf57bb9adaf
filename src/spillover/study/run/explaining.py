"""Attributions and input gradients of each model, and how alike they are between models."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover import attacks, ranks
from spillover.data.pixels import Pixels
from spillover.files import key_of
from spillover.study.plan.attack_plans import VERSION
from spillover.study.plan.schedule import Model
from spillover.study.run.sample import Sample, shards_of
from spillover.study.run.workspace import Advance, Workspace, complete

SHOWN_IMAGES = 4
MAPS = ("attribution", "gradient")


def explain(workspace: Workspace, sample: Sample) -> dict[str, Pixels]:
    """On the first rank: cosines as models x models x images, and the first images' maps."""
    tasks = [Explaining(workspace, sample, model) for model in workspace.schedule.explained]
    complete(tasks)
    if not tasks or ranks.index():
        return {}
    cosines: dict[str, list[Tensor]] = {kind: [] for kind in MAPS}
    pictures = {"explained_images": sample.pixels(tasks[0].shards[0])[:SHOWN_IMAGES]}
    for rows in tasks[0].shards:
        stored = [workspace.folder.read(task.job, sample.key(rows)) for task in tasks]
        for kind in MAPS:
            maps = np.stack([arrays[kind] for arrays in stored])
            vectors = torch.from_numpy(maps).flatten(2).float()
            cosines[kind].append(torch.einsum("aif,bif->abi", vectors, vectors))
            if kind == "attribution":
                pictures.setdefault("attributions", maps[:, :SHOWN_IMAGES])
    return pictures | {f"{kind}_cosine": torch.cat(cosines[kind], 2).numpy() for kind in MAPS}


class Explaining:
    def __init__(self, workspace: Workspace, sample: Sample, model: Model) -> None:
        assert workspace.config.explain is not None
        self.workspace, self.sample, self.model = workspace, sample, model
        self.title, self.path_points = f"explain {model}", workspace.config.explain.path_points
        self.job = f"explain-{key_of(VERSION, workspace.model_key(model), self.path_points)}"
        self.count = sample.count(workspace.schedule.explain_limit)
        # Comparing them holds a shard of every model at once, so these shards are short.
        self.shards = shards_of(self.count, max(SHOWN_IMAGES, sample.shard_length // 4))

    def images_left(self, rows: range) -> int:
        return 0 if self.workspace.folder.has(self.job, self.sample.key(rows)) else len(rows)

    def run(self, shards: list[range], advance: Advance) -> None:
        shape = self.sample.shape
        model = self.workspace.tuned(self.model, shape, self.count * self.path_points)
        # bf16 blurs the gradients of ST models more than AT models', and would bias the test.
        model.pin(shape, replace(model.engine(shape, 0).tuning, dtype="fp32"))
        for rows in shards:
            images, labels = self.sample.tensors(rows)
            maps = attacks.integrated_gradients(model, images, labels, self.path_points)
            gradients = attacks.input_gradients(model, images, labels)
            arrays = dict(zip(MAPS, map(_unit, (maps.sum(1), gradients)), strict=True))
            self.workspace.folder.write(self.job, self.sample.key(rows), arrays)
            advance(len(rows))


def _unit(maps: Tensor) -> Pixels:
    vectors = F.normalize(maps.flatten(1).double(), eps=1e-300)
    return vectors.view_as(maps).to(torch.float16).numpy()
