"""Writes that a kill cannot leave half done, and folders that only one process may own."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from spillover.errors import SpilloverError, some

LOCK = ".lock"
PARTIAL = ".partial"
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def write_atomically(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def damaged(file: Path) -> SpilloverError:
    return SpilloverError(f"{file} is damaged. Delete it and run again.")


def read_json(path: Path) -> Any:
    """A file that can be made again."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise damaged(path) from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """The JSON file that marks a folder as ours, unless a later release wrote it."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content["format"])
    except (ValueError, KeyError, TypeError):
        raise SpilloverError(f"{path} is damaged, or was not written by Spillover.") from None
    if version > newest:
        raise SpilloverError(
            f"{path.parent} has format {version}, and this release reads up to {newest}. "
            "Upgrade Spillover."
        )
    return content


def digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def key_of(*parts: object) -> str:
    """A short name for everything that decides a result."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def number_of(*parts: object) -> int:
    """A seed that belongs to these parts."""
    return int(key_of(*parts)[:15], 16)


@contextmanager
def owning(folder: Path, marker: str, kind: str) -> Iterator[None]:
    """Lock a folder that is new, empty, or already marked as ours."""
    if folder.is_file():
        raise SpilloverError(f"{folder} is a file. Give --out a folder.")
    if folder.is_dir() and not (folder / marker).exists():
        foreign = sorted(
            entry.name
            for entry in folder.iterdir()
            if entry.name not in {LOCK, marker, *LITTER} and entry.suffix != PARTIAL
        )
        if foreign:
            raise SpilloverError(
                f"{folder} is not {kind} and holds other files ({some(foreign, 3)}). "
                "Nothing was changed: choose a new or empty folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise SpilloverError(
            f"Another process is working in {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        for leftover in folder.rglob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()
