"""The names of a study's models, and where each comes from."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from spillover.errors import SpilloverError, some
from spillover.models import zoo
from spillover.models.architectures import find_architecture
from spillover.models.classifier import Classifier
from spillover.models.loading import is_on_disk
from spillover.names import distinct
from spillover.study.plan.config import StudyConfig, ToTrain


class _Called(NamedTuple):
    name: str
    source: Any


class Roster:
    def __init__(self, config: StudyConfig) -> None:
        self.sources: dict[str, Any] = {}
        """By name: what `load_model` takes, a model still to train, or a tuple of names."""
        self._left_out: set[str] = set()
        for table in config.train:
            for model in table.models():
                self._declare(model, table.public, config.only)
        if unknown := set(config.only) - {arch for table in config.train for arch in table.arch}:
            raise SpilloverError(f"`only` names what no [[train]] table has: {some(unknown)}.")
        self._declared = list(self.sources)
        self._names = self._name_all(list(config.model_references()))

    def _declare(self, model: ToTrain, public: bool, only: list[str]) -> None:
        name, arch = model.name, model.arch
        if name in self.sources:
            raise SpilloverError(f"Two trained models are named '{name}'. Give each a `name`.")
        if only and arch not in only:
            self._left_out.add(name)
        elif find_architecture(arch).has_weights and public and model.method == "standard":
            self.sources[name] = arch
        else:
            self.sources[name] = model

    def _parts(self, reference: Any) -> list[Any]:
        """An ensemble is written a+b, or as a list."""
        if type(reference) in (list, tuple):
            return list(reference)
        is_sum = isinstance(reference, str) and "+" in reference and not is_on_disk(reference)
        return reference.split("+") if is_sum and reference not in self.sources else [reference]

    def _matches(self, reference: Any) -> list[Any]:
        if isinstance(reference, Mapping):
            return [_Called(str(name), self._identify(each)) for name, each in reference.items()]
        if not isinstance(reference, str) or "*" not in reference or is_on_disk(reference):
            return [] if isinstance(reference, str) and reference in self._left_out else [reference]
        for known in (self._declared, [*self._left_out], [*zoo.shipped(), *zoo.ROBUST]):
            if found := [name for name in known if fnmatchcase(name, reference)]:
                return [name for name in found if name not in self._left_out]
        raise SpilloverError(f"No model of the study or the zoo matches '{reference}'.")

    def _identify(self, reference: Any) -> Any:
        if isinstance(reference, nn.Module | _Called):
            return reference
        if not isinstance(reference, str | os.PathLike):
            found = type(reference).__name__
            raise SpilloverError(f"A model is a name, a path or an nn.Module, not {found}.")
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
        for name, source in zip(numbered, given, strict=True):
            self.sources[name] = source.source if isinstance(source, _Called) else source
        return dict(zip(given, numbered, strict=True)) | {name: name for name in self._declared}

    def names(self, references: Iterable[Any]) -> list[str]:
        found = []
        for match in (match for reference in references for match in self._matches(reference)):
            members = tuple(self._names[self._identify(part)] for part in self._parts(match))
            found.append("+".join(members))
            if len(members) > 1:
                self.sources[found[-1]] = members
        return list(dict.fromkeys(found))

    def members(self, name: str) -> tuple[str, ...]:
        source = self.sources[name]
        return source if isinstance(source, tuple) else (name,)

    def source_of(self, name: str) -> Any:
        """What `load_model` takes."""
        sources = [self.sources[member] for member in self.members(name)]
        return sources if len(sources) > 1 else sources[0]

    def to_train(self) -> dict[str, ToTrain]:
        return {name: s for name, s in self.sources.items() if isinstance(s, ToTrain)}

    def needs_training(self, name: str) -> bool:
        return any(isinstance(self.sources[member], ToTrain) for member in self.members(name))


def _short_name(source: Any, depth: int) -> str:
    if isinstance(source, Path):
        return "/".join((source.with_suffix("") if source.is_file() else source).parts[-depth:])
    if isinstance(source, nn.Module):
        return source.info.name if isinstance(source, Classifier) else type(source).__name__
    return source.name if isinstance(source, _Called) else str(source)
