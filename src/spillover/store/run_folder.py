"""A run folder's cache. A file's name says all that decided its content, so it is never stale."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from spillover.errors import SpilloverError
from spillover.files import owning, read_versioned, write_atomically, write_json

FORMAT = 1
MARKER = "run.json"

Arrays = Mapping[str, NDArray[Any]]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def owned(self) -> AbstractContextManager[None]:
        return owning(self.path, MARKER, "a Spillover run")

    def mark(self) -> None:
        if (self.path / MARKER).exists():
            self.check()
        else:
            write_json(self.path / MARKER, {"format": FORMAT, "kind": "spillover run"})

    def check(self) -> None:
        marker = self.path / MARKER
        if not marker.is_file() or read_versioned(marker, FORMAT).get("kind") != "spillover run":
            raise SpilloverError(f"{self.path} is not a Spillover run folder.")

    def _file(self, job: str, shard: str) -> Path:
        return self.path / "jobs" / job / f"{shard}.npz"

    def has(self, job: str, shard: str) -> bool:
        return self._file(job, shard).exists()

    def read(self, job: str, shard: str, *names: str) -> dict[str, NDArray[Any]]:
        """The named arrays, or all of them; nothing if the shard is not there."""
        file = self._file(job, shard)
        if not file.exists():
            return {}
        try:
            with np.load(file) as arrays:
                return {name: arrays[name] for name in names or arrays.files}
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            raise SpilloverError(f"{file} is damaged. Delete it and run again.") from None

    def write(self, job: str, shard: str, arrays: Arrays) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)  # type: ignore[arg-type]
        write_atomically(self._file(job, shard), buffer.getbuffer())

    def remember(self, name: str, decide: Callable[[], Any]) -> Any:
        """A choice that is made once for the life of the run, by whichever rank comes first."""
        file = self.path / "choices" / f"{name}.json"
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.with_name(f".{name}.lock")):
            if not file.exists():
                write_json(file, decide())
            return json.loads(file.read_bytes())

    def remembered(self, prefix: str) -> list[Any]:
        files = sorted((self.path / "choices").glob(f"{prefix}*.json"))
        return [json.loads(file.read_bytes()) for file in files]
