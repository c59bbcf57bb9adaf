"""A user's own `module:function`: importing it, and noticing when its source changes."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from spillover.errors import SpilloverError, first_line

_INSTALLED = [
    Path(__file__).parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


def look_in(folder: Path) -> None:
    """Let modules be imported from beside a card or a study file."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def import_function(reference: str) -> Callable[..., Any]:
    module, _, name = reference.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        function: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:
        raise SpilloverError(
            f"Cannot import '{reference}' (as module:function): {first_line(error)}"
        ) from error
    if not callable(function):
        raise SpilloverError(f"'{reference}' is not a function.")
    return function  # type: ignore[no-any-return]


_digests: dict[str, tuple[object, str]] = {}


def source_digest(module_name: str) -> str:
    """Covers the module and every module of the user's own that it imports, at any depth.

    It is taken once per import: an edit that this process has not loaded must not name the
    results of the code that it still runs.
    """
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    if module_name not in _digests or _digests[module_name][0] is not spec:
        sources: dict[Path, bytes] = {}
        _collect(module_name, sources, installed_too=True)
        digest = hashlib.sha256(b"\0".join(sources.values())).hexdigest()
        _digests[module_name] = spec, digest
    return _digests[module_name][1]


def _collect(name: str, sources: dict[Path, bytes], installed_too: bool = False) -> None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):
        return
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        return
    path = Path(spec.origin)
    if path in sources or (not installed_too and any(map(path.is_relative_to, _INSTALLED))):
        return
    sources[path] = path.read_bytes()
    for imported in _imports(ast.parse(sources[path]), spec.parent or ""):
        _collect(imported, sources)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)
