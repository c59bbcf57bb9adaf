"""A frozen 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

It takes a quarter of the multiplications. That pays for its copies only on wide layers, and only
where the direct kernel is bound by AVX2's arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_CHANNELS, FEWEST_TILES = 128, 16
TILE, WINDOW = 4, 6
_INPUT = torch.tensor(
    [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
     [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]
)  # fmt: skip
_WEIGHT_24THS = torch.tensor(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
)
_OUTPUT = torch.tensor(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def suits(weight: Tensor, padding: list[int], stride: list[int], groups: int) -> bool:
    return (
        (weight.shape[2:], padding, stride, groups) == ((3, 3), [1, 1], [1, 1], 1)
        and weight.dtype == torch.float32
        and min(weight.shape[:2]) >= FEWEST_CHANNELS
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
    )


def fills(x: Tensor) -> bool:
    """Its weights are four times as large, so a few tiles would only wait for memory."""
    return len(x) * x.shape[2] * x.shape[3] >= FEWEST_TILES * TILE**2


class Winograd:
    def __init__(self, weight: Tensor) -> None:
        self.input, on_weight, self.output = (
            torch.kron(matrix, matrix).to(weight) for matrix in (_INPUT, _WEIGHT_24THS, _OUTPUT)
        )
        self.weight = torch.einsum("wk,oik->wio", on_weight / 24**2, weight.flatten(2)).contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        """Channels-last, and without the bias."""
        count, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE))
        windows = padded.unfold(1, WINDOW, TILE).unfold(2, WINDOW, TILE).permute(4, 5, 0, 1, 2, 3)
        rows, columns = windows.shape[3:5]
        spread = (self.input @ windows.reshape(WINDOW**2, -1)).view(WINDOW**2, -1, channels)
        tiles = self.output @ torch.bmm(spread, self.weight).flatten(1)
        tiles = tiles.view(TILE, TILE, count, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
        whole = tiles.reshape(count, TILE * rows, TILE * columns, -1)
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)
