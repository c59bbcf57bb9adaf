"""A model that training starts from. It keeps its head, its classes and its preprocessing."""

import copy
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover.engine.devices import own_randomness
from spillover.engine.passes import Shape, probe_images
from spillover.errors import SpilloverError
from spillover.models import zoo
from spillover.models.adapters import KerasNetwork
from spillover.models.architectures import find_architecture
from spillover.models.classifier import Classifier, evaluating
from spillover.models.describing import weights_digests
from spillover.models.loading import is_on_disk, load_model
from spillover.models.published import is_published


def names_weights(reference: Any) -> bool:
    """Whether it is a MODEL and no bare architecture, which would be trained from nothing."""
    if not isinstance(reference, str):
        return True
    is_named = reference in zoo.shipped() or reference in zoo.ROBUST or is_published(reference)
    return is_named or is_on_disk(reference) or reference.endswith(".toml")


@dataclass(frozen=True)
class Start:
    """It stands where an Architecture does."""

    model: Classifier
    reference: str | None
    """What names it, unless it came as a Python object."""

    @classmethod
    def of(cls, given: Any) -> "Start":
        model = load_model(given, device="cpu")
        is_trainable = any(p.is_floating_point() for p in model.network.parameters())
        if len(model.members) > 1 or isinstance(model.network, KerasNetwork) or not is_trainable:
            raise SpilloverError(
                f"{model.info.name} cannot be trained. That needs one torch network with float "
                "weights: no ensemble, and no Keras, ONNX, frozen or quantised model."
            )
        if not isinstance(given, str | os.PathLike):
            return cls(model, None)
        return cls(model, str(Path(given).expanduser().resolve() if is_on_disk(given) else given))

    @property
    def name(self) -> str:
        return self.model.info.name

    def is_vit(self) -> bool:
        return self.model.info.kind == "vit"

    def network(self) -> nn.Module:
        return copy.deepcopy(self.model.network).float().requires_grad_(True)

    @cached_property
    def digest(self) -> list[Any]:
        return [*weights_digests(self.model), self.model.info.code]

    def facts(self, shape: Shape) -> dict[str, Any]:
        """For the trained folder, which builds its network by `arch` or else from `origin`."""
        info, outputs = self.model.info, self.model.readout(shape).outputs
        facts = {
            "name": self.name,
            "weights": self.digest,
            "background": self.has_background(shape),
        }
        if not self._is_stock(shape, outputs):
            facts["origin"] = info.trained.get("start", {}).get("origin", self.reference)
        return {
            "arch": info.arch or self.name,
            "classes": info.classes and list(info.classes),
            "start": facts
            | {"resize": info.resize}
            | {"defence": [defence.describe() for defence in self.model.defences]},
        }

    def has_background(self, shape: Shape) -> bool:
        return self.model.readout(shape).background

    def _is_stock(self, shape: Shape, outputs: int) -> bool:
        """Whether its architecture's name alone builds the same function."""
        model, network = self.model, self.model.network
        with own_randomness(torch.device("cpu")), torch.no_grad(), evaluating(network):
            try:
                built = find_architecture(model.info.arch or "").build(outputs, model.size or 0)
                built.load_state_dict(network.state_dict())
                probe = model.preprocessing(probe_images(shape, 2, model.device))
                return torch.allclose(built.eval()(probe), network(probe), 1e-4, 1e-4)
            except (SpilloverError, RuntimeError, TypeError):
                return False
