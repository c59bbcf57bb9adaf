"""Run each attack a shard at a time. Transfer sets are kept; white-box sets are scored."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover import attacks, ranks
from spillover.attacks import randomness
from spillover.attacks.sign import pgd_until_broken
from spillover.budgets import LEVELS, show_budget
from spillover.data.images import ahead
from spillover.data.pixels import Pixels
from spillover.errors import SpilloverError, first_line
from spillover.files import key_of
from spillover.models.classifier import Classifier
from spillover.models.devices import own_randomness, upload
from spillover.models.scoring import as_floats, to_tensor
from spillover.progress import progress
from spillover.study.attack_plans import AttackPlan
from spillover.study.sample import Sample
from spillover.study.schedule import SHARES_BUDGETS, Job
from spillover.study.workspace import Workspace, own_share

GALLERY_IMAGES = 4
ADMIX_POOL = 32
USER_BATCH_CHUNKS = 4
TOLERANCE = 1e-6


class Crafter:
    def __init__(self, workspace: Workspace, sample: Sample) -> None:
        self.workspace, self.sample, self.config = workspace, sample, workspace.config

    def key(self, job: Job) -> str:
        attack, seed = job.attack, self.config.seed
        model = job.model and self.workspace.model_key(job.model)
        pool = self.sample.key(self._pool_rows()) if attack and attack.name == "admix" else None
        settings = job.budgets, job.white_box, self.config.floats, seed, pool
        return f"craft-{key_of(model, attack.key if attack else randomness.VERSION, settings)}"

    def _pool_rows(self) -> range:
        return range(self.sample.count(ADMIX_POOL))

    def read(self, job: Job, rows: range, eps: float, name: str) -> Pixels:
        """One of `pixels`, `digest`, `passes`, `predictions`, `squares`, for one budget."""
        name = f"{name}-{job.budgets.index(eps)}"
        return self.workspace.folder.read(self.key(job), self.sample.key(rows), name)[name]

    def gathered(self, job: Job, eps: float, name: str) -> Pixels:
        return np.hstack(
            [self.read(job, rows, eps, name) for rows in self.sample.shards(job.limit)]
        )

    def passes(self, job: Job, eps: float) -> float:
        """Per image, as counted."""
        return float(self.gathered(job, eps, "passes").sum() / self.sample.count(job.limit))

    def run(self, jobs: list[Job]) -> None:
        folder, sample = self.workspace.folder, self.sample

        def is_done(unit: tuple[Job, range]) -> bool:
            return folder.has(self.key(unit[0]), sample.key(unit[1]))

        units = [(job, rows) for job in jobs for rows in sample.shards(job.limit)]
        for job, group in groupby(own_share(units, is_done), key=lambda unit: unit[0]):
            # An earlier job may have been this one under another label.
            if shards := [rows for _, rows in group if not is_done((job, rows))]:
                self._run_job(job, shards)
        ranks.wait()

    def _run_job(self, job: Job, shards: list[range]) -> None:
        sample, model = self.sample, None
        if job.model:
            model = self.workspace.tuned(
                job.model, sample.shape, job.passes * sample.count(job.limit)
            )
        each = max(1, job.passes)
        with progress(job.title, sum(map(len, shards))) as advance:
            shown = 0.0

            def show(passes: float) -> None:
                nonlocal shown
                step = min(passes / each, len(rows) - shown)
                advance(step)
                shown += step

            for rows, clean in zip(shards, ahead(sample.pixels, shards, 1), strict=True):
                shown = 0.0
                if model:
                    model.on_passes = show
                arrays = self._shard(job, model, clean, rows)
                self.workspace.folder.write(self.key(job), sample.key(rows), arrays)
                show(each * len(rows))
        if model:
            model.on_passes = None
        if job.attack and job.attack.is_users:
            # It may have left hooks on the model, or changed it.
            self.workspace.lineup.release()

    def _shard(
        self, job: Job, model: Classifier | None, clean: Pixels, rows: range
    ) -> dict[str, Any]:
        images = to_tensor(clean)
        images = as_floats(upload(images, model.device) if model else images)
        labels = torch.from_numpy(self.labels_for(job, rows)).to(images.device)
        arrays: dict[str, Any] = {}
        for index, (crafted, passes) in enumerate(self._examples(job, model, images, labels)):
            crafted = self._rounded(crafted)
            pixels = np.ascontiguousarray(crafted.permute(0, 2, 3, 1).cpu().numpy())
            own: dict[str, Any] = {"passes": np.array(passes)}
            if job.white_box:
                assert model is not None
                change = (as_floats(crafted) - images) * LEVELS
                own["squares"] = change.square().mean((1, 2, 3)).cpu().numpy()
                own["predictions"] = model.predict(crafted, exact=True).cpu().numpy()
                own["pixels"] = pixels[: GALLERY_IMAGES if rows.start == 0 else 0]
            else:
                own["pixels"] = pixels
                own["digest"] = np.array(hashlib.sha256(pixels.data).hexdigest()[:20])
            arrays |= {f"{name}-{index}": array for name, array in own.items()}
        return arrays

    def labels_for(self, job: Job, rows: range) -> Pixels:
        """The true labels; in targeted mode, a wrong class that the image and the seed choose."""
        labels, space = self.sample.labels[rows], self.workspace.lineup.space
        if not (job.attack and job.attack.targeted and space):
            return labels
        digests = self.sample.images.digests[rows].tolist()
        draws = np.array([int(key_of(digest, self.config.seed)[:12], 16) for digest in digests])
        return (labels + 1 + draws % (space.outputs - 1)) % space.outputs  # type: ignore[no-any-return]

    def _rounded(self, crafted: Tensor) -> Tensor:
        """The clean pixels and the budget are whole levels, so rounding stays inside it."""
        return crafted if self.config.floats else (crafted * LEVELS).round_().to(torch.uint8)

    def _examples(
        self, job: Job, model: Classifier | None, images: Tensor, labels: Tensor
    ) -> Iterator[tuple[Tensor, float]]:
        """For each budget, the examples and the passes that they took."""
        attack, budgets = job.attack, job.budgets
        if attack is None or model is None:
            yield attacks.noise(images, budgets[0], self.config.seed), 0
            return
        parameters, before = dict(attack.parameters), model.passes
        if job.stops_early:
            del parameters["targeted"]
            yield from pgd_until_broken(
                model, images, labels, budgets,
                lambda x, y: model.predict(self._rounded(x), exact=True) != y, **parameters,
            )  # fmt: skip
            return
        if attack.name == "admix":
            rows = self._pool_rows()
            pool = as_floats(to_tensor(self.sample.pixels(rows)))
            parameters["pool"] = pool, torch.from_numpy(self.sample.labels[rows])
        if attack.is_users:
            sets = [_users_attack(attack, model, images, labels, budgets[0], self.config.seed)]
        elif attack.name == SHARES_BUDGETS:
            sets = attack.function(model, images, labels, budgets, **parameters)
        else:
            sets = [attack.function(model, images, labels, budgets[0], **parameters)]
        spent = model.passes - before
        yield from ((crafted, spent / len(sets)) for crafted in sets)


def _users_attack(
    attack: AttackPlan, model: Classifier, images: Tensor, labels: Tensor, eps: float, seed: int
) -> Tensor:
    size = USER_BATCH_CHUNKS * model.engine(images.shape[1:], 0).chunk
    results = []
    for clean, truth in zip(images.split(size), labels.split(size), strict=True):
        try:
            with own_randomness(model.device), torch.enable_grad():
                torch.manual_seed(seed + int((clean * LEVELS).round().long().sum()))
                crafted = attack.function(
                    model, clean.clone(), truth.clone(), eps, **attack.parameters
                )
        except Exception as error:
            raise SpilloverError(
                f"The attack {attack.name} failed with {type(error).__name__}: {first_line(error)}"
            ) from error
        results.append(_within_budget(attack.name, crafted, clean, eps))
    return torch.cat(results)


def _within_budget(name: str, crafted: Any, clean: Tensor, eps: float) -> Tensor:
    if not isinstance(crafted, Tensor) or crafted.shape != clean.shape:
        raise SpilloverError(f"The attack {name} must return a tensor shaped like its images.")
    result: Tensor = crafted.detach().to(clean)
    if not (result.min() >= -TOLERANCE and result.max() <= 1 + TOLERANCE):
        raise SpilloverError(f"The attack {name} returned pixels that are NaN or outside [0,1].")
    if (reach := float((result - clean).abs().max())) > eps + TOLERANCE:
        raise SpilloverError(
            f"The attack {name} moved a pixel by {show_budget(reach)}, past its budget of "
            f"{show_budget(eps)}."
        )
    return result.clamp(0, 1)
