"""Every command builds a Study and runs it."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from spillover import ranks
from spillover.files import write_atomically
from spillover.progress import say
from spillover.report.page import write_report
from spillover.report.results import Results
from spillover.store.record import Record, write_record
from spillover.store.run_folder import RunFolder
from spillover.study.checks import check_models
from spillover.study.config import StudyConfig
from spillover.study.estimate import estimate
from spillover.study.explaining import Explainer
from spillover.study.exporting import export_sets
from spillover.study.lineup import Lineup
from spillover.study.preparing import Inputs, Preparation
from spillover.study.recording import Recorder
from spillover.study.schedule import Schedule
from spillover.study.scoring import Scores
from spillover.study.study_file import read_study, resolved_toml
from spillover.study.workspace import Workspace

STUDY_FILE = "study.toml"


class Study:
    """Takes the keys of a study file. Models may be nn.Modules, and data a Dataset."""

    def __init__(self, config: StudyConfig | None = None, /, **settings: Any) -> None:
        self.config = config or StudyConfig.checked(settings)

    @classmethod
    def from_file(
        cls, source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> "Study":
        """A TOML file, or the name of a preset."""
        return cls(read_study(source, overrides or {}))

    def estimate(self) -> pd.DataFrame:
        """The jobs of a run from scratch, with passes, disk space and a measured time for each."""
        return estimate(Schedule(self.config, Lineup(self.config)))

    def run(self, out: str | os.PathLike[str]) -> Results:
        """Compute what the folder does not yet hold, then write its tables and its report."""
        folder, lineup = RunFolder(Path(out).expanduser()), Lineup(self.config)
        schedule, workspace = Schedule(self.config, lineup), Workspace(self.config, folder, lineup)
        preparation = Preparation(workspace, schedule)
        with ExitStack() as stack:
            stack.callback(lineup.release)
            ranks.on_first(lambda: stack.enter_context(folder.owned()))
            ranks.on_first(folder.mark)
            inputs = preparation.run()
            for note in inputs.notes:
                say(note)
            recorder, explainer = _compute(workspace, schedule, inputs)
            ranks.on_first(lambda: self._record(recorder, explainer))
            results = Results(folder.path)
            ranks.on_first(lambda: write_report(results.summary, folder.path))
            return results

    def _record(self, recorder: Recorder, explainer: Explainer | None) -> None:
        workspace, sample = recorder.workspace, recorder.inputs.sample
        record = recorder.record()
        if explainer:
            record.explained = explainer.models
            record.pictures |= explainer.pictures()
        self._add_audit(record, workspace.lineup)

        config, planner = self.config, recorder.schedule.attacks
        if sample:
            side = sample.size[0] if sample.size[0] == sample.size[1] else None
            config = config.model_copy(update={"size": side, "resize": sample.resize})
        tables: list[Any] = [*config.transfer, *config.robustness]
        plans = [map(planner.plan, table.attacks) for table in tables]
        attacks = [[plan.describe() | {"label": plan.label} for plan in each] for each in plans]
        record.settings = resolved_toml(config, attacks)

        if recorder.crafter:
            export_sets(recorder.crafter, recorder.schedule.rows)
        write_record(workspace.folder, record)
        write_atomically(workspace.folder.path / STUDY_FILE, record.settings)

    def _add_audit(self, record: Record, lineup: Lineup) -> None:
        if audit := self.config.audit:
            record.audit = audit.model_dump(exclude={"model", "panel"})
            record.audit |= {
                "model": lineup.names([audit.model])[0],
                "panel": lineup.names(audit.panel),
            }


def _compute(
    workspace: Workspace, schedule: Schedule, inputs: Inputs
) -> tuple[Recorder, Explainer | None]:
    scores, sample, explainer = Scores(workspace), inputs.sample, None
    recorder = Recorder(workspace, schedule, inputs, scores)
    if sample and recorder.crafter:
        check_models(workspace, sample, scores, schedule.models, schedule.attacked)
        for given in (loaded.given for loaded in inputs.sets):
            levels = (given.eps or 0) * 255
            if levels and (workspace.config.floats or abs(levels - round(levels)) < 1e-3):
                schedule.add_noise([levels / 255], given.row.targets, given.row.limit)
        recorder.crafter.run(schedule.jobs)
        if schedule.explained:
            explainer = Explainer(workspace, sample, schedule)
            explainer.run()
    recorder.score()
    return recorder, explainer
