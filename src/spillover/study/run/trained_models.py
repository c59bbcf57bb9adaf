"""The models that a study trains. Its folder never trains one twice, whatever its name."""

from pathlib import Path

from spillover.data.images import Images
from spillover.data.sources import open_data
from spillover.files import key_of
from spillover.models import trained_format
from spillover.names import safe_name
from spillover.study.run.workspace import Workspace
from spillover.training import loop
from spillover.training.plan import Plan, load_training_images, make_plan

TrainingImages = dict[int | None, Images]


def training_images(workspace: Workspace) -> TrainingImages:
    """For each limit that a [[train]] table has."""
    config, models = workspace.config, workspace.schedule.roster.to_train().values()
    if not models:
        return {}
    listing, limits = open_data(config.data, "train"), {model.options.limit: 0 for model in models}
    return {n: load_training_images(listing, n, config.seed, config.skip_corrupt) for n in limits}


def train_models(workspace: Workspace, images: TrainingImages, outputs: int) -> None:
    lineup, precision = workspace.lineup, workspace.config.precision
    plans = {
        name: make_plan(m.arch, m.method, m.options, images[m.options.limit], outputs)
        for name, m in workspace.schedule.roster.to_train().items()
    }
    for name, plan in plans.items():
        lineup.release()
        lineup.trained[name] = _folder_for(workspace, name, plan)
        loop.train(plan, lineup.trained[name], lineup.device, precision)


def _folder_for(workspace: Workspace, name: str, plan: Plan) -> Path:
    models, precision = workspace.folder.path / "models", workspace.config.precision
    # Those of this name come first.
    held = sorted(models.glob("*"), key=lambda f: (f.name.rpartition("-")[0] != safe_name(name), f))
    for folder in filter(trained_format.is_trained, held):
        record = trained_format.read_description(folder)
        if record["precision"] == precision and not plan.differences(record):
            return folder
    return models / f"{safe_name(name)}-{key_of(plan.description()['key'], precision)[:8]}"
