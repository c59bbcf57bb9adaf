"""A function that gives parts becomes an attack, and such attacks combine: `dim+tim+sgm`."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Protocol, cast

from torch import Tensor, nn

from spillover.attacks.declaring import declare
from spillover.attacks.inputs import Budget, at_least_one, checked
from spillover.attacks.iteration import Part, iterate, passes_of
from spillover.errors import SpilloverError, nearest
from spillover.threat import Norm

Pool = tuple[Tensor, Tensor]
Build = Callable[..., Part | Sequence[Part]]
# These belong to the whole attack. A recipe that names one is given it.
SHARED = ("steps", "momentum", "pool", "norm", "targeted")
LEADING = {"model": nn.Module, "images": Tensor, "labels": Tensor, "eps": Budget}


class Combinable(Protocol):
    """An attack whose further keywords are its parts' parameters."""

    __name__: str
    recipes: tuple["Recipe", ...]

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, eps: Budget, steps: int = ...,
        *more: Any, norm: Norm = ..., momentum: float = ..., targeted: bool = ..., **own: Any,
    ) -> Tensor: ...  # fmt: skip

    def parts(self, **parameters: Any) -> list[Part]:
        """For `iterate`."""


@dataclass(frozen=True, eq=False)
class Recipe:
    build: Build
    source: str
    steps: int
    momentum: float
    reach: float
    stride: float
    seeded: bool
    includes: Mapping[Combinable, Mapping[str, Any]]
    version: int

    @property
    def name(self) -> str:
        return self.build.__name__

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return inspect.signature(self.build).parameters


def combinable(
    *,
    source: str = "",
    steps: int = 10,
    momentum: float = 1.0,
    reach: float = 1.0,
    stride: float = 0.0,
    seeded: bool = True,
    includes: Mapping[Combinable, Mapping[str, Any]] | None = None,
    version: int = 1,
) -> Callable[[Build], Combinable]:
    """Turn a function from parameters to parts into an attack on momentum, which states its cost.

    Its steps add up to `reach` budgets, and each is at least `stride` of the budget. It takes a
    seed if it is `seeded`. It `includes` other attacks' parts, with new defaults for them.
    """

    def decorate(build: Build) -> Combinable:
        recipe = Recipe(
            build, source, steps, momentum, reach, stride, seeded, includes or {}, version
        )
        attack: Any = _attack_of((recipe,), build.__name__)
        attack.__doc__, attack.__module__ = build.__doc__, build.__module__
        return cast(Combinable, attack)

    return decorate


def combine(*attacks: str | Callable[..., Any]) -> Combinable:
    """One attack with the parts of all, as in `combine("dim+tim")` or `combine(dim, mine)`.

    It takes the most steps, the longest steps and the least momentum that any of them has.
    """
    pieces = [
        p for a in attacks for p in (map(_known, a.split("+")) if isinstance(a, str) else [a])
    ]
    recipes: list[Recipe] = []
    for piece in pieces:
        if not hasattr(piece, "recipes"):
            name = getattr(piece, "__name__", repr(piece)).replace("_", "-")
            raise SpilloverError(f"{name} is a whole attack, not a part, so it does not combine.")
        recipes += piece.recipes
    name = "+".join(recipe.name.replace("_", "-") for recipe in recipes)
    if not recipes or len({recipe.name for recipe in recipes}) < len(recipes):
        raise SpilloverError(f"Name each part once, as in dim+tim, not '{name}'.")
    return _attack_of(tuple(recipes), name)


def _known(name: str) -> Callable[..., Any]:
    from spillover.attacks import BUILT_IN

    if (name := name.strip().lower().replace("_", "-")) not in BUILT_IN:
        parts = [known for known, attack in BUILT_IN.items() if hasattr(attack, "recipes")]
        raise SpilloverError(
            f"Unknown part '{name}'.{nearest(name, parts)} Choose from {', '.join(parts)}, or "
            "give your own as module:function."
        )
    return BUILT_IN[name]


def within(low: float, high: float, **values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or not low <= value <= high:
            raise SpilloverError(f"{name} must be a number from {low} to {high}, not {value!r}.")


def _with_included(named: Sequence[Recipe]) -> dict[Recipe, Mapping[str, Any]]:
    """Each recipe once, with the defaults that others give it."""
    recipes: dict[Recipe, Mapping[str, Any]] = {}
    for recipe in named:
        for attack, defaults in recipe.includes.items():
            recipes |= dict.fromkeys(attack.recipes, defaults)
        recipes.setdefault(recipe, {})
    return recipes


def _own_parameters(
    recipes: Mapping[Recipe, Mapping[str, Any]],
) -> dict[tuple[Recipe, str], Parameter]:
    """A name that several parts have is prefixed with each part's."""
    uses = Counter(name for recipe in recipes for name in recipe.parameters)
    return {
        (recipe, name): parameter.replace(
            name=name if uses[name] == 1 else f"{recipe.name}_{name}",
            default=defaults.get(name, parameter.default),
        )
        for recipe, defaults in recipes.items()
        for name, parameter in recipe.parameters.items()
        if name not in SHARED
    }


def _signature(recipes: Sequence[Recipe], own: Sequence[Parameter]) -> inspect.Signature:
    def keyword(name: str, annotation: Any, default: Any, wanted: Any = True) -> list[Parameter]:
        kind = Parameter.KEYWORD_ONLY
        return [Parameter(name, kind, default=default, annotation=annotation)] if wanted else []

    if lacking := [parameter.name for parameter in own if parameter.default is Parameter.empty]:
        raise SpilloverError(f"A part's parameters need defaults, and {lacking[0]} has none.")
    kind, steps = Parameter.POSITIONAL_OR_KEYWORD, max(recipe.steps for recipe in recipes)
    parameters = [
        *(Parameter(name, kind, annotation=annotation) for name, annotation in LEADING.items()),
        Parameter("steps", kind, default=steps, annotation=int),
        *(parameter for parameter in own if parameter.kind is kind),
        *keyword("norm", Norm, "linf"),
        *keyword("pool", Pool | None, None, any("pool" in r.parameters for r in recipes)),
        *(parameter for parameter in own if parameter.kind is not kind),
        *keyword("step_size", Budget | None, None, len(recipes) > 1 or recipes[0].stride),
        *keyword("momentum", float, min(recipe.momentum for recipe in recipes)),
        *keyword("targeted", bool, False),
        *keyword("seed", int, 0, any(recipe.seeded for recipe in recipes)),
    ]
    return inspect.Signature(parameters, return_annotation=Tensor)


def _attack_of(named: tuple[Recipe, ...], name: str) -> Combinable:
    own = _own_parameters(recipes := _with_included(named))
    signature = _signature(list(recipes), list(own.values()))

    def arguments(*leading: Any, **given: Any) -> dict[str, Any]:
        bound = signature.bind(*leading, **given)
        bound.apply_defaults()
        return bound.arguments

    def parts(**given: Any) -> list[Part]:
        values = arguments(**dict.fromkeys(LEADING) | given)
        found: list[Part] = []
        at_least_one(steps=values["steps"])
        for recipe in recipes:
            keys = {
                key: key if key in SHARED else own[recipe, key].name for key in recipe.parameters
            }
            built = recipe.build(**{key: values[public] for key, public in keys.items()})
            found += [built] if isinstance(built, Part) else built
        if sum(part.objective is not None for part in found) > 1:
            raise SpilloverError(f"An attack has one objective, and {name} has several.")
        return found

    def attack(*leading: Any, **given: Any) -> Tensor:
        values = arguments(*leading, **given)
        model, images, labels, eps = (values[key] for key in LEADING)
        if "pool" in values:
            model, *pool = checked(model, *(values["pool"] or (images, labels)))
            if len(images) and not len(pool[0]):
                raise SpilloverError(f"{name} mixes in other images, and its pool is empty.")
            values["pool"] = tuple(each.to(model.device) for each in pool) if len(images) else None
        found = parts(**values)
        reach = max(max(recipe.reach, recipe.stride * values["steps"]) for recipe in recipes)
        options = values.keys() & {"steps", "norm", "step_size", "momentum", "targeted", "seed"}
        return iterate(
            model, images, labels, eps, *found, reach=reach, **{k: values[k] for k in options}
        )

    attack.__name__ = attack.__qualname__ = name
    vars(attack).update(__signature__=signature, recipes=named, parts=parts)
    declaring = declare(
        lambda given: passes_of(parts(**vars(given)), given.steps),
        needs_pool="pool" in signature.parameters,
        version=1 + sum(recipe.version - 1 for recipe in recipes),
        source="; ".join(dict.fromkeys(recipe.source for recipe in named if recipe.source)),
    )
    return cast(Combinable, declaring(attack))
