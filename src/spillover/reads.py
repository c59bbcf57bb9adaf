"""The files that a user's code reads, which decide its results as much as its source does."""

import os
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType
from typing import Any

from spillover.files import digest_of

Digests = dict[Path, bytes]

_INSTALLED = [
    Path(__file__).parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]
# Libraries keep their own state here, and look at it on their first use only.
OF_THE_MACHINE = ("/dev/fd", "/etc", "/proc", "/sys", "~/.cache")
# These open files outside Python, so only their arguments show it.
NATIVE_READERS = (
    "safetensors", "torch.jit._serialization", "h5py._hl.files", "onnxruntime.capi",
    "torchvision.io", "torch.export",
)  # fmt: skip
SOURCE_READERS = ("importlib._bootstrap_external", "tokenize")

_watched: list[list[tuple[ModuleSpec | None, Path]]] = []
_by_imports: list[tuple[ModuleSpec, bytes]] = []


def is_installed(path: Path) -> bool:
    return any(map(path.is_relative_to, _INSTALLED))


def read_on_import(module: ModuleSpec) -> list[bytes]:
    """Kept by module, since its top level runs once in a process, whoever imports it first."""
    return [digest for spec, digest in _by_imports if spec is module]


def watching[T](work: Callable[[], T]) -> tuple[T, Digests]:
    """Its result and the files that it read. Those read by an import go to `read_on_import`."""
    _listen()
    digests: Digests = {}
    tracer = sys.gettrace()
    _watched.append([])
    sys.settrace(_on_call)
    try:
        return work(), digests
    finally:
        sys.settrace(tracer)
        # A temporary file may be gone by now.
        for module, path in [read for read in _watched.pop() if read[1].is_file()]:
            if module:
                _by_imports.append((module, digest_of(path)))
            elif path not in digests:
                digests[path] = digest_of(path)


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _watched and event == "open" and not arguments[2] & (os.O_WRONLY | os.O_CREAT):
        reader = sys._getframe(1)
        if reader.f_globals.get("__name__") not in SOURCE_READERS:
            _note(arguments[0], reader)


def _on_call(frame: FrameType, event: str, argument: Any) -> None:
    if str(frame.f_globals.get("__name__")).startswith(NATIVE_READERS):
        for value in frame.f_locals.values():
            _note(value, frame)


def _note(name: object, frame: FrameType | None) -> None:
    if not isinstance(name, str | Path):
        return
    path = Path(name).absolute()
    of_the_machine = any(path.is_relative_to(os.path.expanduser(p)) for p in OF_THE_MACHINE)  # noqa: PTH111 (there may be no home)
    # Unlike Path's, these checks take any text, such as one too long for a name.
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113
    if of_the_machine or is_installed(path) or not is_readable:
        return
    while frame and frame.f_code is not watching.__code__ and not _is_import(frame):
        frame = frame.f_back
    if frame is None or not _is_import(frame):
        _watched[-1].append((None, path))
    elif not is_installed(Path(frame.f_code.co_filename)):
        _watched[-1].append((frame.f_globals["__spec__"], path))


def _is_import(frame: FrameType) -> bool:
    caller = frame.f_back.f_globals.get("__name__") if frame.f_back else None
    return frame.f_code.co_name == "<module>" and caller == "importlib._bootstrap"
