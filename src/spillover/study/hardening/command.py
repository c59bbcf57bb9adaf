"""The stages of a hardening, in order. Its folder is a MODEL once weights have been chosen."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from spillover import ranks
from spillover.engine.devices import Precision
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError
from spillover.files import write_json
from spillover.models import trained, trained_format
from spillover.models.checkpoints import read_checkpoint, read_weights, under_keys_of
from spillover.models.hub import locate
from spillover.models.loading import load_model
from spillover.models.trained_format import DESCRIPTION, JUDGING
from spillover.progress import say, show_duration, shown
from spillover.report.page import REPORT
from spillover.report.results import Results
from spillover.study.arguments import Budget, Data, Folder, Model, Several, stated
from spillover.study.commands import STUDY_KEYS
from spillover.study.hardening import choosing
from spillover.study.hardening.cost import estimate
from spillover.study.hardening.leak import label_leak
from spillover.study.hardening.setup import Setup
from spillover.threat import Norm
from spillover.training import loop

TRAINING, ADAPTIVE, OWN_KEYS = "training", "adaptive", "weights.safetensors"
HARDENED = "hardened"


@torch.inference_mode(False)
@free_cores.only()
def harden(
    model: Model,
    data: Data,
    *,
    out: Folder,
    panel: Several[Model] = (),
    judges: Several[Model] = (),
    max_clean_loss: float | None = None,
    updates: int | None = None,
    learning_rate: float | None = None,
    flip: bool = True,
    eps: Budget | None = None,
    norm: Norm | None = None,
    limit: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Fine-tune a model to resist transferred examples and to be a worse surrogate.

    `out` is then a MODEL. The results set it beside the original, under attacks and models that
    hardening never saw: by default at 8/255, for at most 3 points of clean accuracy.

    >>> harden("cifar10/resnet-small-at", "CIFAR10", out="runs/hardened").scorecard.comparison
    """
    given = stated(locals(), STUDY_KEYS)
    del given["out"], given["progress"]
    with shown(progress):
        return _run(Setup(**given), Path(out).expanduser())


def _run(setup: Setup, folder: Path) -> Results:
    device, precision = setup.device, setup.config.precision
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(trained_format.owned(folder)))
        if ranks.on_first(lambda: _begin(folder)):
            say(f"This takes about {show_duration(estimate(setup).seconds.sum())}.")
        loop.train(setup.plan, folder / TRAINING, device, precision)
        facts = ranks.on_first(lambda: _choose(setup, folder))
        hardened = _named(setup, folder)
        loop.train(setup.adaptive_plan(hardened), folder / ADAPTIVE, device, precision)
        leak = label_leak(
            load_model(hardened, precision=precision, device=device), setup.judges[0].model,
            *setup.held_out_tensors(choosing.ATTACKED_IMAGES), setup.threat,
        )  # fmt: skip
        facts |= {"checks": {"label_leak": leak, "adaptive": ADAPTIVE}}
        name = "original" if setup.start.name in (HARDENED, ADAPTIVE) else setup.start.name
        models = {HARDENED: hardened, name: setup.given}
        models[ADAPTIVE] = _named(setup, folder / ADAPTIVE)
        results = setup.judging(models, facts).run(folder / JUDGING)
        ranks.on_first(lambda: shutil.copyfile(results.folder / REPORT, folder / REPORT))
        return results


def _named(setup: Setup, folder: Path) -> Any:
    """A folder that cannot build its own network needs the user's module."""
    needs_code = trained_format.read_description(folder)["start"].get("origin", "") is None
    return load_model(folder, network=setup.start.model.network) if needs_code else folder


def _unfinished(folder: Path, facts: dict[str, Any]) -> None:
    content = {"format": trained_format.FORMAT, "finished": False, "hardening": facts}
    write_json(folder / DESCRIPTION, content)


def _begin(folder: Path) -> bool:
    """Whether the folder is new."""
    if not trained_format.is_trained(folder):
        _unfinished(folder, {})
        return True
    if "hardening" not in trained_format.read_description(folder):
        raise SpilloverError(
            f"{folder} holds a trained model, and was left as it is. Choose another."
        )
    return False


def _choose(setup: Setup, folder: Path) -> dict[str, Any]:
    record, allowed = trained_format.read_description(folder), setup.options.max_clean_loss
    if record["finished"] and (folder / trained_format.BEST).exists():
        if record["hardening"]["allowed_clean_loss"] == allowed:
            return dict(record["hardening"])
        raise SpilloverError(
            f"{folder} holds a model hardened with another max_clean_loss, and was left as it is. "
            f"To choose again without training, delete its {trained_format.BEST} and {ADAPTIVE}/."
        )
    tuned = read_weights(folder / TRAINING / trained_format.LAST)
    surrogates = [member.model for member in setup.teachers]
    trial = choosing.Trial(*setup.held_out_tensors(), surrogates, setup.threat)
    history = list(choosing.candidates(setup.plan, setup.original, tuned, trial, allowed))
    facts = {
        "gained": history[-1]["best"],
        "allowed_clean_loss": allowed,
        "trained_against": [member.name for member in setup.teachers],
        "trained_attacks": ["short attacks under shifts,"],
        "history": history,
    }
    if not facts["gained"]:
        _unfinished(folder, facts)
        table = pd.DataFrame(history).drop(columns="best").round(2).to_string(index=False)
        raise SpilloverError(
            f"Hardening gained nothing that {len(setup.held_out):,} held-out images can show, "
            f"within {allowed:g} points of clean and white-box accuracy, so there is no hardened "
            f"model. Allow more with --max-clean-loss: the training is kept.\n{table}"
        )
    weights = choosing.blended(setup.original.network.state_dict(), tuned, history[-1]["share"])
    trained.write_weights(folder / trained_format.BEST, weights)
    trained.write_weights(folder / OWN_KEYS, _under_own_keys(setup, weights))
    seen = np.concatenate([setup.plan.seen, setup.held_out.digests])
    trained.write_seen(folder / trained_format.SEEN, seen)
    finished = trained_format.read_finished(folder / TRAINING) | {"hardening": facts}
    write_json(folder / DESCRIPTION, finished)
    return facts


def _under_own_keys(setup: Setup, weights: choosing.Weights) -> choosing.Weights:
    """Those of a card's checkpoint, and otherwise the network's."""
    card, reference = setup.original.info.card, setup.start.reference
    if not (reference and card.get("weights")):
        return weights
    path = locate(card["weights"], Path(reference).parent)
    return under_keys_of(read_checkpoint(path, card.get("entry")).weights, weights)
