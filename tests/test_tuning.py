"""The tuned path computes the plain path's function."""

import copy
from functools import partial
from unittest import mock

import pytest
import timm
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import spillover
from spillover import attacks
from spillover.engine import devices, tuning, winograd
from spillover.engine.convolution import FrozenConvolution
from spillover.engine.passes import probe_images
from spillover.engine.rewrite import rewrite, sole_followers

CPU = torch.device("cpu")


def with_statistics(network):
    torch.manual_seed(0)
    for norm in (m for m in network.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.2)
        norm.running_var.uniform_(0.5, 2)
        norm.weight.data.uniform_(-1.5, 1.5)
        norm.bias.data.normal_(0, 0.2)
    return network.eval()


def assert_same_function(network, size, channels=3):
    def output_and_gradient(network, device):
        shape = channels, size, size + 1 - (size >= 32)
        images = probe_images(shape, 2, device).requires_grad_()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            output = network(images).cpu()
            weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            return output, torch.autograd.grad((output * weights).sum(), images)[0].cpu()

    plain = output_and_gradient(network, CPU)
    for device in {CPU, devices.choose_device(None)}:
        rewritten = rewrite(copy.deepcopy(network).to(device), torch.float32, device)
        for expected, found in zip(plain, output_and_gradient(rewritten, device), strict=True):
            assert (found - expected).norm() <= 2e-3 * expected.norm()


@settings(max_examples=60)
@given(
    kernel=st.integers(1, 5),
    stride=st.integers(1, 4),
    padding=st.integers(0, 3),
    layout=st.sampled_from([(3, 1), (8, 1), (8, 2), (8, 8)]),
    size=st.integers(7, 12),
    activation=st.sampled_from([nn.ReLU, nn.ReLU6, nn.Tanh]),
    norm_first=st.booleans(),
)
def test_any_convolution_keeps_its_output_and_gradient(
    kernel, stride, padding, layout, size, activation, norm_first
):
    torch.manual_seed(0)
    channels, groups = layout
    layers = [nn.BatchNorm2d(channels), nn.ReLU()] * norm_first
    layers += [nn.Conv2d(channels, 16, kernel, stride, padding, groups=groups)]
    network = nn.Sequential(*layers, nn.BatchNorm2d(16), activation())
    assert_same_function(with_statistics(network), size, channels)


@settings(max_examples=25)
@given(
    size=st.integers(1, 13),
    activation=st.sampled_from([nn.ReLU, nn.ReLU6, partial(nn.SiLU, inplace=True)]),
    norm_first=st.booleans(),
)
def test_winograd_keeps_the_output_and_the_gradient(size, activation, norm_first):
    torch.manual_seed(0)
    layers = [nn.BatchNorm2d(8), nn.ReLU()] * norm_first + [nn.Conv2d(8, 16, 3, padding=1)]
    layers[-1].weight.data *= 20
    network = with_statistics(nn.Sequential(*layers, nn.BatchNorm2d(16), activation()))
    with (
        mock.patch.multiple(winograd, FEWEST_CHANNELS=8, FEWEST_TILES=0),
        mock.patch("torch.backends.cpu.get_cpu_capability", return_value="AVX2"),
    ):
        assert_same_function(network, size, 8)


def test_winograd_is_torchs_convolution():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 5, 9, 14).double(), torch.randn(7, 5, 3, 3).double()
    assert torch.allclose(winograd.Winograd(weight)(x), torch.conv2d(x, weight, padding=1))


@pytest.mark.parametrize("bias", [True, False])
def test_linear_layers_keep_their_output_and_gradient(bias):
    torch.manual_seed(0)
    on_rows = nn.Linear(9, 5, bias), nn.ReLU(inplace=True)
    assert_same_function(nn.Sequential(*on_rows, nn.Flatten(), nn.Linear(3 * 8 * 5, 4, bias)), 8)


@pytest.mark.parametrize(
    "name", ["resnet18", "densenet121", "mobilenetv2_050", "tf_efficientnet_b0", "resnetv2_18"]
)
def test_timm_networks_are_folded_and_unchanged(name):
    torch.manual_seed(0)
    network = with_statistics(timm.create_model(name))
    assert len(sole_followers(network)) > 10
    assert_same_function(network, 64)


class Tricky(nn.Module):
    def __init__(self, trick):
        super().__init__()
        self.trick, self.conv, self.norm = trick, nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.trick(self, x)


def skip_connection(net, x):
    y = net.conv(x)
    return net.relu(net.norm(y)) + y


@pytest.mark.parametrize(
    "trick",
    [
        skip_connection,
        lambda net, x: net.conv(net.relu(net.norm(net.conv(x)))),
        lambda net, x: net.norm(net.conv(x)) + net.norm(x),
        lambda net, x: net.norm(net.conv(x).tanh()),
        lambda net, x: net.norm(net.conv(x)) * net.conv.weight.sum(),
        lambda net, x: net.relu(net.norm(net.conv(x))) + net.relu(x - 0.5),
        lambda net, x: net.norm(net.conv(x)) if x.mean() > 2 else net.conv(x),
    ],
)
def test_nothing_is_folded_against_the_data_flow(trick):
    assert_same_function(with_statistics(Tricky(trick)), 8)


def test_edited_weights_never_meet_a_stale_copy():
    network, (images, labels) = toys.smooth_net(), toys.tensors()
    model = spillover.load_model(network, precision="bf16")
    before = attacks.fgsm(model, images, labels, 0.03)
    network[-1].weight.data *= -1
    fresh = spillover.load_model(copy.deepcopy(network), precision="bf16")
    after = attacks.fgsm(model, images, labels, 0.03)
    assert torch.equal(after, attacks.fgsm(fresh, images, labels, 0.03))
    assert not torch.equal(after, before)
    assert torch.equal(after, attacks.fgsm(copy.deepcopy(model), images, labels, 0.03))


def test_predictions_are_fp32s_even_at_close_calls():
    network = toys.smooth_net(classes=50)
    images = torch.rand(1500, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    model, expected = spillover.load_model(network, precision="bf16"), network(images).argmax(1)
    assert (model.engine((3, 12, 12), 0).logits(images).argmax(1) != expected).any()
    assert torch.equal(model.predict(images), expected)


def test_bf16_is_not_used_where_it_is_emulated_or_would_mislead(monkeypatch):
    class Delicate(nn.Sequential):
        def forward(self, x):
            return super().forward((x + 300) - 300)

    def dtype(network):
        return spillover.load_model(network).tuning_for((3, 12, 12), 1000).dtype

    monkeypatch.setattr(devices, "has_native_bf16", lambda device: True)
    assert dtype(toys.matcher()) == "bf16"
    assert dtype(Delicate(*toys.matcher())) == "fp32"
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: False)
    assert dtype(toys.matcher()) == "fp32"


def test_only_long_jobs_are_measured_and_only_once(monkeypatch):
    timings = []
    monkeypatch.setattr(tuning, "seconds_per_pass", lambda e, *_: timings.append(e) or 1 / e.chunk)

    def choose(passes):
        return spillover.load_model(toys.smooth_net()).tuning_for((3, 12, 12), passes)

    assert not choose(10).rewritten
    assert choose(1000).rewritten and not timings
    measured = choose(100_000)
    assert measured.chunk == 2 * choose(1000).chunk
    timings.clear()
    assert choose(100_000) == measured and not timings


def test_calling_a_classifier_uses_its_own_layers():
    model, seen = spillover.load_model(toys.smooth_net(), precision="bf16"), []
    images, labels = toys.tensors()
    attacks.fgsm(model, images, labels, 0.03)
    assert not isinstance(model.network[0].forward, FrozenConvolution)
    model.network[1].register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(images.requires_grad_())
    seen[0].sum().backward()
    assert model.passes == 2 * len(images)


def test_a_copy_that_is_slightly_off_never_gives_predictions(monkeypatch):
    def skewed(*arguments):
        copied = rewrite(*arguments)
        copied[-1].bias[0] += 0.05
        return copied

    monkeypatch.setattr("spillover.engine.rewrite.rewrite", skewed)
    network = toys.smooth_net()
    images = torch.rand(500, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    model = spillover.load_model(network, precision="bf16")
    assert model.tuning_for((3, 12, 12), 500).rewritten
    assert torch.equal(model.predict(images), network(images).argmax(1))


def test_fp32_is_whole_whatever_torch_was_asked(request):
    kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    for kind, lowered in zip(kinds, ("tf32", "tf32", "bf16"), strict=True):
        request.addfinalizer(partial(setattr, kind, "fp32_precision", kind.fp32_precision))
        kind.fp32_precision = lowered
    with devices.without_tf32(torch.device("cuda")):
        assert [kind.fp32_precision for kind in kinds] == ["ieee", "ieee", "bf16"]
    network, seen = toys.matcher(), set()
    model = spillover.load_model(network, precision="fp32")
    model.predict(toys.tensors()[0])
    network.register_forward_hook(lambda *_: seen.add(kinds[2].fp32_precision))
    attacks.fgsm(model.cpu(), *toys.tensors(), 0.1)
    assert seen == {"ieee"} and [kind.fp32_precision for kind in kinds] == ["tf32", "tf32", "bf16"]


def test_the_chunk_is_halved_when_mps_runs_out_of_memory():
    def refuse_many(_, given):
        if len(given[0]) > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 17 GB)")

    network, expected = toys.matcher(), attacks.fgsm(toys.matcher(), *toys.tensors(), 0.1)
    network.register_forward_pre_hook(refuse_many)
    assert torch.equal(attacks.fgsm(network, *toys.tensors(), 0.1), expected)
