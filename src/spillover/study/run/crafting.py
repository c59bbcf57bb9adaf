"""Run each attack a shard at a time. Transfer sets are kept; white-box sets are scored."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover import attacks
from spillover.attacks.declaring import Outcome
from spillover.attacks.norms import ball_around
from spillover.data.images import ahead
from spillover.data.listing import Indices
from spillover.data.pixels import Pixels
from spillover.engine import dice
from spillover.engine.devices import upload
from spillover.engine.passes import as_floats, to_tensor
from spillover.files import key_of
from spillover.models.classifier import Classifier
from spillover.progress import say
from spillover.store.record import NOISE
from spillover.study.plan.attack_plans import AttackPlan
from spillover.study.plan.schedule import Job, Row, jobs_of
from spillover.study.run.distortion import distortion
from spillover.study.run.guarding import guarded
from spillover.study.run.sample import Sample
from spillover.study.run.sets import GALLERY_IMAGES, ImageSet, Piece
from spillover.study.run.workspace import Advance, Workspace, complete

POOL_IMAGES = 32
SURVEY_IMAGES = 256
# For choosing a tuning, when an attack does not declare its cost.
USUAL_PASSES = 10


def craft(workspace: Workspace, sample: Sample, rows: Sequence[Row]) -> list[ImageSet]:
    def is_grey(row: Row) -> bool:
        models = [*row.targets, *filter(None, [row.job.model])]
        return row.threat.norm != "linf" and workspace.lineup.all_grey(models)

    greys = {row: is_grey(row) for row in rows}
    order = {job: rank for rank, job in enumerate(jobs_of(rows))}
    kinds = sorted(dict.fromkeys((row.job, greys[row]) for row in rows), key=lambda k: order[k[0]])
    tasks = {kind: Crafting(workspace, sample, *kind) for kind in kinds}
    complete(list(tasks.values()))
    return [tasks[row.job, greys[row]].set_for(row) for row in rows]


class Crafting:
    def __init__(self, workspace: Workspace, sample: Sample, job: Job, grey: bool) -> None:
        self.workspace, self.sample, self.job, self.grey = workspace, sample, job, grey
        self.config, self.attack, self.norm = workspace.config, job.attack, job.threats[0].norm
        self.title, self.shards = job.title, sample.shards(job.limit)
        self.count = sample.count(job.limit)
        self.members = len(workspace.lineup.info[job.model].weights) if job.model else 1
        declared = job.attack and job.attack.declared
        self._pool = range(sample.count(POOL_IMAGES)) if declared and declared.needs_pool else None
        surveys = declared and declared.survey and job.is_table
        self._surveyed = range(min(self.count, SURVEY_IMAGES)) if surveys else None
        self.key = self._key()

    def _key(self) -> str:
        job, sample, config = self.job, self.sample, self.config
        model = job.model and self.workspace.model_key(job.model)
        budgets, pool = (
            [threat.eps for threat in job.threats],
            self._pool and sample.key(self._pool),
        )
        settings = budgets, job.white_box, config.floats, config.seed, pool
        # These enter only where they apply, so that they discard no other set.
        unusual: list[Any] = [self.norm, self.grey] if self.norm != "linf" else []
        unusual += [sample.key(self._surveyed)] if self._surveyed else []
        if job.attack and job.attack.targeted and sample.goals is not None:
            unusual.append(sample.goals[: self.count].tolist())
        attack = job.attack.key if job.attack else dice.VERSION
        return f"craft-{key_of(model, attack, settings, *unusual)}"

    def images_left(self, rows: range) -> int:
        return 0 if self.workspace.folder.has(self.key, self.sample.key(rows)) else len(rows)

    def run(self, shards: list[range], advance: Advance) -> None:
        job, sample, model = self.job, self.sample, None
        passes = USUAL_PASSES if job.passes is None else max(1, job.passes)
        if job.model:
            model = self.workspace.tuned(job.model, sample.shape, passes * self.count)
        unshown = 0.0

        def show(spent: float) -> None:
            nonlocal unshown
            advance(step := min(spent / passes / self.members, unshown))
            unshown -= step

        try:
            for rows, clean in zip(shards, ahead(sample.pixels, shards, 1), strict=True):
                unshown = len(rows)
                if model:
                    model.on_passes = show
                arrays = dict(self._shard(model, clean, rows))
                self.workspace.folder.write(self.key, sample.key(rows), arrays)
                advance(unshown)
        finally:
            if model:
                model.on_passes = None
        if job.attack and job.attack.is_users:
            # It may have left hooks on the model, or changed it.
            self.workspace.lineup.release()

    def _shard(
        self, model: Classifier | None, clean: Pixels, rows: range
    ) -> Iterator[tuple[str, Any]]:
        images = as_floats(upload(to_tensor(clean), model.device) if model else to_tensor(clean))
        labels = torch.from_numpy(self._labels(rows)).to(images.device)
        doubts = self._survey(model).get("doubts", [])
        started = time.perf_counter()
        outcomes = self._outcomes(model, images, labels)
        # Reading a value waits for the device to finish.
        outcomes[-1].examples[0, 0, 0, 0].item()
        seconds = (time.perf_counter() - started) / len(outcomes)
        measured: dict[str, Any] = {}
        for index, outcome in enumerate(outcomes):
            crafted = outcome.examples
            if not self.config.floats:
                crafted = ball_around(images, self.job.threats[index], self.grey).rounded(crafted)
            pixels = np.ascontiguousarray(crafted.permute(0, 2, 3, 1).cpu().numpy())
            own: dict[str, Any] = {
                # Format 1 stores calls of the model, whatever its members.
                "passes": outcome.passes / self.members,
                "queries": outcome.queries / self.members,
                "stages": json.dumps(outcome.stages),
                "doubts": json.dumps(doubts),
                "seconds": seconds,
            }
            if model and self.job.white_box:
                measured = self._measured(model, crafted, pixels, clean, measured)
                own |= measured
                own["pixels"] = pixels[: GALLERY_IMAGES if rows.start == 0 else 0]
            else:
                own |= {"pixels": pixels, "digest": hashlib.sha256(pixels.data).hexdigest()[:20]}
            yield from ((f"{name}-{index}", np.asarray(value)) for name, value in own.items())

    def _measured(
        self,
        model: Classifier,
        crafted: Tensor,
        pixels: Pixels,
        clean: Pixels,
        last: dict[str, Any],
    ) -> dict[str, Any]:
        """Most images of a table are carried from its `last` budget, and are not measured again."""
        new = np.arange(len(pixels))
        if last and not model.nature(crafted.shape[1:]).random:
            new = np.flatnonzero((pixels != last["pixels"]).any((1, 2, 3)))
        if not len(new):
            return last
        predictions = model.predict(crafted[new.tolist()], True, self.config.seed).cpu().numpy()
        found = distortion(pixels[new], clean[new]) | {"predictions": predictions}
        for name in found if last else ():
            found[name], values = last[name].copy(), found[name]
            found[name][new] = values
        return found | {"pixels": pixels}

    def _labels(self, rows: range) -> Indices:
        """The true labels. In targeted mode the data's own goals, or else seeded wrong classes."""
        sample, space = self.sample, self.workspace.lineup.space
        if not (self.attack and self.attack.targeted and space):
            return sample.labels[rows]
        if sample.goals is not None:
            return sample.goals[rows]
        digests = sample.images.digests[rows].tolist()
        draws = np.array([int(key_of(digest, self.config.seed)[:12], 16) for digest in digests])
        goals: Indices = (sample.labels[rows] + 1 + draws % (space.outputs - 1)) % space.outputs
        return goals

    def _arguments(self, attack: AttackPlan) -> dict[str, Any]:
        arguments = dict(attack.arguments)
        if self.norm != "linf" and attack.takes_norm:
            arguments["norm"] = self.norm
        if self._pool:
            arguments["pool"] = self.sample.tensors(self._pool)
        return arguments

    def _survey(self, model: Classifier | None) -> dict[str, Any]:
        """What the attack finds out about the whole model, once, on a fixed sample."""
        attack, rows = self.attack, self._surveyed
        if not (attack and rows and (survey := attack.declared.survey)):
            return {}

        def decide() -> dict[str, Any]:
            given = *self.sample.tensors(rows), self.job.threats, not self.config.floats
            found: dict[str, Any] = survey(model, *given, **self._arguments(attack))
            if found.get("doubts"):
                say(f"{attack.label} doubts the gradient of {self.job.model}, so it is slower.")
            return found

        return dict(self.workspace.folder.remember(f"survey-{self.key}", decide))

    def _outcomes(self, model: Classifier | None, images: Tensor, labels: Tensor) -> list[Outcome]:
        """One for each budget."""
        attack, threats, seed = self.attack, self.job.threats, self.config.seed
        if attack is None or model is None:
            noisy = attacks.noise(images, threats[0].eps, seed, norm=self.norm, grey=self.grey)
            return [Outcome(noisy, 0, 0)]
        arguments, declared = self._arguments(attack), attack.declared
        if self.job.is_table and declared.table:
            arguments |= {"survey": self._survey(model)} if self._surveyed else {}
            return declared.table(
                model, images, labels, threats, not self.config.floats, **arguments
            )

        def call(images: Tensor, labels: Tensor) -> list[Tensor]:
            budgets = [threat.eps for threat in threats]
            if declared.shares_budgets:
                return list(attack.function(model, images, labels, budgets, **arguments))
            return [attack.function(model, images, labels, budgets[0], **arguments)]

        passes, queries = model.passes, model.queries
        if attack.is_users:
            sets = guarded(attack.label, call, model, images, labels, threats, seed)
        else:
            sets = call(images, labels)
        spent = (model.passes - passes) / len(sets), (model.queries - queries) / len(sets)
        return [Outcome(examples, *spent) for examples in sets]

    def set_for(self, row: Row) -> ImageSet:
        folder, job, index = self.workspace.folder, self.job, self.job.threats.index(row.threat)
        scored = min(self.count, row.scored or self.count)

        def read(rows: range, *names: str) -> dict[str, Any]:
            found = folder.read(self.key, self.sample.key(rows), *(f"{n}-{index}" for n in names))
            return {name.rpartition("-")[0]: array for name, array in found.items()}

        def piece(rows: range, digest: str) -> Piece:
            kept = rows[: scored - rows.start]
            key = digest if kept == rows else f"{digest}-{len(kept)}"
            return Piece(
                key,
                rows.start,
                np.array(kept),
                lambda: [read(rows, "pixels")["pixels"][: len(kept)]],
            )

        facts = "digest", "passes", "queries", "stages", "doubts", "predictions", "seconds"
        distances = "squares", "ssim"
        stored = [read(rows, *facts, *distances) for rows in self.shards]

        def gathered(name: str) -> Any:
            return np.hstack([s[name] for s in stored]) if all(name in s for s in stored) else None

        def each_image(name: str, times: int = self.members) -> float | None:
            counts = gathered(name)
            return None if counts is None else float(counts.sum() * times / self.count)

        measured = {name: found for name in distances if (found := gathered(name)) is not None}
        stages: dict[str, list[int]] = {}
        for shard in stored:
            for stage, counts in json.loads(str(shard.get("stages", "{}"))).items():
                stages[stage] = np.add(stages.get(stage, 0), counts).tolist()
        return ImageSet(
            [
                piece(rows, str(shard.get("digest")))
                for rows, shard in zip(self.shards, stored, strict=True)
                if rows.start < scored
            ],
            row.targets,
            job.attack.label if job.attack else NOISE,
            row.threat.norm,
            row.threat.eps,
            self.workspace.lineup.info[job.model] if job.model else None,
            each_image("passes"),
            each_image("queries"),
            self._labels(range(scored)) if job.attack and job.attack.targeted else None,
            row,
            gathered("predictions"),
            measured or None,
            stages,
            json.loads(str(stored[0].get("doubts", "[]"))),
            each_image("seconds", times=1),
        )
