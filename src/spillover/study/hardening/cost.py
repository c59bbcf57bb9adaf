"""What a hardening will cost, from a short measurement."""

import pandas as pd

from spillover.engine.devices import has_native_bf16
from spillover.engine.threads import free_cores
from spillover.engine.tuning import seconds_per_pass
from spillover.study.hardening.setup import ADAPTIVE_IMAGES, REPLAYS, Setup
from spillover.study.plan.estimate import COLUMNS
from spillover.training import hardening
from spillover.training.recipes import TrainingOptions
from spillover.training.trainer import seconds_per_image, timing_batch

ENOUGH_TO_TUNE = 1000


@free_cores.only()
def estimate(setup: Setup) -> pd.DataFrame:
    plan, device, shape = setup.plan, setup.device, setup.shape
    engines = [member.model.engine(shape, ENOUGH_TO_TUNE) for member in setup.teachers]
    crafting = sum(seconds_per_pass(engine, shape, device) for engine in engines) / len(engines)
    bf16 = setup.config.precision != "fp32" and has_native_bf16(device)
    count = timing_batch(plan.image_size, plan.recipe.batch_size, device)
    learning = seconds_per_image(plan.classifier(plan.network()), shape[1], count, device, bf16)

    shown = plan.updates_per_epoch * plan.recipe.epochs * plan.recipe.batch_size
    examples = round(hardening.EXAMPLE_SHARE * shown / REPLAYS)
    crafted, images = examples * hardening.STEPS, min(ADAPTIVE_IMAGES, len(setup.images))
    adaptive = images * TrainingOptions().replays
    rows = [
        ["craft", "fresh examples", examples, crafted, 0, crafted * crafting],
        ["train", setup.start.name, len(plan.images), shown, 0, shown * learning],
        ["train", "the adaptive attacker", images, adaptive, 0, adaptive * learning],
    ]
    judging = setup.judging(dict.fromkeys(("hardened", "original", "adaptive"), setup.given))
    return pd.concat([pd.DataFrame(rows, columns=COLUMNS), judging.estimate()], ignore_index=True)
