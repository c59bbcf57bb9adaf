"""Sets and their scores become the study's record."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from spillover import __version__, ranks
from spillover.data.pixels import Pixels
from spillover.engine.devices import describe_device
from spillover.files import key_of
from spillover.models.info import ModelInfo
from spillover.store.record import CLEAN, Cell, Record, Role
from spillover.study.plan.schedule import Model
from spillover.study.plan.study_file import resolved_toml
from spillover.study.run.bounding import tightened
from spillover.study.run.distortion import distortion
from spillover.study.run.gallery import gallery
from spillover.study.run.notes import notes_on
from spillover.study.run.preparing import Inputs
from spillover.study.run.sample import Sample
from spillover.study.run.scoring import Scores
from spillover.study.run.sets import ImageSet, Piece
from spillover.study.run.workspace import Workspace

LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")


def record_of(
    workspace: Workspace,
    inputs: Inputs,
    sets: Sequence[ImageSet],
    scores: Scores,
    pictures: dict[str, Pixels],
) -> Record:
    schedule, sample, config = workspace.schedule, inputs.sample, workspace.config
    origins = {cell: each for each in sets for cell in _cells(workspace, sample, each, scores)}
    tables = {cell for cell, each in origins.items() if each.predictions is not None}
    cells = tightened(_one_per_place(list(origins)), tables, inputs.labels)
    audit = _audit(workspace)
    shown, images = gallery(cells, origins, sample, audit["model"] if audit else None)
    if sample:
        side = sample.size[0] if sample.size[0] == sample.size[1] else None
        config = config.model_copy(update={"size": side, "resize": sample.resize})
    return Record(
        _models(workspace, sets),
        inputs.names,
        inputs.labels,
        cells,
        _class_names(workspace, sample),
        {label: plan.describe() for label, plan in schedule.attacks.by_label.items()},
        settings=resolved_toml(config, schedule),
        environment=_environment(workspace),
        notes=inputs.notes + notes_on(workspace, inputs, cells),
        audit=audit,
        explained=[model.name for model in schedule.explained],
        gallery=shown,
        pictures=pictures | images,
        digests=inputs.digests,
        trained_here=list(schedule.roster.to_train()),
        count_clean_errors=config.count_clean_errors,
    )


def _cells(
    workspace: Workspace, sample: Sample | None, images: ImageSet, scores: Scores
) -> Iterator[Cell]:
    surrogate, crafted_on = images.surrogate, images.row and images.row.job.model
    name = crafted_on.name if crafted_on else surrogate.name if surrogate else ""
    rms, ssim = _rms_and_ssim(workspace, sample, images) if sample else (None, None)

    def role(target: Model) -> Role:
        if surrogate is None:
            return "clean" if images.attack == CLEAN else "noise"
        is_own = surrogate.is_same_function(workspace.lineup.info[target])
        return "white-box" if is_own else "transfer"

    for target in images.targets:
        yield Cell(
            name, target.name, images.attack, images.eps, role(target), images.images,
            scores[images, target], rms, images.passes, images.goals, images.norm, target.defence,
            images.queries, dict(images.stages), list(images.doubts), ssim, images.seconds,
        )  # fmt: skip


def _rms_and_ssim(
    workspace: Workspace, sample: Sample, images: ImageSet
) -> tuple[float, float | None]:
    def measured(piece: Piece) -> dict[str, Pixels]:
        folder, name = workspace.folder, key_of(piece.key, sample.key(piece.images))
        if not folder.has("distortion", name):
            found = distortion(piece.load()[0], sample.pixels(piece.images))
            folder.write("distortion", name, found)
        return folder.read("distortion", name)

    if images.attack == CLEAN:
        return 0.0, 1.0
    parts = [images.distortion] if images.distortion else [*map(measured, images.pieces)]
    means = {
        name: float(np.hstack([p[name] for p in parts]).mean(dtype=float)) for name in parts[0]
    }
    return float(np.sqrt(means["squares"])), means.get("ssim")


def _one_per_place(cells: list[Cell]) -> list[Cell]:
    """Where tables overlap, the cell with the most images stands for both."""
    kept: dict[tuple[Any, ...], Cell] = {}
    for cell in cells:
        place = cell.surrogate, cell.target, cell.defence, cell.attack, cell.threat
        if place not in kept or len(cell.images) >= len(kept[place].images):
            kept[place] = cell
    return list(kept.values())


def _models(workspace: Workspace, sets: Sequence[ImageSet]) -> dict[str, ModelInfo]:
    remembered, models = workspace.folder.remembered("tuning-"), {}
    for model, info in workspace.lineup.info.items():
        if not model.defences:
            key = workspace.model_key(model)
            own = {str(r["tuning"]): r["tuning"] for r in remembered if r["model"] == key}
            models[model.name] = replace(info, tunings=list(own.values()))
    imported = [each.surrogate for each in sets if each.surrogate and not each.row]
    return models | {info.name: models.get(info.name, info) for info in imported}


def _class_names(workspace: Workspace, sample: Sample | None) -> list[str]:
    space = workspace.lineup.space
    names = space.display_names() if space else []
    if sample and space and not space.classes and (classes := sample.images.listing.classes):
        for label, index in zip(sample.labels, sample.images.labels, strict=True):
            names[label] = classes[index]
    return names


def _audit(workspace: Workspace) -> dict[str, Any] | None:
    audit, names = workspace.config.audit, workspace.schedule.roster.names
    if audit is None:
        return None
    models = {"model": names([audit.model])[0], "panel": names(audit.panel)}
    models["others"] = [name for name in names(audit.others) if name != models["model"]]
    return dict(audit) | models


def _environment(workspace: Workspace) -> dict[str, str]:
    return {
        "spillover": __version__,
        "python": platform.python_version(),
        **{library: version(library) for library in LIBRARIES},
        "device": describe_device(workspace.lineup.device),
        "processes": str(ranks.count()),
    }
