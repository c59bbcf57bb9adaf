"""What a study will cost, from a short measurement of each architecture."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from spillover.data.crafted import open_set, sets_in
from spillover.data.images import load_images
from spillover.data.sources import open_data
from spillover.engine.devices import choose_device, has_native_bf16
from spillover.engine.passes import probe_images
from spillover.engine.tuning import REWRITE_FROM, UNIT_PIXELS, best_seconds, seconds_per_pass
from spillover.errors import SpilloverError
from spillover.models import zoo
from spillover.models.architectures import find_architecture
from spillover.models.classifier import Classifier
from spillover.models.describing import count_parameters
from spillover.models.loading import load_model
from spillover.models.preprocessing import Preprocessing
from spillover.progress import progress
from spillover.study.plan.config import ToTrain
from spillover.study.plan.schedule import Job, Schedule, jobs_of
from spillover.training.methods import passes_per_update
from spillover.training.plan import held_out_count, training_rows, training_sizes
from spillover.training.recipes import resolve_recipe
from spillover.training.trainer import seconds_per_image, timing_batch

COLUMNS = ["stage", "job", "images", "passes", "bytes", "seconds"]
WEIGHT_FILES = 2


@dataclass(frozen=True)
class _Data:
    training: int | None = None
    evaluation: int | None = None
    shared_size: tuple[int, int] | None = None


def _look_at_data(schedule: Schedule) -> _Data:
    config = schedule.config
    if config.data is None:
        return _Data()
    listing = open_data(config.data)
    training, evaluation = None, len(listing.names)
    if schedule.roster.to_train():
        training = len(training_rows(open_data(config.data, "train"), config.seed))
        evaluation -= training if listing.split is None else 0
    first = load_images(listing, np.arange(min(8, len(listing.names))), skip_corrupt=True)
    return _Data(training, evaluation, first.shared_size)


def _count(available: int | None, *limits: int | None) -> int:
    if available is None and not any(limits):
        raise SpilloverError("An estimate needs --data, or a `limit` in every table.")
    return min(filter(None, (available, *limits)))


@dataclass(frozen=True)
class _Speed:
    gradient: float
    forward: float
    """Seconds per image."""
    size: int


def _speed_of(model: Classifier, side: int) -> _Speed:
    shape = (3, side, side)
    engine = model.engine(shape, REWRITE_FROM * max(1, UNIT_PIXELS / side**2))
    probe = probe_images(shape, engine.chunk, model.device)
    forward = best_seconds(lambda: engine.logits(probe), model.device) / len(probe)
    is_attackable = model.has_gradient(shape)
    gradient = seconds_per_pass(engine, shape, model.device) if is_attackable else 3 * forward
    return _Speed(gradient, forward * model.votes(shape), side)


@cache
def training_speed(
    arch: str, size: int, batch_size: int, bf16: bool, device: torch.device
) -> tuple[float, int]:
    """Seconds per image, and the number of parameters."""
    network = find_architecture(arch).build(1000, size)
    count = timing_batch(size, batch_size, device)
    seconds = seconds_per_image(Classifier(network), size, count, device, bf16)
    return seconds, count_parameters(network)


class _Estimator:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.config, self.roster = schedule, schedule.config, schedule.roster
        self.data, self.device = _look_at_data(schedule), choose_device(self.config.device)
        self._speeds: dict[Any, _Speed] = {}

    def _untrained(self, name: str) -> tuple[str, int] | None:
        """The architecture and size of a model that is timed with random weights."""
        source = self.roster.sources[name]
        if isinstance(source, ToTrain):
            architecture = find_architecture(source.arch)
            size = training_sizes(architecture, source.options, self.data.shared_size)[1]
            return source.arch, self.config.model_size or size
        if not isinstance(source, str) or ":" in source or source in zoo.shipped():
            return None
        arch = zoo.ROBUST[source][0] if source in zoo.ROBUST else source
        return arch, self.config.model_size or find_architecture(arch).size

    def _stand_in(self, name: str) -> tuple[Classifier, int]:
        config, precision = self.config, self.config.precision
        if untrained := self._untrained(name):
            arch, size = untrained
            network = find_architecture(arch).build(1000, size).requires_grad_(False).eval()
            return Classifier(
                network.to(self.device), Preprocessing(size=size), None, precision
            ), size
        source = self.roster.sources[name]
        model = load_model(source, precision=precision, device=self.device, size=config.model_size)
        return model, model.size or config.size or min(self.data.shared_size or (224,))

    def speed(self, name: str) -> _Speed:
        parts = []
        for member in self.roster.members(name):
            if (kind := self._untrained(member) or member) not in self._speeds:
                self._speeds[kind] = _speed_of(*self._stand_in(member))
            parts.append(self._speeds[kind])
        costs = sum(part.gradient for part in parts), sum(part.forward for part in parts)
        return _Speed(*costs, min(part.size for part in parts))

    def passes(self, job: Job) -> float:
        """Per image. An attack that does not declare them is tried on two images."""
        if job.passes is not None or not (job.model and job.attack):
            return job.passes or 0
        model, side = self._stand_in(self.roster.members(job.model.name)[0])
        images = probe_images((3, side, side), 2, model.device)
        arguments = job.attack.arguments
        job.attack.function(model, images, model.predict(images), job.threats[0].eps, **arguments)
        return model.passes / len(images)

    def training_row(self, name: str, model: ToTrain) -> list[Any]:
        architecture, options = find_architecture(model.arch), model.options
        images = _count(self.data.training, options.limit)
        images -= held_out_count(images)
        recipe = resolve_recipe(options, architecture.is_vit(), images)
        size = training_sizes(architecture, options, self.data.shared_size)[1]
        passes = images * recipe.epochs * options.replays * passes_per_update(model.method, options)
        device = self.device
        bf16 = self.config.precision != "fp32" and has_native_bf16(device)
        seconds, parameters = training_speed(model.arch, size, recipe.batch_size, bf16, device)
        return ["train", name, images, passes, 4 * WEIGHT_FILES * parameters, passes * seconds]

    def rows(self) -> list[list[Any]]:
        schedule, available, rows = self.schedule, self.data.evaluation, []
        to_train, names = self.roster.to_train(), dict.fromkeys(m.name for m in schedule.models)
        with progress("measure", len(to_train) + len(names)) as advance:
            for name, model in to_train.items():
                rows.append(self.training_row(name, model))
                advance(1)
            sides = []
            for name in names:
                sides.append(self.speed(name).size)
                advance(1)
        side = self.config.size or min([*sides, *(self.data.shared_size or ())], default=0)
        image_bytes = 3 * side**2 * (4 if self.config.floats else 1)
        for job in jobs_of(schedule.rows):
            images = _count(available, job.limit)
            kept = 0 if job.white_box else images * image_bytes * len(job.threats)
            passes, seconds = images * self.passes(job), 0.0
            if job.model:
                seconds = passes * self.speed(job.model.name).gradient
                passes *= len(self.roster.members(job.model.name))
            stage = "white-box" if job.white_box else "craft"
            rows.append([stage, job.title, images, passes, kept, seconds])
        scored = dict.fromkeys(schedule.models, 0)
        for target, limit in schedule.clean if available or not schedule.imports else []:
            scored[target] = max(scored[target], _count(available, limit))
        sets = [(r.targets, _count(available, r.job.limit, r.scored)) for r in set(schedule.rows)]
        for row in schedule.imports:
            for path in sets_in(Path(row.examples.path).expanduser()):
                sets.append((row.targets, _count(len(open_set(path)[0].names), row.limit)))
        for targets, images in sets:
            for target in targets:
                scored[target] += images
        for target, n in scored.items():
            rows += [["score", str(target), n, 0, 4 * n, n * self.speed(target.name).forward]] * (
                n > 0
            )
        for name, _ in schedule.explained if self.config.explain else []:
            images = _count(available, schedule.explain_limit)
            passes = images * (self.config.explain.path_points + 1)  # type: ignore[union-attr]
            seconds = passes * self.speed(name).gradient
            rows.append(["explain", name, images, passes, images * 8 * side**2, seconds])
        return rows


def estimate(schedule: Schedule) -> pd.DataFrame:
    """Early stopping, in training and in white-box tables, can only shorten these times."""
    return pd.DataFrame(_Estimator(schedule).rows(), columns=COLUMNS)
