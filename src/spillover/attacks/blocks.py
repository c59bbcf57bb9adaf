"""Warps that cut an image into blocks of random sizes, without a loop over images or blocks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.attacks.warps import pick, sampled
from spillover.engine.dice import Dice
from spillover.errors import SpilloverError

ROLL_Y, ROLL_X, FLIP_Y, FLIP_X, HALF_TURN, DARKEN, NOISE = BLOCK_CHANGES = range(7)
BLOCK_NOISE = 16 / 255


def shuffle_and_rotate(images: Tensor, dice: Dice, blocks: int, degrees: float) -> Tensor:
    """BSR: shuffle strips along a random axis, rotate each, and shuffle the pieces of each."""
    _check_fit(images, blocks)
    height, width = images.shape[2:]
    shares = 1 + dice.uniform(blocks + 1, blocks)
    orders = dice.uniform(blocks + 1, blocks).argsort(-1)
    angles = dice.signed(blocks) * math.radians(degrees)
    in_rows = dice.uniform(1, 1) < 0.5
    x, y, cover = flat = _strips(shares, orders, angles, height, width)
    upright = flat if height == width else _strips(shares, orders, angles, width, height)
    other_y, other_x, other_cover = (each.mT for each in upright)
    grid = torch.stack([x.where(in_rows, other_x), y.where(in_rows, other_y)], -1)
    cover = cover.where(in_rows, other_cover)[:, None]
    return sampled(images, grid) * cover


def _strips(
    shares: Tensor, orders: Tensor, angles: Tensor, height: int, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For strips of rows: each pixel's source in [-1, 1], and how much of that is in its strip."""
    strip, y, middle, half = _pieces(shares[:, 0], orders[:, 0], height)
    _, offset, centre, _ = _pieces(shares[:, 1:], orders[:, 1:], width)
    x = (offset + centre - width / 2).take_along_dim(strip[..., None], 1)
    angle, y, half = angles.gather(1, strip)[..., None], y[..., None], half[..., None]
    cos, sin = angle.cos(), angle.sin()
    from_x, from_y = cos * x - sin * y, sin * x + cos * y
    # Clamped, so that no strip bleeds into its neighbour.
    inside = from_y.clamp(0.5 - half, half - 0.5)
    cover = (1 - (from_y - inside).abs()).clamp_min(0)
    return from_x * 2 / width, (inside + middle[..., None]) * 2 / height - 1, cover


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


def change_each_block(images: Tensor, dice: Dice, blocks: int) -> Tensor:
    """SIA: each block of a random grid is rolled, flipped, turned, darkened or made noisy."""
    _check_fit(images, blocks)
    height, width = images.shape[2:]
    band, *rows = (each[:, :, None] for each in _cuts(dice, blocks, height))
    column, *columns = (each[:, None, :] for each in _cuts(dice, blocks, width))
    block = (band * blocks + column).flatten(1)
    change = pick(dice, len(BLOCK_CHANGES), blocks**2).gather(1, block).view(-1, height, width)
    amount = dice.uniform(blocks**2).gather(1, block).view_as(change)

    def source(roll: int, flip: int, start: Tensor, length: Tensor, offset: Tensor) -> Tensor:
        rolled = (offset - (amount * length).long() * (change == roll)) % length
        return start + (length - 1 - rolled).where((change == flip) | (change == HALF_TURN), rolled)

    pixel = source(ROLL_Y, FLIP_Y, *rows) * width + source(ROLL_X, FLIP_X, *columns)
    moved = images.flatten(2).take_along_dim(pixel.flatten(1)[:, None], 2).view_as(images)
    noisy = (moved + BLOCK_NOISE * dice.signed(*images.shape[1:])).clamp(0, 1)
    gain = amount.where(change == DARKEN, 1)[:, None]
    return noisy.where((change == NOISE)[:, None], moved * gain)


def _cuts(dice: Dice, blocks: int, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each pixel along one axis: its block, that block's start and length, and its offset."""
    cuts = 1 + dice.uniform(length - 1).topk(blocks - 1).indices.sort().values
    edges = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=length)
    places = torch.arange(length, device=cuts.device)
    block = (places[:, None] >= cuts[:, None, :]).sum(-1)
    start = edges.gather(1, block)
    return block, start, edges.diff().gather(1, block), places - start


def _check_fit(images: Tensor, blocks: int) -> None:
    if blocks > (side := min(images.shape[2:])):
        raise SpilloverError(f"A side of {side} pixels cannot be cut into {blocks} blocks.")
