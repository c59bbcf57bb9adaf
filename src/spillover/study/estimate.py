"""What a study will cost, from a short measurement of each architecture. Nothing is downloaded."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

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
from spillover.models.preprocessing import Preprocessing
from spillover.models.tuning import REWRITE_FROM, UNIT_PIXELS, best_seconds, seconds_per_pass
from spillover.progress import progress
from spillover.study.external import open_external
from spillover.study.lineup import ToTrain
from spillover.study.schedule import Schedule
from spillover.training.methods import passes_per_update
from spillover.training.plan import held_out_count, training_rows, training_sizes
from spillover.training.recipes import resolve_recipe
from spillover.training.trainer import seconds_per_image, timing_batch

COLUMNS = ["stage", "job", "images", "passes", "bytes", "seconds"]
# Gradient passes that fp32 takes for each one in bf16, and fp32 copies of the weights on disk.
FP32_SLOWDOWN = 2.5
WEIGHT_COPIES = 2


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


def _count(available: int | None, limit: int | None) -> int:
    if available is None and limit is None:
        raise SpilloverError("An estimate needs --data, or a `limit` in every table.")
    return min(filter(None, (available, limit)))


class _Estimator:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.config, self.lineup = schedule, schedule.config, schedule.lineup
        self.data = _look_at_data(schedule)
        self.speeds: dict[Any, tuple[float, float, int]] = {}
        self.training_speed = cache(self._training_speed)

    def _recipe_for(self, name: str) -> tuple[str, int] | None:
        """The architecture and size of a model that can be timed with random weights."""
        source = self.lineup.sources[name]
        if isinstance(source, ToTrain):
            architecture = find_architecture(source.arch)
            return source.arch, training_sizes(architecture, source.table, self.data.shared_size)[1]
        if (
            isinstance(source, str)
            and not source.startswith(TRANSFORMERS_PREFIX)
            and source not in zoo.shipped()
        ):
            arch = zoo.ROBUST[source][0] if source in zoo.ROBUST else source
            return arch, self.config.model_size or find_architecture(arch).size
        return None

    def speed(self, name: str) -> tuple[float, float, int]:
        """Seconds for a gradient pass and for a forward pass, and the size it runs at."""
        recipe = self._recipe_for(name)
        if (recipe or name) not in self.speeds:
            if recipe:
                network = find_architecture(recipe[0]).build(1000, recipe[1])
                network = network.eval().requires_grad_(False).to(self.lineup.device)
                model = Classifier(
                    network, Preprocessing(size=recipe[1]), None, self.config.precision
                )
            else:
                model = self.lineup.load(name)
            side = model.size or self.config.size or min(self.data.shared_size or (224,))
            shape = (3, side, side)
            engine = model.engine(shape, REWRITE_FROM * max(1, UNIT_PIXELS / side**2))
            probe = probe_images(shape, engine.chunk, model.device)
            forward = best_seconds(lambda: engine.logits(probe).detach(), model.device) / len(probe)
            attacked = name in self.schedule.attacked or recipe
            gradient = seconds_per_pass(engine, shape, model.device) if attacked else 0
            self.speeds[recipe or name] = gradient, forward, side
        return self.speeds[recipe or name]

    def _training_speed(self, arch: str, size: int, batch_size: int) -> tuple[float, int]:
        network, device = find_architecture(arch).build(1000, size), self.lineup.device
        bf16 = self.config.precision != "fp32" and has_native_bf16(device)
        seconds = seconds_per_image(
            network, size, timing_batch(size, batch_size, device), device, bf16
        )
        return seconds, count_parameters(network)

    def training_row(self, name: str, model: ToTrain) -> list[Any]:
        architecture, options = find_architecture(model.arch), model.table
        images = _count(self.data.training, options.limit)
        images -= held_out_count(images)
        recipe = resolve_recipe(options, architecture.is_vit(), images)
        size = training_sizes(architecture, options, self.data.shared_size)[1]
        passes = images * recipe.epochs * options.replays * passes_per_update(model.method, options)
        seconds, parameters = self.training_speed(model.arch, size, recipe.batch_size)
        return ["train", name, images, passes, 4 * WEIGHT_COPIES * parameters, passes * seconds]

    def rows(self) -> list[list[Any]]:
        schedule, available, rows = self.schedule, self.data.evaluation, []
        to_train = self.lineup.to_train()
        with progress("measure", len(to_train) + len(schedule.models)) as advance:
            for name, model in to_train.items():
                rows.append(self.training_row(name, model))
                advance(1)
            sides = []
            for name in schedule.models:
                sides.append(self.speed(name)[2])
                advance(1)
        side = self.config.size or min([*sides, *(self.data.shared_size or ())], default=0)
        image_bytes = 3 * side**2 * (4 if self.config.floats else 1)
        for job in schedule.jobs:
            images = _count(available, job.limit)
            kept = 0 if job.white_box else images * image_bytes * len(job.budgets)
            seconds = images * job.passes * self.speed(job.model)[0] if job.model else 0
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
        rows += [["score", t, n, 0, 4 * n, n * self.speed(t)[1]] for t, n in scored.items() if n]
        for name in schedule.explained if self.config.explain else []:
            images = _count(available, schedule.explain_limit)
            passes = images * (self.config.explain.path_points + 1)  # type: ignore[union-attr]
            slowdown = FP32_SLOWDOWN if has_native_bf16(self.lineup.device) else 1
            seconds = passes * self.speed(name)[0] * slowdown
            rows.append(["explain", name, images, passes, images * 8 * side**2, seconds])
        return rows


def estimate(schedule: Schedule) -> pd.DataFrame:
    """Early stopping, in training and in white-box tables, can only shorten these times."""
    return pd.DataFrame(_Estimator(schedule).rows(), columns=COLUMNS)
