"""A model card: a TOML file that says how to build a user's model, and how to feed it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import nn

from spillover.data.imagenet import canonical
from spillover.data.pixels import Resize
from spillover.errors import SpilloverError
from spillover.models.adapters import KerasNetwork, OnnxNetwork, adapted
from spillover.models.architectures import find_architecture, kind_of
from spillover.models.checkpoints import (
    Weights,
    load_strictly,
    read_checkpoint,
    take_normalisation,
    unwrapped,
)
from spillover.models.hub import locate
from spillover.models.info import Kind, ModelInfo, Training
from spillover.models.keras_applications import KERAS, open_application
from spillover.models.keras_files import KERAS_FILES, open_keras_file
from spillover.models.preprocessing import Preprocessing
from spillover.models.published import is_published, open_published
from spillover.models.zero_shot import check_prompt
from spillover.named import Named
from spillover.settings import Settings
from spillover.user_code import call_function, import_function, look_in

Parts = tuple[nn.Module, Preprocessing, ModelInfo]


class Card(Settings):
    arch: str | None = None
    factory: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    weights: str | None = None
    entry: str | None = None
    mean: list[float] = Field(default_factory=list)
    std: list[float] = Field(default_factory=list)
    size: int | None = Field(None, ge=1, le=4096)
    crop: float = Field(1.0, gt=0, le=1)
    resize: Resize = "crop"
    channels: Literal["rgb", "bgr"] = "rgb"
    accuracy: float | None = Field(None, gt=1, le=100)
    """Expected on clean images, in percent."""
    training: Training | None = None
    family: str | None = None
    kind: Kind | None = None
    classes: list[str] = Field(default_factory=list)
    prompt: str | None = None
    defence: list[Named] = Field(default_factory=list)

    @field_validator("training", "kind", "channels", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        text = str(value).strip()
        return value and (text.upper() if len(text) == 2 else text.lower())

    @field_validator("classes", mode="before")
    @classmethod
    def _numbers_as_names(cls, names: list[Any]) -> list[str]:
        return [str(name) for name in names]

    @property
    def is_onnx(self) -> bool:
        return (self.weights or "").lower().endswith(".onnx")

    @property
    def is_keras(self) -> bool:
        is_named = (self.arch or "").startswith(KERAS)
        return is_named or (self.weights or "").endswith(KERAS_FILES)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.is_keras and self.factory:
            raise ValueError("a `factory` loads its Keras weights itself: take `weights` out")
        if not (self.is_onnx or self.is_keras) and (self.arch is None) == (self.factory is None):
            raise ValueError("a card needs either `arch` or `factory`")
        if self.arch and not self.weights and not is_published(self.arch):
            raise ValueError("a card with `arch` needs `weights`")
        if len(self.mean) != len(self.std) or len(self.mean) not in {0, 1, 3}:
            raise ValueError("`mean` and `std` come together, with one or three numbers each")
        if any(std <= 0 for std in self.std):
            raise ValueError("`std` must be above 0")
        if any(mean > 1 for mean in self.mean):
            raise ValueError("`mean` and `std` apply to pixels in [0,1]: divide both by 255")
        if len(set(self.classes)) != len(self.classes) and len(self.classes) != 1000:
            raise ValueError("`classes` repeats a name")
        return self


def open_card(card: Card, folder: Path, name: str) -> Parts:
    if card.defence:
        look_in(folder)
    network, own, info = _open(card, folder, name)
    check_prompt(network, card.prompt, name)
    mean, std = card.mean or own.mean, card.std or own.std
    bgr = card.channels == "bgr" if card.model_fields_set & {"mean", "channels"} else own.bgr
    info = replace(
        info,
        name=name,
        family=card.family or info.family,
        kind=card.kind or info.kind,
        training=card.training,
        classes=canonical(tuple(card.classes)) or info.classes,
        card=card.model_dump(exclude_unset=True),
        resize=card.resize if "resize" in card.model_fields_set else info.resize,
    )
    return network, Preprocessing(mean, std, card.size or own.size, card.crop, own.grey, bgr), info


def _open(card: Card, folder: Path, name: str) -> Parts:
    """The model as its source gives it. What the card states then takes precedence."""
    path = locate(card.weights, folder) if card.weights else None
    if card.arch and not path:
        return open_published(card.arch, folder, card.size, card.classes, card.prompt)
    if not (path and card.is_keras):
        return _open_built(card, folder, path, name)
    if card.arch:
        return open_application(card.arch, path, card.size)
    network, info = open_keras_file(path)
    if not card.mean:
        raise _needs_normalisation(name)
    return network, Preprocessing(size=network.size), info


def _open_built(card: Card, folder: Path, path: Path | None, name: str) -> Parts:
    weights, mean, std = None, None, None
    notes: list[str] = []
    if path and not card.is_onnx:
        held, notes = read_checkpoint(path, card.entry)
        weights, mean, std = take_normalisation(held)
    stated = torch.tensor(card.mean + card.std)
    if mean and std and card.mean and (
        len(stated) != len(mean + std) or not stated.allclose(torch.tensor(mean + std), atol=1e-3)
    ):  # fmt: skip
        raise SpilloverError(f"{name}: the card's mean and std differ from those in {path}.")
    mean, std = mean or card.mean, std or card.std

    architecture = find_architecture(card.arch) if card.arch else None
    size, code = card.size or (architecture.size if architecture else None), ""
    network: nn.Module
    if path and card.is_onnx:
        network = OnnxNetwork(path)
        side = network.input.shape[2]
        size = card.size or (side if isinstance(side, int) else None)
    elif card.factory:
        network, code = _from_factory(card, folder)
        size = size or (network.size if isinstance(network, KerasNetwork) else None)
    else:
        assert architecture and weights and size
        outputs, channels = _ends(architecture.outline(1000, size), weights)
        network = architecture.build(outputs, size, channels=channels)
    # These libraries' networks are known to leave normalisation to their caller.
    is_stock = type(network).__module__.startswith(("torchvision.", "timm.", "transformers."))
    if not mean and (is_stock or isinstance(network, KerasNetwork) or not card.factory):
        raise _needs_normalisation(name)
    if weights:
        load_strictly(network, weights, path)
    info = ModelInfo(
        name,
        architecture.name if architecture else _factory_arch(card),
        architecture.family if architecture else None,
        network.kind if isinstance(network, KerasNetwork) else kind_of(network),
        code=code,
        notes=notes,
    )
    return network, Preprocessing(mean or [0], std or [1], size), info


def _needs_normalisation(name: str) -> SpilloverError:
    return SpilloverError(
        f"{name}: the card needs `mean` and `std`, which are never guessed. For a model that takes "
        "[0,1] pixels as they are, give mean = [0] and std = [1]; for 0 to 255, std = "
        "[0.00392157]. `spillover card` measures them on your images."
    )


def _factory_arch(card: Card) -> str | None:
    arguments = ", ".join(f"{key}={value}" for key, value in sorted(card.arguments.items()))
    return card.factory and f"{card.factory}({arguments})"


def _from_factory(card: Card, folder: Path) -> tuple[nn.Module, str]:
    factory = import_function(str(card.factory), folder)
    # Seeded, so that a factory that leaves weights random still gives one model.
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        built, code = call_function(factory, str(card.factory), card.arguments)
    network = adapted(built)
    if not isinstance(network, nn.Module):
        raise SpilloverError(f"{card.factory} returned {type(network).__name__}, not an nn.Module.")
    return network, code


def _ends(outline: nn.Module, weights: Weights) -> tuple[int, int]:
    """The number of outputs and of input channels, from the shapes in the file."""
    found, expected = unwrapped(weights), unwrapped(outline.state_dict())
    shared = [key for key, tensor in expected.items() if key in found and tensor.ndim > 1]
    heads = [key for key in shared if len(expected[key]) == 1000]
    stems = [key for key in shared if expected[key].ndim == 4 and expected[key].shape[1] == 3]
    grey = bool(stems) and found[stems[0]].shape[1:2] == (1,)
    return len(found[heads[-1]]) if heads else 1000, 1 if grey else 3
