"""Every command builds a Study and runs it."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from spillover import ranks
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError
from spillover.files import write_atomically
from spillover.progress import shown
from spillover.report.page import write_report
from spillover.report.results import Results
from spillover.store.record import write_record
from spillover.store.run_folder import RunFolder
from spillover.study.plan.config import StudyConfig
from spillover.study.plan.estimate import estimate
from spillover.study.plan.schedule import Schedule
from spillover.study.plan.study_file import read_study
from spillover.study.run.checks import check
from spillover.study.run.crafting import craft
from spillover.study.run.explaining import explain
from spillover.study.run.exporting import export
from spillover.study.run.preparing import prepare
from spillover.study.run.recording import record_of
from spillover.study.run.scoring import score
from spillover.study.run.sets import clean_set
from spillover.study.run.workspace import Workspace

STUDY_FILE = "study.toml"


def _temporary() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="spillover-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class Study:
    """Takes the keys of a study file. Models may be nn.Modules, and data a Dataset.

    >>> table = {"models": ["cifar10/*-small-at"], "eps": ["2/255"]}
    >>> Study(data="CIFAR10", limit=100, robustness=table).run().white_box
    """

    def __init__(self, config: StudyConfig | None = None, /, **settings: Any) -> None:
        self.config = config or StudyConfig.checked(settings)

    @classmethod
    def from_file(
        cls, source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> "Study":
        """A TOML file, or the name of a preset."""
        return cls(read_study(source, overrides or {}))

    @torch.inference_mode(False)
    @free_cores.only()
    def estimate(self) -> pd.DataFrame:
        """The jobs of a run from scratch, with passes, disk space and a measured time for each."""
        return estimate(Schedule(self.config))

    @torch.inference_mode(False)
    @free_cores.only()
    def run(self, out: str | os.PathLike[str] | None = None, *, progress: bool = True) -> Results:
        """Compute what the folder does not yet hold, then write its tables and its report.

        Without `out`, the folder is a temporary one that lasts until Python exits.
        """
        schedule = Schedule(self.config)
        folder = RunFolder(ranks.on_first(_temporary) if out is None else Path(out).expanduser())
        if self.config.data is None and self.config.needs_data():
            raise SpilloverError("This study needs images. Give --data, or `data` in its file.")
        workspace = Workspace(schedule, folder)
        with ExitStack() as stack:
            stack.enter_context(shown(progress))
            stack.callback(workspace.lineup.release)
            ranks.on_first(lambda: stack.enter_context(folder.owned()))
            ranks.on_first(folder.mark)
            inputs = prepare(workspace)
            sets, pictures = [], {}
            if sample := inputs.sample:
                check(workspace, sample)
                sets += [clean_set(sample, limit, target) for target, limit in schedule.clean]
                sets += craft(workspace, sample, [*schedule.rows, *inputs.noise_controls])
                pictures = explain(workspace, sample)
                inputs.tell(ranks.on_first(lambda: export(workspace, sample, sets)))
            sets += inputs.imported
            scores = score(workspace, sets)

            def write() -> None:
                record = record_of(workspace, inputs, sets, scores, pictures)
                write_record(folder, record)
                write_atomically(folder.path / STUDY_FILE, record.settings)

            ranks.on_first(write)
            results = Results(folder.path)
            ranks.on_first(lambda: write_report(results.summary, folder.path))
            return results
