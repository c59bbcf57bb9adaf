"""Random, differentiable warps of whole images. Each image and view has its own."""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks.batch import ViewFunction
from spillover.attacks.norms import per_image
from spillover.engine.dice import Dice


def sampled(images: Tensor, grid: Tensor, **how: str) -> Tensor:
    if images.is_mps and images.requires_grad:
        # Older releases of torch have no backward pass for it there.
        return sampled(images.cpu(), grid.cpu(), **how).to(images.device)
    return F.grid_sample(images, grid, align_corners=False, **how)


def resampled(images: Tensor, matrices: Tensor, **how: str) -> Tensor:
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return sampled(images, grid, **how)


def rearranged(images: Tensor, matrices: Tensor) -> Tensor:
    """From whole pixels, since blending would blur small images. The edges reflect."""
    return resampled(images, matrices, mode="nearest", padding_mode="reflection")


def turned(angle: Tensor, wide: Tensor, tall: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The matrices of a rotation, a zoom of each axis, and a shift."""
    cos, sin = angle.cos(), angle.sin()
    return _matrices(wide * cos, -wide * sin, x, tall * sin, tall * cos, y)


def affine(dice: Dice, views: int, strength: float) -> ViewFunction:
    angle, zoom_x, zoom_y, x, y = (dice.signed(views, 5) * strength).unbind(-1)
    wide, tall = (0.24 * zoom_x).exp(), (0.24 * zoom_y).exp()
    matrices = turned(angle * math.radians(16), wide, tall, 0.16 * x, 0.16 * y)
    return lambda images, row, view: resampled(images, matrices[row, view])


def _matrices(*entries: Tensor) -> Tensor:
    return torch.unflatten(torch.stack(entries, -1), -1, (2, 3))


def resize_and_pad(images: Tensor, dice: Dice, probability: float, growth: float) -> Tensor:
    """DIM."""
    return _padded(images, dice, 1 + (growth - 1) * (dice.uniform() < probability))


def _padded(images: Tensor, dice: Dice, growth: Tensor) -> Tensor:
    """Enlarge at random, pad to `growth` times the size, and shrink back.

    Both resizings blur, and one resampling in their place is another attack. Each image has its
    own sizes, so along each axis the three steps become one matrix.
    """
    size, *shifts = dice.uniform(3, 1, 1, 1).unbind(1)
    matrices = []
    for length, shift in zip(images.shape[2:], shifts, strict=True):
        whole = (per_image(growth) * length + 1e-3).floor().to(images)
        enlarged = length + (size * (whole - length)).floor()
        places = torch.arange(length, dtype=images.dtype, device=images.device).view(1, -1, 1, 1)
        between, shares = _bilinear(places, whole, length)
        between = between.mT - (shift * (whole - enlarged)).floor()
        sources, inner_shares = _bilinear(between, length, enlarged)
        shares = shares.mT * inner_shares * (between >= 0) * (between < enlarged)
        matrix = images.new_zeros(len(images), length, length)
        matrices.append(matrix.scatter_add_(2, sources.long().flatten(2), shares.flatten(2)))
    return matrices[0][:, None] @ images @ matrices[1][:, None].mT


def _bilinear(places: Tensor, old: Tensor | int, new: Tensor | int) -> tuple[Tensor, Tensor]:
    """Along the last axis: the two old pixels behind each new one, and their shares."""
    last = old - torch.ones_like(places)
    source = (((places + 0.5) * old) / new - 0.5).clamp_min(0).minimum(last)
    low = source.floor()
    shares = torch.cat([1 - (source - low), source - low], -1)
    return torch.cat([low, (low + 1).minimum(last)], -1), shares


class Move(NamedTuple):
    """One operation of OPS or MuMoDIG. Rolls and padding draw their own amounts."""

    roll_x: float = 0
    roll_y: float = 0
    mirror_x: float = 1
    mirror_y: float = 1
    degrees: float = 0
    spread: float = 0
    """The angle varies by this many degrees either way."""
    nearest: float = 0
    growth: float = 1
    gain: float = 1


ROLLS_AND_FLIPS = (Move(roll_x=1), Move(roll_y=1), Move(mirror_x=-1), Move(mirror_y=-1))
MUMODIG_MOVES = (*ROLLS_AND_FLIPS, Move(spread=45), *5 * [Move(growth=245 / 224)])
OPS_MOVES = (
    Move(),
    *ROLLS_AND_FLIPS,
    *(Move(degrees=angle, nearest=1) for angle in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
    *(Move(gain=1 / divisor) for divisor in range(2, 9)),
    *(Move(growth=tenths / 10) for tenths in range(11, 30, 2)),
)


@cache
def _table(moves: tuple[Move, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(moves, dtype=dtype, device=device)


def moved(images: Tensor, dice: Dice, moves: tuple[Move, ...], chosen: Tensor) -> Tensor:
    """Each image under its chosen move."""
    height, width = images.shape[2:]
    table = _table(moves, images.dtype, images.device)[chosen]
    move = dict(zip(Move._fields, table.unbind(1), strict=True))
    turn, x, y = dice.uniform(3).unbind(-1)
    angle = (move["degrees"] + move["spread"] * (2 * turn - 1)).deg2rad()
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    turning = _matrices(
        cos * move["mirror_x"], -sin * height / width, zero,
        sin * width / height, cos * move["mirror_y"], zero,
    )  # fmt: skip
    grid = F.affine_grid(turning, list(images.shape), align_corners=False)
    snaps, axes = move["nearest"][:, None, None] > 0, []
    rolls = move["roll_x"] * x, move["roll_y"] * y
    for along, length, share in zip(grid.unbind(-1), (width, height), rolls, strict=True):
        pixel, roll = (along + 1) * length / 2, (share * length).floor()[:, None, None]
        pixel = (pixel.floor() + 0.5).where(snaps, pixel)
        axes.append(((pixel - roll) % length).where(roll > 0, pixel) * 2 / length - 1)
    shifted = sampled(images, torch.stack(axes, -1))
    return _padded(shifted, dice, move["growth"]) * per_image(move["gain"])


def random_move(images: Tensor, dice: Dice) -> Tensor:
    """MuMoDIG: half the time a roll, a flip or a rotation, and otherwise resizing and padding."""
    return moved(images, dice, MUMODIG_MOVES, pick(dice, len(MUMODIG_MOVES)))


def chain_of_moves(images: Tensor, dice: Dice) -> Tensor:
    """OPS: two, three or four of its operations."""
    length = 2 + pick(dice, 3)
    for link in range(4):
        images = moved(images, dice, OPS_MOVES, pick(dice, len(OPS_MOVES)) * (link < length))
    return images


def pick(dice: Dice, choices: int, *shape: int) -> Tensor:
    """Images x shape whole numbers below `choices`."""
    return (dice.uniform(*shape) * choices).long().clamp_max_(choices - 1)


def scaled_spectrum(images: Tensor, factors: Tensor) -> Tensor:
    """SSA: each coefficient of the whole image's DCT, times its factor."""
    down, across = (_cosines(length, images) for length in images.shape[2:])
    return down.T @ (down @ images @ across.T * factors) @ across


def _cosines(length: int, like: Tensor) -> Tensor:
    """The orthonormal DCT-II."""
    places = torch.arange(length, dtype=like.dtype, device=like.device)
    return F.normalize((places[:, None] * (places + 0.5) * (math.pi / length)).cos())
