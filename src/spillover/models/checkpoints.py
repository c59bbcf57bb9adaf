"""Weights from a checkpoint file, without running any code that it holds."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from spillover.errors import SpilloverError, first_line, some

Weights = dict[str, Tensor]
CONTAINERS = ("state_dict", "model", "model_state_dict", "net", "model_state")
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|model\.)+")
MOST_UNKNOWN_TYPES = 100


class _Inert:
    """Takes the place of whatever a pickle asks for beside tensors, and does nothing."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Inert":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.is_module = isinstance(state, dict) and "_parameters" in state


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise SpilloverError(f"{path} does not exist.")
    with path.open("rb") as file:
        head = file.read(256).lstrip().lower()
    if head.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise SpilloverError(f"{path} is an HTML page, not weights. Download the raw file.")
    if head.startswith(b"version https://git-lfs"):
        raise SpilloverError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        content = safetensors.torch.load_file(path) if is_safetensors else _unpickle(path)
    except SpilloverError:
        raise
    except Exception as error:
        if "TorchScript" in str(error):
            raise _whole_module(path, "torch.jit.load(PATH)") from None
        raise SpilloverError(
            f"{path} is truncated or is not a checkpoint. Download or copy it again. "
            f"({first_line(error)[:120]})"
        ) from None
    while isinstance(content, Mapping) and (
        key := next((k for k in CONTAINERS if isinstance(content.get(k), Mapping | _Inert)), None)
    ):
        content = content[key]
    if getattr(content, "is_module", False):
        raise _whole_module(path, "torch.load(PATH, weights_only=False)")
    entries = content if isinstance(content, Mapping) else {}
    weights = {str(key): value for key, value in entries.items() if isinstance(value, Tensor)}
    if not weights:
        raise SpilloverError(
            f"{path} holds no weights at its top or under {some(CONTAINERS)}. "
            f"Its keys are: {some(entries, 10) or 'none'}."
        )
    return weights


def _whole_module(path: Path, loader: str) -> SpilloverError:
    return SpilloverError(
        f"{path} holds a whole pickled module, and loading one runs its code. If you trust it, "
        f"convert it where its classes can be imported: torch.save({loader}.state_dict(), "
        "'weights.pt')"
    )


def _unpickle(path: Path) -> Any:
    """torch's restricted loader, with an inert stand-in for each type that it does not know."""
    unknown: list[Any] = []
    for _ in range(MOST_UNKNOWN_TYPES):
        try:
            with torch.serialization.safe_globals(unknown), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            wanted = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if wanted is None:
                reason = re.search(r"(Trying to load unsupported|Can only|Only s).*", str(error))
                if reason is None:
                    raise
                raise SpilloverError(
                    f"{path} cannot be loaded without running code from it ({reason[0]}). If you "
                    "trust it, load it yourself and save its state_dict alone."
                ) from None
            unknown.append((_Inert, wanted[1]))
    raise SpilloverError(f"{path} holds too many kinds of object. Save its state_dict alone.")


def unwrapped(weights: Mapping[str, Tensor]) -> Weights:
    """Without the prefixes that DataParallel, torch.compile and training wrappers add."""
    return {WRAPPERS.sub("", key).replace("._orig_mod.", "."): t for key, t in weights.items()}


def take_normalisation(weights: Weights) -> tuple[Weights, list[float] | None, list[float] | None]:
    """MadryLab's layout holds mean and std, and everything a second time under `attacker`."""
    bare = unwrapped(weights)
    if "normalizer.new_mean" not in bare:
        return weights, None, None
    mean, std = (bare[f"normalizer.new_{name}"].flatten().tolist() for name in ("mean", "std"))
    own = {k: t for k, t in bare.items() if not k.startswith(("attacker.", "normalizer."))}
    return own, mean, std


def load_strictly(network: nn.Module, weights: Weights, source: object) -> None:
    state = network.state_dict()
    found, expected = unwrapped(weights), unwrapped(state)
    if len(found) != len(weights) or len(expected) != len(state):
        found, expected = weights, state
    # Files from before PyTorch 0.4.1 have no batch counters, and no output depends on them.
    found = {k: t for k, t in expected.items() if k.endswith("num_batches_tracked")} | found
    problems = {
        "Missing": [key for key in expected if key not in found],
        "Unexpected": [key for key in found if key not in expected],
        "Wrong shape": [
            f"{key} ({tuple(found[key].shape)} in the file, {tuple(tensor.shape)} in the model)"
            for key, tensor in expected.items()
            if key in found and found[key].shape != tensor.shape
        ],
    }
    if any(problems.values()):
        listed = " ".join(f"{kind}: {some(keys)}." for kind, keys in problems.items() if keys)
        raise SpilloverError(f"{source} does not fit the architecture. {listed}")
    network.load_state_dict({own: found[key] for own, key in zip(state, expected, strict=True)})
