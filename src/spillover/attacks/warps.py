"""Random, differentiable warps. Each image and view has its own, applied as one resampling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks.batch import ViewFunction
from spillover.engine.dice import Dice


def _resample(images: Tensor, matrices: Tensor) -> Tensor:
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def affine(dice: Dice, views: int, strength: float) -> ViewFunction:
    """Rotation, a zoom of each axis, and a shift."""
    angle, zoom_x, zoom_y, x, y = (dice.signed(views, 5) * strength).unbind(-1)
    cos, sin = (angle * math.radians(16)).cos(), (angle * math.radians(16)).sin()
    wide, tall = (0.24 * zoom_x).exp(), (0.24 * zoom_y).exp()
    entries = [wide * cos, -wide * sin, 0.16 * x, tall * sin, tall * cos, 0.16 * y]
    matrices = torch.stack(entries, -1).unflatten(-1, (2, 3))
    return lambda images, row, view: _resample(images, matrices[row, view])


def resize_and_pad(dice: Dice, probability: float, growth: float) -> ViewFunction:
    """DIM: enlarge at random, pad to `growth` times the size, and shrink back."""
    chance, size, x, y = dice.uniform(4).unbind(-1)
    zoom = torch.where(chance < probability, growth / (1 + size * (growth - 1)), 1)
    zero, slack = torch.zeros_like(zoom), zoom - 1
    entries = [zoom, zero, slack * (2 * x - 1), zero, zoom, slack * (2 * y - 1)]
    matrices = torch.stack(entries, -1).unflatten(-1, (2, 3))
    return lambda images, row, view: _resample(images, matrices[row])


def shuffle_and_rotate(dice: Dice, views: int, blocks: int, degrees: float) -> ViewFunction:
    """BSR: cut into blocks x blocks pieces of random sizes, shuffle them, and rotate each."""
    shares = dice.uniform(views, blocks + 1, blocks).clamp_min(1e-3)
    orders = dice.uniform(views, blocks + 1, blocks).argsort(-1)
    angles = dice.signed(views, blocks, blocks) * math.radians(degrees)

    def warp(images: Tensor, row: Tensor, view: Tensor) -> Tensor:
        count, _, height, width = images.shape
        share, order = shares[row, view], orders[row, view]
        # First into bands of rows; each band is then cut into columns in its own way.
        band, *along_y = _pieces(share[:, 0], order[:, 0], height)
        piece, *along_x = _pieces(share[:, 1:], order[:, 1:], width)
        each = torch.arange(count, device=images.device)[:, None]
        y, middle_y, half_y = (part[:, :, None] for part in along_y)
        x, middle_x, half_x = (part[each, band] for part in along_x)
        angle = angles[row, view].gather(2, piece)
        cos, sin = angle.cos()[each, band], angle.sin()[each, band]
        from_x, from_y = cos * x - sin * y, sin * x + cos * y
        outside = (from_x.abs() > half_x) | (from_y.abs() > half_y)
        grid = torch.stack([(from_x + middle_x) / width, (from_y + middle_y) / height], -1)
        grid = grid.mul_(2).sub_(1).masked_fill_(outside[..., None], 2)
        return F.grid_sample(images, grid, align_corners=False)

    return warp


def _pieces(shares: Tensor, order: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each output pixel along one axis: the source piece that lands there, the pixel's
    offset from that piece's middle, where the middle was, and the piece's half length."""
    ends = (shares.cumsum(-1) / shares.sum(-1, keepdim=True) * length).round()
    lengths = ends.diff(prepend=torch.zeros_like(ends[..., :1]))
    moved_ends = lengths.gather(-1, order).cumsum(-1)
    centres = torch.arange(length, device=shares.device) + 0.5
    slot = (centres[:, None] > moved_ends[..., None, :]).sum(-1)
    piece = order.gather(-1, slot)
    half = lengths.gather(-1, piece) / 2
    return piece, centres - moved_ends.gather(-1, slot) + half, ends.gather(-1, piece) - half, half
