"""The stages of a hardening, in order. Its folder is a MODEL once weights have been chosen."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, model_validator

from spillover import attacks, ranks
from spillover.data.images import Images, load_images
from spillover.data.sampling import sample_order
from spillover.data.sources import open_data
from spillover.engine.devices import choose_device, has_native_bf16
from spillover.engine.passes import as_floats, to_tensor
from spillover.engine.tuning import seconds_per_pass
from spillover.errors import SpilloverError
from spillover.files import key_of, write_json
from spillover.models import trained, trained_format
from spillover.models.checkpoints import read_weights
from spillover.models.describing import weights_digests
from spillover.models.loading import check_class_count, load_model
from spillover.progress import say, show_duration
from spillover.report.page import REPORT
from spillover.report.results import Results
from spillover.settings import Budget, Settings, check_budgets
from spillover.study.commands import audit_study
from spillover.study.fine_tuning import plan_from
from spillover.study.hardening import choosing
from spillover.study.hardening.leak import label_leak
from spillover.study.hardening.sides import members_of, sides
from spillover.study.plan.auditing import TRANSFER_ATTACKS, default_panel, with_trained_panels
from spillover.study.plan.config import StudyConfig
from spillover.study.plan.estimate import COLUMNS
from spillover.study.study import Study
from spillover.threat import Norm, Threat
from spillover.training import hardening, loop
from spillover.training.plan import Plan, load_training_images, training_rows
from spillover.training.recipes import TrainingOptions
from spillover.training.start import Start
from spillover.training.trainer import seconds_per_image, timing_batch

TRAINING, ADAPTIVE, JUDGING = "training", "adaptive", "judging"
HELD_OUT_IMAGES, HELD_OUT_SHARE = 2000, 1 / 3
SMALL_SIDE = 64
# Learning rate and batch, for small images and for large.
SMALL = {"recipe": "quick", "learning_rate": 0.003, "batch_size": 96}
LARGE = {"recipe": "fine-tune", "learning_rate": 1e-4, "batch_size": 32}
REPLAYS, MOST_EPOCHS = 2, 20
ADAPTIVE_IMAGES = 12_000
# It counts as robust if it keeps this share of its right images at half of the budget.
ROBUST_SHARE, ROBUST_IMAGES = 0.15, 128
JUDGING_ATTACKS = [*TRANSFER_ATTACKS, "mi-fgsm,targeted=true"]


class HardeningOptions(Settings):
    eps: Budget = 8 / 255
    norm: Norm = "linf"
    max_clean_loss: float = Field(3, ge=0, le=100)
    updates: int = Field(4000, ge=1, le=10**7)
    learning_rate: float | None = Field(None, gt=0)
    flip: bool = True

    @model_validator(mode="after")
    def _budget_fits(self) -> Self:
        check_budgets(self, self.eps, self.norm)
        if not self.eps:
            raise ValueError("hardening needs a budget above 0")
        return self


class Hardener:
    def __init__(
        self, model: Any, data: Any, panel: Sequence[Any], judges: Sequence[Any], **given: Any
    ) -> None:
        own = {key: given.pop(key) for key in HardeningOptions.model_fields if key in given}
        self.options, self.settings, self.data = HardeningOptions.checked(own), given, data
        self.config = config = StudyConfig.checked(given | {"explain": {"models": ["any"]}})
        self.threat = Threat(self.options.norm, self.options.eps).in_8_bits()
        self.given, self.start, self.device = model, Start.of(model), choose_device(config.device)
        self.original = load_model(model, precision=config.precision, device=self.device)
        listing = open_data(data, "train")
        self.images = load_training_images(listing, None, config.seed, config.skip_corrupt)
        plan, self.labelling = self._plan(self.start, TrainingOptions(), self.images)
        panel = with_trained_panels(panel) or default_panel(self.original, listing, plan.shape)[0]
        self.teachers, self.judges = sides(
            self.original, *(members_of(each, config) for each in (panel, judges)), plan.shape
        )
        for member in (*self.teachers, *self.judges):
            theirs = replace(
                self.labelling.space, outputs=check_class_count(member.model, plan.shape)
            )
            if not self.labelling.space.agrees_with(
                replace(theirs, classes=member.model.info.classes)
            ):
                raise SpilloverError(f"{member.name} has other classes than {self.start.name}.")
        self.held_out = self._held_out()
        pixels = self.held_out.read(range(len(self.held_out)), plan.shape[1:], config.resize)
        self.tensors = as_floats(to_tensor(pixels)), torch.from_numpy(self.held_out.labels)
        self.plan = self._hardening_plan(plan)

    def _plan(
        self, start: Start, options: TrainingOptions, images: Images, method: Any = "standard"
    ) -> Any:
        stated = {"seed": self.config.seed, "size": self.config.size, "flip": self.options.flip}
        checks = self.config.model_dump(include={"class_order", "allow_chance", "skip_corrupt"})
        return plan_from(start, method, options.model_copy(update=stated), images, **checks)

    def _held_out(self) -> Images:
        """From the end of the evaluation images. The model has trained on the training ones."""
        listing, config = open_data(self.data), self.config
        rows = np.arange(len(listing.names))
        if listing.split is None:
            rows = np.setdiff1d(rows, training_rows(listing, config.seed))
        elif listing.split == self.images.listing.split:
            raise SpilloverError(
                f"{listing.origin} has no images to judge on, beside its training split."
            )
        rows = rows[sample_order(listing.labels[rows], config.seed)][::-1]
        count = min(HELD_OUT_IMAGES, int(HELD_OUT_SHARE * len(rows)))
        if count < 10:
            raise SpilloverError(f"Hardening needs 30 images to judge on, and has {len(rows)}.")
        images = load_images(listing, rows[:count], skip_corrupt=config.skip_corrupt)
        return self.labelling.relabelled(images)

    def _is_robust(self) -> bool:
        images, labels = (part[:ROBUST_IMAGES] for part in self.tensors)
        model, threat = self.original, self.threat
        attacked = attacks.cascade(model, images, labels, threat.eps / 2, norm=threat.norm)
        before, after = ((model.predict(x) == labels).sum() for x in (images, attacked))
        return bool(after >= ROBUST_SHARE * before)

    def _recipe(self, side: int, images: int) -> dict[str, Any]:
        recipe: dict[str, Any] = dict(SMALL if side <= SMALL_SIDE else LARGE)
        recipe["learning_rate"] = self.options.learning_rate or recipe["learning_rate"]
        recipe["batch_size"] = min(recipe["batch_size"], max(2, images // 8))
        return recipe

    def _hardening_plan(self, first: Plan) -> Plan:
        recipe = self._recipe(first.image_size, len(first.images))
        per_epoch = len(first.images) // recipe["batch_size"] * REPLAYS
        epochs = max(1, min(MOST_EPOCHS, round(self.options.updates / per_epoch)))
        # Fewer updates than an epoch has take a part of the images.
        count = len(self.images) * min(per_epoch, self.options.updates) // per_epoch
        images = self.images.take(np.sort(sample_order(self.images.labels, 0)[: max(8, count)]))
        options = TrainingOptions(
            **recipe, epochs=epochs, replays=REPLAYS, eps=self.threat.eps, norm=self.threat.norm
        )
        surrogates = [member.model for member in self.teachers]
        keys = [key_of(weights_digests(s), s.preprocessing.settings()) for s in surrogates]
        against = hardening.Hardening(
            self.original, surrogates, keys, ranks.on_first(self._is_robust)
        )
        plan: Plan = self._plan(self.start, options, images)[0]
        return replace(plan, method="harden", hardening=against)

    def _audit(self, models: dict[str, Any], facts: dict[str, Any] | None = None) -> Study:
        return audit_study(
            models, self.data, panel=[{judge.name: judge.source} for judge in self.judges],
            attacks=JUDGING_ATTACKS, eps=self.threat.eps, norm=self.threat.norm, hardening=facts,
            **self.settings,
        )  # fmt: skip

    def estimate(self) -> pd.DataFrame:
        plan, device, shape = self.plan, self.device, self.plan.shape
        seen = plan.updates_per_epoch * plan.recipe.epochs * plan.recipe.batch_size
        engines = [member.model.engine(shape, 1000) for member in self.teachers]
        crafting = np.mean([seconds_per_pass(engine, shape, device) for engine in engines])
        crafted = seen / REPLAYS * hardening.PASSES
        bf16 = self.config.precision != "fp32" and has_native_bf16(device)
        count = timing_batch(plan.image_size, plan.recipe.batch_size, device)
        learning = seconds_per_image(plan.classifier(plan.network()), shape[1], count, device, bf16)
        adaptive = min(ADAPTIVE_IMAGES, len(self.images)) * TrainingOptions().replays
        rows = [
            ["harden", self.start.name, len(plan.images), crafted + 2 * seen, 0, crafted * crafting + 2 * seen * learning],
            ["train", "the adaptive attacker", adaptive, adaptive, 0, adaptive * learning],
        ]  # fmt: skip
        models = dict.fromkeys(("hardened", "original", ADAPTIVE), self.given)
        return pd.concat([pd.DataFrame(rows, columns=COLUMNS), self._audit(models).estimate()])

    def run(self, out: Path) -> Results:
        with ExitStack() as stack:
            ranks.on_first(lambda: stack.enter_context(trained_format.owned(out)))
            ranks.on_first(lambda: self._open(out))
            loop.train(self.plan, out / TRAINING, self.device, self.config.precision)
            record = ranks.on_first(lambda: self._choose(out))
            hardened = self._named(out)
            adaptive = self._adapt(hardened, out)
            model = load_model(hardened, precision=self.config.precision, device=self.device)
            judge, some = (
                self.judges[0].model,
                (t[: choosing.ATTACKED_IMAGES] for t in self.tensors),
            )
            checks = {
                "label_leak": label_leak(model, judge, *some, self.threat),
                "adaptive": ADAPTIVE,
            }
            models = {"hardened": hardened, "original": self.given, ADAPTIVE: adaptive}
            results = self._audit(models, record["hardening"] | {"checks": checks}).run(
                out / JUDGING
            )
            ranks.on_first(lambda: shutil.copyfile(results.folder / REPORT, out / REPORT))
            return results

    def _named(self, folder: Path) -> Any:
        """A folder that cannot build its own network needs the user's module."""
        needs_code = trained_format.read_description(folder)["start"].get("origin", "") is None
        return load_model(folder, network=self.start.model.network) if needs_code else folder

    def _open(self, out: Path) -> None:
        if not trained_format.is_trained(out):
            write_json(out / trained_format.DESCRIPTION, self._unfinished())
        elif "hardening" not in trained_format.read_description(out):
            raise SpilloverError(
                f"{out} holds a trained model. It was left as it is: choose another folder."
            )

    def _unfinished(self, **facts: Any) -> dict[str, Any]:
        return {"format": trained_format.FORMAT, "finished": False, "hardening": facts}

    def _choose(self, out: Path) -> dict[str, Any]:
        record, allowed = trained_format.read_description(out), self.options.max_clean_loss
        if record["finished"]:
            if record["hardening"]["allowed_clean_loss"] != allowed:
                raise SpilloverError(
                    f"{out} holds a model hardened with another max_clean_loss. It was left as it "
                    f"is: copy its folder {TRAINING} into a new one, to choose again without training."
                )
            return record
        tuned = read_weights(out / TRAINING / trained_format.LAST)
        trial = choosing.Trial(*self.tensors, [m.model for m in self.teachers], self.threat)
        history = list(choosing.candidates(self.plan, self.original, tuned, trial, allowed))
        facts = {
            "gained": history[-1]["best"],
            "allowed_clean_loss": allowed,
            "trained_against": [member.name for member in self.teachers],
            "trained_attacks": ["a few steps with momentum, half of them warped"],
            "history": history,
        }
        if not facts["gained"]:
            write_json(out / trained_format.DESCRIPTION, self._unfinished(**facts))
            table = pd.DataFrame(history).drop(columns="best").round(2).to_string(index=False)
            raise SpilloverError(
                f"Hardening gained nothing that {len(self.held_out):,} held-out images can show, "
                f"within {allowed:g} points of clean and white-box accuracy, so there is no hardened "
                f"model. Allow more with --max-clean-loss; the training is kept.\n{table}"
            )
        weights = choosing.blended(self.original.network.state_dict(), tuned, history[-1]["share"])
        trained.write_weights(out / trained_format.BEST, weights)
        seen = np.concatenate([self.plan.seen, self.held_out.digests])
        trained.write_seen(out / trained_format.SEEN, seen)
        record = trained_format.read_finished(out / TRAINING) | {"hardening": facts}
        write_json(out / trained_format.DESCRIPTION, record)
        return record

    def _adapt(self, hardened: Any, out: Path) -> Any:
        """An attacker fine-tunes the published weights in the usual way, to undo any mere masking."""
        rows = np.sort(sample_order(self.images.labels, 1)[:ADAPTIVE_IMAGES])
        recipe = self._recipe(self.plan.image_size, len(rows))
        budget = {"eps": hardening.OWN_BUDGET * self.threat.eps, "norm": self.threat.norm}
        is_robust = self.plan.hardening and self.plan.hardening.is_robust
        options, images = TrainingOptions(**recipe, **budget, epochs=1), self.images.take(rows)
        plan = self._plan(Start.of(hardened), options, images, "free" if is_robust else "standard")[
            0
        ]
        loop.train(plan, out / ADAPTIVE, self.device, self.config.precision)
        return self._named(out / ADAPTIVE)


def harden(
    model: Any,
    data: Any,
    *,
    out: str | os.PathLike[str],
    panel: Sequence[Any] = (),
    judges: Sequence[Any] = (),
    **settings: Any,
) -> Results:
    """Fine-tune a model to resist transferred examples and to be a worse surrogate.

    `out` is then a MODEL. The results set it beside the original, under attacks and models that
    hardening never saw; see `Results.scorecard.comparison`.
    """
    hardener, folder = Hardener(model, data, panel, judges, **settings), Path(out).expanduser()
    if not (folder / TRAINING).exists():
        say(f"This takes about {show_duration(hardener.estimate().seconds.sum())}.")
    return hardener.run(folder)
