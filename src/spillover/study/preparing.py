"""From a study's data and models to a labelled sample, training the models that need it."""

from dataclasses import dataclass, field, replace

import numpy as np

from spillover import ranks
from spillover.data.evidence import settle_order
from spillover.data.images import Images, load_images
from spillover.data.labels import LabelSpace, readings
from spillover.data.listing import Indices, Listing
from spillover.data.sources import open_data
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.scoring import to_tensor
from spillover.names import safe_name
from spillover.study import external
from spillover.study.checks import refuse_forward_only
from spillover.study.external import ExternalSet, LoadedSet
from spillover.study.sample import Sample, choose_images, default_size, shard_length, skipped_notes
from spillover.study.schedule import Schedule
from spillover.study.workspace import Workspace
from spillover.training import loop
from spillover.training.plan import count_outputs, load_training_images, make_plan, training_rows

EVIDENCE_IMAGES = 200


@dataclass
class Inputs:
    sample: Sample | None = None
    sets: list[LoadedSet] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Preparation:
    """Everything that can be refused is looked at before any training starts."""

    def __init__(self, workspace: Workspace, schedule: Schedule) -> None:
        self.workspace, self.schedule = workspace, schedule
        self.config, self.lineup = workspace.config, workspace.lineup
        if self.config.data is None and self.config.needs_data():
            raise SpilloverError("This study needs images. Give --data, or `data` in its file.")
        self.order: str | None = self.config.class_order
        self.inputs = Inputs()

    def run(self) -> Inputs:
        config, lineup, models = self.config, self.lineup, self.schedule.models
        sets = external.open_external(self.schedule.external)
        listing = open_data(config.data) if config.data is not None and models else None
        training = self._training_images()
        first = listing or (sets[0].listing if sets else None)
        image_size = self._first_size(first) if first else (0, 0)
        lineup.describe(filter(lineup.is_ready, models), image_size)
        refuse_forward_only(self.workspace, self.schedule.attacked)
        images = self._choose(listing, sets, list(training.values())) if listing else None

        space = lineup.space
        if space is None:
            trained_on = next(iter(training.values())).listing
            space = LabelSpace(count_outputs(trained_on), trained_on.classes)
        labels = self._labels(listing, space, images) if listing else None
        set_labels = [self._labels(given.listing, space) for given in sets]
        trained = list(lineup.to_train())
        self._train(training, space)
        lineup.describe([*models, *trained], image_size)

        if images and labels is not None:
            sample = self.inputs.sample = self._sample(images, labels[images.rows], sets)
        for given, numbers in zip(sets, set_labels, strict=True):
            if images:
                loaded = external.load_paired(given, numbers, sample, config.skip_corrupt)
            else:
                loaded = external.load_alone(given, numbers, config.seed, config.skip_corrupt)
            self.inputs.sets.append(loaded)
            self.inputs.notes += skipped_notes(loaded.images)
        return self.inputs

    def _first_size(self, listing: Listing) -> tuple[int, int]:
        if self.config.size:
            return self.config.size, self.config.size
        rows = np.arange(min(len(listing.names), 16 if self.config.skip_corrupt else 1))
        height, width = load_images(listing, rows, skip_corrupt=self.config.skip_corrupt).sizes[0]
        return int(height), int(width)

    def _training_images(self) -> dict[int | None, Images]:
        limits = dict.fromkeys(model.options.limit for model in self.lineup.to_train().values())
        if not limits:
            return {}
        listing, config = open_data(self.config.data, "train"), self.config
        loaded = {
            n: load_training_images(listing, n, config.seed, config.skip_corrupt) for n in limits
        }
        self.inputs.notes += [note for images in loaded.values() for note in skipped_notes(images)]
        return loaded

    def _choose(self, listing: Listing, sets: list[ExternalSet], training: list[Images]) -> Images:
        config, rows = self.config, np.arange(len(listing.names))
        if training and listing.split is None:
            rows = np.setdiff1d(rows, training_rows(listing, config.seed))
        if sets:
            paired = np.concatenate([external.clean_rows(given, listing) for given in sets])
            rows = np.intersect1d(rows, paired)
        seen = [digests for model in self.lineup.described.values() for digests in model.seen]
        seen += [images.digests for images in training]
        limit = self.schedule.most_images
        images, notes = choose_images(listing, rows, limit, config.seed, seen, config.skip_corrupt)
        self.inputs.notes += notes
        return images

    def _labels(self, listing: Listing, space: LabelSpace, clean: Images | None = None) -> Indices:
        orders = readings(listing, space)
        first = next(iter(orders.values()))
        if all((labels == first).all() for labels in orders.values()):
            return first
        if self.order is None:
            predictions = None
            if clean is not None:
                # Evidence comes from a sample of its own: the study's may be only a few images.
                rows = np.arange(len(listing.names))
                clean, _ = choose_images(
                    listing, rows, EVIDENCE_IMAGES, 0, [], self.config.skip_corrupt
                )
                model = self.lineup.load(next(iter(self.lineup.described)))
                size = (
                    self._first_size(listing)
                    if self.config.size
                    else default_size(clean, [model.size])
                )
                pixels = clean.read(range(len(clean)), size, self.config.resize)
                predictions = model.predict(to_tensor(pixels)).numpy()
            shown = {
                name: labels[clean.rows] if clean else labels for name, labels in orders.items()
            }
            self.order = settle_order(shown, predictions, listing.origin)
            self.inputs.notes.append(
                f"Clean accuracy shows that the classes are in {self.order} order."
            )
        return orders[self.order]

    def _train(self, training: dict[int | None, Images], space: LabelSpace) -> None:
        lineup, plans = self.lineup, {}
        for name, model in lineup.to_train().items():
            images = training[model.options.limit]
            if lineup.described:
                # The new models must number their outputs as the given ones do.
                labels = self._labels(images.listing, space)
                relabelled = replace(images.listing, labels=labels, classes=space.classes)
                images = replace(images, listing=relabelled)
            plans[name] = make_plan(model.arch, model.method, model.options, images, space.outputs)
        lineup.release()
        for name, plan in plans.items():
            key = key_of(plan.description()["key"], self.config.precision)[:8]
            models = self.workspace.folder.path / "models"
            out = models / f"{safe_name(name)}-{key}"
            if not out.exists():
                # An earlier study may have trained this very model under another name.
                out = min(models.glob(f"*-{key}"), default=out)
            loop.train(plan, out, lineup.device, self.config.precision)
            lineup.sources[name] = out

    def _sample(self, images: Images, labels: Indices, sets: list[ExternalSet]) -> Sample:
        config, folder, listing = self.config, self.workspace.folder, images.listing
        sizes = [self.lineup.described[name].facts.size for name in self.schedule.models]
        data = key_of(listing.names[:100], len(listing.names), self._first_size(listing))
        if sets:
            height, width = self._first_size(sets[0].listing)
        elif config.size:
            height = width = config.size
        else:
            height, width = ranks.on_first(
                lambda: folder.remember(f"size-{data}", lambda: default_size(images, sizes))
            )
        stated = "resize" in config.model_fields_set or not sets
        resize = config.resize if stated else sets[0].resize or config.resize
        length = folder.remember(
            f"shard-{height}x{width}",
            lambda: shard_length((height, width), len(images), self.lineup.device.type),
        )
        return Sample(images, labels, (height, width), resize, length)
