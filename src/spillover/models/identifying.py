"""Which known architectures a file's weights fit, from their keys and shapes alone."""

import csv
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from math import isqrt
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models import small
from spillover.models.architectures import Architecture, find_architecture
from spillover.models.checkpoints import Weights, misfits, unwrapped
from spillover.models.feeding import IMAGENET

# Building every network takes minutes, so scripts/index_architectures.py does it once.
INDEX = Path(__file__).with_name("architectures.csv")
TORCHVISION = "torchvision.models:"
# No layer is this wide by chance, so it marks the heads of an outline.
MARK = 1009
PATCHES = (8, 14, 16, 32)


@dataclass(frozen=True)
class Fit:
    architecture: Architecture
    """A torchvision network is described by the factory's name."""
    keys: dict[str, Any] = field(default_factory=dict)
    """What a card says to build it."""
    size: int | None = None
    """The only size that the weights allow, if there is just one."""


class _Hollow(TorchFunctionMode):
    """Layers get no memory. Unlike under the meta device, other tensors keep their values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def known_names() -> list[str]:
    stock = [TORCHVISION + name for name in torchvision.models.list_models(torchvision.models)]
    bare = [f"{TORCHVISION}{name},bare" for name in ("googlenet", "inception_v3")]
    own = [*small.ARCHITECTURES, "NASNetMobile", "ViT-Tiny/32"]
    return [*own, *timm.list_models(), *stock, *bare]


def _describe(name: str, classes: int) -> Fit:
    if not name.startswith(TORCHVISION):
        return Fit(find_architecture(name), {"arch": name})
    factory, _, bare = name.partition(",")
    arguments: dict[str, Any] = {"num_classes": classes} | ({"aux_logits": False} if bare else {})
    if "inception" in name or "googlenet" in name:
        arguments["init_weights"] = False
    published = torchvision.models.get_model_weights(factory.removeprefix(TORCHVISION)).DEFAULT
    size = published.transforms().crop_size[0]
    architecture = Architecture(factory, None, size, *IMAGENET, has_weights=True)
    return Fit(architecture, {"factory": factory, "arguments": arguments})


@lru_cache(maxsize=64)
def outline(name: str, classes: int = MARK, size: int | None = None, channels: int = 3) -> Weights:
    fit = _describe(name, classes)
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        if "factory" in fit.keys:
            with _Hollow():
                builder = fit.architecture.name.removeprefix(TORCHVISION)
                network = torchvision.models.get_model(builder, **fit.keys["arguments"])
        else:
            with torch.device("meta"):
                size = size or fit.architecture.size
                network = fit.architecture.build(classes, size, channels=channels)
    return unwrapped(network.state_dict())


def signature(weights: Mapping[str, Tensor]) -> tuple[str, str]:
    """Digests of the keys, and of the layers' inputs: neither depends on the number of classes."""
    inputs = {
        key: [max(tensor.shape[1], 3), *tensor.shape[2:]]  # Grey and colour count as one.
        for key, tensor in weights.items()
        if key.endswith("weight") and tensor.ndim > 1
    }
    return key_of(sorted(weights))[:8], key_of(inputs)[:8]


@cache
def _index() -> dict[str, tuple[str, str]]:
    with INDEX.open(encoding="utf-8", newline="") as file:
        listed = {name: (keys, shapes) for name, keys, shapes in csv.reader(file)}
    # Only the architectures that are newer than the index have to be built.
    return {name: listed.get(name) or signature(outline(name)) for name in known_names()}


def identify(weights: Weights) -> list[Fit]:
    """The plainest first. If none fits, the refusal says how the nearest differs."""
    found = unwrapped(weights)
    keys, shapes = signature(found)
    same_keys = sorted((name for name, own in _index().items() if own[0] == keys), key=_plainness)
    alike = [name for name in same_keys if _index()[name][1] == shapes]
    if not same_keys:
        raise SpilloverError("No timm or torchvision architecture has these keys.")
    if fits := [fit for name in alike if (fit := _fit(name, found))]:
        return fits
    nearest = (alike or same_keys)[0]
    expected = outline(nearest, _ends(nearest, found)[0] or MARK)
    if _describe(nearest, 2).architecture.fixed_size:
        for size in _sizes_implied(found, expected):
            if fits := [fit for name in alike or [nearest] if (fit := _fit(name, found, size))]:
                return fits
    raise SpilloverError(
        f"The keys are those of {nearest}, which does not fit. {misfits(found, expected)}"
    )


def _sizes_implied(found: Weights, expected: Weights) -> list[int]:
    """An unexpected length, as of a position embedding, may count another size's patches."""
    lengths = {n for key, t in found.items() for n in set(t.shape) - set(expected[key].shape)}
    return (
        sorted({isqrt(n) * patch for n in lengths for patch in PATCHES}) if len(lengths) < 3 else []
    )


def _plainness(name: str) -> tuple[bool, bool, int, str]:
    return (
        name.startswith(TORCHVISION),
        not _describe(name, 2).architecture.has_weights,
        len(name),
        name,
    )


def _ends(name: str, found: Weights) -> tuple[int, int]:
    """The number of classes and of input channels."""
    marked = outline(name)
    heads = (
        len(found[key]) for key, t in marked.items() if t.shape[:1] == (MARK,) and key in found
    )
    stems = (
        found.get(key, t).shape[1] for key, t in marked.items() if t.ndim == 4 and t.shape[1] == 3
    )
    return next(heads, 0), 1 if next(stems, 3) == 1 else 3


def _fit(name: str, found: Weights, size: int | None = None) -> Fit | None:
    classes, channels = _ends(name, found)
    try:
        if not classes or misfits(found, outline(name, classes, size, channels)):
            return None
    except SpilloverError:  # Windows and patches do not divide every size.
        return None
    fit = _describe(name, classes)
    return replace(fit, size=size or fit.architecture.size) if fit.architecture.fixed_size else fit
