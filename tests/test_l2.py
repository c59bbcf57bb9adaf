"""The L2 norm, against Foolbox, torchattacks and a linear model's closed form."""

import foolbox
import numpy as np
import pytest
import torch
import torchattacks
import toys
from hypothesis import given
from hypothesis import strategies as st
from test_attack_properties import NAMES, RESAMPLING, attack, two_class_linear
from torch import nn

import spillover
from spillover import SpilloverError, attacks
from spillover.attacks.norms import L2


def lengths(change):
    return change.flatten(1).norm(dim=1)


@pytest.mark.parametrize("name", NAMES)
def test_every_attack_follows_a_linear_models_weights(name):
    images, labels = toys.tensors(4, classes=2)
    weights = 0.01 + torch.linspace(0, 0.02, toys.SIZE).expand(3, toys.SIZE, -1)
    change = attack(name, two_class_linear(weights), images, labels, 0.5, norm="l2") - images
    best = (1 - 2 * labels).view(-1, 1, 1, 1) * weights / weights.norm() * 0.5
    reached = (change * best).sum((1, 2, 3)) / 0.25
    assert lengths(change).max() <= 0.5 + 1e-6
    assert reached.min() > (0.6 if name in RESAMPLING else 0.95)


def test_pgd_matches_foolbox_and_torchattacks():
    model, (images, labels) = toys.smooth_net(), toys.tensors(6)
    ours = attacks.pgd(model, images, labels, 0.7, 8, norm="l2", step_size=0.2, random_start=False)
    peer = foolbox.attacks.L2PGD(abs_stepsize=0.2, steps=8, random_start=False)
    first = peer(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=0.7)[1]
    second = torchattacks.PGDL2(model, 0.7, 0.2, 8, random_start=False)(images, labels)
    assert torch.allclose(ours, first, atol=1e-4) and torch.allclose(ours, second, atol=1e-4)


@given(st.floats(0.004, 6), st.integers(0, 99), st.booleans())
def test_rounding_stays_inside_the_ball_and_keeps_most_of_the_change(eps, seed, even):
    images = toys.tensors(3)[0]
    ball = L2(images, eps)
    heading = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))
    crafted = ball.step(images, heading.sign() if even else heading, eps)
    levels = ball.rounded(crafted).double() - (images * 255).round()
    assert lengths(levels).max() <= eps * 255 + 1e-5
    assert (lengths(levels) >= 0.85 * 255 * lengths(crafted - images) - 1).all()


def test_a_grey_models_budget_is_over_its_one_channel():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 2, toys.SIZE), nn.Flatten())
    images, labels = toys.tensors(4, classes=2)
    grey = images[:, :1]
    alone = attacks.pgd_paper(network, grey, labels, 0.5, norm="l2")
    in_colour = attacks.pgd_paper(network, grey.expand(-1, 3, -1, -1), labels, 0.5, norm="l2")
    assert torch.allclose(lengths(alone - grey), torch.tensor(0.5), atol=2e-3)
    assert torch.allclose(in_colour, alone.expand(-1, 3, -1, -1), atol=1e-5)


def test_a_white_box_table_gives_the_closed_form(data, cards):
    images, labels = toys.tensors(64)
    model = toys.matcher()
    logits, weights = model(images).detach(), model[1].weight.detach()
    gaps = logits.gather(1, labels[:, None]) - logits
    distances = (gaps / torch.cdist(weights, weights)[labels]).nan_to_num(np.inf).amin(1)
    results = spillover.robustness(
        cards[0], data, norm="l2", eps=[0.55, 0.65], floats=True, out="run"
    )
    expected = [100 * float((distances > eps).double().mean()) for eps in (0, 0.55, 0.65)]
    assert results.table.accuracy.tolist() == pytest.approx(expected) and expected[1] > expected[2]
    assert results.table.norm.tolist() == ["", "l2", "l2"]


def test_norms_never_pool(data, cards):
    shared = {"surrogates": [cards[0]], "targets": [cards[1]], "attacks": ["fgsm"]}
    tables = [shared | {"eps": [0.2]}, shared | {"eps": [0.2], "norm": "l2"}]
    results = spillover.Study(data=data, transfer=tables).run("run")
    rows = results.table[results.table.role == "transfer"].set_index("norm")
    assert rows.accuracy["linf"] == 0 and rows.accuracy["l2"] > 90
    assert len(results.summary.matrices) == 2
    with pytest.raises(SpilloverError, match="never pooled"):
        results.mean(results.table.role == "transfer")


def test_an_exported_set_keeps_its_norm_and_is_held_to_it(data, cards):
    spillover.craft(cards[0], data, attacks="fgsm", norm="l2", eps=1.5, out="set")
    table = spillover.transfer(data, examples="set", targets=cards[1], out="run").table
    assert table[table.attack == "fgsm"][["norm", "eps"]].values.tolist() == [["l2", 1.5]]
    with pytest.raises(SpilloverError, match="past the budget of L2 1"):
        spillover.transfer(data, examples={"path": "set", "eps": 1}, targets=cards[1], out="run")


def test_an_l2_table_states_its_budgets(data, cards):
    with pytest.raises(SpilloverError, match="eps"):
        spillover.robustness(cards[0], data, norm="l2", out="run")
