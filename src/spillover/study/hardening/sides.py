"""Which members of a panel hardening learns from, and which are kept to judge it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from spillover.engine.devices import own_randomness
from spillover.engine.passes import Shape, probe_images
from spillover.errors import SpilloverError, some
from spillover.models.classifier import Classifier
from spillover.models.describing import weights_digests
from spillover.models.loading import load_model
from spillover.study.plan.config import StudyConfig
from spillover.study.plan.roster import Roster


class Member(NamedTuple):
    name: str
    source: Any
    model: Classifier

    @property
    def family(self) -> str:
        """Twins share it. Without a name for its architecture, a member stands alone."""
        return self.model.info.arch or "".join(weights_digests(self.model))


def members_of(references: Sequence[Any], config: StudyConfig) -> list[Member]:
    if not references:
        return []
    roster = Roster(StudyConfig.checked({"explain": {"models": list(references)}}))
    members = []
    for name in roster.names(references):
        source = roster.source_of(name)
        model = load_model(source, precision=config.precision, device=config.device, name=name)
        members.append(Member(name, source, model))
    return members


def _cost(member: Member, shape: Shape) -> int:
    model = member.model
    with (
        FlopCounterMode(display=False) as counter,
        torch.no_grad(),
        own_randomness(model.device, 0),
    ):
        model.plain(probe_images(shape, 2, model.device))
    return int(counter.get_total_flops())


def sides(
    original: Classifier, panel: list[Member], judges: list[Member], shape: Shape
) -> tuple[list[Member], list[Member]]:
    """Without judges, the cheaper half of the architectures teaches and the rest judge."""
    own = Member("", None, original)
    if not judges:
        families = defaultdict(list)
        for member in panel:
            families[member.family].append(member)
        # The model's own architecture is seen in any case, so it cannot judge.
        order = sorted(families, key=lambda f: (f != own.family, _cost(families[f][0], shape)))
        judges = [m for family in order[max(1, len(order) // 2) :] for m in families[family]]
        panel = [member for member in panel if member not in judges]
    if not panel or not judges:
        raise SpilloverError(
            "Hardening needs models to learn from, and models of other architectures to be judged "
            "by. Give a --panel of two architectures or more, such as the folder of an audit with "
            "--train-panel."
        )
    seen = {digest for member in (own, *panel) for digest in weights_digests(member.model)}
    if not any(weights_digests(member.model) == weights_digests(original) for member in panel):
        panel = [*panel, own._replace(name=original.info.name)]
    if known := [judge.name for judge in judges if seen & set(weights_digests(judge.model))]:
        raise SpilloverError(f"A judge must be new to the hardening, unlike {some(known)}.")
    return panel, judges
