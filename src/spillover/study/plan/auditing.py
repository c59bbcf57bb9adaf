"""The study behind an audit: the panel, and the tables that the scorecard reads."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from spillover import ranks
from spillover.data import imagenet
from spillover.data.images import load_images
from spillover.data.labels import LabelSpace
from spillover.data.listing import Listing
from spillover.data.sources import open_data
from spillover.engine.passes import Shape
from spillover.errors import SpilloverError
from spillover.models import trained_format, zoo
from spillover.models.classifier import Classifier
from spillover.models.loading import check_class_count, load_model
from spillover.progress import say
from spillover.study.plan.config import StudyConfig
from spillover.study.plan.own_panel import member_names
from spillover.study.plan.roster import Roster
from spillover.threat import LEVELS, Threat

IMAGES = 1000
# For the checks on the panel, and for white-box lines that need thousands of queries an image.
FEW_IMAGES = 128
WHITE_BOX_LEVELS = (1, 2, 4, 8, 16)
LEAST_ROBUST_LEVELS = 4
# From a near copy of the model, plain gradients are the stronger. Each image takes the worse.
TRANSFER_ATTACKS = ["spill,passes=20", "pgd-paper,steps=10"]
IMAGENET_PANEL = (*zoo.PAPER_SURROGATES, "robust/resnet18-eps4", "robust/resnet50-eps4")


def audit_settings(
    models: Sequence[Any],
    settings: dict[str, Any],
    panel: Any,
    to_train: Callable[[StudyConfig, int], list[dict[str, Any]]] | None,
    transfer: dict[str, Any],
    gates: dict[str, Any],
) -> dict[str, Any]:
    models = [m for each in models for m in _one_by_one(each)]
    norm = settings.get("norm", "linf")
    transfer = {"attacks": TRANSFER_ATTACKS} | transfer
    audit = {"model": models[0], "others": models[1:]} | gates
    # Whatever the settings can be refused for comes before any model is loaded.
    first = {"transfer": transfer | {"surrogates": models, "targets": models}, "audit": audit}
    config = StudyConfig.checked(settings | first)
    threat, roster = Threat(norm, config.transfer[0].eps[0]), Roster(config)
    listing = open_data(settings["data"])
    own_size = load_images(listing, listing.labels[:1] * 0, skip_corrupt=True).sizes[0].tolist()

    def examine(model: Any) -> tuple[Classifier, Shape]:
        loaded = load_model(roster.source_of(roster.names([model])[0]), device="cpu")
        return loaded, (3, *([loaded.size] * 2 if loaded.size else own_size))

    gated, shape = examine(models[0])
    has_gradient = [gated.has_gradient(shape)]
    has_gradient += [other.has_gradient(own) for other, own in map(examine, models[1:])]
    panel, missing, train = with_trained_panels(panel), list[str](), []
    if to_train:
        side = config.size or min(*shape[1:], *own_size)
        train = ranks.on_first(lambda: to_train(config, side))
        panel += member_names(train)
    elif not panel:
        panel, missing = ranks.on_first(lambda: default_panel(gated, listing, shape))

    stated = [config.audit.white_box_eps] if config.audit and config.audit.white_box_eps else []
    robustness: list[dict[str, Any]] = [
        {"models": [model], "eps": [*_white_box_budgets(threat), *stated]}
        | ({} if differentiable or stated else {"limit": FEW_IMAGES})
        for model, differentiable in zip(models, has_gradient, strict=True)
    ]
    transfers = []
    if panel:
        per_pixel = threat.eps / (math.sqrt(math.prod(shape)) if norm == "l2" else 1)
        audit["robust_eps"] = max(LEAST_ROBUST_LEVELS, round(per_pixel * LEVELS / 4)) / LEVELS
        checked = {"linf": [audit["robust_eps"]]}
        checked[norm] = [*checked.get(norm, []), threat.eps]
        robustness += [
            {"models": panel, "norm": own, "eps": budgets, "limit": FEW_IMAGES}
            for own, budgets in checked.items()
        ]
        transfers = [transfer | {"surrogates": panel, "targets": [*panel, *models]}] + [
            transfer | {"surrogates": [model], "targets": [*panel, model]}
            for model, differentiable in zip(models, has_gradient, strict=True)
            if differentiable
        ]
    tables = {"transfer": transfers, "robustness": robustness, "train": train}
    return (
        {"limit": IMAGES}
        | settings
        | tables
        | {"audit": audit | {"panel": panel, "missing": missing}}
    )


def _one_by_one(model: Any) -> list[Any]:
    return [{name: each} for name, each in model.items()] if isinstance(model, Mapping) else [model]


def _white_box_budgets(threat: Threat) -> list[float]:
    if threat.norm == "linf":
        return [*(level / LEVELS for level in WHITE_BOX_LEVELS), threat.eps]
    shares = (level / WHITE_BOX_LEVELS[-1] for level in WHITE_BOX_LEVELS)
    return [share * threat.eps for share in shares if share * threat.eps >= 1 / LEVELS]


def with_trained_panels(panel: Any) -> list[Any]:
    """A run's folder stands for the models that it trained, so that a panel is trained once."""

    def members(given: Any) -> list[Any]:
        held = Path(given).expanduser() / "models" if isinstance(given, str | os.PathLike) else None
        folders = sorted(filter(trained_format.is_trained, held.glob("*"))) if held else []
        return [*folders] or [given]

    return [
        m
        for given in (panel if isinstance(panel, list | tuple) else [panel])
        for m in members(given)
    ]


def default_panel(model: Classifier, listing: Listing, shape: Shape) -> tuple[list[str], list[str]]:
    """Its members, and those that do not download."""
    outputs = check_class_count(model, shape)
    space = LabelSpace(
        outputs, model.info.classes or (listing.classes if outputs != 1000 else None)
    )
    if space.agrees_with(LabelSpace(1000, imagenet.wordnet_ids())):
        panel, missing = [], []
        for name in IMAGENET_PANEL:
            try:
                load_model(name, device="cpu")
                panel.append(name)
            except SpilloverError as error:
                say(f"{name} is missing from the panel. {error}")
                missing.append(name)
        return panel, missing
    shipped = [
        name
        for name, folder in zoo.shipped().items()
        if space.classes
        and space.agrees_with(
            LabelSpace(0, tuple(trained_format.read_description(folder)["classes"]))
        )
    ]
    return shipped, []
