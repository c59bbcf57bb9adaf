"""What a reader of the report must know about how its models were run."""

from spillover.errors import some
from spillover.store.record import Cell
from spillover.study.run.preparing import Inputs
from spillover.study.run.workspace import Workspace


def notes_on(workspace: Workspace, inputs: Inputs, cells: list[Cell]) -> list[str]:
    models = [workspace.lineup.info[model] for model in workspace.schedule.models]
    bare = [workspace.lineup.info[m] for m in workspace.schedule.models if not m.defences]
    in_l2 = any(cell.norm == "l2" for cell in cells)
    found = {
        "These models resample the images inside": [
            f"{m.name} (to {m.size})" for m in bare if m.size and inputs.sizes != {(m.size, m.size)}
        ],
        "These models are random, and predict the class that most of their seeded draws give": [
            f"{m.name} ({m.votes} draws)" for m in models if m.votes > 1
        ],
        "These models' answers depend on their batch, so each image was run alone": [
            m.name for m in bare if m.batch_dependent
        ],
        "L2 budgets are over the one channel of": [m.name for m in bare if m.grey and in_l2],
        "Non-finite logits were counted as wrong for": sorted(
            {cell.target for cell in cells if (cell.predictions < 0).any()}
        ),
    }
    return [f"{note}: {some(names, 100)}." for note, names in found.items() if names]
