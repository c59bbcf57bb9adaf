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


def _resample(images: Tensor, matrices: Tensor) -> Tensor:
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def affine(dice: Dice, views: int, strength: float) -> ViewFunction:
    """Rotation, a zoom of each axis, and a shift."""
    angle, zoom_x, zoom_y, x, y = (dice.signed(views, 5) * strength).unbind(-1)
    cos, sin = (angle * math.radians(16)).cos(), (angle * math.radians(16)).sin()
    wide, tall = (0.24 * zoom_x).exp(), (0.24 * zoom_y).exp()
    matrices = _matrices(wide * cos, -wide * sin, 0.16 * x, tall * sin, tall * cos, 0.16 * y)
    return lambda images, row, view: _resample(images, matrices[row, view])


def _matrices(*entries: Tensor) -> Tensor:
    return torch.unflatten(torch.stack(entries, -1), -1, (2, 3))


def _padding(growth: Tensor | float, size: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Enlarge by a share of the `growth`, pad to all of it, and shrink back."""
    zoom = growth / (1 + size * (growth - 1))
    zero, slack = torch.zeros_like(zoom), zoom - 1
    return _matrices(zoom, zero, slack * (2 * x - 1), zero, zoom, slack * (2 * y - 1))


def resize_and_pad(images: Tensor, dice: Dice, probability: float, growth: float) -> Tensor:
    """DIM."""
    chance, size, x, y = dice.uniform(4).unbind(-1)
    return _resample(images, _padding(growth, size.where(chance < probability, 1), x, y))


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
    size, x, y = dice.uniform(3).unbind(-1)
    angle = (move["degrees"] + move["spread"] * (2 * size - 1)).deg2rad()
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    turning = _matrices(
        cos * move["mirror_x"], -sin * height / width, zero,
        sin * width / height, cos * move["mirror_y"], zero,
    )  # fmt: skip
    matrices = turning[..., :2] @ _padding(move["growth"], size, x, y)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    snaps, axes = move["nearest"][:, None, None] > 0, []
    rolls = move["roll_x"] * x, move["roll_y"] * y
    for along, length, share in zip(grid.unbind(-1), (width, height), rolls, strict=True):
        pixel, roll = (along + 1) * length / 2, (share * length).floor()[:, None, None]
        pixel = (pixel.floor() + 0.5).where(snaps, pixel)
        axes.append(((pixel - roll) % length).where(roll > 0, pixel) * 2 / length - 1)
    resampled = F.grid_sample(images, torch.stack(axes, -1), align_corners=False)
    return resampled * per_image(move["gain"].contiguous())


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
