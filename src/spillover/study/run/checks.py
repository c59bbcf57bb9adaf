"""Before hours of crafting: are the labels right, and do the surrogates have gradients?"""

from functools import partial

import numpy as np

from spillover import attacks, ranks
from spillover.data.evidence import likely_fault
from spillover.errors import SpilloverError
from spillover.study.plan.schedule import Model
from spillover.study.run.sample import Sample
from spillover.study.run.scoring import score
from spillover.study.run.sets import clean_set
from spillover.study.run.workspace import Workspace

CHECKED_IMAGES = 128
GRADIENT_IMAGES = 2


def check(workspace: Workspace, sample: Sample) -> None:
    attacked = workspace.schedule.needing_gradients
    for model in workspace.schedule.models:
        # A defence may cost any amount of accuracy, and the bare model is checked too.
        if not model.defences:
            _check_accuracy(workspace, sample, model)
        if model in attacked:
            ranks.on_first(partial(_check_gradient, workspace, sample, model))


def _check_accuracy(workspace: Workspace, sample: Sample, model: Model) -> None:
    whole_shards = -(-CHECKED_IMAGES // sample.shard_length) * sample.shard_length
    (predictions,) = score(workspace, [clean_set(sample, whole_shards, model)], "check").values()
    labels, outputs = sample.labels[: len(predictions)], workspace.lineup.info[model].outputs
    if (predictions < 0).any():
        image = sample.images.names[int(predictions.argmin())]
        raise SpilloverError(f"{model} gives NaN or infinite logits on the clean image {image}.")
    if not workspace.config.allow_chance and (fault := likely_fault(labels, predictions, outputs)):
        raise SpilloverError(
            f"{model} gets {np.sum(predictions == labels)} of {len(labels)} clean images right "
            f"(chance is 1 in {outputs}), which would make every figure meaningless. The "
            f"likely cause is {fault}. If this is expected, pass --allow-chance."
        )


def _check_gradient(workspace: Workspace, sample: Sample, model: Model) -> None:
    def has_gradient() -> bool:
        rows = range(sample.count(GRADIENT_IMAGES))
        loaded = workspace.tuned(model, sample.shape, len(rows))
        attacks.input_gradients(loaded, *sample.tensors(rows))
        return True

    workspace.folder.remember(f"gradient-{workspace.model_key(model)}", has_gradient)
