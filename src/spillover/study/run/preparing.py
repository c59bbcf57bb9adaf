"""From a study's data and models to a labelled sample, training the models that need it."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from spillover import ranks
from spillover.data.images import Images, load_images
from spillover.data.labels import LabelSpace
from spillover.data.listing import Indices, Listing
from spillover.data.pixels import Resize
from spillover.data.sampling import choose_images, skipped_notes
from spillover.data.sources import open_data
from spillover.engine.passes import to_tensor
from spillover.errors import some
from spillover.files import key_of
from spillover.progress import say
from spillover.study.plan.schedule import Job, Model, Row, rows_of
from spillover.study.run import importing
from spillover.study.run.importing import Offered
from spillover.study.run.labelling import Labelling
from spillover.study.run.sample import (
    Sample,
    Size,
    default_size,
    own_resize,
    shard_length,
    widest,
)
from spillover.study.run.sets import ImageSet
from spillover.study.run.trained_models import train_models, training_images
from spillover.study.run.workspace import Workspace
from spillover.threat import Threat
from spillover.training.plan import count_outputs, training_rows


@dataclass
class Inputs:
    """The study's images are the sample's, or without one, those behind the imported sets."""

    sample: Sample | None = None
    names: list[str] = field(default_factory=list)
    labels: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    digests: list[str] = field(default_factory=list)
    sizes: set[Size | None] = field(default_factory=set)
    imported: list[ImageSet] = field(default_factory=list)
    noise_controls: list[Row] = field(default_factory=list)
    """For imported sets, whose budgets are known only once they are read."""
    notes: list[str] = field(default_factory=list)

    def tell(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                say(note)


def prepare(workspace: Workspace) -> Inputs:
    """Whatever the data or a given model can be refused for comes before any training."""
    return _Preparation(workspace).run()


class _Preparation:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.schedule = workspace, workspace.schedule
        self.config, self.lineup = workspace.config, workspace.lineup
        self.inputs = Inputs()

    def run(self) -> Inputs:
        config, lineup, roster = self.config, self.lineup, self.schedule.roster
        models = self.schedule.models
        listing = open_data(config.data) if config.data is not None and models else None
        sets = importing.open_offered(self.schedule.imports, listing)
        training = training_images(self.workspace)
        for each in training.values():
            self.inputs.tell([*each.listing.notes, *skipped_notes(each)])
        first = listing or (sets[0].listing if sets else None)
        image_size = self._first_size(first) if first else (0, 0)
        lineup.describe((m for m in models if not roster.needs_training(m.name)), image_size)
        images = self._choose(listing, sets, list(training.values())) if listing else None

        space = lineup.space
        if space is None:
            trained_on = next(iter(training.values())).listing
            space = LabelSpace(count_outputs(trained_on), trained_on.classes)
        labelling = Labelling(space, config.class_order, config.skip_corrupt)
        labels = labelling.labels(listing, self._predict) if listing else None
        set_labels = [labelling.labels(given.listing) for given in sets]
        self.inputs.tell(labelling.notes)
        if lineup.info:
            # The new models must number their outputs as the given ones do.
            training = {limit: labelling.relabelled(each) for limit, each in training.items()}
        train_models(self.workspace, training, space.outputs)
        lineup.describe([*models, *map(Model, roster.to_train())], image_size)
        self.inputs.tell([note for info in lineup.info.values() for note in info.notes])

        for given in sets:
            self._keep_apart(given)
            given.goals = labelling.goals(given.listing) if given.targeted else None
        if images and labels is not None:
            aims = any(plan.targeted for plan in self.schedule.attacks.by_label.values())
            goals = labelling.goals(images.listing) if aims else None
            sample = self._sample(images, labels[images.rows], sets)
            sample = sample if goals is None else replace(sample, goals=goals[images.rows])
            self._take_paired(sample, sets, set_labels)
        else:
            self._take_alone(sets, set_labels)
        return self.inputs

    def _keep_apart(self, given: Offered) -> None:
        """A set may name a surrogate that is not the study's model of that name."""
        info, namesake = given.surrogate, self.lineup.info.get(Model(given.surrogate.name))
        renamed = replace(info, name=f"{info.name} ({''.join(info.weights)[:6]})")
        if namesake and info.weights and not renamed.is_same_function(namesake):
            given.surrogate = renamed

    def _take_paired(self, sample: Sample, sets: list[Offered], set_labels: list[Indices]) -> None:
        inputs, config = self.inputs, self.config
        inputs.sample, inputs.names, inputs.labels = sample, sample.images.names, sample.labels
        inputs.digests = [f"{digest:016x}" for digest in sample.images.digests.tolist()]
        inputs.sizes = {sample.size}
        for given, labels in zip(sets, set_labels, strict=True):
            images, positions = importing.load_paired(given, labels, sample, config.skip_corrupt)
            inputs.tell(skipped_notes(images))
            grey = given.norm != "linf" and self.lineup.all_grey(given.row.targets)
            as_set = given.as_set(images, positions)
            checked, notes = importing.within_budget(given, as_set, sample, grey)
            inputs.tell(notes)
            threat = Threat(given.norm, checked.eps or 0)
            if threat.eps and (config.floats or threat.fits_8_bits):
                threat = threat if config.floats else threat.in_8_bits()
                noise = Job(None, None, (threat,), given.row.limit)
                inputs.noise_controls += rows_of(noise, given.row.targets)
                checked = replace(checked, eps=threat.eps)
            inputs.imported.append(checked)

    def _take_alone(self, sets: list[Offered], set_labels: list[Indices]) -> None:
        inputs, known = self.inputs, dict[tuple[str, int, int], str]()
        for given, labels in zip(sets, set_labels, strict=True):
            images = importing.load_alone(given, labels, self.config.seed, self.config.skip_corrupt)
            inputs.tell([*given.listing.notes, *skipped_notes(images)])
            positions = importing.shared_positions(given, images, labels, known)
            inputs.imported.append(given.as_set(images, positions))
            inputs.sizes.add(images.shared_size)
        inputs.names, inputs.digests = list(known.values()), [""] * len(known)
        inputs.labels = np.array([label for _, label, _ in known], dtype=np.int64)

    def _first_size(self, listing: Listing) -> tuple[int, int]:
        if self.config.size:
            return self.config.size, self.config.size
        rows = np.arange(min(len(listing.names), 16 if self.config.skip_corrupt else 1))
        height, width = load_images(listing, rows, skip_corrupt=self.config.skip_corrupt).sizes[0]
        return int(height), int(width)

    def _choose(self, listing: Listing, sets: list[Offered], training: list[Images]) -> Images:
        config, rows = self.config, np.arange(len(listing.names))
        if training and listing.split is None:
            rows = np.setdiff1d(rows, training_rows(listing, config.seed))
        if sets:
            paired = np.concatenate(
                [importing.clean_rows(s.sources, s.path, listing) for s in sets]
            )
            rows = np.intersect1d(rows, paired)
        seen = [info.seen for info in self.lineup.info.values() if info.seen is not None]
        seen += [images.digests for images in training]
        limit = self.schedule.most_images
        images, notes = choose_images(listing, rows, limit, config.seed, seen, config.skip_corrupt)
        self.inputs.tell(notes)
        return images

    def _predict(self, images: Images) -> Indices:
        model, config = self.lineup.load(next(iter(self.lineup.info))), self.config
        size = (config.size, config.size) if config.size else default_size(images, [model.size])
        return model.predict(
            to_tensor(images.read(range(len(images)), size, config.resize))
        ).numpy()

    def _sample(self, images: Images, labels: Indices, sets: list[Offered]) -> Sample:
        config, folder, listing = self.config, self.workspace.folder, images.listing
        # A panel of smaller models must not shrink the images that an audited model is judged on.
        audited = [
            m for m in self.schedule.audited if self.lineup.info[m].size or images.shared_size
        ]
        sizes = [self.lineup.info[model].size for model in audited or self.schedule.models]
        data = key_of(listing.names[:100], len(listing.names), self._first_size(listing))
        if sets:
            height, width = self._first_size(sets[0].listing)
        elif config.size:
            height = width = config.size
        else:
            # Added models keep the run's size. It goes when no model left would choose it.
            sized = [[size] for size in sizes if size or images.shared_size]
            possible = [list(default_size(images, one)) for one in sized]
            decide = partial(default_size, images, sizes)
            height, width = ranks.on_first(
                lambda: folder.remember(f"size-{data}", decide, possible.__contains__)
            )
        resize = self._resize(images, (height, width), sets, data)
        length = folder.remember(
            f"shard-{height}x{width}",
            lambda: shard_length((height, width), len(images), self.lineup.device.type),
        )
        return Sample(images, labels, (height, width), resize, length)

    def _resize(self, images: Images, size: Size, sets: list[Offered], data: str) -> Resize:
        """One for all the models, so that they see the same pixels and share a budget."""
        config, folder = self.config, self.workspace.folder
        infos = [self.lineup.info[model] for model in self.schedule.models if not model.defences]
        own = {info.name: own_resize(images, size, info) for info in infos}
        if "resize" in config.model_fields_set:
            resize = config.resize
        elif sets:
            resize = sets[0].resize or config.resize
        else:
            # Added models keep the run's choice, as they keep its size.
            wanted = list(own.values())
            resize = ranks.on_first(
                lambda: folder.remember(
                    f"resize-{key_of(data, size)}", partial(widest, wanted), wanted.__contains__
                )
            )
        differing = [f"{name} ({each})" for name, each in own.items() if each != resize]
        if differing and images.shared_size != size:
            self.inputs.tell(
                [
                    f"All the models see the images fitted by resize = {resize}, so clean accuracy "
                    f"may differ from that of their own pipelines for: {some(differing, 100)}."
                ]
            )
        return resize
