"""Before hours of crafting: are the labels and cards right, and do surrogates have gradients?"""

from functools import partial

import numpy as np

from spillover import attacks, ranks
from spillover.data.evidence import likely_fault
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.classifier import Classifier
from spillover.study.plan.schedule import Model
from spillover.study.run.card_checks import better_feeding, unmet_accuracy
from spillover.study.run.sample import Sample
from spillover.study.run.scoring import score
from spillover.study.run.sets import clean_set
from spillover.study.run.trials import MOST_IMAGES, Trials
from spillover.study.run.workspace import Workspace

CHECKED_IMAGES = 128
STATED_ACCURACY_IMAGES = 1000
GRADIENT_IMAGES = 2
OVERRIDE = "If this is expected, pass --allow-chance."


def check(workspace: Workspace, sample: Sample) -> None:
    attacked = workspace.schedule.needing_gradients
    for model in workspace.schedule.models:
        # A defence may cost any amount of accuracy, and the bare model is checked too.
        if not model.defences:
            _check_accuracy(workspace, sample, model)
        if model in attacked:
            ranks.on_first(partial(_check_gradient, workspace, sample, model))


def _check_accuracy(workspace: Workspace, sample: Sample, model: Model) -> None:
    stated = workspace.lineup.info[model].card.get("accuracy")
    wanted = STATED_ACCURACY_IMAGES if stated else CHECKED_IMAGES
    whole_shards = -(-wanted // sample.shard_length) * sample.shard_length
    (predictions,) = score(workspace, [clean_set(sample, whole_shards, model)], "check").values()
    labels, outputs = sample.labels[: len(predictions)], workspace.lineup.info[model].outputs
    if (predictions < 0).any():
        image = sample.images.names[int(predictions.argmin())]
        raise SpilloverError(f"{model} gives NaN or infinite logits on the clean image {image}.")
    if workspace.config.allow_chance:
        return
    # First, since it names the remedy.
    if fault := ranks.on_first(partial(_card_fault, workspace, sample, model)):
        raise SpilloverError(f"{fault}. {OVERRIDE}")
    if fault := likely_fault(labels, predictions, outputs):
        raise SpilloverError(
            f"{model} gets {np.sum(predictions == labels)} of {len(labels)} clean images right "
            f"(chance is 1 in {outputs}), which would make every figure meaningless. The "
            f"likely cause is {fault}. {OVERRIDE}"
        )
    if stated and (fault := unmet_accuracy(stated, predictions == labels)):
        raise SpilloverError(f"{model} {fault}. {OVERRIDE}")


def _card_fault(workspace: Workspace, sample: Sample, model: Model) -> str | None:
    info, any_size = workspace.lineup.info[model], workspace.config.model_size is None
    if not info.card and len(info.weights) == 1:
        return None

    def fault(member: Classifier) -> str | None:
        trials = Trials(member, sample.images, sample.labels, sample.resize, sample.size)
        return better_feeding(trials, any_size)

    def faults() -> list[str | None]:
        return [fault(m) if m.info.card else None for m in workspace.lineup.load(model).members]

    key = key_of(info.key, sample.key(range(sample.count(MOST_IMAGES))), any_size)
    found = workspace.folder.remember(f"card-{key}", faults)
    for number, each in enumerate(found, 1):
        if each:
            return f"{model} {each}" if len(found) == 1 else f"Member {number} of {model} {each}"
    return None


def _check_gradient(workspace: Workspace, sample: Sample, model: Model) -> None:
    def has_gradient() -> bool:
        rows = range(sample.count(GRADIENT_IMAGES))
        loaded = workspace.tuned(model, sample.shape, len(rows))
        attacks.input_gradients(loaded, *sample.tensors(rows))
        return True

    workspace.folder.remember(f"gradient-{workspace.model_key(model)}", has_gradient)
