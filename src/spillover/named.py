"""An attack or a defence as a user names it: `name,key=value`, a table, or a Python function."""

import inspect
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from spillover.blame import place_of
from spillover.errors import SpilloverError, nearest
from spillover.settings import Settings, parse_value
from spillover.user_code import import_function, source_digest

FROM_PYTHON = " from Python>"


class Found(NamedTuple):
    name: str
    function: Callable[..., Any]
    source: str | None
    """Identifies a user's code; a built-in has none."""


class Named(Settings):
    """Every other key is a parameter of the function."""

    model_config = ConfigDict(extra="allow")

    name: str
    label: str | None = None
    function: Any = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _as_table(cls, given: Any) -> Any:
        given = {"function": given} if callable(given) else given
        if isinstance(given, dict) and (function := given.get("function")) is not None:
            return {"name": getattr(function, "__name__", type(function).__name__)} | given
        if not isinstance(given, str):
            return given
        name, *options = (part.strip() for part in re.split(r",(?=\s*\w+\s*=)", given))
        pairs = (option.split("=", 1) for option in options)
        return {"name": name} | {key.strip(): parse_value(value.strip()) for key, value in pairs}

    @property
    def given(self) -> dict[str, Any]:
        return self.model_extra or {}

    def recorded_name(self, found: Found) -> str:
        """A function from Python must not pass for the built-in whose name it has."""
        return f"<{found.name}{FROM_PYTHON}" if found.source and self.function else found.name

    def find(self, kind: str, built_in: Mapping[str, Callable[..., Any]]) -> Found:
        for name, function in built_in.items():
            if self.function is function:
                return Found(name, function, None)
        if self.function is not None:
            # An object can hold state that no source shows, so its results are never reused.
            return Found(self.name, self.function, uuid.uuid4().hex)
        if ":" in self.name:
            try:
                function = import_function(self.name)
            except SpilloverError as error:
                raise SpilloverError(f"{error}{place_of(error.__cause__ or error)}") from error
            return Found(self.name, function, source_digest(self.name.partition(":")[0]))
        name = self.name.lower().replace("_", "-")
        if name not in built_in:
            raise SpilloverError(
                f"Unknown {kind} '{self.name}'.{nearest(name, built_in)} "
                f"Choose from {', '.join(built_in)}, or give your own as module:function."
            )
        return Found(name, built_in[name], None)


def arguments_for(
    found: Found,
    leading: tuple[str, ...],
    given: Mapping[str, Any],
    offered: Mapping[str, Any] | None = None,
    reserved: Collection[str] = (),
) -> dict[str, Any]:
    """The keywords after the `leading` arguments; a built-in's are complete and validated.

    What is `offered` goes only to a function that names it.
    """
    name, signature = found.name, inspect.signature(found.function)
    accepted = {
        p.name: p
        for p in list(signature.parameters.values())[len(leading) :]
        if p.name not in {*leading, *reserved} and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for key in given:
        if key in reserved or (key not in accepted and not takes_any):
            raise SpilloverError(
                f"{name} has no parameter '{key}'.{nearest(key, accepted)} "
                f"It takes: {', '.join(accepted) or 'none'}."
            )
    values = {} if found.source else {key: p.default for key, p in accepted.items()}
    values |= {key: v for key, v in (offered or {}).items() if key in accepted and v is not None}
    values |= given
    try:
        signature.bind(*leading, **values, **dict.fromkeys(signature.parameters.keys() & reserved))
    except TypeError as error:
        raise SpilloverError(f"{name} must take ({', '.join(leading)}): {error}.") from None
    for key in () if found.source else given:
        try:
            values[key] = TypeAdapter(accepted[key].annotation).validate_python(given[key])
        except ValidationError as error:
            raise SpilloverError(f"{name}: {key}: {error.errors()[0]['msg']}.") from None
    return values


def described(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As a table of a study file."""
    plain = (bool, int, float, str, list)
    values = {k: v for k, v in arguments.items() if v is not None}
    return {"name": name} | {k: v if isinstance(v, plain) else repr(v) for k, v in values.items()}
