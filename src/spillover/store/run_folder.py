"""A run folder's cache. A file's name says all that decided its content, so it is never stale."""

import io
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from spillover.errors import SpilloverError
from spillover.files import damaged, owning, read_json, read_versioned, write_atomically, write_json

FORMAT = 2
PICTURES = "pictures"
MARKER = "run.json"
KIND = "spillover run"

Arrays = Mapping[str, NDArray[Any]]


def read_arrays(file: Path, *names: str) -> dict[str, NDArray[Any]]:
    """Those of the named arrays that it has, or all of them; nothing if it is not there."""
    if not file.exists():
        return {}
    try:
        with np.load(file) as arrays:
            return {name: arrays[name] for name in names or arrays.files if name in arrays}
    except (ValueError, EOFError, TypeError, NotImplementedError, zipfile.BadZipFile):
        raise damaged(file) from None


def write_arrays(file: Path, arrays: Arrays) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    write_atomically(file, buffer.getvalue())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def owned(self) -> AbstractContextManager[None]:
        return owning(self.path, MARKER, "a Spillover run")

    def mark(self) -> None:
        """Makes it a folder of this format. Format 1 kept the record's pictures among the jobs."""
        if not (self.path / MARKER).exists() or self.check() < FORMAT:
            if (among_jobs := self.path / "jobs" / PICTURES).exists():
                among_jobs.rename(self.path / PICTURES)
            write_json(self.path / MARKER, {"format": FORMAT, "kind": KIND})

    def check(self) -> int:
        marker = self.path / MARKER
        content = read_versioned(marker, FORMAT) if marker.is_file() else {}
        if content.get("kind") != KIND:
            raise SpilloverError(f"{self.path} is not a Spillover run folder.")
        return int(content["format"])

    def pictures(self, key: str) -> Path:
        among_jobs = self._file(PICTURES, key)
        return among_jobs if among_jobs.exists() else self.path / PICTURES / f"{key}.npz"

    def _file(self, job: str, shard: str) -> Path:
        return self.path / "jobs" / job / f"{shard}.npz"

    def refresh(self) -> None:
        """NFS remembers for a minute that a file is absent, unless its folder is opened again."""
        jobs = self.path / "jobs"
        for folder in jobs.iterdir() if any(e.name == "jobs" for e in self.path.iterdir()) else ():
            if folder.is_dir():
                os.scandir(folder).close()

    def has(self, job: str, shard: str) -> bool:
        return self._file(job, shard).exists()

    def read(self, job: str, shard: str, *names: str) -> dict[str, NDArray[Any]]:
        return read_arrays(self._file(job, shard), *names)

    def write(self, job: str, shard: str, arrays: Arrays) -> None:
        write_arrays(self._file(job, shard), arrays)

    def remember(
        self, name: str, decide: Callable[[], Any], holds: Callable[[Any], bool] = bool
    ) -> Any:
        """A choice made by whichever rank comes first, and kept for as long as it `holds`."""
        file = self.path / "choices" / f"{name}.json"
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.with_name(f".{name}.lock")):
            if not (file.exists() and holds(read_json(file))):
                write_json(file, decide())
            return read_json(file)

    def remembered(self, prefix: str) -> list[Any]:
        return [*map(read_json, sorted((self.path / "choices").glob(f"{prefix}*.json")))]
