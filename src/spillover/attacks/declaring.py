"""What an attack says of itself, so that a study need not know it by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor


class Outcome(NamedTuple):
    """An attack's result at one budget."""

    examples: Tensor
    passes: float
    queries: float
    stages: Mapping[str, tuple[int, int]] = {}
    """For each stage that ran: the images that it met, and those that it broke."""


@dataclass(frozen=True)
class Declaration:
    passes: Callable[[Any], float] | None = None
    needs_gradient: bool = True
    needs_pool: bool = False
    shares_budgets: bool = False
    table: Callable[..., list[Outcome]] | None = None
    survey: Callable[..., Any] | None = None
    version: int | None = None
    source: str = ""

    def passes_with(self, arguments: Mapping[str, Any]) -> float | None:
        return self.passes(SimpleNamespace(**arguments)) if self.passes else None


def declare[F: Callable[..., Any]](
    passes: Callable[[Any], float] | None = None,
    *,
    needs_gradient: bool = True,
    needs_pool: bool = False,
    shares_budgets: bool = False,
    table: Callable[..., list[Outcome]] | None = None,
    survey: Callable[..., Any] | None = None,
    version: int | None = None,
    source: str = "",
) -> Callable[[F], F]:
    """Decorate an attack with its cost and its needs.

    `passes` gives the gradient passes per image from the attack's arguments, as in
    `lambda a: a.steps`. With `needs_pool` it gets `pool`, a fixed pair of images and labels. With
    `shares_budgets` it takes a list of budgets and returns a list. `table` is its form for
    white-box tables: it takes ascending threats and whether to round, and may stop early. `survey`
    runs once on a fixed sample, and `table` gets its result. A new `version` discards old results.
    `source` names its publication.
    """
    declaration = Declaration(
        passes, needs_gradient, needs_pool, shares_budgets, table, survey, version, source
    )

    def decorate(attack: F) -> F:
        attack.declaration = declaration  # type: ignore[attr-defined]
        return attack

    return decorate


def declaration_of(attack: Callable[..., Any]) -> Declaration:
    return getattr(attack, "declaration", Declaration())


def defaults_of(attack: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(attack).parameters.items()}
