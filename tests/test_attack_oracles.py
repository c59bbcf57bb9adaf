"""The attacks beside other people's implementations."""

import foolbox
import pytest
import torch
import torch.nn.functional as F
import torchattack
import torchattacks
import toys
from captum.attr import IntegratedGradients

import spillover
from spillover import attacks
from spillover.attacks import blocks
from spillover.engine.dice import Dice

EPS = 8 / 255
CPU = torch.device("cpu")


@pytest.fixture
def case():
    return toys.smooth_net(), *toys.tensors()


def agreement(first, second):
    return float(torch.isclose(first, second, atol=1e-6).float().mean())


def test_integrated_gradients_match_captum(case):
    model, images, labels = case
    oracle = IntegratedGradients(lambda x: model(x).softmax(1))
    # Captum's right-hand rule with 20 steps evaluates at k/20, as Eq. 2 does.
    expected = oracle.attribute(images, target=labels, n_steps=20, method="riemann_right")
    found = attacks.integrated_gradients(model, images, labels, 20)
    assert torch.allclose(found, expected.float(), atol=1e-7, rtol=1e-3)


def test_integrated_gradients_are_complete(case):
    model, images, labels = case
    rise = (model(images).softmax(1) - model(0 * images).softmax(1))[range(8), labels]
    total = attacks.integrated_gradients(model, images, labels, 500).sum((1, 2, 3))
    assert rise.abs().mean() > 0.01
    assert torch.allclose(total, rise, atol=3e-4)


def test_mig_is_algorithm_1_on_captums_attributions(case):
    model, images, labels = case
    oracle = IntegratedGradients(lambda x: model(x).softmax(1))
    x, momentum = images, 0
    for _ in range(5):
        step = oracle.attribute(x, target=labels, n_steps=6, method="riemann_right").float()
        momentum = momentum + step / step.abs().sum((1, 2, 3), keepdim=True)
        x = (x - EPS / 5 * momentum.sign()).clamp(0, 1)
    assert agreement(attacks.mig(model, images, labels, EPS, 5, 6), x) > 0.999


def test_pgd_paper_matches_foolbox(case):
    model, images, labels = case
    oracle = foolbox.attacks.LinfPGD(abs_stepsize=EPS / 20, steps=20, random_start=False)
    expected = oracle(foolbox.PyTorchModel(model, (0, 1), CPU), images, labels, epsilons=EPS)[1]
    assert agreement(attacks.pgd_paper(*case, EPS), expected) > 0.999


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (attacks.fgsm, lambda m: torchattacks.FGSM(m, EPS)),
        (attacks.pgd_paper, lambda m: torchattacks.PGD(m, EPS, EPS / 20, 20, random_start=False)),
        (
            lambda *a: attacks.pgd(*a, random_start=False),
            lambda m: torchattacks.PGD(m, EPS, EPS / 8, 20, random_start=False),
        ),
        (attacks.mi_fgsm, lambda m: torchattacks.MIFGSM(m, EPS, EPS / 10, 10)),
        (attacks.ni_fgsm, lambda m: torchattacks.NIFGSM(m, EPS, EPS / 10, 10)),
        (attacks.tim, lambda m: torchattacks.TIFGSM(m, EPS, EPS / 10, 10, 1.0, diversity_prob=0)),
        (
            lambda *a: attacks.sim(*a, steps=1),
            lambda m: torchattacks.SINIFGSM(m, EPS, EPS, 1, m=5),
        ),
    ],
    ids=["fgsm", "pgd-paper", "pgd", "mi-fgsm", "ni-fgsm", "tim", "sim"],
)
def test_deterministic_attacks_match_torchattacks(case, ours, theirs):
    model, images, labels = case
    assert agreement(ours(*case, EPS), theirs(model)(images, labels)) > 0.999


def test_vmi_matches_torchattacks_given_the_same_neighbours(case, monkeypatch):
    model, images, labels = case
    offset = torch.rand(images.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    monkeypatch.setattr(Dice, "signed", lambda self, *shape: offset.clone())
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high: offset * high)
    expected = torchattacks.VMIFGSM(model, 0.2, 0.02, 10, N=2)(images, labels)
    assert agreement(attacks.vmi_fgsm(*case, 0.2, neighbours=2), expected) > 0.999
    assert agreement(attacks.mi_fgsm(*case, 0.2), expected) < 0.99


def test_admix_matches_torchattack_given_the_same_partners(monkeypatch):
    model, (images, labels) = toys.smooth_net(), toys.tensors(2)
    monkeypatch.setattr(torch, "randperm", lambda count, **_: torch.tensor([1, 0]))
    oracle = torchattack.Admix(model, lambda x: x, CPU, eps=EPS, num_classes=4)
    assert agreement(attacks.admix(model, images, labels, EPS), oracle(images, labels)) > 0.9


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda *a: attacks.dim(*a, probability=1.0),
            lambda m: torchattacks.DIFGSM(m, EPS, EPS / 10, 10, 1.0, 1 / 1.1, diversity_prob=1),
        ),
        (
            lambda *a: attacks.bsr(*a, copies=5),
            lambda m: torchattack.BSR(m, lambda x: x, CPU, eps=EPS, num_scale=5),
        ),
    ],
    ids=["dim", "bsr"],
)
def test_random_attacks_raise_the_loss_as_far_as_their_peers(ours, theirs):
    model = spillover.load_model("cifar10/resnet-small-st", precision="fp32", device=CPU)
    coarse = torch.rand(16, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(coarse, 32, mode="bilinear")
    labels = model.predict(images)
    torch.manual_seed(0)
    crafted = ours(model, images, labels, EPS), theirs(model)(images, labels).detach()
    unwarped = attacks.mi_fgsm(model, images, labels, EPS)
    clean, own, peer, plain = (
        F.cross_entropy(model(x), labels).item() for x in (images, *crafted, unwarped)
    )
    # Warps cost some white-box loss. The peers draw theirs from slightly other ranges.
    assert clean < min(own, peer) and max(own, peer) < plain
    assert abs(own - peer) < 0.3 * (plain - clean)


def test_bsr_without_rotation_only_moves_pixels():
    images = torch.arange(2 * 20 * 24.0).view(2, 1, 20, 24) / 1000
    moved = blocks.shuffle_and_rotate(images, Dice(images, 0), blocks=3, degrees=0)
    assert not torch.allclose(moved, images, atol=1e-4)
    assert torch.allclose(moved.flatten(1).sort().values, images.flatten(1), atol=1e-4)


def test_an_ensemble_is_attacked_through_the_mean_of_its_logits():
    members, (images, labels) = [toys.matcher(0), toys.matcher(1)], toys.tensors()
    merged = toys.matcher()
    for own, *theirs in zip(*(m.parameters() for m in (merged, *members)), strict=True):
        own.data = sum(theirs).data / 2
    ensemble = spillover.load_model(members, precision="fp32")
    expected = attacks.mi_fgsm(merged, images, labels, EPS)
    assert agreement(attacks.mi_fgsm(ensemble, images, labels, EPS), expected) > 0.999


def test_autoattack_breaks_a_weak_model_inside_the_budget():
    model, (images, labels) = toys.matcher(), toys.tensors(4)
    crafted = attacks.autoattack(model, images, labels, 40 / 255)
    assert (crafted - images).abs().max() <= 40 / 255 + 1e-6
    assert (model(crafted).argmax(1) != labels).all()
