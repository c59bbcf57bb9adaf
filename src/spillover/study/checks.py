"""Before hours of crafting: are the labels right, and do the surrogates have gradients?"""

import numpy as np
import torch

from spillover import attacks, ranks
from spillover.data.evidence import likely_fault
from spillover.errors import SpilloverError
from spillover.models.engine import NoGradientError
from spillover.models.scoring import as_floats, to_tensor
from spillover.study.sample import Sample
from spillover.study.scoring import Request, Scores, clean_pieces
from spillover.study.workspace import Workspace

CHECKED_IMAGES = 128
GRADIENT_IMAGES = 2


def refuse_forward_only(workspace: Workspace, attacked: list[str]) -> None:
    for name in attacked:
        described = workspace.lineup.described.get(name)
        if described and described.forward_only:
            raise SpilloverError(
                f"{name} is an ONNX file, which runs forward only. Attacks need gradients, so it "
                "can be a target but not a surrogate or a white-box model."
            )


def check_models(
    workspace: Workspace, sample: Sample, scores: Scores, models: list[str], attacked: list[str]
) -> None:
    pieces = [piece for piece in clean_pieces(sample, None) if piece.rows.start < CHECKED_IMAGES]
    labels = sample.labels[: pieces[-1].rows.stop]
    for name in models:
        scores.run([Request(name, pieces)], "check")
        predictions = scores.predictions(name, pieces)
        if (predictions < 0).any():
            image = sample.images.names[int(predictions.argmin())]
            raise SpilloverError(f"{name} gives NaN or infinite logits on the clean image {image}.")
        outputs = workspace.lineup.described[name].space.outputs
        if not workspace.config.allow_chance and (
            fault := likely_fault(labels, predictions, outputs)
        ):
            raise SpilloverError(
                f"{name} gets {np.sum(predictions == labels)} of {len(labels)} clean images right "
                f"(chance is 1 in {outputs}), which would make every figure meaningless. The "
                f"likely cause is {fault}. If this is expected, pass --allow-chance."
            )
        if name in attacked:
            ranks.on_first(lambda: _check_gradient(workspace, sample, name))  # noqa: B023 (called at once)


def _check_gradient(workspace: Workspace, sample: Sample, name: str) -> None:
    def has_gradient() -> bool:
        rows = range(sample.count(GRADIENT_IMAGES))
        images, labels = as_floats(to_tensor(sample.pixels(rows))), sample.labels[rows]
        model = workspace.tuned(name, sample.shape, len(rows))
        if not attacks.input_gradients(model, images, torch.from_numpy(labels)).any():
            raise NoGradientError(name, "it is zero on every pixel of real images")
        return True

    workspace.folder.remember(f"gradient-{workspace.model_key(name)}", has_gradient)
