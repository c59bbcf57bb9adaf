"""What to raise in place of the cross-entropy of the surrogate as it is."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor, nn

from spillover.attacks.batch import CROSS_ENTROPY, Batch, Chunk, Objective, Seen
from spillover.attacks.combining import Combinable, Pool, combinable, within
from spillover.attacks.inputs import at_least_one
from spillover.attacks.iteration import Part
from spillover.attacks.layers import layers_of, middle_layers
from spillover.attacks.norms import L2
from spillover.attacks.transformed import dim, tim
from spillover.attacks.warps import pick
from spillover.errors import SpilloverError

VALUES_AT_224 = 3 * 224**2
MOST_PARTNERS = 32
FALLING_LOGIT = Objective(lambda seen: -seen.logits.gather(1, seen.labels[:, None])[:, 0])


def _middle(batch: Batch, stated: str | None) -> list[str]:
    if "layers" not in batch.carried:
        batch.carried["layers"] = middle_layers(batch.model, batch.clean.shape[1:], stated)
    return list(batch.carried["layers"])


@combinable(source="Li et al., 2023", steps=100, stride=1 / 16)
def ilpd(*, layer: str | None = None, kept: float = 0.1, noise: float = 0.05) -> Part:
    """Perturbation decay: a middle layer keeps only a share of its change from the clean image."""
    within(1e-3, 1, kept=kept)
    within(0, 1, noise=noise)

    def decayed(batch: Batch) -> Objective:
        layers = _middle(batch, layer)
        noisy = batch.clean.add(batch.dice.normal(*batch.clean.shape[1:]), alpha=noise)

        def during(chunk: Chunk) -> AbstractContextManager[None]:
            # Under the same views, or the two sets of features would not line up.
            clean = batch.outputs(layers, chunk.preview(noisy))
            return batch.replacing(layers, lambda name, output: clean[name].lerp(output, kept))

        return replace(CROSS_ENTROPY, during=during)

    return Part(objective=decayed, hooks_in_bf16=True)


@combinable(source="Wang et al., 2024", seeded=False)
def bfa(*, layer: str | None = None, rounds: int = 30, distance: float = 28.0) -> Part:
    """Lower the middle features that support the label on probes far from the clean image.

    Their `distance` is in L2 at 224 pixels, and the same for each pixel at other sizes.
    """
    at_least_one(rounds=rounds)
    within(0, 1000, distance=distance)

    def importance(batch: Batch, layers: list[str]) -> list[Tensor]:
        length = distance * math.sqrt(batch.clean[0].numel() / VALUES_AT_224)
        probe, totals = batch.clean, None
        for _ in range(rounds):
            probe = batch.clean + length * L2(probe, length).steepest(batch.gradient(probe))
            found = batch.feature_gradients(layers, probe)
            totals = list(map(torch.add, totals, found)) if totals else found
        return [total.flatten(1) for total in totals or ()]

    def weighted(batch: Batch) -> Objective:
        layers = _middle(batch, layer)
        if "importance" not in batch.carried:
            batch.carried["importance"] = importance(batch, layers)

        def loss(seen: Seen) -> Tensor:
            pairs = zip(layers, batch.carried["importance"], strict=True)
            sums = [(seen.features[n].flatten(1) * w[seen.rows]).sum(1) for n, w in pairs]
            return -torch.stack(sums).sum(0)

        return Objective(loss, layers)

    return Part(objective=weighted, setup_passes=2 * rounds, hooks_in_bf16=True)


def _smooth_and_diverse(growth: float) -> dict[Combinable, dict[str, float]]:
    return {dim: {"probability": 1.0, "growth": growth}, tim: {"kernel_size": 5}}


@combinable(source="Zhao et al., 2021", steps=300, stride=1 / 8, includes=_smooth_and_diverse(1.1))
def logit() -> Part:
    """The label's own logit, which never saturates, with DIM and TIM. It is for targeted mode."""
    return Part(objective=FALLING_LOGIT)


@combinable(
    source="Byun et al., 2023", steps=300, stride=1 / 8, includes=_smooth_and_diverse(340 / 299)
)
def cfm(*, pool: Pool | None = None, chance: float = 0.1, most: float = 0.75) -> Part:
    """`logit`, while each late layer may mix in up to `most` of another image's clean features.

    Those are among the first 32 of `pool`, a pair of images and labels. Without one they come from
    `images`, and only then does a result depend on its batch.
    """
    within(0, 1, chance=chance, most=most)

    def mixed(batch: Batch) -> Objective:
        assert pool
        partners = pool[0][:MOST_PARTNERS]
        if "clean" not in batch.carried:
            batch.carried["clean"] = batch.outputs(_late_layers(batch), partners.to(batch.clean))
        clean: dict[str, Tensor] = batch.carried["clean"]
        widths = [features.shape[1] for features in clean.values()]
        is_mixed = (batch.dice.uniform(len(clean), 1) < chance).unbind(1)
        partner = pick(batch.dice, len(partners), len(clean)).unbind(1)
        shares = (most * batch.dice.uniform(sum(widths))).split(widths, 1)
        draws = dict(zip(clean, zip(is_mixed, partner, shares, strict=True), strict=True))

        def mix(name: str, output: Tensor) -> Tensor:
            is_mixed, partner, shares = (drawn[batch.chunk.rows] for drawn in draws[name])
            shares = (shares * is_mixed).to(output).view(*shares.shape, *[1] * (output.ndim - 2))
            return output.lerp(clean[name][partner], shares)

        return replace(FALLING_LOGIT, during=lambda chunk: batch.replacing(list(clean), mix))

    return Part(objective=mixed, hooks_in_bf16=True)


def _late_layers(batch: Batch) -> list[str]:
    """Linear layers, and convolutions whose maps are at most a quarter as wide as the input."""
    late = [
        layer.name
        for layers in layers_of(batch.model, batch.clean.shape[1:])
        for layer in layers
        if isinstance(layer.module, nn.Linear)
        or (isinstance(layer.module, nn.Conv2d) and layer.side <= layer.input_width // 4)
    ]
    if not late:
        whose = batch.model.info.name
        raise SpilloverError(f"cfm mixes linear layers and convolutions, and {whose} has none.")
    return late
