"""Write a run's transfer sets as PNG files, for `craft`."""

from dataclasses import asdict, replace

from spillover.budgets import LEVELS
from spillover.data import crafted
from spillover.names import distinct, safe_name
from spillover.study.crafting import Crafter
from spillover.study.schedule import Row
from spillover.study.scoring import crafted_pieces


def export_sets(crafter: Crafter, rows: list[Row]) -> None:
    """One set goes at the top of the run folder; several get a subfolder each."""
    sample, lineup, out = crafter.sample, crafter.workspace.lineup, crafter.workspace.folder.path
    sets = {(r.job.model, r.job.attack, r.eps): r for r in rows if r.export and r.job.attack}
    if not sets:
        return
    titles = (f"{model}_{attack.label}_{eps * LEVELS:.0f}" for model, attack, eps in sets)
    folders = distinct(map(safe_name, titles))
    crafted.remove_sets(out)
    if len(sets) > 1:
        crafted.write_index(out, folders)
    for ((model, attack, eps), row), folder in zip(sets.items(), folders, strict=True):
        count = sample.count(row.job.limit)
        facts = {
            "surrogate": asdict(replace(lineup.described[str(model)].facts, trained={})),
            "attack": attack.label,
            "parameters": attack.describe(),
            "eps": eps,
            "passes": crafter.passes(row.job, eps),
            "resize": sample.resize,
            "classes": lineup.space and lineup.space.classes,
        }
        crafted.write_set(
            out / folder if len(sets) > 1 else out,
            (pixels for piece in crafted_pieces(crafter, row) for pixels in piece.load()[0]),
            sample.images.names[:count],
            sample.labels[:count],
            facts,
        )
