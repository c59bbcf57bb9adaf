"""From an architecture, a method and data to everything that a training run needs."""

import copy
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from spillover.data.images import Images, load_images
from spillover.data.listing import Listing, hold_out, spread_order
from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.architectures import Architecture, find_architecture
from spillover.models.classifier import Classifier
from spillover.models.info import ModelInfo
from spillover.models.preprocessing import Preprocessing
from spillover.threat import Threat
from spillover.training.hardening import Hardening
from spillover.training.optimizers import classifier_layers
from spillover.training.recipes import (
    Method,
    Recipe,
    TrainingOptions,
    recipe_named,
    resolve_recipe,
)
from spillover.training.start import Start

VERSION = 1
TEST_SHARE = 0.2
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 1000
MOST_CLASSES = 100_000
SEALED = (
    "arch", "method", "training", "outputs", "classes", "preprocessing", "options", "recipe",
    "planned_updates",
)  # fmt: skip


def training_rows(listing: Listing, seed: int) -> Any:
    """Data without splits keeps a fifth of each class for evaluation."""
    if listing.split is not None:
        return np.arange(len(listing.names))
    return hold_out(listing.labels, round(TEST_SHARE * len(listing.names)), seed)[0]


def load_training_images(
    listing: Listing, limit: int | None, seed: int, skip_corrupt: bool = False
) -> Images:
    rows = training_rows(listing, seed)
    rows = np.sort(rows[spread_order(listing.labels[rows], seed)[:limit]])
    return load_images(listing, rows, skip_corrupt=skip_corrupt)


@dataclass(frozen=True)
class Plan:
    architecture: Architecture | Start
    method: Method | Literal["harden"]
    options: TrainingOptions
    recipe: Recipe
    images: Images
    held_out: Images
    outputs: int
    image_size: int
    """Where perturbations live. A pretrained model may enlarge such images inside itself."""
    model_size: int
    hardening: Hardening | None = None

    @property
    def updates_per_epoch(self) -> int:
        return len(self.images) // self.recipe.batch_size * self.options.replays

    @property
    def threat(self) -> Threat | None:
        """What it learns to resist when attacked through its own gradient."""
        return None if self.method in ("standard", "harden") else self.options.threat

    @property
    def start(self) -> Start | None:
        return self.architecture if isinstance(self.architecture, Start) else None

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.image_size, self.image_size

    def classifier(self, network: nn.Module) -> Classifier:
        """The network as it is seen in eval mode."""
        info, start = ModelInfo(self.architecture.name), self.start
        own = (start.has_background(self.shape), start.model.defences) if start else (False, ())
        model = Classifier(network, self.preprocessing(), info, "fp32", *own)
        model.readout(self.shape)
        return model

    def preprocessing(self) -> Preprocessing:
        if isinstance(self.architecture, Start):
            return copy.deepcopy(self.architecture.model.preprocessing)
        return Preprocessing(self.architecture.mean, self.architecture.std, self.model_size)

    def network(self) -> nn.Module:
        torch.manual_seed(self.options.seed)
        if isinstance(self.architecture, Start):
            return self.architecture.network()
        network: Any = self.architecture.build(
            self.outputs, self.model_size, self.options.pretrained
        )
        if self.options.pretrained and self.outputs != network.pretrained_cfg["num_classes"]:
            # timm starts some small heads with logits so large that they wreck the features.
            for layer in classifier_layers(network):
                nn.init.normal_(layer.weight, std=0.01)
        return network  # type: ignore[no-any-return]

    def description(self) -> dict[str, Any]:
        listing = self.images.listing
        settings: dict[str, Any] = {
            "method": self.method,
            "training": "AT" if self.threat else "ST",
            "outputs": self.outputs,
            "classes": list(listing.classes) if listing.classes else None,
            "preprocessing": self.preprocessing().settings(),
            "options": self.options.model_dump(),
            "recipe": asdict(self.recipe),
            "planned_updates": self.updates_per_epoch * self.recipe.epochs,
        }
        if isinstance(self.architecture, Start):
            settings |= (facts := self.architecture.facts(self.shape))
            settings["classes"] = facts["classes"] or (listing.classes and list(listing.classes))
            if not self.threat:
                settings["training"] = self.architecture.model.info.training
        else:
            settings = {"arch": self.architecture.source} | settings
        if self.hardening:
            settings["surrogates"] = list(self.hardening.keys)
        return settings | {
            "key": self._seal(settings),
            "images": {"trained_on": len(self.images), "held_out": len(self.held_out)},
        }

    def _seal(self, record: dict[str, Any]) -> str:
        """Binds a description, as it was written, to this plan's images."""
        content = [(part.digests.tolist(), part.labels.tolist()) for part in self.parts]
        return key_of(VERSION, {name: record[name] for name in SEALED}, content)

    def differences(self, record: dict[str, Any]) -> list[str]:
        """What keeps a folder with this description from being this plan's model."""
        own, other = deciding(self.description()), deciding(record)
        changed = sorted(name for name in own | other if own.get(name) != other.get(name))
        return changed or ["images"] * (self._seal(record) != record["key"])

    @property
    def seen(self) -> NDArray[np.uint64]:
        """With those of the model that it starts from, where they are known."""
        earlier = [self.start.model.info.seen] if self.start else []
        known = (*(part.digests for part in self.parts), *earlier)
        return np.concatenate([digests for digests in known if digests is not None])

    @property
    def parts(self) -> tuple[Images, Images]:
        return self.images, self.held_out


def deciding(record: dict[str, Any]) -> dict[str, Any]:
    """The settings of a description that decide its weights, less those at their defaults."""
    options = TrainingOptions.model_validate(record["options"]).model_dump(exclude_defaults=True)
    # These reach the weights only through the recipe, the preprocessing and the images.
    unused = {"recipe", "epochs", "batch_size", "learning_rate", "patience", "size", "limit"}
    unused |= {"eps", "norm", "step_size"} if record["method"] == "standard" else set()
    unused |= {"path_points"} if record["method"] != "free-ig" else set()
    start = record.get("start", {})
    usual = {field.name: field.default for field in fields(Recipe)}
    return (
        {name: record[name] for name in ("arch", "method", "outputs", "classes")}
        | {"start": [start.get("weights"), start.get("defence")], "panel": record.get("surrogates")}
        | dict(record["preprocessing"])
        | {"recipe" if k == "name" else k: v for k, v in record["recipe"].items() if v != usual[k]}
        | {"size": record["preprocessing"]["size"]}
        | {name: value for name, value in options.items() if name not in unused}
    )


def training_sizes(
    architecture: Architecture | Start, options: TrainingOptions, shared: tuple[int, int] | None
) -> tuple[int, int]:
    """Of the images and of the model. Small images keep their size."""
    if isinstance(architecture, Start):
        sides = [side for side in (architecture.model.size, *(shared or ())) if side]
        if not (side := options.size or min(sides, default=None)):
            raise SpilloverError(
                "The images differ in size and the model states none. Give --size."
            )
        return side, architecture.model.size or side
    own = min(shared or (architecture.size,))
    usual = architecture.size if options.pretrained else min(own, architecture.size)
    model_size = options.size or recipe_named(options, is_vit=False).size or usual
    return min(own, model_size) if shared else model_size, model_size


def held_out_count(images: int) -> int:
    return max(1, min(MOST_HELD_OUT, round(HELD_OUT_SHARE * images)))


def count_outputs(listing: Listing) -> int:
    return len(listing.classes) if listing.classes else int(listing.labels.max()) + 1


def make_plan(
    arch: str | Start,
    method: Method,
    options: TrainingOptions,
    images: Images,
    outputs: int | None = None,
) -> Plan:
    architecture, listing = (
        find_architecture(arch) if isinstance(arch, str) else arch,
        images.listing,
    )
    outputs = outputs or count_outputs(listing)
    if len(np.unique(images.labels)) < 2 or len(images) < 4:
        raise SpilloverError(f"Training needs two classes and four images; see {listing.origin}.")
    if outputs > MOST_CLASSES:
        raise SpilloverError(f"{listing.origin} has labels past the limit of {MOST_CLASSES:,}.")
    if method != "standard" and not options.eps:
        raise SpilloverError(f"The method {method} needs a budget above 0.")
    if method == "free-ig" and options.replays < 2:
        raise SpilloverError("free-ig perturbs from its second replay on, so it needs at least 2.")
    is_vit = architecture.is_vit()
    image_size, model_size = training_sizes(architecture, options, images.shared_size)
    kept, held = hold_out(images.labels, held_out_count(len(images)), options.seed)
    held = held[spread_order(images.labels[held], options.seed)]
    recipe = resolve_recipe(options, is_vit, len(kept))
    return Plan(
        architecture, method, options, recipe, images.take(kept), images.take(held), outputs,
        image_size, model_size,
    )  # fmt: skip
