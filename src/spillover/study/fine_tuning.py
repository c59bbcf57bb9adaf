"""From a MODEL and data to the plan that fine-tunes it, with the labels checked against it."""

from typing import Any

import numpy as np

from spillover.data.evidence import likely_fault
from spillover.data.images import Images
from spillover.data.labels import LabelSpace
from spillover.data.listing import Indices
from spillover.engine.passes import to_tensor
from spillover.errors import SpilloverError
from spillover.models.loading import check_class_count
from spillover.progress import say
from spillover.study.run.labelling import EVIDENCE_IMAGES, Labelling
from spillover.training.plan import Plan, make_plan, training_sizes
from spillover.training.recipes import Method, TrainingOptions
from spillover.training.start import Start


def plan_from(
    start: Start, method: Method, options: TrainingOptions, images: Images, **settings: Any
) -> tuple[Plan, Labelling]:
    """The settings are `class_order`, `allow_chance` and `skip_corrupt`."""
    model, side = start.model, training_sizes(start, options, images.shared_size)[0]
    space = LabelSpace(check_class_count(model, (3, side, side)), model.info.classes)

    def predict(some: Images) -> Indices:
        pixels = some.read(range(len(some)), (side, side), "crop")
        return model.predict(to_tensor(pixels)).numpy()

    labelling = Labelling(space, settings.get("class_order"), settings.get("skip_corrupt", False))
    images = labelling.relabelled(images, predict)
    for note in labelling.notes:
        say(note)
    sample = images.take(np.random.default_rng(0).permutation(len(images))[:EVIDENCE_IMAGES])
    fault = likely_fault(sample.labels, predict(sample), space.outputs)
    if fault and not settings.get("allow_chance"):
        raise SpilloverError(
            f"{start.name} does not classify {images.listing.origin}, so fine-tuning would undo "
            f"what it knows. The likely cause is {fault}. If this is expected, pass --allow-chance."
        )
    options = options.model_copy(update={"pretrained": True})
    return make_plan(start, method, options, images, space.outputs), labelling
