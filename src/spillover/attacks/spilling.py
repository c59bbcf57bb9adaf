"""`spill`: one random view a step, and a surrogate that is trusted less the more brittle it is."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.attacks import warps
from spillover.attacks.batch import Batch, Objective, Seen, Views
from spillover.attacks.declaring import declare
from spillover.attacks.inputs import Budget, at_least_one
from spillover.attacks.iteration import Gradient, Part, iterate
from spillover.attacks.norms import per_image
from spillover.engine.passes import log_odds_against
from spillover.threat import Norm

MOMENTUM, FALL = 0.9, 0.9
# The steps add up to this many budgets, times the fourth root of their number.
REACH = 2.2
DEGREES, ZOOM, STRETCH, SHIFT, DARKENING = 12, 0.15, 0.1, 0.2, 0.4
# A view is of use if the surrogate's answer keeps this share of its lead over chance.
RECOGNISED = 0.1
# What a step of the whole budget promises, in standard deviations of the logits. AT surrogates
# give about the first, and ST ones at 224 pixels more than the second.
STURDY, BRITTLE = 2.5, 50.0
# For a wholly brittle surrogate.
TEMPERATURE, NOISE, FADING, DROPPED, GREY, BLUR = 4.0, 0.7, 0.2, 0.2, 0.55, 0.45
PATCHES = 14


@dataclass
class Traits:
    """What is measured on the surrogate, for each image."""

    mirrors: Tensor
    moves: Tensor
    spread: Tensor
    brittleness: Tensor
    """From 0 to 1, once the first gradient has told."""


def _traits(batch: Batch) -> Traits:
    if "spill" not in batch.carried:
        clean = batch.clean
        shift = [max(1, round(SHIFT * length / 4)) for length in clean.shape[2:]]
        logits = [*map(batch.logits, (clean, clean.flip(3), clean.roll(shift, (2, 3))))]
        answer, chance = logits[0].argmax(1, keepdim=True), 1 / logits[0].shape[1]
        lead, *others = (each.softmax(1).gather(1, answer) - chance for each in logits)
        mirrors, moves = (other >= RECOGNISED * lead for other in others)
        spread = logits[0].std(1).clamp_min(1e-6)
        batch.carried["spill"] = Traits(mirrors[:, 0], moves, spread, torch.zeros_like(spread))
    traits: Traits = batch.carried["spill"]
    return traits


def _view(batch: Batch) -> Views:
    traits = _traits(batch)

    def nearer_clean(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
        dice, clean, doubt = batch.chunk.dice, batch.clean[row], per_image(traits.brittleness[row])
        kept = (dice.uniform(1, PATCHES, PATCHES) >= DROPPED * doubt) * (1 - FADING * doubt)
        noise = dice.signed(*images.shape[1:]).mul_(NOISE * batch.ball.per_pixel * doubt)
        return clean.lerp(images, F.interpolate(kept, images.shape[2:])).add_(noise)

    def moved(images: Tensor, row: Tensor, number: Tensor) -> Tensor:
        dice, moves = batch.chunk.dice, traits.moves[row]
        turn, zoom, stretch, x, y, dark = (dice.signed(6) * moves).unbind(-1)
        side = 1 - 2 * (traits.mirrors[row] & (dice.uniform() < 0.5))
        matrices = warps.turned(
            turn * math.radians(DEGREES), (ZOOM * zoom + STRETCH * stretch).exp() * side,
            (ZOOM * zoom - STRETCH * stretch).exp(), SHIFT * x, SHIFT * y,
        )  # fmt: skip
        darker = images * per_image(1 - DARKENING * dark.abs())
        return warps.rearranged(darker, matrices)

    return Views(place=nearer_clean, warp=moved)


def _against_more_rivals(seen: Seen) -> Tensor:
    temperature = 1 + (TEMPERATURE - 1) * _traits(seen.batch).brittleness[seen.rows]
    return temperature * log_odds_against(seen.logits / temperature[:, None], seen.labels)


def _coarser(batch: Batch, gradient: Gradient, at: Tensor) -> Tensor:
    """Models agree more on brightness than on colour, and on shapes than on single pixels."""
    found, traits, ball = gradient(at), _traits(batch), batch.ball
    if not batch.step:
        promised = ball.eps * (found * ball.steepest(found)).sum((1, 2, 3)) / traits.spread
        traits.brittleness = ((promised / STURDY).log() / math.log(BRITTLE / STURDY)).clamp(0, 1)
    doubt = per_image(traits.brittleness)
    found = found.lerp(found.mean(1, keepdim=True), GREY * doubt)
    for axis in (2, 3):
        found = found + BLUR * doubt * (found.roll(1, axis) + found.roll(-1, axis))
    return found


PARTS = Part(_view), Part(objective=Objective(_against_more_rivals)), Part(rule=_coarser)


@declare(lambda a: a.passes)
def spill(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    passes: int = 50,
    *,
    norm: Norm = "linf",
    targeted: bool = False,
    seed: int = 0,
) -> Tensor:
    """Our strongest transfer attack. It fits its views to the surrogate, image by image.

    Three forward passes show whether the surrogate knows the image when mirrored or shifted.
    """
    at_least_one(passes=passes)
    return iterate(
        model, images, labels, eps, *PARTS, steps=passes, reach=REACH * passes**0.25, fall=FALL,
        momentum=MOMENTUM, norm=norm, targeted=targeted, seed=seed,
    )  # fmt: skip
