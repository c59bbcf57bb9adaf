"""Weights from a checkpoint file, without running any code that it holds."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

from spillover.errors import SpilloverError, first_line, nearest, some
from spillover.models.unpickling import SystemCallError, unpickle

Weights = dict[str, Tensor]
Place = tuple[str, ...]

# In order of preference. The first four are timm's, which takes averaged (EMA) weights first.
CONTAINERS = (
    "state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict", "net", "model_state",
)  # fmt: skip
DEEPEST = 8
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|model\.)+")
# Layers' names could hold dots before PyTorch 0.4, and DenseNet's did.
DOTTED_NAMES = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=\d)")
COUNTERS = ("num_batches_tracked", "n_averaged")
SAFETENSORS = re.compile(rb'.{4}\x00{4}\{\s*"', re.DOTALL)
PICKLED = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.*?/data\.pkl", re.DOTALL)


class Checkpoint(NamedTuple):
    weights: Weights
    notes: list[str]
    """Says which weights were taken, if the file holds several sets."""


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def read_weights(path: Path) -> Weights:
    return read_checkpoint(path).weights


def read_checkpoint(path: Path, entry: str | None = None) -> Checkpoint:
    """`entry` names one set of weights by the keys that lead to it, joined by dots."""
    content = _content(path)
    places = dict(_weights_in(content, (), set()))
    # Beside a network's weights, a few loose numbers (a loss, a random state) are no choice.
    places = {p: found for p, found in places.items() if _has_layers(found)} or places
    if places and not any(places.values()):
        raise _whole_module(path, "torch.load(PATH, weights_only=False)")
    if not places:
        keys = some(content, 10) if isinstance(content, Mapping) else ""
        raise SpilloverError(f"{path} holds no weights. Its keys are: {keys or 'none'}.")
    named = {
        ".".join(place) or ".": place for place in sorted(places, key=_preference) if places[place]
    }
    if entry is None:
        entry, *others = named
        if others and _preference(named[entry]) == _preference(named[others[0]]):
            raise SpilloverError(
                f"{path} holds several sets of weights, in a list or under unusual keys: "
                f'{some(named)}. Choose one in the model card, as in entry = "{entry}".'
            )
    elif entry not in named:
        raise SpilloverError(
            f"{path} has no weights under '{entry}'.{nearest(entry, named)} It has: {some(named)}."
        )
    weights = places[named.pop(entry)]
    note = (
        f"The weights of {path.name} are those under {entry}, not {some(named)}. "
        "`entry` in a model card chooses others."
    )
    return Checkpoint(weights, [note] if named else [])


def _content(path: Path) -> Any:
    if not path.is_file():
        raise SpilloverError(f"{path} does not exist.")
    head = _head(path)
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise SpilloverError(f"{path} is an HTML page, not weights. Download the raw file.")
    if head.startswith(b"version https://git-lfs"):
        raise SpilloverError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    try:
        if SAFETENSORS.match(head):
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            return unpickle(file)
    except SystemCallError as call:
        raise SpilloverError(
            f"{path} cannot be loaded without running code from it (it asks for {call}). If you "
            "trust it, load it yourself and save its state_dict alone."
        ) from None
    except Exception as error:
        if "TorchScript" in str(error):
            where = "with a torch that still has TorchScript"
            raise _whole_module(path, "torch.jit.load(PATH)", where) from None
        if _is_exported(path):
            raise SpilloverError(
                f"{path} is an exported program, and loading one can run its code. If you trust "
                "it, name a function that returns torch.export.load(PATH).module()."
            ) from None
        if "legacy .tar" in str(error):
            raise SpilloverError(
                f"{path} is a tar archive. Unpack it, or if it is in PyTorch's first format and "
                "you trust it: torch.save(torch.load(PATH, weights_only=False), 'weights.pt')"
            ) from None
        raise SpilloverError(
            f"{path} is truncated or is not a checkpoint. Download or copy it again. "
            f"({first_line(error)[:120]})"
        ) from None


def _is_exported(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())
    return False


def _whole_module(
    path: Path, loader: str, where: str = "where its classes can be imported"
) -> SpilloverError:
    return SpilloverError(
        f"{path} holds a whole pickled module, and loading one runs its code. If you trust it, "
        f"convert it {where}: torch.save({loader}.state_dict(), 'weights.pt')"
    )


def _weights_in(content: Any, place: Place, seen: set[int]) -> Iterator[tuple[Place, Weights]]:
    """Every table of tensors, however it is nested. A pickled module gives an empty one."""
    if not isinstance(content, Mapping | list | tuple) or id(content) in seen:
        return
    seen.add(id(content))
    if getattr(content, "is_module", False):
        yield place, {}
    entries = content if isinstance(content, Mapping) else dict(enumerate(content))
    is_optimiser = "param_groups" in entries
    if is_optimiser or len(place) > DEEPEST:
        return
    if own := {k: t for k, t in entries.items() if isinstance(k, str) and isinstance(t, Tensor)}:
        yield place, own
    for key, value in entries.items():
        yield from _weights_in(value, (*place, str(key)), seen)


def _has_layers(weights: Weights) -> bool:
    return not weights or any(tensor.ndim > 1 for tensor in weights.values())


def _preference(place: Place) -> list[int]:
    """A usual key comes before the table that holds it, and that before any other key."""
    last = len(CONTAINERS)
    return [*(CONTAINERS.index(key) if key in CONTAINERS else last + 1 for key in place), last]


def unwrapped(weights: Mapping[str, Tensor]) -> Weights:
    """Without counters, and without the prefixes that wrappers (DataParallel, Lightning) add."""
    bare = {_plain(key): tensor for key, tensor in _uncounted(weights).items()}
    shared = os.path.commonprefix(list(bare)).rfind(".") + 1  # noqa: RUF071 (keys, not paths)
    return {key[shared:]: tensor for key, tensor in bare.items()}


def _plain(key: str) -> str:
    return DOTTED_NAMES.sub(r"\1", WRAPPERS.sub("", key).replace("._orig_mod.", "."))


def _uncounted(weights: Mapping[str, Tensor]) -> Weights:
    """No output depends on a counter, and old files have none."""
    return {key: tensor for key, tensor in weights.items() if not key.endswith(COUNTERS)}


def take_normalisation(weights: Weights) -> tuple[Weights, list[float] | None, list[float] | None]:
    """MadryLab's layout holds mean and std, and everything a second time under `attacker`."""
    bare = unwrapped(weights)
    if "normalizer.new_mean" not in bare:
        return weights, None, None
    mean, std = (bare[f"normalizer.new_{name}"].flatten().tolist() for name in ("mean", "std"))
    own = {k: t for k, t in bare.items() if not k.startswith(("attacker.", "normalizer."))}
    return own, mean, std


def misfits(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str:
    """What keeps these weights out of a network with that state, or nothing."""
    problems = {
        "Missing": [key for key in expected if key not in found],
        "Unexpected": [key for key in found if key not in expected],
        "Wrong shape": [
            f"{key} ({tuple(found[key].shape)} in the file, {tuple(tensor.shape)} in the model)"
            for key, tensor in expected.items()
            if key in found and found[key].shape != tensor.shape
        ],
    }
    return " ".join(f"{kind}: {some(keys)}." for kind, keys in problems.items() if keys)


def load_strictly(network: nn.Module, weights: Weights, source: object) -> None:
    state = network.state_dict()
    given, own = _uncounted(weights), _uncounted(state)
    found, expected = unwrapped(given), unwrapped(own)
    collide = len(found) != len(given) or len(expected) != len(own)
    if collide or len(given.keys() & own.keys()) > len(found.keys() & expected.keys()):
        found, expected = given, own
    if problems := misfits(found, expected):
        raise SpilloverError(f"{source} does not fit the architecture. {problems}")
    # Counters are loaded where they can be, since they are part of the weights' digest.
    in_file = {_plain(key): tensor for key, tensor in weights.items()}
    state.update({key: in_file.get(_plain(key), state[key]) for key in state.keys() - own.keys()})
    state.update({key: found[bare] for key, bare in zip(own, expected, strict=True)})
    network.load_state_dict(state)


def under_keys_of(checkpoint: Weights, state: Weights) -> Weights:
    """A checkpoint's keys, with the values of a network that it was loaded into."""
    bare = unwrapped(state)

    def value(key: str) -> Tensor:
        parts = _plain(key).split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return next((bare[ending] for ending in endings if ending in bare), checkpoint[key])

    return {key: value(key).to(tensor.dtype) for key, tensor in checkpoint.items()}
