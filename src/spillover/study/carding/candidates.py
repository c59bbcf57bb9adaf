"""The networks that a file's weights fit, loaded as a card would load them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
import torch

from spillover.engine.passes import probe_images
from spillover.models.classifier import Classifier
from spillover.models.identifying import Fit
from spillover.models.loading import load_model
from spillover.study.run.trials import fed_by

SAME_FUNCTION = 1e-3


@dataclass(frozen=True, eq=False)
class Candidate:
    fit: Fit
    model: Classifier
    """Fed as the architecture's published weights are."""

    @property
    def name(self) -> str:
        return self.fit.architecture.name

    @property
    def size(self) -> int:
        return self.fit.size or self.fit.architecture.size

    @torch.no_grad()
    def answers_like(self, other: "Candidate") -> bool:
        if self.fit.size not in (None, other.size):
            return False
        probe = probe_images((3, other.size, other.size), 2, other.model.device)
        expected = other.model.plain(probe)
        with fed_by(self.model, other.model.preprocessing):
            found = self.model.plain(probe)
        return torch.allclose(found, expected, 0, SAME_FUNCTION * float(expected.abs().max()))


def load_distinct(
    fits: Sequence[Fit], known: dict[str, Any], device: str | None
) -> list[Candidate]:
    """Of the names for one function, only the first. `known` are the keys that the file decides."""
    distinct: list[Candidate] = []
    for fit in fits:
        usual = fit.architecture
        keys = {"mean": usual.mean, "std": usual.std, "size": fit.size or usual.size}
        candidate = Candidate(fit, load_keys(keys | fit.keys | known, device))
        if not any(map(candidate.answers_like, distinct)):
            distinct.append(candidate)
    return distinct


def load_keys(keys: dict[str, Any], device: str | None) -> Classifier:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "card.toml")
        path.write_text(tomli_w.dumps(keys), encoding="utf-8")
        return load_model(path, precision="fp32", device=device, name=Path(keys["weights"]).name)
