"""What a run measured of a trained folder is kept, so a finished run loads no such model again."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from spillover import __version__
from spillover.files import digest_of, key_of
from spillover.models import trained_format, zoo
from spillover.models.info import ModelInfo
from spillover.store.run_folder import RunFolder


def _self_contained(source: Any) -> Path | None:
    """Its folder, if the files there decide all that the model does. A user's code is elsewhere."""
    path = zoo.shipped().get(source) if isinstance(source, str) else source
    if not (isinstance(path, Path) and (path / trained_format.BEST).is_file()):
        return None
    start = trained_format.read_finished(path).get("start", {})
    return None if "origin" in start or start.get("defence") else path


def remembered(
    folder: RunFolder, source: Any, settings: Any, measure: Callable[[], ModelInfo]
) -> ModelInfo:
    """`settings` are all else that `measure` depends on."""
    if not (path := _self_contained(source)):
        return measure()

    def facts() -> dict[str, Any]:
        return vars(replace(measure(), seen=None))

    files = [
        digest_of(path / name).hex() for name in (trained_format.DESCRIPTION, trained_format.BEST)
    ]
    key = key_of(files, settings, __version__, version("torch"), version("timm"))
    info = ModelInfo(**folder.remember(f"model-{key}", facts))
    seen = np.load(path / info.trained["seen"])
    return replace(info, classes=info.classes and tuple(info.classes), seen=seen)
