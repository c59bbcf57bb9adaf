"""Study files and presets in, and the resolved study.toml out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from spillover.data.sources import BUILT_IN
from spillover.errors import SpilloverError, nearest
from spillover.models.trained_format import is_trained
from spillover.named import FROM_PYTHON
from spillover.settings import read_toml
from spillover.study.plan.config import StudyConfig
from spillover.study.plan.schedule import Schedule
from spillover.user_code import look_in

PRESETS = Path(__file__).parents[1] / "presets"
MODEL_KEYS = ("surrogates", "targets", "models", "model", "others", "panel")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_study(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> StudyConfig:
    """Overrides take dotted keys, such as training.epochs or transfer.0.limit."""
    path = Path(source).expanduser()
    if str(source) in preset_names() and not path.is_file():
        tables = _anchored(read_toml(PRESETS / f"{source}.toml"), PRESETS)
    elif path.is_file() or path.suffix:
        tables = _anchored(read_toml(path), path.resolve().parent)
        look_in(path.resolve().parent)
    else:
        raise SpilloverError(
            f"'{source}' is no study file or preset.{nearest(str(source), preset_names())}"
            f" Presets: {', '.join(preset_names())}."
        )
    for dotted, value in overrides.items():
        *parents, key = dotted.split(".")
        table: Any = tables
        try:
            for parent in parents:
                table = (
                    table[int(parent)] if isinstance(table, list) else table.setdefault(parent, {})
                )
            table[key] = value
        except (ValueError, IndexError, TypeError, AttributeError):
            raise SpilloverError(
                f"Cannot set {dotted}. Repeated tables are numbered from 0, as in transfer.0.limit."
            ) from None
    return StudyConfig.checked(tables, source)


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """Paths in a study file are relative to the file."""
    if isinstance(value, dict):
        return {
            k: v if k in ("attacks", "defence") else _anchored(v, folder, key if named else k)
            for k, v in value.items()
            for named in [key in MODEL_KEYS]
        }
    if isinstance(value, list):
        return [_anchored(item, folder, key) for item in value]
    if not isinstance(value, str) or value == BUILT_IN or value.endswith(FROM_PYTHON):
        return value
    path = folder / Path(value.strip().replace("\\", "/")).expanduser()
    if key in {"data", "path", "examples"}:
        return str(path)
    if key in MODEL_KEYS and (path.is_file() or is_trained(path) or path.suffix == ".toml"):
        return str(path)
    if key in MODEL_KEYS and "+" in value:
        return "+".join(_anchored(part, folder, key) for part in value.split("+"))
    return value.strip()


def resolved_toml(config: StudyConfig, schedule: Schedule) -> str:
    """With absolute paths, and the parameters of each attack and defence."""
    tables = config.model_dump(exclude_none=True, exclude={"data"})
    for kind in ("transfer", "robustness"):
        for table, given in zip(tables[kind], getattr(config, kind), strict=True):
            plans = schedule.attacks.plans(given)
            table["attacks"] = [plan.describe() | {"label": plan.label} for plan in plans]
            if not table.get("surrogates", True) and "eps" not in given.model_fields_set:
                del table["eps"]
    stated = {label: d for label, d in schedule.defences.items() if d.named in config.defence}
    tables["defence"] = [d.describe() | {"label": label} for label, d in stated.items()]
    data = {} if config.data is None else {"data": config.data}
    return tomli_w.dumps(_anchored(_as_text(data | tables), Path.cwd()))


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        is_object = {
            k for k in value if k == "data" and not isinstance(value[k], str | os.PathLike)
        }
        return {
            k: _as_text(object() if k in is_object else v)
            for k, v in value.items()
            if not (isinstance(v, list) and not v)
        }
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return (
        value if isinstance(value, str | int | float) else f"<{type(value).__name__}{FROM_PYTHON}"
    )
