"""What a user's attack may bring, and that it always meets the model as it now is."""

import inspect
from contextlib import contextmanager

import pytest
import torch
import toys
from torch import nn

import spillover
from spillover import attacks
from spillover.attacks import Objective, Part
from spillover.engine.passes import Tuning

EPS = 0.05


def tuned(network):
    model = spillover.load_model(network)
    model.pin((3, toys.SIZE, toys.SIZE), Tuning("fp32", 8, rewritten=True))
    return model


def one_step(loss, images):
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(images).sum(), images)
    return (images.detach() + EPS * gradient.sign()).clamp(0, 1)


def agrees(ours, expected):
    return torch.isclose(ours, expected, atol=1e-6).double().mean() > 0.999


def test_a_loss_on_logits_or_on_features():
    network, (images, labels) = toys.smooth_net(), toys.tensors(5)
    for objective, loss in (
        (Objective(lambda seen: seen.logits[:, 2]), lambda x: network(x)[:, 2]),
        (
            Objective(lambda seen: seen.features["2"].square().sum((1, 2, 3)), ["2"]),
            lambda x: network[:3](x).square(),
        ),
    ):
        ours = attacks.iterate(
            tuned(network), images, labels, EPS, Part(objective=objective), steps=1
        )
        assert agrees(ours, one_step(loss, images))


def test_a_change_to_the_passes_holds_for_the_attack_alone():
    @contextmanager
    def reversed_backward(model):
        with model.network[2].register_full_backward_hook(lambda _, given, __: (-given[0],)):
            yield

    model, (images, labels) = tuned(toys.smooth_net()), toys.tensors(5)
    plain = attacks.fgsm(model, images, labels, EPS)
    changed = attacks.iterate(model, images, labels, EPS, Part(change=reversed_backward), steps=1)
    assert agrees(changed, (2 * images - plain).clamp(0, 1))
    assert torch.equal(attacks.fgsm(model, images, labels, EPS), plain)


def test_a_hook_added_between_two_steps_is_honoured():
    model, seen = tuned(toys.smooth_net()), []

    def hooking(batch, gradient, at):
        if batch.step == 1:
            model.network[0].register_forward_hook(lambda *_: seen.append(batch.step))
        return gradient(at)

    attacks.iterate(model, *toys.tensors(), EPS, Part(rule=hooking), steps=3)
    assert seen[:2] == [1, 2]


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net[4].weight.data.neg_(),
        lambda net: net[4].weight.data[1, ::2].mul_(-50),
        lambda net: net[1].running_mean.add_(3),
        lambda net: setattr(net[1], "eps", 100.0),
        lambda net: net.__setitem__(2, nn.ReLU()),
    ],
)
def test_a_tuned_copy_never_outlives_an_edit(edit):
    network, (images, labels) = toys.smooth_net(), toys.tensors()
    model = tuned(network)
    before = attacks.fgsm(model, images, labels, EPS)
    edit(network)
    model.pin(images.shape[1:], Tuning("fp32", 8, rewritten=True))
    expected = attacks.fgsm(network, images, labels, EPS)
    assert agrees(attacks.fgsm(model, images, labels, EPS), expected)
    assert not agrees(before, expected)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "vmi-fgsm", "mig", "mig-warp", "sim", "bsr"])
def test_an_ensemble_of_three_counts_three_times_the_declared_passes(name):
    model = spillover.load_model([toys.matcher(seed) for seed in range(3)], precision="fp32")
    function = attacks.BUILT_IN[name]
    defaults = {key: p.default for key, p in inspect.signature(function).parameters.items()}
    function(model, *toys.tensors(2), EPS)
    assert model.passes == 3 * 2 * function.declaration.passes_with(defaults)


def test_a_study_goes_by_what_an_attack_declares_and_not_by_its_name(data, cards):
    @attacks.declare(lambda a: 7 * a.rounds)
    def pgd(model, images, labels, eps, rounds=3, steps=1000):
        return images

    study = spillover.Study(data=data, robustness={"models": cards[0], "attacks": pgd, "eps": 0.2})
    assert study.estimate().passes.max() == 21 * 64
    assert study.run("run").table.accuracy.tolist() == [100, 100]
