"""`spill` fits its views to what it measures on the surrogate."""

import pytest
import torch
import toys
from test_attack_properties import two_class_linear
from torch import nn

import spillover
from spillover import attacks

SIDE = toys.SIZE


def signs(seed):
    return (
        torch.randint(2, (3, SIDE, SIDE), generator=torch.Generator().manual_seed(seed)) * 2 - 1.0
    )


def crafted_on(weights, image, eps, passes=20):
    """The change to one image of class 1."""
    model = nn.Sequential(*two_class_linear(weights))
    return (attacks.spill(model, image[None], torch.tensor([1]), eps, passes) - image)[0]


def test_it_spends_its_passes_and_three_queries():
    model = spillover.load_model(toys.smooth_net())
    attacks.spill(model, *toys.tensors(6), 0.05, passes=7)
    assert (model.passes, model.queries) == (6 * 7, 6 * 3)


def test_a_surrogate_that_knows_no_other_view_is_attacked_plainly():
    # Mirrored or shifted by a pixel, these stripes turn into their opposite.
    stripes = (torch.arange(SIDE) % 2 * 2 - 1.0).expand(3, SIDE, SIDE)
    change = crafted_on(stripes / 20, 0.5 + 0.2 * stripes, 0.02)
    assert torch.allclose(change, -0.02 * stripes, atol=1e-6)


def test_a_surrogate_that_knows_the_mirrored_image_is_attacked_through_it_too():
    # Only the left half counts, and the image is bright on both.
    weights = torch.zeros(3, SIDE, SIDE)
    weights[..., : SIDE // 3] = 0.05
    change = crafted_on(weights, torch.full((3, SIDE, SIDE), 0.8), 0.02)
    assert (change[..., -2:] < 0).all()
    one_sided = torch.full((3, SIDE, SIDE), 0.8) * (weights > 0)
    assert not crafted_on(weights, one_sided + 1e-3, 0.02)[..., -2:].any()


def test_a_brittle_surrogate_gets_changes_of_brightness_and_a_sturdy_one_its_own_gradient():
    stripes = (torch.arange(SIDE) % 2 * 2 - 1.0).expand(3, SIDE, SIDE)
    weights = stripes * torch.tensor([1, 1, -0.2]).view(3, 1, 1)
    # The same weights are brittle beside an image that they separate only narrowly.
    sturdy, brittle = (
        crafted_on(weights, 0.5 + gap * weights.sign(), 0.02) for gap in (0.2, 0.0002)
    )
    assert torch.equal(sturdy.sign(), -weights.sign())
    assert (brittle[2].sign() == brittle[0].sign()).float().mean() > 0.9


def test_falling_steps_add_up_to_their_reach():
    seen = []

    def note(batch, gradient, at):
        seen.append(at[0, 0, 0, 0].item())
        return torch.ones_like(at)

    grey, model = torch.full((1, 3, SIDE, SIDE), 0.1), two_class_linear(signs(0))
    end = attacks.iterate(
        model, grey, torch.tensor([0]), 0.4, attacks.Part(rule=note), steps=4, fall=0.8
    )
    steps = torch.tensor([*seen, end[0, 0, 0, 0]]).diff()
    assert steps.tolist() == pytest.approx([0.16, 0.12, 0.08, 0.04], abs=1e-6)


@pytest.mark.skipif(not (toys.SHARED / "data/cifar10").exists(), reason="needs CIFAR-10")
@pytest.mark.parametrize("twin", ["st", "at"])
def test_it_transfers_better_than_momentum_from_either_twin(twin):
    results = spillover.transfer(
        toys.SHARED / "data/cifar10", surrogates=f"cifar10/resnet-small-{twin}",
        targets="cifar10/mobilenet-small-*", attacks=["spill", "mi-fgsm"], passes=12, eps="8/255",
        limit=200,
    )  # fmt: skip
    left = results.table.groupby("attack").accuracy.mean()
    assert left["spill"] < left["mi-fgsm"] - 2
