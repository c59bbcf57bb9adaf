"""A user's own `module:function`: importing it, and noticing when what it rests on changes."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from spillover.errors import SpilloverError, first_line
from spillover.files import key_of
from spillover.reads import Digests, is_installed, read_on_import, watching


def look_in(folder: Path) -> None:
    """Let modules be imported from beside a card or a study file."""
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))


def import_function(reference: str, beside: Path | None = None) -> Callable[..., Any]:
    module, _, name = reference.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if beside:
        look_in(beside)
    importlib.invalidate_caches()
    try:
        imported, _ = watching(lambda: importlib.import_module(module))
        function: Any = reduce(getattr, name.split("."), imported)
    except Exception as error:
        raise SpilloverError(
            f"Cannot import '{reference}' (as module:function): {first_line(error)}"
        ) from error
    if beside:
        own = beside.joinpath(*module.split(".")).with_suffix(".py")
        loaded = sys.modules[module].__file__
        if own.exists() and own.resolve() != Path(str(loaded)).resolve():
            raise SpilloverError(f"{own} and {loaded} are both the module {module}. Rename one.")
    if not callable(function):
        raise SpilloverError(f"'{reference}' is not a function.")
    return function  # type: ignore[no-any-return]


_read_by_calls: dict[tuple[object, str], Digests] = {}


def call_function(
    function: Callable[..., Any], reference: str, arguments: dict[str, Any]
) -> tuple[Any, str]:
    """Its result, and a key to its source, its arguments and the files that it read."""
    try:
        result, digests = watching(lambda: function(**arguments))
    except Exception as error:
        raise SpilloverError(f"{reference} failed: {first_line(error)}") from error
    # A function that caches what it reads opens nothing the second time.
    read = _read_by_calls.setdefault((function, repr(arguments)), {})
    read |= digests
    source = source_digest(reference.partition(":")[0])
    return result, key_of(source, reference, repr(arguments), *map(bytes.hex, read.values()))


_as_imported: dict[str, tuple[object, bytes]] = {}


def source_digest(module_name: str) -> str:
    """Covers the module, every module of the user's own that it imports at any depth, and the
    files that they read as they were imported.
    """
    sources: dict[Path, bytes] = {}
    _collect(module_name, sources, installed_too=True)
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()


def _collect(name: str, sources: dict[Path, bytes], installed_too: bool = False) -> None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):
        return
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        return
    path = Path(spec.origin)
    if path in sources or (not installed_too and is_installed(path)):
        return
    # Read once per import: an edit not yet loaded must not name the old code's results.
    if name not in _as_imported or _as_imported[name][0] is not spec:
        _as_imported[name] = spec, path.read_bytes()
    source = _as_imported[name][1]
    sources[path] = b"".join([source, *read_on_import(spec)])
    if installed_too and is_installed(path):
        return
    for imported in _imports(ast.parse(source), spec.parent or ""):
        _collect(imported, sources)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)
