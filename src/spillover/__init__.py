"""Measure what an image classifier resists, and what it lets others attack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spillover.errors import SpilloverError

if TYPE_CHECKING:
    from spillover import attacks
    from spillover.models.classifier import Classifier
    from spillover.models.loading import load_model
    from spillover.report.results import Results
    from spillover.study.carding.command import card
    from spillover.study.commands import audit, craft, explain, robustness, train, transfer
    from spillover.study.hardening.command import harden
    from spillover.study.study import Study

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "Results",
    "SpilloverError",
    "Study",
    "attacks",
    "audit",
    "card",
    "craft",
    "explain",
    "harden",
    "load_model",
    "robustness",
    "train",
    "transfer",
]

# Imported on first use: torch takes seconds, and `--help` needs none of it.
_HOMES = {
    "Classifier": "models.classifier",
    "card": "study.carding.command",
    "harden": "study.hardening.command",
    "load_model": "models.loading",
    "Results": "report.results",
    "Study": "study.study",
}


def __getattr__(name: str) -> Any:
    if name == "attacks":
        return import_module("spillover.attacks")
    if name in __all__:
        return getattr(import_module(f"spillover.{_HOMES.get(name, 'study.commands')}"), name)
    raise AttributeError(f"module 'spillover' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
