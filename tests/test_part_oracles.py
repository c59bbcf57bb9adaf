"""The parts beside torchattack, torchvision, SciPy and plain loops."""

import copy
import itertools
import random

import numpy as np
import pytest
import scipy.fft
import timm
import torch
import torch.nn.functional as F
import torchattack
import torchvision
import torchvision.transforms.functional as TF
import toys
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

import spillover
from spillover import attacks
from spillover.attacks import blocks, warps
from spillover.attacks.layers import middle_layers
from spillover.engine.dice import Dice

EPS = 8 / 255
CPU = torch.device("cpu")
BILINEAR = TF.InterpolationMode.BILINEAR

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def agreement(first, second):
    return float(torch.isclose(first, second, atol=1e-6).float().mean())


def pictures(count=2, height=32, width=None):
    return torch.rand(count, 3, height, width or height).double(), torch.arange(count) % 4


def resnet(block=BasicBlock):
    return torchvision.models.ResNet(block, [2, 2, 2, 2], 4).double().eval()


def vit(fused=True):
    network = VisionTransformer(32, 8, num_classes=4, embed_dim=16, depth=12, num_heads=2)
    for name, parameter in network.named_parameters():
        if name.endswith("weight") and parameter.ndim == 2:
            parameter.data *= 10
    for block in network.blocks:
        block.attn.fused_attn = fused
    return network.double().eval()


def peer(name, network, images, labels, steps=2, **options):
    """One image at a time, since some of torchattack's choices follow a batch's first image."""
    attack = getattr(torchattack, name)(
        copy.deepcopy(network), None, CPU, eps=EPS, steps=steps, **options
    )
    return torch.cat(
        [attack(x[None], y[None]).detach() for x, y in zip(images, labels, strict=True)]
    )


def assert_same_attack(ours, theirs, network, images, labels, steps=2):
    assert agreement(ours, theirs) > 0.9999
    assert agreement(attacks.mi_fgsm(network, images, labels, EPS, steps), theirs) < 0.99


def on_momentum(direction, images, steps=2, size=EPS / 2, momentum=1.0):
    crafted, heading = images, 0
    for _ in range(steps):
        found = direction(crafted)
        heading = momentum * heading + found / found.abs().mean((1, 2, 3), keepdim=True)
        crafted = (crafted + size * heading.sign()).clamp(images - EPS, images + EPS).clamp(0, 1)
    return crafted


def slope(loss, at):
    at = at.detach().requires_grad_()
    return torch.autograd.grad(loss(at), at)[0]


@pytest.mark.parametrize(
    ("build", "known_as"),
    [
        (resnet, "resnet18"),
        (lambda: resnet(Bottleneck), "resnet50"),
        (lambda: torchvision.models.DenseNet(4, (2, 3, 2), 8, num_classes=4), "densenet121"),
    ],
    ids=["basic", "bottleneck", "dense"],
)
def test_sgm_matches_torchattack(build, known_as):
    case = build().double().eval(), *pictures()
    assert_same_attack(attacks.sgm(*case, EPS, 2), peer("SGM", *case, hook_cfg=known_as), *case)


def mixer():
    network = timm.models.MlpMixer(4, 32, patch_size=8, num_blocks=3, embed_dim=16)
    nn.init.normal_(network.head.weight, std=0.1)
    return network.double().eval()


@pytest.mark.parametrize(
    ("build", "branches"), [(vit, ("attn", "mlp")), (mixer, ("mlp_tokens", "mlp_channels"))]
)
@pytest.mark.parametrize(("given", "scale"), [({}, 0.6**0.5), ({"decay": 0.2}, 0.2)])
def test_sgm_has_the_authors_decay_for_transformers(build, branches, given, scale):
    network, images, labels = case = build(), *pictures()
    scaled = copy.deepcopy(network)
    for block, branch in itertools.product(scaled.blocks, branches):
        getattr(block, branch).register_forward_hook(
            lambda layer, inputs, output: output.detach().lerp(output, scale)
        )
    expected = on_momentum(lambda x: slope(lambda z: F.cross_entropy(scaled(z), labels), x), images)
    assert_same_attack(attacks.sgm(*case, EPS, 2, **given), expected, *case)


@pytest.mark.parametrize(("block", "size"), [(BasicBlock, 32), (BasicBlock, 64), (Bottleneck, 64)])
def test_bpa_matches_torchattack(block, size):
    case = resnet(block), *pictures(1, size)
    assert_same_attack(attacks.bpa(*case, EPS, 2), peer("BPA", *case), *case)


def test_timms_resnet_is_changed_as_torchvisions_is():
    theirs, (images, labels) = resnet(), pictures(1, 64)
    ours = timm.models.ResNet(timm.models.resnet.BasicBlock, (2, 2, 2, 2), 4).double()
    ours.load_state_dict(theirs.state_dict())
    attack = attacks.combine("sgm+bpa")
    assert agreement(*(attack(net, images, labels, EPS, 2) for net in (ours, theirs))) > 0.9999


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_sgm_works_on_a_traced_network():
    network, (images, labels) = vit(), pictures()
    network.blocks = network.blocks[:2]
    traced = toys.traced(network, images)
    ours, theirs = (attacks.sgm(each, images, labels, EPS, 6) for each in (traced, network))
    assert_same_attack(ours, theirs, network, images, labels, 6)


def test_bpa_softens_both_corners_of_relu6_and_takes_an_overhanging_pool():
    network = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.ReLU6(True), nn.Flatten(),
        nn.Linear(64, 4),
    ).double()  # fmt: skip
    network[0].weight.data *= 10
    images, labels = pictures(2, 8)

    def softened(x):
        maps = network[0](x)
        soft = F.avg_pool2d(F.pad(maps, (0, 1, 0, 1)).mul(10).exp(), 3, 2).log() / 10
        pooled = soft + (network[1](maps) - soft).detach()
        smooth = F.silu(pooled) - F.silu(pooled - 6)
        return F.cross_entropy(network[3:](smooth + (F.relu6(pooled) - smooth).detach()), labels)

    expected = on_momentum(lambda x: slope(softened, x), images)
    assert_same_attack(
        attacks.bpa(network, images, labels, EPS, 2), expected, network, images, labels
    )


def test_bpa_finds_a_relu_that_works_in_place_on_a_view():
    layers = nn.Linear(8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(192, 4)
    network, case = nn.Sequential(*layers).double(), pictures(2, 8)
    expected = attacks.bpa(network, *case, EPS, 2)
    network[1].inplace = True
    assert_same_attack(attacks.bpa(network, *case, EPS, 2), expected, network, *case)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [("pna", "PNAPatchOut", {"pna_patchout": False}), ("tgr", "TGR", {})],
)
def test_attention_changes_match_torchattack(name, theirs, options, fused):
    unfused, network, case = vit(False), vit(fused), pictures()
    network.load_state_dict(unfused.state_dict())
    expected = peer(theirs, unfused, *case, hook_cfg="vit_base_patch16_224", **options)
    assert_same_attack(getattr(attacks, name)(network, *case, EPS, 2), expected, network, *case)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("name", ["pna", "tgr"])
def test_torchs_own_attention_is_changed_as_timms_is(name, batch_first):
    theirs, case = vit(), pictures(3)
    theirs.blocks = theirs.blocks[:3]

    class Stock(nn.TransformerEncoderLayer):
        def forward(self, x):
            return (
                super().forward(x)
                if batch_first
                else super().forward(x.transpose(0, 1)).transpose(0, 1)
            )

    ours = copy.deepcopy(theirs)
    for index, block in enumerate(theirs.blocks):
        ours.blocks[index] = stock = Stock(16, 2, 64, 0.0, "gelu", 1e-6, batch_first, True).double()
        stock.linear1, stock.linear2, attention = block.mlp.fc1, block.mlp.fc2, stock.self_attn
        attention.in_proj_weight, attention.in_proj_bias = block.attn.qkv.parameters()
        attention.out_proj = block.attn.proj
    crafted = (getattr(attacks, name)(network, *case, EPS, 2) for network in (ours, theirs))
    assert_same_attack(*crafted, theirs, *case)


def test_ilpd_matches_torchattack_given_the_same_noise(monkeypatch):
    case, noise = (resnet(), *pictures(1)), torch.randn(1, 3, 32, 32).double()
    monkeypatch.setattr(Dice, "normal", lambda self, *shape: noise)
    monkeypatch.setattr(torch, "randn_like", lambda like: noise)
    expected = peer("ILPD", *case, feature_layer_cfg="layer2")
    assert_same_attack(attacks.ilpd(*case, EPS, 2), expected, *case)


def test_ilpd_sees_clean_features_under_the_same_view():
    network, seen = toys.smooth_net(), []
    network.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].detach()))
    attacks.combine("bsr+ilpd")(network, *toys.tensors(2), EPS, 1, copies=2, noise=0.0)
    assert torch.equal(*seen[-2:]) and not torch.equal(*seen[-1][:2])


@pytest.mark.parametrize("targeted", [False, True])
def test_bfa_matches_torchattack(targeted):
    case = resnet(), *pictures(1, 64)
    options = {"feature_layer_cfg": "layer2", "num_classes": 4, "eta": 28 * 64 / 224}
    expected = peer("BFA", *case, num_ens=3, targeted=targeted, **options)
    assert_same_attack(attacks.bfa(*case, EPS, 2, rounds=3, targeted=targeted), expected, *case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "layer", "changes"),
    [
        ("resnet50", "layer2", "sgm+bpa"),
        ("resnetv2_50", "stages.1", "sgm+bpa"),
        ("densenet121", "features.denseblock2", "sgm+bpa"),
        ("mobilenetv2_050", "blocks.2", "sgm+bpa"),
        ("convnext_atto", "stages.1", "sgm"),
        ("mixer_s32_224", "blocks.2", "sgm"),
        ("vit_tiny_patch16_224", "blocks.4", "sgm+pna+tgr"),
        ("swin_tiny_patch4_window7_224", "layers.1", "sgm+pna+tgr"),
        ("cait_xxs24_224", "blocks.9", "sgm+pna+tgr"),
        ("visformer_tiny", "stage1", "sgm+pna+tgr"),
    ],
)
def test_structure_is_found_across_timms_families(arch, layer, changes):
    network = timm.create_model(arch)
    nn.init.normal_(network.get_classifier().weight, std=0.1)
    model, case = spillover.Classifier(network), (torch.rand(1, 3, 224, 224), torch.tensor([0]))
    assert middle_layers(model, (3, 224, 224), None) == [layer]
    crafted = attacks.combine(f"{changes}+ilpd")(model, *case, EPS, 1)
    assert (crafted - case[0]).abs().max() == pytest.approx(EPS, rel=1e-4)


@pytest.fixture
def same_noise(monkeypatch):
    """Every uniform draw of an image's size is this one."""
    noise = torch.rand(2, 3, toys.SIZE, toys.SIZE).double() * 2 - 1
    draws = itertools.cycle([noise, -noise.flip(2)])
    monkeypatch.setattr(Dice, "signed", lambda self, *shape: next(draws))
    return noise, -noise.flip(2)


def toy_case():
    network, (images, labels) = toys.smooth_net().double(), toys.tensors(2)
    network[0].weight.data *= 30
    return network, images.double(), labels


@pytest.mark.parametrize("sign", [1, -1])
def test_pgn_is_the_papers_loop(same_noise, sign):
    network, images, labels = case = toy_case()

    def direction(x):
        total = 0
        for noise in same_noise:
            near = x + 3 * EPS * noise
            first = slope(loss := lambda z: sign * F.cross_entropy(network(z), labels), near)
            back = near - EPS / 2 * first / first.abs().mean((1, 2, 3), keepdim=True)
            total = total + (first + slope(loss, back)) / 2
        return total

    crafted = attacks.pgn(*case, EPS, 2, neighbours=2, targeted=sign < 0)
    assert_same_attack(crafted, on_momentum(direction, images), *case)


@pytest.mark.parametrize("sign", [1, -1])
def test_mef_is_the_papers_loop(same_noise, sign):
    network, images, labels = case = toy_case()
    guides = torch.zeros(2, *images.shape).double()

    def direction(x):
        points = x + EPS * (2 * torch.stack(same_noise) + 0.15 * guides)
        found = slope(lambda z: sum(sign * F.cross_entropy(network(p), labels) for p in z), points)
        guides.copy_(found / found.abs().mean((2, 3, 4), keepdim=True) - 0.9 * guides)
        return found.sum(0)

    expected = on_momentum(direction, images, 20, EPS / 10, 0.5)
    assert_same_attack(attacks.mef(*case, EPS, neighbours=2, targeted=sign < 0), expected, *case)


def test_ssa_takes_the_gradient_at_scipys_spectrum(same_noise, monkeypatch):
    network, images, labels = case = toy_case()
    noise, factors = torch.randn_like(images), iter(same_noise)
    monkeypatch.setattr(Dice, "normal", lambda self, *shape: noise)

    def direction(x):
        spectrum = scipy.fft.dctn((x + EPS * noise).numpy(), axes=(2, 3))
        point = scipy.fft.idctn(spectrum * (1 + next(factors).numpy() / 2), axes=(2, 3))
        return slope(lambda z: F.cross_entropy(network(z), labels), torch.from_numpy(point))

    assert_same_attack(attacks.ssa(*case, EPS, 2, copies=1), on_momentum(direction, images), *case)


def test_mumodig_is_the_authors_loop(monkeypatch):
    network, images, labels = case = toy_case()
    monkeypatch.setattr(warps, "random_move", lambda images, dice: images.flip(3))
    monkeypatch.setattr(Dice, "uniform", lambda self, *shape: torch.full((4, *shape), 0.4).double())
    crafted = attacks.mumodig(*case, EPS, 2, copies=1)
    monkeypatch.setattr(torch, "rand", lambda count, device: torch.full((count,), 0.4).double())

    def attribution(x, move):
        baseline = torchattack.mumodig.LBQ(2)(move(x))
        found = slope(lambda z: F.cross_entropy(network(baseline.lerp(move(z), 0.65)), labels), x)
        return found * (move(x) - baseline).clamp_min(1 / 255)

    expected = on_momentum(lambda x: attribution(x, torch.clone) + attribution(x, TF.hflip), images)
    monkeypatch.undo()
    assert_same_attack(crafted, expected, *case)


def test_logit_reaches_the_closed_form_of_a_linear_model():
    model, (images, labels) = toys.matcher(), toys.tensors()
    best = (images + EPS * model[1].weight[labels].view_as(images).sign()).clamp(0, 1)
    bare = {"probability": 0.0, "kernel_size": 1, "targeted": True}
    assert agreement(attacks.logit(model, images, labels, EPS, 10, **bare), best) == 1


def test_cfm_mixes_clean_features_of_the_pool_into_late_layers_at_its_rate():
    network = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 4, 4), nn.Flatten(), nn.Linear(36, 4)
    )
    (images, labels), seen = toys.tensors(8), {1: [], 2: []}
    pool = 1 - images[:1], labels[:1]
    own, partner = network[:2](images).detach(), network[:2](pool[0]).detach()
    early = network[0](images).detach()
    for index, inputs in seen.items():
        network[index].register_forward_pre_hook(lambda _, x, to=inputs: to.append(x[0].detach()))
    attacks.cfm(network, images, labels, 1e-7, 100, pool=pool, probability=0.0)
    assert torch.allclose(torch.stack(seen[1][-100:]), early, atol=1e-5)
    gap = partner - own
    shares = ((torch.stack(seen[2][-100:]) - own) * gap).sum((3, 4)) / gap.square().sum((2, 3))
    mixed = shares[shares.amax(2) > 0.01]
    assert len(mixed) / 800 == pytest.approx(0.1, abs=0.03)
    assert mixed.max() < 0.751 and mixed.mean() == pytest.approx(0.375, abs=0.04)
    assert mixed.std(1).mean() > 0.15


def test_patchout_moves_130_of_196_patches_a_step():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 4))
    images, labels = torch.full((2, 3, 28, 28), 0.5), torch.tensor([0, 1])
    moved = F.avg_pool2d((attacks.patchout(network, images, labels, EPS, 1) != images).float(), 2)
    assert moved.unique().tolist() == [0, 1] and (moved.sum((2, 3)) == 130).all()


class Loaded:
    """Dice that give the stated draws in turn, for one image."""

    def __init__(self, *draws):
        self._draws = iter(draws)

    def uniform(self, *shape):
        return torch.as_tensor(next(self._draws)).double().reshape(1, *shape)

    signed = uniform


@pytest.mark.parametrize("in_rows", [True, False])
def test_bsr_is_torchattacks_transform_given_the_same_draws(monkeypatch, in_rows):
    image, shares, ranks = pictures(1, 30, 36)[0], torch.rand(4, 3), torch.rand(4, 3)
    angles, orders = torch.rand(3) * 2 - 1, ranks.argsort(-1).tolist()
    found = blocks.shuffle_and_rotate(image, Loaded(shares, ranks, angles, 1.0 - in_rows), 3, 24)

    turns = [0, *(1 + strip for strip in orders[0])]
    lengths, shuffles = (
        iter(turns),
        iter([[0, 1] if in_rows else [1, 0], *(orders[t] for t in turns)]),
    )
    degrees = iter(angles[orders[0]] * (24 if in_rows else -24))

    def shuffle(items):
        items[:] = [items[place] for place in next(shuffles)]

    def cut(self, length):
        own = 1 + shares[next(lengths)].double()
        return (
            (own.cumsum(0) / own.sum() * length).round().diff(prepend=own[:1] * 0).long().tolist()
        )

    monkeypatch.setattr(random, "shuffle", shuffle)
    monkeypatch.setattr(torchattack.BSR, "_gen_rand_lengths", cut)
    rotation = lambda *_, **__: lambda x: TF.rotate(x, float(next(degrees)), BILINEAR)  # noqa: E731
    monkeypatch.setattr(torchattack.bsr, "RandomRotation", rotation)
    assert torch.allclose(found, torchattack.BSR(None)._bsr_shuffle(image), atol=1e-5)


def test_bsr_cuts_as_often_and_as_evenly_as_torchattack(monkeypatch):
    ramp = torch.arange(60.0).view(1, 1, 60, 1).expand(600, 1, 60, 60)
    ours = blocks.shuffle_and_rotate(ramp, Dice(torch.rand(600, 8), 0), 3, 0)
    np.random.seed(0)
    random.seed(0)
    monkeypatch.setattr(torchattack.bsr, "RandomRotation", lambda *_, **__: torch.clone)
    theirs = torchattack.BSR(None, num_scale=600)._bsr_transform(ramp[:1])

    def seams(moved):
        return ((moved[:, 0].diff(dim=1) - 1).abs() > 0.5).float().mean((0, 2)).cumsum(0)

    assert (seams(ours) - seams(theirs)).abs().max() < 0.08 < seams(theirs)[-1]


def resized_and_padded(image, growth, size, down, across):
    own = torch.tensor(image.shape[2:])
    whole = (own.double() * growth + 1e-9).long()
    enlarged = own + (size * (whole - own)).long()
    (tall, wide), larger = (whole - enlarged).tolist(), TF.resize(image, enlarged.tolist())
    top, left = int(down * tall), int(across * wide)
    padded = F.pad(larger, (left, wide - left, top, tall - top))
    return F.interpolate(padded, image.shape[2:], mode="bilinear")


@pytest.mark.parametrize(("chance", "growth"), [(0.49, 1.1), (0.51, 1)])
def test_dim_resizes_pads_and_resizes_back(chance, growth):
    image, draws = pictures(1, 64, 96)[0], [0.6, 0.9, 0.3]
    found = warps.resize_and_pad(image, Loaded(chance, draws), 0.5, 1.1)
    assert torch.allclose(found, resized_and_padded(image, growth, *draws))


@pytest.mark.parametrize("index", range(31))
def test_each_operation_of_ops_is_torchvisions(index):
    image, move, draws = pictures(1, 40, 60)[0], warps.OPS_MOVES[index], [0.51, 0.52, 0.27]
    found = warps.moved(image, Loaded(draws, draws), warps.OPS_MOVES, torch.tensor([index]))
    expected = resized_and_padded(TF.rotate(image, move.degrees), move.growth, *draws) * move.gain
    expected = expected.roll((10 * move.roll_y, 31 * move.roll_x), (2, 3))
    mirrored = [axis for axis, way in ((2, move.mirror_y), (3, move.mirror_x)) if way < 0]
    assert agreement(found, expected.flip(mirrored)) > 0.99


def test_ops_takes_the_plain_gradient_and_chains_two_to_four_operations(monkeypatch):
    monkeypatch.setattr(warps, "OPS_MOVES", (warps.Move(), *999 * [warps.Move(gain=0.5)]))
    network, seen = toys.matcher(), []
    network.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].detach()))
    attacks.ops(network, torch.full((1, 3, 12, 12), 0.8), torch.tensor([0]), 0.01, 1, samples=300)
    views = torch.cat(seen)[-301:]
    links = (0.8 / views.mean((1, 2, 3))).log2().round()
    assert links[0] == 0 and views[0].std() < 1e-6
    assert all(80 < (links == length).sum() < 120 for length in (2, 3, 4))
    radii = (views * 2 ** links.view(-1, 1, 1, 1) - 0.8).abs().amax((1, 2, 3))[1:] / 0.01
    assert (2 * radii).round().unique().tolist() == [1, 2, 3, 4, 5, 6]


def test_sia_is_a_loop_over_blocks():
    image, noise, amounts = pictures(1, 10, 12)[0], torch.rand(3, 10, 12) * 2 - 1, torch.rand(9)
    rows, columns, changes = (0, 3, 7, 10), (0, 4, 9, 12), [0, 1, 2, 3, 4, 5, 6, 0, 1]
    marks = [F.one_hot(torch.tensor(e[1:3]) - 1, e[-1] - 1).sum(0) for e in (rows, columns)]
    dice = Loaded(*marks, (torch.tensor(changes) + 0.5) / 7, amounts, noise)
    expected = image.clone()
    spans = ([slice(*pair) for pair in itertools.pairwise(edges)] for edges in (rows, columns))
    for (ys, xs), change, amount in zip(itertools.product(*spans), changes, amounts, strict=True):
        block = image[..., ys, xs]
        expected[..., ys, xs] = [
            *(block.roll(int(amount * block.shape[axis]), axis) for axis in (2, 3)),
            TF.vflip(block), TF.hflip(block), block.rot90(2, (2, 3)), block * amount,
            (block + 16 / 255 * noise[:, ys, xs]).clamp(0, 1),
        ][change]  # fmt: skip
    assert torch.allclose(blocks.change_each_block(image, dice, 3), expected, atol=1e-6)
