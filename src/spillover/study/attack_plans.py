"""An attack named in a study becomes a function with all its parameters, a label and a key."""

import inspect
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from spillover import attacks, ranks
from spillover.attacks import randomness
from spillover.errors import SpilloverError, nearest
from spillover.files import key_of
from spillover.study.config import Attack
from spillover.user_code import import_function, source_digest

# Raise it with any change to what an attack returns.
VERSION = 1
NOT_ATTACKS = {"noise", "input_gradients", "integrated_gradients"}
BUILT_IN: dict[str, Callable[..., Any]] = {
    name.replace("_", "-"): getattr(attacks, name)
    for name in attacks.__all__
    if name not in NOT_ATTACKS
}
SET_BY_THE_STUDY = {"model", "images", "labels", "eps", "pool"}
AUTOATTACK_PASSES = 1000


@dataclass(frozen=True, eq=False)
class AttackPlan:
    name: str
    label: str
    function: Callable[..., Any]
    parameters: dict[str, Any]
    key: str
    jpeg: int | None = None
    is_users: bool = False

    @property
    def targeted(self) -> bool:
        return bool(self.parameters.get("targeted"))

    @property
    def passes(self) -> int:
        """Per image, for estimates and tuning. Results give the count that was measured."""
        if self.name == "autoattack":
            return AUTOATTACK_PASSES
        passes = int(self.parameters.get("neighbours", 0)) + 1 if not self.is_users else 1
        for factor in ("steps", "path_points", "scales", "mixes", "copies"):
            value = self.parameters.get(factor, 1)
            passes *= value if isinstance(value, int) else 1
        return passes

    def describe(self) -> dict[str, Any]:
        plain = (bool, int, float, str, list)
        values = {
            k: v if isinstance(v, plain) else repr(v)
            for k, v in self.parameters.items()
            if v is not None
        }
        return {"name": self.name, **values} | ({"jpeg": self.jpeg} if self.jpeg else {})


class AttackPlanner:
    """One per study, so that one label always means one attack."""

    def __init__(self, steps: int | None, seed: int) -> None:
        self._shared = {"steps": steps, "seed": seed}
        self._salt = ranks.on_first(lambda: uuid.uuid4().hex)
        self._objects: list[Any] = []
        self.by_label: dict[str, AttackPlan] = {}

    def plan(self, attack: Attack) -> AttackPlan:
        name, function, source = self._find(attack)
        is_users = source is not None
        given = attack.model_extra or {}
        parameters = _parameters(name, function, given, self._shared, is_users)
        key = key_of(VERSION, name, source, repr(sorted(parameters.items())))
        if is_users or "seed" in parameters:
            key = key_of(key, randomness.VERSION)
        suffix = f"+jpeg{attack.jpeg}" if attack.jpeg else ""
        stated = ",".join(f"{k}={v}" for k, v in given.items()) or "default"
        plain = name + ("-targeted" if parameters.get("targeted") else "")
        for label in (
            [attack.label] if attack.label else [plain + suffix, f"{name}({stated}){suffix}"]
        ):
            if label in {"clean", "noise"}:
                raise SpilloverError(
                    f"'{label}' names a control row. Give the attack another label."
                )
            plan = AttackPlan(name, label, function, parameters, key, attack.jpeg, is_users)
            known = self.by_label.setdefault(label, plan)
            if (known.key, known.jpeg) == (key, attack.jpeg):
                return known
        raise SpilloverError(f"Two different attacks are labelled '{label}'. Give each a label.")

    def _find(self, attack: Attack) -> tuple[str, Callable[..., Any], str | None]:
        for name, function in BUILT_IN.items():
            if attack.function is function:
                return name, function, None
        if attack.function is not None:
            # An object can hold state that no source shows, so its results are never reused.
            if attack.function not in self._objects:
                self._objects.append(attack.function)
            number = self._objects.index(attack.function)
            return attack.name, attack.function, f"{self._salt}-{number}"
        if ":" in attack.name:
            function = import_function(attack.name)
            return attack.name, function, source_digest(attack.name.partition(":")[0])
        name = attack.name.lower().replace("_", "-")
        if name not in BUILT_IN:
            raise SpilloverError(
                f"Unknown attack '{attack.name}'.{nearest(name, BUILT_IN)} "
                f"Attacks: {', '.join(BUILT_IN)}, or your own as module:function."
            )
        return name, BUILT_IN[name], None


def _parameters(
    name: str, function: Any, given: dict[str, Any], shared: dict[str, Any], is_users: bool
) -> dict[str, Any]:
    signature = inspect.signature(function)
    accepted = {
        p.name: p
        for p in list(signature.parameters.values())[4:]
        if p.name not in SET_BY_THE_STUDY and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for key in given:
        if key not in accepted and not takes_any:
            raise SpilloverError(
                f"The attack {name} has no parameter '{key}'.{nearest(key, accepted)} "
                f"It takes: {', '.join(accepted) or 'none'}."
            )
    values = {} if is_users else {key: p.default for key, p in accepted.items()}
    values |= {key: v for key, v in shared.items() if key in accepted and v is not None} | given
    try:
        signature.bind(None, None, None, None, **values)
    except TypeError as error:
        raise SpilloverError(
            f"The attack {name} must take (model, images, labels, eps): {error}."
        ) from None
    for key in () if is_users else given:
        try:
            values[key] = TypeAdapter(accepted[key].annotation).validate_python(given[key])
        except ValidationError as error:
            raise SpilloverError(f"{name}: {key}: {error.errors()[0]['msg']}.") from None
    return values
