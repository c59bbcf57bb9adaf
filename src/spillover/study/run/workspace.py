"""What every stage of a running study shares: the folder, the models, and resuming by shards."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any, Protocol

from spillover import ranks
from spillover.engine.devices import has_native_bf16
from spillover.engine.passes import Shape, Tuning
from spillover.files import key_of
from spillover.models.classifier import Classifier
from spillover.progress import progress
from spillover.store.run_folder import RunFolder
from spillover.study.plan.schedule import Model, Schedule
from spillover.study.run.lineup import Lineup

Advance = Callable[[float], None]


class Workspace:
    def __init__(self, schedule: Schedule, folder: RunFolder) -> None:
        self.schedule, self.config, self.folder = schedule, schedule.config, folder
        self.lineup = Lineup(schedule, folder)

    def model_key(self, model: Model) -> str:
        info = self.lineup.info[model]
        draws = [info.votes, self.config.seed] if info.votes > 1 else []
        return key_of(info.key, self.config.precision, *draws)

    def tuned(self, model: Model, shape: Shape, passes: float) -> Classifier:
        """The model, tuned as this run first tuned it for a job of this size."""
        loaded, device, key = self.lineup.load(model), self.lineup.device, self.model_key(model)
        choice = self.folder.remember(
            f"tuning-{key_of(key, shape, passes, device.type, has_native_bf16(device))}",
            lambda: {"model": key, "tuning": asdict(loaded.tuning_for(shape, passes))},
        )
        loaded.pin(shape, Tuning(**choice["tuning"]))
        return loaded


class Task(Protocol):
    """Work on one model that is saved a shard at a time."""

    workspace: Workspace

    @property
    def title(self) -> str: ...

    @property
    def shards(self) -> Sequence[Any]: ...

    def images_left(self, shard: Any) -> int: ...

    def run(self, shards: list[Any], advance: Advance) -> None: ...


def complete(tasks: Sequence[Task]) -> None:
    """Do this rank's part of what is left. Shards are fixed, whatever the number of ranks."""
    units = [(task, shard) for task in tasks for shard in task.shards]
    left = ranks.on_first(lambda: [i for i, (t, shard) in enumerate(units) if t.images_left(shard)])
    own = (units[index] for index in left[ranks.index() :: ranks.count()])
    for task, group in groupby(own, key=lambda unit: unit[0]):
        # An earlier task may have been this one under another label.
        if shards := [shard for _, shard in group if task.images_left(shard)]:
            with progress(task.title, sum(map(task.images_left, shards))) as advance:
                task.run(shards, advance)
    ranks.wait()
    if tasks and ranks.count() > 1:
        tasks[0].workspace.folder.refresh()
