"""All that a hardening needs, checked before anything is trained."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from spillover import attacks, ranks
from spillover.analysis.panel import LEAST_ROBUST_SHARE
from spillover.data.images import Images, load_images
from spillover.data.labels import LabelSpace
from spillover.data.sampling import sample_order
from spillover.data.sources import open_data
from spillover.engine.devices import choose_device
from spillover.engine.passes import as_floats, to_tensor
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.describing import weights_digests
from spillover.models.loading import check_class_count, load_model
from spillover.settings import Budget, Settings, check_budgets
from spillover.study.commands import audit_study
from spillover.study.fine_tuning import plan_from
from spillover.study.hardening.choosing import WHITE_BOX_SHARE
from spillover.study.hardening.sides import members_of, sides
from spillover.study.plan.auditing import (
    FEW_IMAGES,
    TRANSFER_ATTACKS,
    default_panel,
    with_trained_panels,
)
from spillover.study.plan.config import StudyConfig
from spillover.study.run.labelling import Labelling
from spillover.study.study import Study
from spillover.threat import Norm, Threat
from spillover.training import hardening
from spillover.training.plan import Plan, load_training_images, training_rows
from spillover.training.recipes import TrainingOptions
from spillover.training.start import Start

HELD_OUT_IMAGES, HELD_OUT_SHARE, FEWEST_HELD_OUT = 4000, 1 / 3, 10
# Of held-out pixels, which stay in memory.
HELD_OUT_VALUES = 2**26
SMALL_SIDE = 64
FOR_SMALL_IMAGES = {"recipe": "quick", "learning_rate": 0.003, "batch_size": 128}
FOR_LARGE_IMAGES = {"recipe": "fine-tune", "learning_rate": 1e-4, "batch_size": 32}
REPLAYS, MOST_EPOCHS = 3, 20
ADAPTIVE_IMAGES = 12_000
JUDGING_ATTACKS = [*TRANSFER_ATTACKS, "spill,passes=10,targeted=true"]


class HardeningOptions(Settings):
    eps: Budget = 8 / 255
    norm: Norm = "linf"
    max_clean_loss: float = Field(3, ge=0, le=100)
    updates: int = Field(3500, ge=1, le=10**7)
    learning_rate: float | None = Field(None, gt=0)
    flip: bool = True

    @model_validator(mode="after")
    def _budget_fits(self) -> Self:
        check_budgets(self, self.eps, self.norm)
        if not self.eps:
            raise ValueError("hardening needs a budget above 0")
        return self


class Setup:
    @free_cores.only()
    def __init__(
        self, model: Any, data: Any, panel: Any = (), judges: Any = (), **given: Any
    ) -> None:
        own = {key: given.pop(key) for key in HardeningOptions.model_fields if key in given}
        self.options, self.settings, self.data = HardeningOptions.checked(own), given, data
        self.config = config = StudyConfig.checked(given | {"explain": {"models": ["any"]}})
        self.threat = Threat(self.options.norm, self.options.eps).in_8_bits()
        self.given, self.start, self.device = model, Start.of(model), choose_device(config.device)
        self.original = load_model(model, precision=config.precision, device=self.device)
        listing = open_data(data, "train")
        self.images = load_training_images(listing, None, config.seed, config.skip_corrupt)
        first, self.labelling = self._plan(self.start, "standard", self.images)
        self.shape = shape = first.shape
        panel = with_trained_panels(panel) or default_panel(self.original, listing, shape)[0]
        members = (members_of(each, config) for each in (panel, with_trained_panels(judges)))
        self.teachers, self.judges = sides(self.original, next(members), next(members), shape)
        for name, _, member in (*self.teachers, *self.judges):
            theirs = LabelSpace(check_class_count(member, shape), member.info.classes)
            if not self.labelling.space.agrees_with(theirs):
                raise SpilloverError(f"{name} has other classes than {self.start.name}.")
        self.held_out = self._held_out()
        self.is_robust = ranks.on_first(self._is_robust)
        self.plan = self._hardening_plan(len(first.images))

    def _plan(
        self, start: Start, method: Any, images: Images, **options: Any
    ) -> tuple[Plan, Labelling]:
        config = self.config
        chosen = TrainingOptions(
            seed=config.seed, size=config.size, flip=self.options.flip, **options
        )
        return plan_from(start, method, chosen, images, config)

    def _held_out(self) -> Images:
        """The last of the evaluation images, since the model has trained on the training ones."""
        listing, config = open_data(self.data), self.config
        rows = np.arange(len(listing.names))
        if listing.split is None:
            rows = np.setdiff1d(rows, training_rows(listing, config.seed))
        elif listing.split == self.images.listing.split:
            raise SpilloverError(
                f"{listing.origin} has only a training split, so none to judge on."
            )
        rows = rows[sample_order(listing.labels[rows], config.seed)][::-1]
        count = min(
            HELD_OUT_IMAGES, HELD_OUT_VALUES // math.prod(self.shape), len(rows) * HELD_OUT_SHARE
        )
        if count < FEWEST_HELD_OUT:
            raise SpilloverError(
                f"Hardening needs {FEWEST_HELD_OUT / HELD_OUT_SHARE:.0f} images that it does not "
                f"train on, and {listing.origin} leaves {len(rows)}."
            )
        images = load_images(listing, rows[: int(count)], skip_corrupt=config.skip_corrupt)
        return self.labelling.relabelled(images)

    def held_out_tensors(self, limit: int | None = None) -> tuple[Tensor, Tensor]:
        rows = range(len(self.held_out))[:limit]
        pixels = self.held_out.read(rows, self.shape[1:], self.original.info.resize)
        return as_floats(to_tensor(pixels)), torch.from_numpy(self.held_out.labels[:limit])

    def _is_robust(self) -> bool:
        model, threat = self.original, self.threat
        images, labels = self.held_out_tensors(FEW_IMAGES)
        attacked = attacks.cascade(model, images, labels, threat.eps / 2, norm=threat.norm)
        before, after = ((model.predict(x) == labels).sum() for x in (images, attacked))
        return bool(after >= LEAST_ROBUST_SHARE * before)

    def _recipe(self, images: int) -> dict[str, Any]:
        recipe: Any = dict(FOR_SMALL_IMAGES if self.shape[1] <= SMALL_SIDE else FOR_LARGE_IMAGES)
        recipe["learning_rate"] = self.options.learning_rate or recipe["learning_rate"]
        return dict(recipe, batch_size=min(recipe["batch_size"], max(2, images // 8)))

    def _some_images(self, count: int, seed: int) -> Images:
        return self.images.take(np.sort(sample_order(self.images.labels, seed)[: max(8, count)]))

    def _hardening_plan(self, trained_on: int) -> Plan:
        recipe, updates = self._recipe(trained_on), self.options.updates
        per_epoch = trained_on // recipe["batch_size"] * REPLAYS
        # Fewer updates than an epoch has take a part of the images.
        images = self._some_images(len(self.images) * min(per_epoch, updates) // per_epoch, 0)
        plan = self._plan(
            self.start, "standard", images, **recipe, replays=REPLAYS, eps=self.threat.eps,
            norm=self.threat.norm, epochs=max(1, min(MOST_EPOCHS, round(updates / per_epoch))),
        )[0]  # fmt: skip
        surrogates = [member.model for member in self.teachers]
        keys = [key_of(weights_digests(s), s.preprocessing.settings()) for s in surrogates]
        against = hardening.Hardening(surrogates, keys, self.is_robust)
        return replace(plan, method="harden", hardening=against)

    def adaptive_plan(self, hardened: Any) -> Plan:
        """An attacker fine-tunes the published weights in the usual way, to undo mere masking."""
        images, threat = self._some_images(ADAPTIVE_IMAGES, 1), self.threat
        return self._plan(
            Start.of(hardened), "free" if self.is_robust else "standard", images, epochs=1,
            eps=WHITE_BOX_SHARE * threat.eps, norm=threat.norm, **self._recipe(len(images)),
        )[0]  # fmt: skip

    def judging(self, models: dict[str, Any], facts: dict[str, Any] | None = None) -> Study:
        return audit_study(
            models, self.data, panel=[{judge.name: judge.source} for judge in self.judges],
            attacks=JUDGING_ATTACKS, eps=self.threat.eps, norm=self.threat.norm, hardening=facts,
            **self.settings,
        )  # fmt: skip
