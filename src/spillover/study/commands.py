"""The commands as Python functions. Further keywords are top-level keys of a study file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spillover import ranks
from spillover.data.labels import ClassOrder
from spillover.data.sampling import skipped_notes
from spillover.data.sources import open_data
from spillover.engine.devices import Precision, choose_device
from spillover.errors import SpilloverError
from spillover.models.architectures import find_architecture
from spillover.progress import say, show_duration
from spillover.report.page import rebuild_report
from spillover.report.results import Results
from spillover.study.fine_tuning import plan_from
from spillover.study.plan.auditing import BACKBONES, audit_settings
from spillover.study.plan.config import StudyConfig
from spillover.study.study import Study
from spillover.training import loop
from spillover.training.plan import load_training_images, make_plan
from spillover.training.recipes import Method
from spillover.training.start import Start, names_weights

Out = str | os.PathLike[str]
AUDIT_KEYS = (
    "min_resistance", "max_propensity", "min_clean", "min_white_box", "white_box_eps",
    "max_regression", "hardening",
)  # fmt: skip


def _given(**values: Any) -> dict[str, Any]:
    """Without the unset ones, so that each default stands in one place."""
    return {key: value for key, value in values.items() if value is not None}


def transfer(
    data: Any = None,
    *,
    surrogates: Any = None,
    targets: Any,
    out: Out,
    attacks: Any = None,
    eps: Any = None,
    examples: Any = None,
    **settings: Any,
) -> Results:
    """Craft on each surrogate, or take `examples` crafted elsewhere, and score on each target."""
    table = _given(
        surrogates=surrogates, targets=targets, attacks=attacks, eps=eps, examples=examples
    )
    return Study(data=data, transfer=table, **settings).run(out)


def robustness(
    models: Any, data: Any, *, out: Out, attacks: Any = None, eps: Any = None, **settings: Any
) -> Results:
    """White-box accuracy under each attack and budget."""
    table = _given(models=models, attacks=attacks, eps=eps)
    return Study(data=data, robustness=table, **settings).run(out)


def craft(
    model: Any, data: Any, *, out: Out, attacks: Any = None, eps: Any = None, **settings: Any
) -> Results:
    """Write examples as PNG files, with their labels and a manifest."""
    table = _given(surrogates=[model], targets=[model], attacks=attacks, eps=eps, export=True)
    return Study(data=data, transfer=table, **settings).run(out)


def explain(
    models: Any,
    data: Any,
    *,
    out: Out,
    limit: int | None = None,
    path_points: int | None = None,
    **settings: Any,
) -> Results:
    """Integrated-gradient maps, and how alike each pair of models is."""
    table = _given(models=models, limit=limit, path_points=path_points)
    return Study(data=data, explain=table, **settings).run(out)


def audit_study(
    model: Any,
    data: Any,
    *,
    panel: Sequence[Any] = (),
    train_panel: bool | Sequence[str] = False,
    attacks: Any = None,
    eps: Any = None,
    **settings: Any,
) -> Study:
    """The study that `audit` runs."""
    backbones = BACKBONES if train_panel is True else train_panel or ()
    budgets = eps if eps is None or isinstance(eps, list | tuple) else [eps]
    if budgets and len(budgets) > 1:
        raise SpilloverError("An audit transfers at one budget. For several, use `transfer`.")
    gates = {key: settings.pop(key) for key in AUDIT_KEYS if key in settings}
    return Study(
        **audit_settings(
            model if isinstance(model, list | tuple) else [model],
            settings | {"data": data},
            panel,
            [backbones] if isinstance(backbones, str) else backbones,
            _given(attacks=attacks, eps=budgets),
            _given(**gates),
        )
    )


def audit(model: Any, data: Any, *, out: Out, **settings: Any) -> Results:
    """What a model resists and what it lets others attack; see `Results.scorecard`.

    Further models in a list stand beside the first, which alone is gated. `train_panel` is True,
    or the names of the backbones to fine-tune.
    """
    study = audit_study(model, data, **settings)
    if not (Path(out).expanduser() / "jobs").exists():
        say(f"This audit takes about {show_duration(study.estimate().seconds.sum())}.")
    return study.run(out)


def train(
    arch: Any,
    data: Any,
    *,
    out: Out,
    method: Method = "standard",
    device: str | None = None,
    precision: Precision = "auto",
    skip_corrupt: bool = False,
    allow_chance: bool = False,
    class_order: ClassOrder | None = None,
    **options: Any,
) -> Path:
    """Train one model into `out`, which then names it in every other command.

    `arch` is an architecture, or any MODEL to fine-tune with its own head and preprocessing.
    """
    start = Start.of(arch) if names_weights(arch) else None
    table = {"arch": start.name if start else arch, "method": method, **options}
    settings = {"train": table, "precision": precision, "class_order": class_order}
    (checked,), folder = StudyConfig.checked(settings).train, Path(out).expanduser()
    model, *others = checked.models()
    if others:
        raise SpilloverError("`train` makes one model. For several, use [[train]] in a study.")
    if not start:
        find_architecture(arch)
    listing, chosen = open_data(data, "train"), model.options
    images = load_training_images(listing, chosen.limit, chosen.seed, skip_corrupt)
    for note in [*listing.notes, *skipped_notes(images)]:
        say(note)
    if start:
        checks = _given(
            class_order=class_order, allow_chance=allow_chance, skip_corrupt=skip_corrupt
        )
        plan = plan_from(start, method, chosen, images, **checks)[0]
    else:
        plan = make_plan(arch, method, chosen, images)
    loop.train(plan, folder, choose_device(device), precision)
    ranks.on_first(lambda: rebuild_report(folder))
    return folder
