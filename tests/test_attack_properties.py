"""What must hold for every attack, and the closed form on a linear model."""

import copy

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import spillover
from spillover import SpilloverError, attacks
from spillover.attacks import BUILT_IN
from spillover.attacks.sign import pgd_until_broken
from spillover.data.pixels import decode, encode
from spillover.engine.passes import Tuning
from spillover.threat import Threat

# These refuse a linear model, or change what is best on one. test_parts.py covers them.
UNLIKE = {"sgm", "bpa", "pna", "tgr", "ilpd", "bfa", "logit", "cfm", "patchout"}
NAMES = sorted(BUILT_IN.keys() - {"autoattack", "cascade", "apgd", "square"} - UNLIKE)
RESAMPLING = {"dim", "tim", "bsr", "mig-warp", "sia", "ops", "mumodig", "spill"}
CHEAPER = {
    "mig": {"path_points": 3},
    "ops": {"samples": 3},
    **{name: {"neighbours": 2} for name in ("vmi-fgsm", "pgn", "mef")},
    **{name: {"copies": 2} for name in ("bsr", "sia", "ssa")},
}


def dial(name):
    return "passes" if name == "spill" else "steps"


def attack(name, model, images, labels, eps, **options):
    options = CHEAPER.get(name.removesuffix("-shared"), {}) | options
    options |= {} if name == "fgsm" else {dial(name): 4}
    if name == "admix":
        options["pool"] = (toys.tensors(4)[0].to(images), torch.tensor([0, 1, 0, 1]))
    crafted = BUILT_IN[name](model, images, labels, eps, **options)
    return crafted[0] if name == "mig-shared" else crafted


def two_class_linear(weights):
    layer = nn.Linear(weights.numel(), 2, bias=False)
    layer.weight.data = torch.stack([torch.zeros_like(weights), weights]).flatten(1)
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_reaches_the_closed_form_of_a_linear_model(name, targeted):
    images, labels = toys.tensors(4, classes=2)
    weights = torch.tensor(toys.templates()[0]).float().permute(2, 0, 1) / 50
    if name in RESAMPLING:
        # A warp moves the gradient about, so its sign is known only where all weights share one.
        weights = weights.abs()
    away = (1 - 2 * labels.view(-1, 1, 1, 1)) * weights.sign() * (-1 if targeted else 1)
    crafted = attack(name, two_class_linear(weights), images, labels, 8 / 255, targeted=targeted)
    exact = torch.isclose(crafted, (images + away * 8 / 255).clamp(0, 1), atol=1e-6)
    assert exact[..., 3:-3, 3:-3].float().mean() > 0.9 if name in RESAMPLING else exact.all()
    assert ((crafted - images) * away >= 0).all()


@pytest.mark.parametrize("name", NAMES)
@given(levels=st.integers(0, 64), seed=st.integers(0, 99))
def test_budget_and_range_survive_rounding_and_png(name, levels, seed):
    random = np.random.default_rng(seed)
    clean = random.integers(-60, 316, (2, toys.SIZE, toys.SIZE, 3)).clip(0, 255).astype(np.uint8)
    images = torch.from_numpy(clean).permute(0, 3, 1, 2) / 255
    crafted = attack(name, toys.smooth_net(), images, torch.tensor([0, 1]), levels / 255)
    assert crafted.min() >= 0 and crafted.max() <= 1
    assert (crafted - images).abs().max() <= levels / 255 + 1e-6
    rounded = (crafted * 255).round().byte().permute(0, 2, 3, 1).numpy()
    saved = np.stack([decode(encode(image), "") for image in rounded])
    assert (saved == rounded).all()
    assert np.abs(saved.astype(int) - clean).max() <= levels


@pytest.mark.parametrize("name", NAMES)
def test_a_zero_budget_is_the_identity_and_a_zero_gradient_is_refused(name):
    images, labels = toys.tensors(2, classes=2)
    assert torch.equal(attack(name, toys.smooth_net(), images, labels, 0), images)
    flat = two_class_linear(torch.zeros(3, toys.SIZE, toys.SIZE))
    with pytest.raises(SpilloverError, match="no usable gradient"):
        attack(name, flat, images, labels, 0.1)


@pytest.mark.parametrize("name", NAMES)
def test_black_pixels_move(name):
    model = two_class_linear(torch.ones(3, toys.SIZE, toys.SIZE) / 50)
    black = torch.zeros(2, 3, toys.SIZE, toys.SIZE)
    assert attack(name, model, black, torch.tensor([0, 0]), 0.1).mean() > 0.05


@pytest.mark.parametrize("name", NAMES)
def test_an_image_does_not_depend_on_its_batch_or_on_the_chunk(name):
    images, labels = toys.tensors(5)
    images, network = images.double(), toys.smooth_net().double()
    together = attack(name, network, images, labels, 0.05)
    model = spillover.load_model(network, precision="fp32")
    model.pin(images.shape[1:], Tuning("fp32", 1, rewritten=False))
    apart = attack(name, model, images[[3, 1]], labels[[3, 1]], 0.05)
    assert torch.equal(apart, together[[3, 1]])


@pytest.mark.parametrize("precision", [None, "auto", "bf16"])
def test_the_callers_model_is_left_as_it_was(precision):
    network = toys.smooth_net().train()
    network[2].eval()
    images, labels = toys.tensors()
    network(images).sum().backward()
    state = copy.deepcopy(network.state_dict())
    gradients = [parameter.grad.clone() for parameter in network.parameters()]
    random_state = torch.get_rng_state()
    model = spillover.load_model(network, precision=precision) if precision else network
    for name in NAMES:
        attack(name, model, images, labels, 0.03)
    assert [layer.training for layer in network] == [True, True, False, True, True]
    assert all(torch.equal(state[key], value) for key, value in network.state_dict().items())
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        assert parameter.requires_grad and torch.equal(parameter.grad, gradient)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_budget_means_the_same_whatever_the_preprocessing():
    """The trap of the paper's Fig. 5: one function, normalised outside and inside."""
    images, labels = toys.tensors()
    inside, outside = toys.matcher(), toys.matcher()
    outside[1].bias.data += outside[1].weight.data.sum(1) * 0.5
    outside[1].weight.data /= 128
    wrapped = spillover.load_model(outside, mean=[0.5], std=[1 / 128], precision="fp32")
    assert torch.allclose(wrapped(images), inside(images), atol=1e-3)
    first, second = (attacks.mig(model, images, labels, 4 / 255) for model in (inside, wrapped))
    assert torch.isclose(first, second).float().mean() > 0.999
    assert (second - images).abs().max() == pytest.approx(4 / 255, abs=1e-6)


@pytest.mark.parametrize("name", ["pgd-paper", "mi-fgsm", "mig", "mig-fast"])
def test_overconfidence_does_not_mask_the_gradient(name):
    images, labels = toys.tensors()
    model = toys.matcher()
    for parameter in model.parameters():
        parameter.data *= 1000
    assert (model(images).softmax(1).amax(1) == 1).all()
    assert (model(attack(name, model, images, labels, 40 / 255)).argmax(1) != labels).all()


def test_mig_shared_is_mig_at_its_largest_budget_and_costs_one_run():
    images, labels = toys.tensors(3)
    model = spillover.load_model(toys.smooth_net(), precision="fp32")
    small, large = attacks.mig_shared(model, images, labels, ["2/255", "8/255"], 4, 5)
    assert model.passes == 3 * 4 * 5
    assert torch.equal(large, attacks.mig(model, images, labels, 8 / 255, 4, 5))
    assert torch.allclose((small - images) * 4, large - images, atol=1e-5)


def test_stopping_early_saves_passes_and_loses_no_break():
    images, labels = toys.tensors(32)
    model, budgets = (
        spillover.load_model(toys.matcher(), precision="fp32"),
        [8 / 255, 10 / 255, 14 / 255],
    )

    def broken(x, y):
        return model.predict((x * 255).round() / 255) != y

    table = pgd_until_broken(model, images, labels, [Threat.of(eps) for eps in budgets], True)
    assert sum(outcome.passes for outcome in table) == model.passes < 0.8 * 32 * 60
    earlier = torch.zeros(32, dtype=torch.bool)
    for (crafted, *_), eps in zip(table, budgets, strict=True):
        found = broken(crafted, labels)
        assert (crafted - images).abs().max() <= eps + 1e-6
        assert (found >= (earlier | broken(attacks.pgd(model, images, labels, eps), labels))).all()
        earlier = found
    assert earlier.any()


def test_attacks_work_under_inference_mode():
    expected = attacks.pgd(toys.matcher(), *toys.tensors(), 0.03)
    model = toys.matcher()
    with torch.inference_mode():
        assert torch.equal(attacks.pgd(model, *toys.tensors(), 0.03), expected)


def test_the_chunk_is_halved_when_memory_runs_out():
    class Cramped(nn.Sequential):
        def forward(self, x):
            if len(x) > 3:
                raise torch.OutOfMemoryError
            return super().forward(x)

    images, labels = toys.tensors()
    expected = attacks.mig(toys.matcher(), images, labels, 0.03, 2, 3)
    assert torch.allclose(
        attacks.mig(Cramped(*toys.matcher()), images, labels, 0.03, 2, 3), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, e: ((x - 0.5) / 0.2, y, e), "normalised"),
        (lambda x, y, e: (x * 255, y, e), "divide by 255"),
        (lambda x, y, e: ((x * 255).byte(), y, e), "divide by 255"),
        (lambda x, y, e: (x, y + 1, e), "0 to 3"),
        (lambda x, y, e: (x, y[:2], e), "one class number for each"),
        (lambda x, y, e: (x, y, 16), r"did you mean 16/255\?"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(SpilloverError, match=message):
        attacks.pgd(toys.matcher(), *change(*toys.tensors(), 0.03))


@pytest.mark.parametrize("fault", [torch.Tensor.detach, lambda x: x * float("nan")])
def test_a_model_without_a_gradient_is_refused(fault):
    model = toys.matcher()
    model.register_forward_pre_hook(lambda module, inputs: fault(inputs[0]))
    with pytest.raises(SpilloverError, match="no usable gradient"):
        attacks.pgd(model, *toys.tensors(), 0.03)


@pytest.mark.parametrize("name", NAMES)
def test_no_step_reads_a_value_back_from_the_device(name):
    counts = []
    for steps in (2, 5):
        with toys.Reads() as reads:
            options = {} if name == "fgsm" else {dial(name): steps} | CHEAPER.get(name, {})
            BUILT_IN[name](toys.smooth_net(), *toys.tensors(2), 0.03, **options)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def test_pgd_starts_anywhere_in_the_ball_and_noise_is_a_fair_corner():
    images, labels = toys.tensors()
    images = images.clamp(0.2, 0.8)
    weights = torch.zeros(3, toys.SIZE, toys.SIZE).index_fill(0, torch.tensor(0), 1)
    # Only the first channel has a gradient, so the others stay where they started.
    start = (attacks.pgd(two_class_linear(weights), images, labels % 2, 0.1) - images)[:, 1:] / 0.1
    assert abs(start.mean()) < 0.05 and start.std() == pytest.approx(3**-0.5, rel=0.05)
    noise = (attacks.noise(images, 0.1) - images) / 0.1
    assert torch.allclose(noise.abs(), torch.tensor(1.0), atol=1e-5) and abs(noise.mean()) < 0.05


def test_mig_fast_covers_the_path_evenly():
    seen, model = [], toys.matcher()
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].detach()))
    attacks.mig_fast(model, torch.full((1, 3, 12, 12), 0.9), torch.tensor([0]), 1e-4)
    fractions = (torch.cat(seen[-10:]).mean((1, 2, 3)) / 0.9).sort().values
    assert (fractions - torch.linspace(0.025, 0.975, 20)).abs().max() < 0.06
