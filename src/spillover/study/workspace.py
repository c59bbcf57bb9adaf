"""What every stage of a running study shares: the folder, the models, and the split over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TypeVar

from spillover import ranks
from spillover.files import key_of
from spillover.models.classifier import Classifier
from spillover.models.devices import has_native_bf16
from spillover.models.engine import Shape, Tuning
from spillover.store.run_folder import RunFolder
from spillover.study.config import StudyConfig
from spillover.study.lineup import Lineup

T = TypeVar("T")


@dataclass(frozen=True)
class Workspace:
    config: StudyConfig
    folder: RunFolder
    lineup: Lineup

    def model_key(self, name: str) -> str:
        return key_of(self.lineup.described[name].key, self.config.precision)

    def tuned(self, name: str, shape: Shape, passes: float) -> Classifier:
        """The model, tuned as this run first tuned it for a job of this size."""
        model, device = self.lineup.load(name), self.lineup.device
        key = key_of(self.model_key(name), shape, passes, device.type, has_native_bf16(device))
        tuning = self.folder.remember(
            f"tuning-{key}",
            lambda: {
                "model": self.model_key(name),
                "tuning": asdict(model.tuning_for(shape, passes)),
            },
        )
        model.pin(shape, Tuning(**tuning["tuning"]))
        return model


def own_share(units: Sequence[T], is_done: Callable[[T], bool]) -> list[T]:
    """This rank's part of what is left. Units are fixed, whatever the number of ranks."""
    left = ranks.on_first(lambda: [i for i, unit in enumerate(units) if not is_done(unit)])
    return [units[index] for index in left[ranks.index() :: ranks.count()]]
