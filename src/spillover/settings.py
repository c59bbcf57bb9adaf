"""Validated settings from TOML files, with errors that name the key."""

import reprlib
import tomllib
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from spillover.errors import SpilloverError, nearest
from spillover.threat import Norm, Threat, parse_number


def _exact_text(eps: float) -> str | float:
    levels = Threat("linf", eps)
    return str(levels) if eps < 1 and levels.fits_8_bits and levels == levels.in_8_bits() else eps


Budget = Annotated[float, BeforeValidator(parse_number), PlainSerializer(_exact_text)]


class Settings(BaseModel):
    """A table of a TOML file. One value may stand for a list of one."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for key, value in given.items():
            field = cls.model_fields.get(key)
            if field is None and cls.model_config["extra"] == "forbid":
                hint = nearest(key, cls.model_fields) or f" Keys: {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key '{key}'.{hint}")
            wants_list = field is not None and typing.get_origin(field.annotation) is list
            if wants_list and not isinstance(value, list | tuple):
                given[key] = [value]
        return given

    @classmethod
    def checked(cls, given: Any, source: object = None) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = "\n".join(dict.fromkeys(_problems(error)))
            raise SpilloverError(f"{source}: {problems}" if source else problems) from None


def _problems(error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        place = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in {"value_error", "missing"}:
            message += f" (got {_briefly(problem['input'])})"
        yield f"{place}: {message}" if place else message


def _briefly(value: Any) -> str:
    """A network's repr runs to pages."""
    is_plain = isinstance(value, str | int | float | None)
    return reprlib.repr(value) if is_plain else f"a {type(value).__name__}"


def check_budgets(table: Settings, eps: float | list[float], norm: Norm) -> None:
    if norm != "linf" and "eps" not in table.model_fields_set:
        raise ValueError("an L2 budget depends on the images' size, so it has no default: give eps")
    for budget in eps if isinstance(eps, list) else [eps]:
        Threat.of(f"{budget:.9g}", norm)


def parse_value(text: str) -> Any:
    """A TOML value; anything else is text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SpilloverError(f"{path} does not exist.")
    try:
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        pasted = "It holds no-break spaces: retype them. " if "\xa0" in text else ""
        raise SpilloverError(
            f"{path} is not valid TOML: {error}. {pasted}"
            "Text, paths and budgets need straight quotes, "
            'as in eps = "16/255"; write Windows paths with / or in single quotes.'
        ) from None
