"""What a study will cost, from a short measurement of each architecture."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch

from spillover.data.images import load_images
from spillover.data.sources import open_data
from spillover.errors import SpilloverError
from spillover.models import zoo
from spillover.models.adapters import TRANSFORMERS_PREFIX
from spillover.models.architectures import find_architecture
from spillover.models.catalogue import count_parameters
from spillover.models.classifier import Classifier
from spillover.models.devices import has_native_bf16
from spillover.models.engine import probe_images
from spillover.models.info import Precision
from spillover.models.preprocessing import Preprocessing
from spillover.models.tuning import REWRITE_FROM, UNIT_PIXELS, best_seconds, seconds_per_pass
from spillover.progress import progress
from spillover.study.config import ToTrain
from spillover.study.external import open_external
from spillover.study.schedule import Schedule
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
    if schedule.lineup.to_train():
        training = len(training_rows(open_data(config.data, "train"), config.seed))
        evaluation -= training if listing.split is None else 0
    first = load_images(listing, np.arange(min(8, len(listing.names))), skip_corrupt=True)
    return _Data(training, evaluation, first.shared_size)


def _downloads(source: Any) -> bool:
    """Such a model is timed with random weights instead."""
    is_name = isinstance(source, str) and not source.startswith(TRANSFORMERS_PREFIX)
    return is_name and source not in zoo.shipped()


def _count(available: int | None, limit: int | None) -> int:
    if available is None and limit is None:
        raise SpilloverError("An estimate needs --data, or a `limit` in every table.")
    return min(filter(None, (available, limit)))


@dataclass(frozen=True)
class _Speed:
    gradient: float
    forward: float
    """Seconds per image."""
    size: int


def _speed_of(model: Classifier, side: int, attacked: bool = True) -> _Speed:
    shape = (3, side, side)
    engine = model.engine(shape, REWRITE_FROM * max(1, UNIT_PIXELS / side**2))
    probe = probe_images(shape, engine.chunk, model.device)
    with torch.no_grad():
        forward = best_seconds(lambda: engine.logits(probe), model.device) / len(probe)
    return _Speed(seconds_per_pass(engine, shape, model.device) if attacked else 0, forward, side)


@cache
def _untrained_speed(arch: str, size: int, precision: Precision, device: torch.device) -> _Speed:
    network = find_architecture(arch).build(1000, size).requires_grad_(False).to(device)
    return _speed_of(Classifier(network, Preprocessing(size=size), None, precision), size)


@cache
def _training_speed(
    arch: str, size: int, batch_size: int, bf16: bool, device: torch.device
) -> tuple[float, int]:
    """Seconds per image, and the number of parameters."""
    network = find_architecture(arch).build(1000, size)
    seconds = seconds_per_image(network, size, timing_batch(size, batch_size, device), device, bf16)
    return seconds, count_parameters(network)


class _Estimator:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.config, self.lineup = schedule, schedule.config, schedule.lineup
        self.data = _look_at_data(schedule)
        self.speed = cache(self._speed)

    def _speed(self, name: str) -> _Speed:
        source, config = self.lineup.sources[name], self.config
        if isinstance(source, ToTrain):
            architecture, arch = find_architecture(source.arch), source.arch
            size = training_sizes(architecture, source.options, self.data.shared_size)[1]
        elif _downloads(source):
            arch = zoo.ROBUST[source][0] if source in zoo.ROBUST else source
            size = find_architecture(arch).size
        elif not self.lineup.is_ready(name):
            members = [self.speed(member) for member in source]
            costs = (sum(getattr(m, cost) for m in members) for cost in ("gradient", "forward"))
            return _Speed(next(costs), next(costs), min(member.size for member in members))
        else:
            model = self.lineup.load(name)
            side = model.size or config.size or min(self.data.shared_size or (224,))
            return _speed_of(model, side, name in self.schedule.attacked)
        return _untrained_speed(
            arch, config.model_size or size, config.precision, self.lineup.device
        )

    def training_row(self, name: str, model: ToTrain) -> list[Any]:
        architecture, options = find_architecture(model.arch), model.options
        images = _count(self.data.training, options.limit)
        images -= held_out_count(images)
        recipe = resolve_recipe(options, architecture.is_vit(), images)
        size = training_sizes(architecture, options, self.data.shared_size)[1]
        passes = images * recipe.epochs * options.replays * passes_per_update(model.method, options)
        device = self.lineup.device
        bf16 = self.config.precision != "fp32" and has_native_bf16(device)
        seconds, parameters = _training_speed(model.arch, size, recipe.batch_size, bf16, device)
        return ["train", name, images, passes, 4 * WEIGHT_FILES * parameters, passes * seconds]

    def rows(self) -> list[list[Any]]:
        schedule, available, rows = self.schedule, self.data.evaluation, []
        to_train = self.lineup.to_train()
        with progress("measure", len(to_train) + len(schedule.models)) as advance:
            for name, model in to_train.items():
                rows.append(self.training_row(name, model))
                advance(1)
            sides = []
            for name in schedule.models:
                sides.append(self.speed(name).size)
                advance(1)
        side = self.config.size or min([*sides, *(self.data.shared_size or ())], default=0)
        image_bytes = 3 * side**2 * (4 if self.config.floats else 1)
        for job in schedule.jobs:
            images = _count(available, job.limit)
            kept = 0 if job.white_box else images * image_bytes * len(job.budgets)
            seconds = images * job.passes * self.speed(job.model).gradient if job.model else 0
            stage = "white-box" if job.white_box else "craft"
            rows.append([stage, job.title, images, images * job.passes, kept, seconds])
        scored = dict.fromkeys(schedule.models, 0)
        for target, limit in schedule.clean if available or not schedule.external else []:
            scored[target] = max(scored[target], _count(available, limit))
        sets = [(r.targets, _count(available, r.job.limit)) for r in set(schedule.rows)]
        for given in open_external(schedule.external):
            sets.append((given.row.targets, _count(len(given.listing.names), given.row.limit)))
        for targets, images in sets:
            for target in targets:
                scored[target] += images
        rows += [
            ["score", t, n, 0, 4 * n, n * self.speed(t).forward] for t, n in scored.items() if n
        ]
        for name in schedule.explained if self.config.explain else []:
            images = _count(available, schedule.explain_limit)
            passes = images * (self.config.explain.path_points + 1)  # type: ignore[union-attr]
            seconds = passes * self.speed(name).gradient
            rows.append(["explain", name, images, passes, images * 8 * side**2, seconds])
        return rows


def estimate(schedule: Schedule) -> pd.DataFrame:
    """Early stopping, in training and in white-box tables, can only shorten these times."""
    return pd.DataFrame(_Estimator(schedule).rows(), columns=COLUMNS)
