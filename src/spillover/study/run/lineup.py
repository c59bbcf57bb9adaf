"""A study's models, one in memory at a time, and what was measured of each."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover import ranks
from spillover.data.labels import LabelSpace
from spillover.engine.devices import choose_device
from spillover.errors import SpilloverError, some
from spillover.models.classifier import Classifier, Ensemble
from spillover.models.describing import count_parameters, describe, weights_digests
from spillover.models.info import ModelInfo
from spillover.models.loading import check_class_count, load_model
from spillover.store.run_folder import RunFolder
from spillover.study.plan.schedule import Model, Schedule
from spillover.study.run.descriptions import remembered


class Lineup:
    def __init__(self, schedule: Schedule, folder: RunFolder) -> None:
        self._folder = folder
        self.config, self.roster, self._defences = (
            schedule.config,
            schedule.roster,
            schedule.defences,
        )
        self.device = choose_device(self.config.device)
        self.trained: dict[str, Path] = {}
        self.info: dict[Model, ModelInfo] = {}
        self._loaded: tuple[Model, Classifier] | None = None

    def load(self, model: Model) -> Classifier:
        if self._loaded is None or self._loaded[0] != model:
            self.release()
            built = self._build(model)
            if model in self.info and self.info[model].weights != weights_digests(built):
                raise SpilloverError(f"The weights of {model} changed while the study ran.")
            self._loaded = model, built
        return self._loaded[1]

    def release(self) -> None:
        if self._loaded is not None:
            large = count_parameters(self._loaded[1]) > 2_000_000
            # Its engines refer back to it, and on a GPU they hold much memory.
            self._loaded[1].forget_copies()
            self._loaded = None
            # Rewritten layers refer to themselves, and a collection is not free.
            if large:
                gc.collect()
                torch.cuda.empty_cache()

    def _build(self, model: Model) -> Classifier:
        defences = [self._defences[label] for label in model.defences]
        source = self._source(model)
        if isinstance(source, tuple):
            return Ensemble([self._build(Model(member)) for member in source], defences)
        precision = self.config.precision
        if isinstance(source, Classifier) and precision == "auto":
            precision = source.precision
        return load_model(
            source, name=str(model), precision=precision, device=self.device,
            size=self.config.model_size, defence=defences,
        )  # fmt: skip

    def describe(self, models: Iterable[Model], image_size: Sequence[int]) -> None:
        for model in models:
            if model not in self.info:
                self.info[model] = self._describe(model, image_size)
                self._check_label_space(model)

    def _source(self, model: Model) -> Any:
        return self.trained.get(model.name, self.roster.sources[model.name])

    def _describe(self, model: Model, image_size: Sequence[int]) -> ModelInfo:
        def measure() -> ModelInfo:
            loaded, members = self.load(model), self.roster.members(model.name)
            live = sum(isinstance(self.roster.sources[name], nn.Module) for name in members)
            info = describe(loaded, image_size, live)
            check_class_count(loaded, (3, *image_size))
            return info

        source = None if model.defences else self._source(model)
        settings = self.config.model_size, image_size, self.device.type
        info = remembered(self._folder, source, settings, measure)
        return replace(info, name=str(model), key=ranks.on_first(lambda: info.key))

    def _check_label_space(self, model: Model) -> None:
        info = self.info[model]
        for other in self.info.values():
            if not _space_of(info).agrees_with(_space_of(other)):
                raise SpilloverError(
                    "Models with different classes cannot share a study: "
                    f"{_show_classes(other)}; {_show_classes(info)}."
                )

    @property
    def space(self) -> LabelSpace | None:
        """Shared by all the models described so far, with class names if any has them."""
        spaces = [_space_of(info) for info in self.info.values()]
        return next((space for space in spaces if space.classes), spaces[0] if spaces else None)

    def all_grey(self, models: Iterable[Model]) -> bool:
        """Whether an L2 budget that these models share is over one channel."""
        by_kind = {self.info[model].grey: model for model in models}
        if len(by_kind) > 1:
            raise SpilloverError(
                f"An L2 budget is over one channel for {by_kind[True]}, which is greyscale, and "
                f"over three for {by_kind[False]}. They cannot share a set of examples in L2."
            )
        return True in by_kind


def _space_of(info: ModelInfo) -> LabelSpace:
    return LabelSpace(info.outputs, info.classes)


def _show_classes(info: ModelInfo) -> str:
    names = f" ({some(info.classes, 3)})" if info.classes else ""
    return f"{info.name} has {info.outputs} outputs{names}"
