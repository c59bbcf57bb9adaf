"""A study's models: their names, what is known of them, and one in memory at a time."""

import gc
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from spillover import ranks
from spillover.data.labels import LabelSpace
from spillover.errors import SpilloverError, some
from spillover.files import key_of
from spillover.models import zoo
from spillover.models.adapters import OnnxNetwork
from spillover.models.architectures import find_architecture
from spillover.models.catalogue import count_parameters
from spillover.models.classifier import Classifier, Ensemble
from spillover.models.devices import choose_device
from spillover.models.engine import probe_images
from spillover.models.loading import check_class_count, is_on_disk, load_model
from spillover.names import distinct
from spillover.store.record import ModelFacts
from spillover.study.config import StudyConfig, ToTrain
from spillover.user_code import source_digest


@dataclass(frozen=True)
class Described:
    facts: ModelFacts
    space: LabelSpace
    key: str
    """Everything that decides its outputs."""
    seen: list[NDArray[np.uint64]]
    forward_only: bool


class Lineup:
    def __init__(self, config: StudyConfig) -> None:
        self.config, self.device = config, choose_device(config.device)
        self.sources: dict[str, Any] = {}
        """By name: what `load_model` takes, a model still to train, or a tuple of names."""
        self.described: dict[str, Described] = {}
        self._left_out: set[str] = set()
        self._loaded: tuple[str, Classifier] | None = None
        for table in config.train:
            for model in table.models():
                self._declare(model, table.public)
        if unknown := set(config.only) - {arch for table in config.train for arch in table.arch}:
            raise SpilloverError(f"`only` names what no [[train]] table has: {some(unknown)}.")
        self._declared = list(self.sources)
        self._names = self._name_all(list(_references(config)))

    def _declare(self, model: ToTrain, public: bool) -> None:
        name, arch = model.name, model.arch
        if name in self.sources:
            raise SpilloverError(f"Two trained models are named '{name}'. Give each a `name`.")
        if self.config.only and arch not in self.config.only:
            self._left_out.add(name)
        elif find_architecture(arch).has_weights and public and model.method == "standard":
            self.sources[name] = arch
        else:
            self.sources[name] = model

    def _parts(self, reference: Any) -> list[Any]:
        """An ensemble is written a+b, or as a list."""
        if isinstance(reference, list | tuple):
            return list(reference)
        is_sum = isinstance(reference, str) and "+" in reference and not is_on_disk(reference)
        return reference.split("+") if is_sum and reference not in self.sources else [reference]

    def _matches(self, reference: Any) -> list[Any]:
        if not isinstance(reference, str) or "*" not in reference or is_on_disk(reference):
            return [] if isinstance(reference, str) and reference in self._left_out else [reference]
        for known in (self._declared, [*self._left_out], [*zoo.shipped(), *zoo.ROBUST]):
            if found := [name for name in known if fnmatchcase(name, reference)]:
                return [name for name in found if name not in self._left_out]
        raise SpilloverError(f"No model of the study or the zoo matches '{reference}'.")

    def _identify(self, reference: Any) -> Any:
        if isinstance(reference, nn.Module):
            return reference
        if not isinstance(reference, str | os.PathLike):
            raise SpilloverError(f"A model is a name, a path or an nn.Module, not {reference!r}.")
        if reference not in self._declared and is_on_disk(reference):
            return Path(os.path.abspath(Path(reference).expanduser()))  # noqa: PTH100 (keeps a link's name)
        return str(reference)

    def _name_all(self, references: list[Any]) -> dict[Any, str]:
        matched = (match for reference in references for match in self._matches(reference))
        unique = dict.fromkeys(self._identify(part) for m in matched for part in self._parts(m))
        given = [source for source in unique if source not in self._declared]
        depth = dict.fromkeys(given, 1)
        while True:
            names = {source: _short_name(source, depth[source]) for source in given}
            taken = Counter([*self._declared, *names.values()])
            longer = [
                source
                for source in given
                if taken[names[source]] > 1
                and isinstance(source, Path)
                and depth[source] < len(source.parts) - 1
            ]
            if not longer:
                break
            depth |= {source: depth[source] + 1 for source in longer}
        numbered = distinct([*self._declared, *names.values()], str)[len(self._declared) :]
        self.sources |= dict(zip(numbered, given, strict=True))
        return dict(zip(given, numbered, strict=True)) | {name: name for name in self._declared}

    def names(self, references: Iterable[Any]) -> list[str]:
        found = []
        for match in (match for reference in references for match in self._matches(reference)):
            members = tuple(self._names[self._identify(part)] for part in self._parts(match))
            found.append("+".join(members))
            if len(members) > 1:
                self.sources[found[-1]] = members
        return list(dict.fromkeys(found))

    def to_train(self) -> dict[str, ToTrain]:
        return {name: s for name, s in self.sources.items() if isinstance(s, ToTrain)}

    def is_ready(self, name: str) -> bool:
        source = self.sources[name]
        if isinstance(source, tuple):
            return all(map(self.is_ready, source))
        return not isinstance(source, ToTrain)

    def load(self, name: str) -> Classifier:
        if self._loaded is None or self._loaded[0] != name:
            self.release()
            model = self._build(name)
            known = self.described.get(name)
            if known and known.facts.weights != _digests(model):
                raise SpilloverError(f"The weights of {name} changed while the study ran.")
            self._loaded = name, model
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

    def _build(self, name: str) -> Classifier:
        source = self.sources[name]
        if isinstance(source, tuple):
            return Ensemble([self._build(member) for member in source])
        precision = self.config.precision
        if isinstance(source, Classifier) and precision == "auto":
            precision = source.precision
        return load_model(
            source, name=name, precision=precision, device=self.device, size=self.config.model_size
        )

    def describe(self, names: Iterable[str], image_size: Sequence[int]) -> None:
        for name in names:
            if name not in self.described:
                self.described[name] = self._describe(name, image_size)
                self._check_label_space(name)

    def _describe(self, name: str, image_size: Sequence[int]) -> Described:
        model = self.load(name)
        members = model.members if isinstance(model, Ensemble) else (model,)
        size = min(filter(None, (member.size for member in members)), default=None)
        shape = (3, *((size, size) if size else image_size))
        outputs, info, weights = check_class_count(model, shape), model.info, _digests(model)
        facts = ModelFacts(
            name, info.training, info.arch, info.family, info.kind, count_parameters(model), size,
            weights, [m.info.arch for m in members if m.info.arch and m is not model], info.record,
        )  # fmt: skip
        parts = [(m.info.arch, m.info.code, m.preprocessing.settings()) for m in members]
        source = self.sources[name]
        sources = [self.sources[n] for n in source] if isinstance(source, tuple) else [source]
        live = [_behaviour(model, shape) for s in sources if isinstance(s, nn.Module)]
        return Described(
            facts,
            LabelSpace(outputs, info.classes),
            ranks.on_first(lambda: key_of(weights, parts, live, outputs)),
            [member.info.seen for member in members if member.info.seen is not None],
            any(isinstance(member.network, OnnxNetwork) for member in members),
        )

    def _check_label_space(self, name: str) -> None:
        space = self.described[name].space
        for other, known in self.described.items():
            if not space.agrees_with(known.space):
                both = (f"{n} has {_show(s)}" for n, s in ((other, known.space), (name, space)))
                raise SpilloverError(
                    f"Models with different classes cannot share a study: {'; '.join(both)}."
                )

    @property
    def space(self) -> LabelSpace | None:
        """Shared by all the models described so far, with class names if any has them."""
        spaces = [described.space for described in self.described.values()]
        return next((s for s in spaces if s.classes), spaces[0] if spaces else None)


def _show(space: LabelSpace) -> str:
    return f"{space.outputs} outputs" + (f" ({some(space.classes, 3)})" if space.classes else "")


def _references(config: StudyConfig) -> Iterable[Any]:
    if config.audit:
        yield from (config.audit.model, *config.audit.panel)
    for table in config.transfer:
        yield from (*table.surrogates, *table.targets)
    for models in (*config.robustness, *filter(None, [config.explain])):
        yield from models.models  # type: ignore[attr-defined]


def _short_name(source: Any, depth: int) -> str:
    if isinstance(source, Path):
        return "/".join((source.with_suffix("") if source.is_file() else source).parts[-depth:])
    if isinstance(source, nn.Module):
        return source.info.name if isinstance(source, Classifier) else type(source).__name__
    return str(source)


def _digests(model: Classifier) -> list[str]:
    members = model.members if isinstance(model, Ensemble) else (model,)
    return [member.weights_digest() for member in members]


def _behaviour(model: Classifier, shape: Sequence[int]) -> str:
    """A live module has no file to name it: its classes' source, and what it does to a probe."""
    probe = probe_images(shape, 2, model.device).requires_grad_()
    with torch.enable_grad():
        logits = model(probe)
        total = logits.square().sum()
        gradients = torch.autograd.grad(total, probe, allow_unused=True) if total.grad_fn else ()
    digest = hashlib.sha256(repr(model.network).encode())
    for tensor in (logits, *gradients):
        digest.update(b"" if tensor is None else tensor.detach().cpu().numpy().tobytes())
    modules = sorted({type(module).__module__ for module in model.network.modules()})
    return key_of(digest.hexdigest(), [source_digest(module) for module in modules])
