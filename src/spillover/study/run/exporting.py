"""Write a run's transfer sets as PNG files, for `craft`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from spillover.data.crafted import Export, add_sets
from spillover.data.pixels import Pixels
from spillover.study.run.sample import Sample
from spillover.study.run.sets import ImageSet
from spillover.study.run.workspace import Workspace


def export(workspace: Workspace, sample: Sample, sets: Sequence[ImageSet]) -> list[str]:
    """Notes that say where each set is."""
    exports, space = {}, workspace.lineup.space
    for each in sets:
        if not (each.row and each.row.export and each.row.job.attack and each.surrogate):
            continue
        facts: dict[str, Any] = {
            "surrogate": each.surrogate.stored() | {"trained": {}},
            "attack": each.attack,
            "parameters": each.row.job.attack.describe(),
            "norm": each.norm,
            "eps": each.eps,
            "passes": each.passes,
            "queries": each.queries,
            "resize": sample.resize,
            "classes": space and space.classes,
        }
        names, title = sample.images.names, f"{each.surrogate.name}_{each.attack}"
        exports[each.row.job, each.eps] = Export(
            f"{title}_{each.row.threat.slug}",
            partial(_pixels, each),
            [names[position] for position in each.images],
            sample.labels[each.images],
            each.goals,
            facts,
        )
    places = add_sets(workspace.folder.path, list(exports.values()))
    return [
        f"The examples of {exported.title} are in the subfolder {place}."
        for exported, place in zip(exports.values(), places, strict=True)
        if place
    ]


def _pixels(images: ImageSet) -> Iterator[Pixels]:
    return (pixels for piece in images.pieces for pixels in piece.load()[0])
