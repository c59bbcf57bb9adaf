"""The ST and AT twins that an audit trains for the user's own classes, fitted to its time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from spillover.data.sources import open_data
from spillover.engine.devices import choose_device, has_native_bf16
from spillover.engine.threads import free_cores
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
MOST_UPDATES = 6000


class Twin(NamedTuple):
    options: dict[str, Any]
    share: float
    """Of the time."""
    fewest_updates: int
    """The size gives way first, since with fewer it would not pass the panel's checks."""
    most_epochs: int = 40
    overhead: float = 1.3
    """The optimiser, loading, validation and saving, beside the passes that are timed."""


def _twins(pretrained: bool, few_photographs: bool) -> list[Twin]:
    standard, free = {"method": "standard"}, {"method": "free", "eps": 4 / 255, "norm": "linf"}
    if not pretrained:
        return [Twin(standard, 0.5, 0), Twin(free, 0.5, 0)]
    # Pretrained weights need few updates to learn new classes, and many to become robust.
    quick = Twin(standard | {"replays": 2}, 0.2, 60, most_epochs=10)
    if not few_photographs:
        return [quick, Twin(free, 0.8, 600)]
    # So few are learnt by heart without ever new crops, and at 4/255 little else is learnt.
    cropped = {"recipe": "few-photos", "eps": 2 / 255, "step_size": 2 / 255}
    return [quick, Twin(free | cropped, 0.8, 600, overhead=1.5)]


@free_cores.only()
def panel_tables(
    config: StudyConfig, side: int, backbones: Sequence[str], minutes: float
) -> list[dict[str, Any]]:
    """A [[train]] table for each twin. `side` is that of the images in the audit."""
    listing, device = open_data(config.data, "train"), choose_device(config.device)
    images = len(training_rows(listing, config.seed))
    trained_on = max(2, images - held_out_count(images))
    is_small, is_many = side <= SMALL_SIDE, images >= MANY_IMAGES
    archs = list(backbones or (FROM_SCRATCH if is_small and is_many else PRETRAINED))
    pretrained = all(find_architecture(arch).has_weights for arch in archs)
    bf16 = config.precision != "fp32" and has_native_bf16(device)
    sizes = [size for size in SIZES if size <= max(side, SIZES[-1])] if pretrained else [side]

    def table(twin: Twin) -> dict[str, Any]:
        stated = twin.options | {"pretrained": pretrained}
        options = TrainingOptions(**{key: stated[key] for key in stated.keys() - {"method"}})
        batch = resolve_recipe(options, False, trained_on).batch_size
        for size in sizes:
            each_image = sum(training_speed(arch, size, batch, bf16, device)[0] for arch in archs)
            updates = 60 * minutes * twin.share / (twin.overhead * batch * each_image)
            if updates >= twin.fewest_updates:
                break
        epochs = min(updates, MOST_UPDATES) / (trained_on // batch * options.replays)
        length = {"epochs": min(twin.most_epochs, max(1, int(epochs)))}
        length |= {"limit": max(2 * batch, int(epochs * images))} if epochs < 1 else {}
        return {"arch": archs, "size": size} | stated | length

    return [*map(table, _twins(pretrained, not (is_small or is_many)))]


def member_names(tables: Sequence[dict[str, Any]]) -> list[str]:
    return [f"{arch}-{twin}" for arch in tables[0]["arch"] for twin in ("st", "at")]
