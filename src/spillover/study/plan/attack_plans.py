"""An attack named in a study becomes a function with all its arguments, a label and a key."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from spillover import ranks
from spillover.attacks import BUILT_IN
from spillover.attacks.combining import combine
from spillover.attacks.declaring import Declaration, declaration_of, defaults_of
from spillover.attacks.libraries import adapted, library_of, release_of
from spillover.engine import dice
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.named import Found, arguments_for, described
from spillover.store.record import CLEAN, NOISE, WORST
from spillover.study.plan.config import Attack, Robustness, Transfer
from spillover.study.plan.equal_cost import within_passes
from spillover.threat import Norm

# Raise it with a change to what every attack returns. For one attack, declare a version.
VERSION = 1
# These are in a key whatever their value. Any other argument enters it only away from its
# default, so a new option discards no set.
ALWAYS_KEYED = {
    "steps", "path_points", "momentum", "targeted", "seed", "step_size", "random_start",
    "neighbours", "radius", "probability", "growth", "kernel_size", "scales", "mixes", "portion",
    "copies", "blocks", "degrees", "strength",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class AttackPlan:
    name: str
    label: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    key: str
    jpeg: int | None
    is_users: bool

    @property
    def declared(self) -> Declaration:
        return declaration_of(self.function)

    @property
    def targeted(self) -> bool:
        return bool(self.arguments.get("targeted"))

    @property
    def takes_norm(self) -> bool:
        return "norm" in inspect.signature(self.function).parameters.keys() - self.arguments.keys()

    @property
    def passes(self) -> float | None:
        """Per image, as declared. Results give the count that was measured."""
        return self.declared.passes_with(defaults_of(self.function) | self.arguments)

    def describe(self) -> dict[str, Any]:
        return described(self.name, self.arguments) | ({"jpeg": self.jpeg} if self.jpeg else {})


def _found(attack: Attack) -> Found:
    """A built-in, a user's function, another library's class, or parts of the first two kinds."""
    recipes = set(getattr(attack.function, "recipes", ()))
    built_in = {recipe for known in BUILT_IN.values() for recipe in getattr(known, "recipes", ())}
    if recipes and recipes <= built_in:
        return Found(attack.function.__name__.replace("_", "-"), attack.function, None)
    if attack.function is None and "+" in attack.name:
        names = [name.strip() for name in attack.name.split("+")]
        own = {name: Attack(name=name).find("part", {}) for name in names if ":" in name}
        function = combine(*(own[name].function if name in own else name for name in names))
        name = "+".join(name if name in own else combine(name).__name__ for name in names)
        return Found(name, function, "".join(str(part.source) for part in own.values()) or None)
    found = attack.find("attack", BUILT_IN)
    if library := library_of(found.function):
        wrapped = adapted(cast(type, found.function), library)
        return Found(found.name, wrapped, f"{found.source} {release_of(library)}")
    return found


def _key(found: Found, arguments: dict[str, Any]) -> str:
    defaults, version = defaults_of(found.function), declaration_of(found.function).version
    keyed = [
        (name, value)
        for name, value in sorted(arguments.items())
        if found.source or name in ALWAYS_KEYED or value != defaults[name]
    ]
    key = key_of(VERSION + (version or 1) - 1, found.name, found.source, repr(keyed))
    return key_of(key, dice.VERSION) if found.source or "seed" in arguments else key


class AttackPlanner:
    """One per study, so that one label always means one attack."""

    def __init__(self, steps: int | None, seed: int) -> None:
        self._offered = {"steps": steps, "seed": seed}
        self._found: dict[tuple[str, int], Found] = {}
        self.by_label: dict[str, AttackPlan] = {}

    def _find(self, attack: Attack) -> Found:
        if (identity := (attack.name, id(attack.function))) not in self._found:
            found = _found(attack)
            self._found[identity] = found._replace(source=ranks.on_first(lambda: found.source))
        return self._found[identity]

    def plans(self, table: Transfer | Robustness) -> list[AttackPlan]:
        """An attack that draws random numbers runs once for each of the table's seeds."""
        if isinstance(table, Robustness):
            return [self.plan(attack) for attack in table.attacks]
        plans = []
        for attack in table.attacks:
            draws = (
                "seed" in defaults_of(self._find(attack).function) and "seed" not in attack.given
            )
            for seed in table.attack_seeds if draws and table.attack_seeds else [None]:
                label = attack.label and attack.label + f"(seed={seed})" * (seed is not None)
                stated = {"label": label} | ({} if seed is None else {"seed": seed})
                plans.append(self.plan(attack.model_copy(update=stated), table.passes))
        return list(dict.fromkeys(plans))

    def plan(self, attack: Attack, passes: int | None = None) -> AttackPlan:
        found, given = self._find(attack), attack.given
        norm = inspect.signature(found.function).parameters.get("norm")
        if "norm" in given and (not found.source or (norm and norm.annotation is Norm)):
            raise SpilloverError("The norm belongs to the budget, not to one attack: use --norm.")
        leading, reserved = ("model", "images", "labels", "eps"), {"pool", "norm"} - set(given)
        arguments = arguments_for(found, leading, given, self._offered, reserved)
        if passes:
            arguments = within_passes(found.name, found.function, arguments, given, passes)
        # Parts check their parameters as they state their cost, and no work has begun yet.
        declaration_of(found.function).passes_with(defaults_of(found.function) | arguments)
        key, suffix = _key(found, arguments), f"+jpeg{attack.jpeg}" if attack.jpeg else ""
        stated = ",".join(f"{k}={v}" for k, v in given.items()) or "default"
        plain = found.name + ("-targeted" if arguments.get("targeted") else "")
        labels = [plain + suffix, f"{found.name}({stated}){suffix}"]
        for label in [attack.label] if attack.label else labels:
            if label in {CLEAN, NOISE, WORST}:
                raise SpilloverError(f"'{label}' names another row. Give the attack another label.")
            plan = AttackPlan(
                attack.recorded_name(found), label, found.function, arguments, key, attack.jpeg,
                bool(found.source),
            )  # fmt: skip
            known = self.by_label.setdefault(label, plan)
            if (known.key, known.jpeg) == (key, attack.jpeg):
                return known
        raise SpilloverError(f"Two different attacks are labelled '{label}'. Give each a label.")
