"""The dice are fair, and each image has its own."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.utils import murmurhash3_32

from spillover.engine.dice import Dice, _scrambled


def test_the_hash_is_murmur3s_finaliser():
    """The hash of no bytes is the finaliser of the seed."""
    words = np.random.default_rng(0).integers(2**32, size=200, dtype=np.uint32)
    expected = [murmurhash3_32(b"", seed=int(word)) for word in words]
    assert _scrambled(torch.from_numpy(words.view(np.int32).copy())).tolist() == expected


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_draws_are_uniform_and_unrelated_across_images_draws_and_seeds(seed):
    # Images as alike as they can be: black, but for one level of one pixel.
    images = torch.eye(48).view(48, 3, 4, 4) / 255
    dice = Dice(images, seed)
    drawn = torch.cat([dice.uniform(4000), dice.uniform(4000), Dice(images, 7).uniform(4000)])
    assert drawn.min() >= 0 and drawn.max() < 1
    assert stats.kstest(drawn.flatten(), "uniform").pvalue > 1e-3
    assert stats.kstest(drawn[:, 0], "uniform").pvalue > 1e-3
    rows = torch.cat([drawn[:, 1:], drawn[:, :-1]])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5.5 / 4000**0.5


def test_dropping_images_does_not_change_the_others_draws():
    images = torch.rand(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    dice, rows = Dice(images, 0), torch.tensor([3, 1])
    first = dice.uniform(5)
    later = dice.of(rows).uniform(5)
    assert torch.equal(later, dice.uniform(5)[rows]) and not torch.equal(later, first[rows])
