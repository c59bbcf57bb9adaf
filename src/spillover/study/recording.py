"""Score every set on its targets, and gather the finished shards into the study's record."""

import platform
from collections import Counter
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from spillover import __version__, ranks
from spillover.data.pixels import Pixels
from spillover.errors import some
from spillover.models.devices import describe_device
from spillover.store.record import Cell, ModelFacts, Record, Role
from spillover.study.crafting import GALLERY_IMAGES, Crafter
from spillover.study.external import LoadedSet, in_levels, stem_of
from spillover.study.preparing import Inputs
from spillover.study.sample import shard_length
from spillover.study.schedule import Row, Schedule
from spillover.study.scoring import (
    Piece,
    Request,
    Scores,
    clean_pieces,
    crafted_pieces,
    untouched_pieces,
)
from spillover.study.workspace import Workspace

GALLERY_SETS = 8
LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")


class Recorder:
    def __init__(
        self, workspace: Workspace, schedule: Schedule, inputs: Inputs, scores: Scores
    ) -> None:
        self.workspace, self.schedule, self.inputs, self.scores = (
            workspace,
            schedule,
            inputs,
            scores,
        )
        self.crafter = Crafter(workspace, inputs.sample) if inputs.sample else None
        self.models = {name: model.facts for name, model in workspace.lineup.described.items()}
        for loaded in inputs.sets:
            facts, known = loaded.given.facts, self.models.get(loaded.given.facts.name)
            if known and facts.weights and facts.weights != known.weights:
                facts.name += f" ({facts.weights[0][:6]})"
            self.models.setdefault(facts.name, facts)
        self.pieces = cache(self._pieces)
        self._shown: dict[Cell, Any] = {}

    def _pieces(self, source: Row | LoadedSet | int | None) -> list[Piece]:
        """Of a crafted row, an external set, or the clean images up to a limit."""
        if isinstance(source, LoadedSet):
            height, width = source.images.sizes[0].tolist()
            return untouched_pieces(source.images, shard_length((height, width), 0, "cpu"))
        assert self.crafter is not None
        if isinstance(source, Row):
            return crafted_pieces(self.crafter, source)
        return clean_pieces(self.crafter.sample, source)

    def _role(self, surrogate: str | None, target: str) -> Role:
        if surrogate is None:
            return "noise"
        same = self.models[surrogate].shares_weights(self.models[target])
        return "white-box" if same else "transfer"

    def score(self) -> None:
        clean = self.schedule.clean if self.crafter else []
        requests = [Request(target, self.pieces(limit)) for target, limit in clean]
        sources: list[Any] = [
            (r, r.job.model, r.targets) for r in self.schedule.rows if not r.job.white_box
        ]
        sources += [(s, s.given.facts.name, s.given.row.targets) for s in self.inputs.sets]
        for source, surrogate, targets in sources:
            requests += [
                Request(target, self.pieces(source), self._role(surrogate, target) == "white-box")
                for target in targets
            ]
        self.scores.run(requests)

    def record(self) -> Record:
        sample, space = self.inputs.sample, self.workspace.lineup.space
        names, labels = (sample.images.names, sample.labels.tolist()) if sample else ([], [])
        cells = self._clean_cells()
        for row in self.schedule.rows:
            cells += self._crafted_cells(row)
        positions: dict[tuple[str, int, int], int] = {}
        for loaded in self.inputs.sets:
            images = loaded.positions
            if images is None:
                images = _share_positions(loaded, positions, names, labels)
            cells += self._external_cells(loaded, images)
        record = Record(
            self._with_tunings(),
            names,
            np.array(labels, dtype=np.int64),
            _one_per_place(cells),
            space.display_names() if space else [],
            {label: plan.describe() for label, plan in self.schedule.attacks.by_label.items()},
            environment=self._environment(),
            notes=self.inputs.notes + self._notes(cells),
        )
        if sample and space and not space.classes and sample.images.listing.classes:
            listing = sample.images.listing
            for label, index in zip(labels, sample.images.labels, strict=True):
                record.classes[label] = (listing.classes or ())[index]
        self._add_gallery(record)
        return record

    def _clean_cells(self) -> list[Cell]:
        cells = []
        for target, limit in self.schedule.clean if self.crafter else []:
            predictions = self.scores.predictions(target, self.pieces(limit))
            images = np.arange(len(predictions))
            cells.append(Cell("", target, "clean", 0.0, "clean", images, predictions, 0.0, 0.0))
        return cells

    def _crafted_cells(self, row: Row) -> list[Cell]:
        assert self.crafter is not None
        crafter, job = self.crafter, row.job
        images, passes = np.arange(crafter.sample.count(job.limit)), crafter.passes(job, row.eps)
        targeted = job.attack and job.attack.targeted
        goals = crafter.labels_for(job, range(len(images))) if targeted else None
        if job.white_box:
            rms = float(np.sqrt(crafter.gathered(job, row.eps, "squares").mean()))
            predictions = {row.targets[0]: crafter.gathered(job, row.eps, "predictions")}
        else:
            rms = self.scores.rms(crafter.sample, self.pieces(row))
            predictions = {t: self.scores.predictions(t, self.pieces(row)) for t in row.targets}
        label = job.attack.label if job.attack else "noise"
        cells = [
            Cell(
                job.model or "",
                t,
                label,
                row.eps,
                self._role(job.model, t),
                images,
                p,
                rms,
                passes,
                goals,
            )
            for t, p in predictions.items()
        ]
        self._shown |= dict.fromkeys(cells, row)
        return cells

    def _external_cells(self, loaded: LoadedSet, images: Pixels) -> list[Cell]:
        given, name = loaded.given, loaded.given.facts.name
        cells = [
            Cell(
                name, target, given.attack, given.eps, self._role(name, target), images,
                self.scores.predictions(target, self.pieces(loaded)), loaded.rms, given.passes,
            )
            for target in given.row.targets
        ]  # fmt: skip
        self._shown |= dict.fromkeys(cells if self.crafter else [], loaded)
        return cells

    def _add_gallery(self, record: Record) -> None:
        """A few sets at their largest budget, each with a target that it transfers to if any."""
        sample, chosen = self.inputs.sample, dict[tuple[str, str], int]()
        if sample is None:
            return
        count = sample.count(GALLERY_IMAGES)
        cells = [
            (index, cell)
            for index, cell in enumerate(record.cells)
            if cell.surrogate and cell.images[:count].tolist() == list(range(count))
        ]
        for index, cell in sorted(cells, key=lambda c: (c[1].role != "transfer", -(c[1].eps or 0))):
            chosen.setdefault((cell.surrogate, cell.attack), index)
        record.gallery = list(chosen.values())[:GALLERY_SETS]
        examples = []
        for index in record.gallery:
            source = self._shown[record.cells[index]]
            if isinstance(source, Row) and source.job.white_box and self.crafter:
                first = sample.shards(source.job.limit)[0]
                examples.append(self.crafter.read(source.job, first, source.eps, "pixels"))
            else:
                examples.append(self.pieces(source)[0].load()[0])
        if examples:
            record.pictures["gallery_clean"] = sample.pixels(range(count))
            record.pictures["gallery_crafted"] = np.stack(
                [in_levels(e[:count]) for e in examples]
            ).astype(np.float16)

    def _with_tunings(self) -> dict[str, ModelFacts]:
        remembered, models = self.workspace.folder.remembered("tuning-"), dict(self.models)
        for name in self.schedule.models:
            key = self.workspace.model_key(name)
            own = {str(r["tuning"]): r["tuning"] for r in remembered if r["model"] == key}
            models[name] = replace(models[name], tunings=list(own.values()))
        return models

    def _environment(self) -> dict[str, str]:
        return {
            "spillover": __version__,
            "python": platform.python_version(),
            **{library: version(library) for library in LIBRARIES},
            "device": describe_device(self.workspace.lineup.device),
            "processes": str(ranks.count()),
        }

    def _notes(self, cells: list[Cell]) -> list[str]:
        sample, notes = self.inputs.sample, []
        sizes = {sample.size} if sample else {s.images.shared_size for s in self.inputs.sets}
        resampling = [
            f"{name} (to {size})"
            for name in self.schedule.models
            if (size := self.models[name].size) and sizes != {(size, size)}
        ]
        if resampling:
            notes.append(f"These models resample the images inside: {some(resampling, 100)}.")
        if broken := {cell.target for cell in cells if (cell.predictions < 0).any()}:
            notes.append(f"Non-finite logits were counted as wrong for: {some(sorted(broken))}.")
        return notes


def _share_positions(
    loaded: LoadedSet, known: dict[tuple[str, int, int], int], names: list[str], labels: list[int]
) -> Pixels:
    """Without clean data, examples with one stem and label count as made from one image."""
    repeats: Counter[tuple[str, int]] = Counter()
    positions = []
    for row, label in zip(loaded.images.rows, loaded.labels.tolist(), strict=True):
        source = loaded.given.sources[row]
        repeats[identity := (stem_of(source), label)] += 1
        positions.append(known.setdefault((*identity, repeats[identity]), len(names)))
        if positions[-1] == len(names):
            names.append(source)
            labels.append(label)
    return np.array(positions)


def _one_per_place(cells: list[Cell]) -> list[Cell]:
    """Where tables overlap, the cell with the most images stands for both."""
    kept: dict[tuple[Any, ...], Cell] = {}
    for cell in cells:
        place = cell.surrogate, cell.target, cell.attack, cell.eps
        if place not in kept or len(cell.images) >= len(kept[place].images):
            kept[place] = cell
    return list(kept.values())
