"""Random numbers that belong to an image, wherever it stands in a batch."""

import copy

import torch
from torch import Tensor


class Dice:
    """One generator per image, seeded by the run's seed and the image's own pixels."""

    def __init__(self, images: Tensor, seed: int) -> None:
        self._images, self._seed = images, seed
        self._generators: list[torch.Generator] = []

    def _each(self) -> list[torch.Generator]:
        if not self._generators:
            device = self._images.device
            levels = (self._images.flatten(1) * 255).round_().long()
            keys = torch.Generator().manual_seed(self._seed)
            weights = torch.randint(2**31, levels.shape[1:], generator=keys).to(device)
            seeds = ((levels + 1).mul_(weights).sum(1) % (2**61 - 1)).tolist()
            self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        return self._generators

    def uniform(self, *shape: int) -> Tensor:
        """Images x shape, in [0, 1)."""
        drawn = self._images.new_empty(len(self._each()), *shape)
        for row, generator in zip(drawn, self._each(), strict=True):
            row.uniform_(generator=generator)
        return drawn

    def signed(self, *shape: int) -> Tensor:
        """Images x shape, in [-1, 1)."""
        return self.uniform(*shape).mul_(2).sub_(1)

    def of(self, rows: Tensor) -> "Dice":
        chosen = copy.copy(self)
        chosen._generators = [self._each()[row] for row in rows.tolist()]
        return chosen
