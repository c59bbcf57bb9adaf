"""The commands as Python functions. Their `settings` are other top-level keys of a study file."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from spillover import ranks
from spillover.data.sampling import skipped_notes
from spillover.data.sources import open_data
from spillover.engine.devices import Precision, choose_device
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.architectures import find_architecture
from spillover.progress import say, show_duration, shown
from spillover.report.page import rebuild_report
from spillover.report.results import Results
from spillover.store.run_folder import RunFolder
from spillover.study.arguments import Budget, Data, Folder, Model, Named, Several, stated, taken
from spillover.study.fine_tuning import CHECK_KEYS, plan_from
from spillover.study.plan import own_panel
from spillover.study.plan.auditing import audit_settings
from spillover.study.plan.config import StudyConfig
from spillover.study.study import Study
from spillover.threat import Norm
from spillover.training import loop
from spillover.training.plan import load_training_images, make_plan
from spillover.training.recipes import Method, RecipeName, TrainingOptions
from spillover.training.start import Start, names_weights

STUDY_KEYS = list(StudyConfig.model_fields)
AUDIT_KEYS = (
    "min_resistance", "max_propensity", "min_clean", "min_white_box", "white_box_eps",
    "max_regression", "hardening",
)  # fmt: skip


def _run(given: dict[str, Any], kind: str, *keys: str, **fixed: Any) -> Results:
    """A study of one table, which takes those keys."""
    how, table = taken(given, "out", "progress"), taken(given, *keys) | fixed
    return Study(**given | {kind: table}).run(**how)


def transfer(
    data: Data = None,
    *,
    surrogates: Several[Model] | None = None,
    targets: Several[Model],
    out: Folder | None = None,
    examples: Several[Folder | dict[str, Any]] | None = None,
    passes: int | None = None,
    attack_seeds: Sequence[int] | None = None,
    attacks: Several[Named] | None = None,
    eps: Several[Budget] | None = None,
    norm: Norm | None = None,
    steps: int | None = None,
    defence: Several[Named] | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Craft on each surrogate, or take `examples` crafted elsewhere, and score on each target.

    The default is mig-fast at 16/255. `passes` gives every attack the same cost.
    Without `out`, nothing outlasts this process.

    >>> transfer("CIFAR10", surrogates="cifar10/*-small-*", targets=network, limit=100).matrix()
    """
    given = stated(locals(), STUDY_KEYS)
    keys = "surrogates", "targets", "examples", "attacks", "eps", "passes", "attack_seeds"
    return _run(given, "transfer", *keys)


def robustness(
    models: Several[Model],
    data: Data,
    *,
    out: Folder | None = None,
    attacks: Several[Named] | None = None,
    eps: Several[Budget] | None = None,
    norm: Norm | None = None,
    steps: int | None = None,
    defence: Several[Named] | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """White-box accuracy under each attack and budget: by default, cascade at 1/255 to 5/255.

    >>> robustness("cifar10/resnet-small-at", "CIFAR10", eps="2/255", limit=100).white_box
    """
    return _run(stated(locals(), STUDY_KEYS), "robustness", "models", "attacks", "eps")


def craft(
    model: Model,
    data: Data,
    *,
    out: Folder,
    attacks: Several[Named] | None = None,
    eps: Several[Budget] | None = None,
    norm: Norm | None = None,
    steps: int | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Write examples into `out` as PNG files, with their labels and a manifest.

    >>> craft("cifar10/resnet-small-at", "CIFAR10", eps="8/255", limit=100, out="examples")
    """
    given = stated(locals(), STUDY_KEYS)
    alone = [given.pop("model")]
    return _run(given, "transfer", "attacks", "eps", surrogates=alone, targets=alone, export=True)


def explain(
    models: Several[Model],
    data: Data,
    *,
    out: Folder | None = None,
    path_points: int | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Integrated-gradient maps, and how alike each pair of models is.

    >>> explain("cifar10/*-small-*", "CIFAR10", limit=16).similarities
    """
    return _run(stated(locals(), STUDY_KEYS), "explain", "models", "limit", "path_points")


def audit_study(
    model: Several[Model],
    data: Data,
    *,
    panel: Several[Model] = (),
    train_panel: bool | Sequence[str] = False,
    panel_minutes: float | None = None,
    out: Folder | None = None,
    **settings: Any,
) -> Study:
    """The study that `audit` runs. `out` keeps the plan of a panel that it trains."""
    if panel_minutes is not None and not (train_panel and 0 < panel_minutes < math.inf):
        raise SpilloverError("--panel-minutes is a time above 0, and goes with --train-panel.")
    transfer, gates = taken(settings, "attacks", "eps"), taken(settings, *AUDIT_KEYS)
    if isinstance(transfer.get("eps"), list | tuple) and len(transfer["eps"]) > 1:
        raise SpilloverError("An audit transfers at one budget. For several, use `transfer`.")
    models = model if isinstance(model, list | tuple) else [model]
    named = [] if isinstance(train_panel, bool) else train_panel
    wanted = [named] if isinstance(named, str) else list(named), panel_minutes or own_panel.MINUTES

    def to_train(config: StudyConfig, side: int) -> list[dict[str, Any]]:
        decide = partial(own_panel.panel_tables, config, side, *wanted)
        if out is None:
            return decide()
        # Another timing would give another plan, and so a new panel.
        folder, images = RunFolder(Path(out).expanduser()), len(open_data(data, "train").names)
        with folder.owned():
            folder.mark()
            return list(folder.remember(f"twins-{key_of(images, side, wanted)}", decide))

    settings |= {"data": data}
    return Study(
        **audit_settings(
            models, settings, panel, to_train if train_panel else None, transfer, gates
        )
    )


def audit(
    model: Several[Model],
    data: Data,
    *,
    out: Folder | None = None,
    panel: Several[Model] = (),
    train_panel: bool | Sequence[str] = False,
    panel_minutes: float | None = None,
    min_resistance: float | None = None,
    max_propensity: float | None = None,
    min_clean: float | None = None,
    min_white_box: float | None = None,
    white_box_eps: Budget | None = None,
    max_regression: float | None = None,
    attacks: Several[Named] | None = None,
    eps: Several[Budget] | None = None,
    norm: Norm | None = None,
    steps: int | None = None,
    defence: Several[Named] | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """What a model resists and what it lets others attack. Thresholds are in percent.

    Further models in a list stand beside the first, which alone is gated. `train_panel` is True,
    or the names of the backbones to train, in about `panel_minutes` (15).

    >>> audit("cifar10/resnet-small-at", "CIFAR10", limit=100, min_clean=70).scorecard.passed
    """
    given = stated(locals(), STUDY_KEYS)
    how = taken(given, "out", "progress")
    with shown(progress):
        study = audit_study(**given, out=out)
        if progress and not (out and (Path(out).expanduser() / "jobs").exists()):
            say(f"This audit takes about {show_duration(study.estimate().seconds.sum())}.")
    return study.run(**how)


def train(
    arch: str | Model,
    data: Data,
    *,
    out: Folder,
    method: Method = "standard",
    recipe: RecipeName | None = None,
    pretrained: bool = False,
    epochs: int | None = None,
    eps: Budget | None = None,
    norm: Norm | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Path:
    """Train one model into `out`, which then names it in every other command.

    `arch` is an architecture, or any MODEL to fine-tune with its own head and preprocessing. The
    `settings` are other keys of a [[train]] table.

    >>> folder = train("resnet-small", "CIFAR10", method="free", epochs=1, out="runs/robust")
    """
    given = stated(locals(), [*TrainingOptions.model_fields, *CHECK_KEYS, "name", "public"])
    del given["data"], given["out"], given["progress"]
    start = Start.of(arch) if names_weights(arch) else None
    shared = taken(given, "device", "precision", *CHECK_KEYS)
    config = StudyConfig.checked(
        shared | {"train": given | {"arch": start.name if start else arch}}
    )
    (model, *others), folder = config.train[0].models(), Path(out).expanduser()
    if others:
        raise SpilloverError("`train` makes one model. For several, use [[train]] in a study.")
    if not start:
        find_architecture(model.arch)
    with shown(progress):
        listing, chosen = open_data(data, "train"), model.options
        images = load_training_images(listing, chosen.limit, chosen.seed, config.skip_corrupt)
        for note in [*listing.notes, *skipped_notes(images)]:
            say(note)
        if start:
            plan = plan_from(start, method, chosen, images, config)[0]
        else:
            plan = make_plan(model.arch, method, chosen, images)
        loop.train(plan, folder, choose_device(config.device), config.precision)
    ranks.on_first(lambda: rebuild_report(folder))
    return folder
