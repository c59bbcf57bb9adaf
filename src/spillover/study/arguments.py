"""What the commands take from Python, and how their keywords become a study's settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from spillover.errors import SpilloverError, nearest

type Several[T] = T | Sequence[T]
Folder = str | os.PathLike[str]
# A name, a card or a trained folder; a module; or any of those under a name of your own.
Model = Folder | nn.Module | Mapping[str, Folder | nn.Module]
# A path, or any of the objects in docs/data.md.
Data = Any
# As on the command line ("mig,steps=5"), as a table of a study file, or a function.
Named = str | Mapping[str, Any] | Callable[..., Any]
Budget = float | str


def stated(arguments: Mapping[str, Any], others: Sequence[str]) -> dict[str, Any]:
    """A command's `locals()`, less the unset ones, so that each default stands in one place.

    Its `**settings` may hold only the `others`.
    """
    given = dict(arguments)
    for key in (settings := given.pop("settings")):
        if key not in others:
            raise SpilloverError(f"There is no keyword '{key}'.{nearest(key, [*given, *others])}")
    return {key: value for key, value in (given | settings).items() if value is not None}


def taken(given: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: given.pop(key) for key in keys if key in given}
