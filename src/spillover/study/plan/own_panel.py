"""The ST and AT twins that an audit trains for the user's own classes, fitted to its time."""

from collections.abc import Sequence
from typing import Any

from spillover.data.sources import open_data
from spillover.engine.devices import choose_device, has_native_bf16
from spillover.models.architectures import find_architecture
from spillover.study.plan.config import StudyConfig
from spillover.study.plan.estimate import training_speed
from spillover.training.plan import held_out_count, training_rows
from spillover.training.recipes import TrainingOptions, resolve_recipe

MINUTES = 15.0
PRETRAINED = ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k")
FROM_SCRATCH = ("resnet-small", "mobilenet-small", "vit-small")
# Images this small, and this many, teach a small network more than ImageNet's weights bring.
SMALL_SIDE, MANY_IMAGES = 64, 5000
SIZES = (224, 160, 128, 96, 64)
# With fewer updates an AT twin gains no robustness, so the size gives way first.
FEWEST_UPDATES, MOST_UPDATES, MOST_EPOCHS = 600, 6000, 40
# The optimiser, loading and validation, beside the passes that are timed. Short epochs add saving.
OVERHEAD, FEW_PHOTOS_OVERHEAD = 1.3, 1.7
BUDGET = 4 / 255
TWINS = ("st", "at")


def panel_table(
    config: StudyConfig, side: int, backbones: Sequence[str], minutes: float
) -> dict[str, Any]:
    """A [[train]] table. `side` is that of the images in the audit."""
    listing, device = open_data(config.data, "train"), choose_device(config.device)
    images = len(training_rows(listing, config.seed))
    trained_on = max(2, images - held_out_count(images))
    is_small = side <= SMALL_SIDE and images >= MANY_IMAGES
    archs = list(backbones or (FROM_SCRATCH if is_small else PRETRAINED))
    pretrained = all(find_architecture(arch).has_weights for arch in archs)
    # On a few hundred photographs an AT twin learns each by heart, unless it sees ever new crops.
    is_few = pretrained and side > SMALL_SIDE and images < MANY_IMAGES
    recipe: dict[str, Any] = {"recipe": "few-photos", "step_size": BUDGET} if is_few else {}
    options = TrainingOptions(pretrained=pretrained, **recipe)
    overhead = FEW_PHOTOS_OVERHEAD if is_few else OVERHEAD
    batch = resolve_recipe(options, False, trained_on).batch_size
    bf16 = config.precision != "fp32" and has_native_bf16(device)

    sizes = [size for size in SIZES if size <= max(side, SIZES[-1])] if pretrained else [side]
    for size in sizes:
        each_image = sum(training_speed(arch, size, batch, bf16, device)[0] for arch in archs)
        updates = 60 * minutes / (overhead * len(TWINS) * batch * each_image)
        if updates >= FEWEST_UPDATES:
            break
    epochs = min(updates, MOST_UPDATES) / (trained_on // batch * options.replays)
    length = {"epochs": min(MOST_EPOCHS, max(1, int(epochs)))}
    length |= {"limit": max(2 * batch, int(epochs * images))} if epochs < 1 else {}
    fixed = {"arch": archs, "pretrained": pretrained, "eps": BUDGET, "norm": "linf", "size": size}
    return fixed | recipe | length


def member_names(table: dict[str, Any]) -> list[str]:
    return [f"{arch}-{twin}" for arch in table["arch"] for twin in TWINS]
