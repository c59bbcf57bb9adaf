"""cascade and its stages, against a linear model's closed form, masks of it, and pyautoattack."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack
from torch import nn
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import spillover
from spillover import SpilloverError, attacks
from spillover.attacks import white_box
from spillover.attacks.search import margin_of
from spillover.attacks.white_box import cascade_survey, cascade_table
from spillover.threat import Threat

ORDERS = {"linf": math.inf, "l2": 2}


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = toys.matcher(), function

    def forward(self, images):
        return self.function(self.inner, images)


def linear_problem(classes, count=48):
    """Classes of unequal weight, so that the nearest boundary is often not the likeliest rival."""
    torch.manual_seed(classes)
    layer = nn.Linear(3 * 8 * 8, classes)
    layer.weight.data *= torch.linspace(0.6, 1.4, classes)[:, None]
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model, images = nn.Sequential(nn.Flatten(), layer), 0.3 + 0.4 * torch.rand(count, 3, 8, 8)
    return model, images, model(images).argmax(1)


@torch.no_grad()
def distances(model, images, labels, norm):
    logits, weights = model(images), model[1].weight
    slopes = (weights - weights[labels][:, None]).norm(1 if norm == "linf" else 2, 2)
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(math.inf).amin(1)


def standing(model, crafted, labels):
    return model(crafted).argmax(1) == labels


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_it_breaks_exactly_what_a_linear_model_allows(classes, norm):
    model, images, labels = linear_problem(classes)
    nearest = distances(model, images, labels, norm)
    threats = [Threat(norm, float(nearest.quantile(share))) for share in (0.25, 0.5, 0.75)]
    for threat, outcome in zip(
        threats, cascade_table(model, images, labels, threats, False), strict=True
    ):
        assert torch.equal(standing(model, outcome.examples, labels), nearest > threat.eps)
        assert (outcome.examples - images).flatten(1).norm(
            ORDERS[norm], 1
        ).max() <= threat.eps + 1e-6


def test_it_finds_a_rival_that_the_clean_logits_hide():
    layer = nn.Linear(192, 5)
    halves = torch.eye(2).repeat_interleave(96, 1) / 96
    # Within 0.1, three likely rivals close half of their gap, and an unlikely one all of its own.
    layer.weight.data = torch.stack(
        [0 * halves[0], *[5 * halves[0]] * 3, 330 * halves[1] - 3 * halves[0]]
    )
    layer.weight.data[1:4] -= 1e-3 * halves[1]
    layer.bias.data = torch.tensor([0.0, -1, -1, -1, -30]) - layer.weight.data.sum(1) / 2
    model, images = nn.Sequential(nn.Flatten(), layer), torch.full((1, 3, 8, 8), 0.5)
    trusted = {"doubts": [], "surrogates": []}
    (outcome,) = cascade_table(model, images, [0], [Threat.of(0.1)], False, survey=trusted)
    assert model(outcome.examples).argmax() == 4


def test_an_image_that_is_wrong_only_by_chance_is_still_attacked():
    images, labels = (part[4:] for part in toys.tensors(20))
    model = Around(lambda net, x: net(x) + 10 * torch.randn(len(x), 4))
    assert margin_of(model.inner(attacks.cascade(model, images, labels, 0.3)), labels).min() > 0


def test_a_sound_gradient_costs_few_passes_and_budgets_share_them():
    network, images, labels = linear_problem(10, 200)
    middle = float(distances(network, images, labels, "linf").quantile(0.3))
    threats = [Threat("linf", middle * share / 5) for share in range(1, 6)]
    together, apart = (spillover.load_model(network, precision="fp32") for _ in range(2))
    trusted = {"doubts": [], "surrogates": []}
    outcomes = cascade_table(together, images, labels, threats, False, survey=trusted)
    for threat in threats:
        cascade_table(apart, images, labels, [threat], False, survey=trusted)
    assert sum(outcome.passes for outcome in outcomes) == together.passes < 0.8 * apart.passes
    assert apart.passes < 25 * len(threats) * len(images)
    assert sum(broke for o in outcomes for _, broke in o.stages.values()) == 60


def through_png(images):
    def one(image):
        to_pil_image(image.detach().mul(255).round().byte()).save(buffer := io.BytesIO(), "PNG")
        return pil_to_tensor(Image.open(buffer)) / 255

    return torch.stack([one(image) for image in images])


def staircase(images):
    levels = images * 255
    return (levels.floor() + torch.sigmoid(500 * (levels - levels.floor() - 0.5))) / 255


MASKS = {
    "rounding": lambda net, x: net((x * 255).round() / 255),
    "bytes": lambda net, x: net((x * 255).round().byte().float() / 255),
    "a file": lambda net, x: net(through_png(x)),
    "a staircase": lambda net, x: net(staircase(x)),
    "a side path": lambda net, x: net(x.detach()) + 0.5 * x[:, 0, 0, :4],
    "a reversed gradient": lambda net, x: net(2 * x.detach() - x),
    "rounded logits": lambda net, x: (net(x.flip(3).flip(3)) * 1000).round() / 1000,
    "a soft vote": lambda net, x: ((net(x) * 300).softmax(1) + (net(x) * 200).softmax(1)) / 2,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_hides_nothing(mask):
    images, labels = toys.tensors(16)
    model, eps = Around(MASKS[mask]), 9 / 255
    bare = standing(model.inner, attacks.cascade(model.inner, images, labels, eps), labels)
    masked = standing(model, attacks.cascade(model, images, labels, eps), labels)
    assert 2 < bare.sum() < 14 and (masked <= bare).all()


def test_the_survey_names_its_doubts_and_has_none_of_a_sound_model():
    def doubts(model):
        return cascade_survey(model, *toys.tensors(16), [Threat.of("6/255")], True)["doubts"]

    assert doubts(toys.matcher()) == []
    assert doubts(Around(MASKS["rounding"])) == ["no gradient"]
    assert {"queries", "straight-through", "unbounded"} <= set(doubts(Around(MASKS["a side path"])))
    assert "unfaithful" in doubts(Around(MASKS["a reversed gradient"]))


def test_a_gradient_that_overshoots_and_still_gains_raises_no_doubt():
    images, labels = toys.tensors(8)

    def saturating(net, x):
        nearest = images[torch.cdist(x.flatten(1), images.flatten(1)).argmin(1)]
        return net(nearest + 0.02 * ((x - nearest) / 0.0005).tanh())

    model, threats = Around(saturating), [Threat.of("2/255")]
    far, near = (images[:4], labels[:4]), (images[4:], labels[4:])
    assert "unfaithful" in cascade_survey(model, *far, threats, False)["doubts"]
    assert "unfaithful" not in cascade_survey(model, *near, threats, False)["doubts"]
    (found,) = cascade_table(model, *near, threats, False, survey={"doubts": [], "surrogates": []})
    assert found.stages["restarts"] == (4, 0)


def partly_blind(weight):
    """The label loses to brightness, of which the gradient shows nothing."""

    def function(net, x):
        brightness = x.detach().mean((1, 2, 3))[:, None] - 0.5
        return net(x) - weight * brightness * F.one_hot(net(x).argmax(1), 4)

    return Around(function)


@pytest.mark.parametrize("switched_off", ["AFRESH_BAR", "FROM_BEST_BAR"])
def test_queries_raise_a_doubt_only_if_a_second_try_bears_it_out(monkeypatch, switched_off):
    monkeypatch.setattr("spillover.attacks.survey.QUERIES_BAR", (0, 0))
    monkeypatch.setattr(f"spillover.attacks.survey.{switched_off}", (100, 1))

    def doubts(model):
        return cascade_survey(model, *toys.tensors(8), [Threat.of("1/255")], True)["doubts"]

    assert doubts(toys.matcher()) == [] and "queries" in doubts(partly_blind(400))


@pytest.mark.parametrize(("weight", "is_long"), [(0, False), (400, True)])
def test_an_unfaithful_image_gets_long_searches_only_if_short_ones_help(
    monkeypatch, weight, is_long
):
    for name, value in {"narrowing.FAITHFUL": 0, "narrowing.HOPEFUL_IMAGE": -1}.items():
        monkeypatch.setattr(f"spillover.attacks.{name}", value)
    monkeypatch.setattr(white_box, "QUERIES", 600)
    monkeypatch.setattr(white_box, "HOPEFUL", 0)
    model, trusted = partly_blind(weight), {"doubts": [], "surrogates": []}
    (found,) = cascade_table(model, *toys.tensors(4), [Threat.of("1/255")], False, survey=trusted)
    assert found.stages["square"] == (4, 0) and (found.queries > 4 * 600) == is_long


def test_an_image_whose_own_gradient_fails_gets_the_later_stages():
    images, labels = toys.tensors(16)

    def flat_near_one_image(net, x):
        is_near = (x - images[-1]).abs().amax((1, 2, 3), keepdim=True) < 0.16
        return net(x.detach().where(is_near, x))

    model, trusted = Around(flat_near_one_image), {"doubts": [], "surrogates": []}
    (outcome,) = cascade_table(model, images, labels, [Threat.of(0.15)], False, survey=trusted)
    assert not standing(model, outcome.examples, labels).any()
    assert outcome.stages["straight-through"] == (1, 1)


def test_neither_a_flat_start_nor_a_flat_shard_passes_for_robust():
    images, labels = (part[4:] for part in toys.tensors(12))

    def stiff_nearby(net, x):
        nearest = images[torch.cdist(x.flatten(1), images.flatten(1)).argmin(1)]
        return net(nearest + F.softshrink(x - nearest, 0.02) + 0.01 * (x - nearest))

    trusted, threats = {"doubts": [], "surrogates": []}, [Threat.of(0.01), Threat.of(0.08)]
    for model in (Around(stiff_nearby), Around(MASKS["rounding"])):
        outcomes = cascade_table(model, images, labels, threats, False, survey=trusted)
        assert [int(standing(model, o.examples, labels).sum()) for o in outcomes] == [8, 0]


def test_a_model_that_runs_forward_only_gets_a_figure_from_queries(data, monkeypatch):
    monkeypatch.setattr(white_box, "QUERIES", 5000)
    quantised = torch.ao.quantization.quantize_dynamic(toys.matcher(), {nn.Linear})
    results = spillover.robustness(quantised, data, eps="64/255", limit=8, out="run")
    row = results.table.iloc[-1]
    assert row.accuracy == 0 and row.passes == 0 < row.queries
    assert "rests on other gradients and on queries" in results.finding
    with pytest.raises(SpilloverError, match="no usable gradient"):
        spillover.robustness(quantised, data, attacks="pgd", limit=8, out="run")


def test_a_model_without_a_gradient_is_attacked_by_transfer():
    shipped = spillover.load_model("cifar10/resnet-small-st", precision="fp32")
    images = F.interpolate(toys.tensors(6)[0][..., :3, :3], 32, mode="bilinear")

    class Opaque(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                return shipped(x)

    labels = shipped.predict(images)
    (outcome,) = cascade_table(Opaque(), images, labels, [Threat.of("8/255")], False)
    assert (
        outcome.stages["transfer"][1] > 0 and not standing(shipped, outcome.examples, labels).any()
    )


@pytest.mark.parametrize("eps", [2, 40])
def test_a_lucky_draw_is_neither_a_break_nor_a_save(data, eps):
    def sometimes_absurd(net, x):
        return net(x) * (1 - 2 * (torch.rand(len(x), 1) < 0.1))

    def accuracy(out):
        model = Around(sometimes_absurd)
        return spillover.robustness(model, data, eps=eps / 255, limit=12, out=out).table.accuracy

    assert accuracy("one").tolist() == accuracy("two").tolist() == [100, 100 if eps == 2 else 0]


def test_the_report_says_what_each_stage_broke(data, cards):
    results = spillover.robustness(
        cards[0], data, eps="9/255", attacks=["cascade", "fgsm"], out="run"
    )
    table = results.table.set_index("attack").accuracy
    (stages,) = (cell.stages for cell in results.summary.white_box if cell.attack == "cascade")
    assert sum(broke for _, broke in stages.values()) == round(0.64 * (100 - table["cascade"])) > 0
    assert table["worst"] == table["cascade"] <= table["fgsm"]
    assert "4 steps" in (results.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.004), ("l2", 0.06)])
def test_apgd_and_square_gain_as_much_as_pyautoattacks(norm, eps):
    model, images = toys.smooth_net(), F.interpolate(toys.tensors(24)[0], 20)
    model[4].bias.data[0] += 3
    model.insert(0, nn.AdaptiveAvgPool2d(toys.SIZE))
    labels = model(images).argmax(1)

    def gain(crafted):
        assert (crafted - images).flatten(1).norm(ORDERS[norm], 1).max() <= eps * 1.001
        return (margin_of(model(crafted), labels) - margin_of(model(images), labels)).mean()

    settings = {"norm": norm.capitalize(), "eps": eps, "seed": 0, "device": "cpu"}
    peer = APGDAttack(model, n_iter=20, **settings)
    theirs = gain(peer.perturb(images, labels, best_loss=True))
    assert gain(attacks.apgd(model, images, labels, eps, 20, norm=norm)) > 0.99 * theirs > 0
    peer = SquareAttack(model, n_queries=400, resc_schedule=False, **settings)
    peer.init_hyperparam(images)
    theirs = gain(peer.attack_single_run(images, labels)[1])
    assert gain(attacks.square(model, images, labels, eps, 400, norm=norm)) > 0.9 * theirs > 0


def test_library_attacks_refuse_what_would_flatter():
    images, labels = toys.tensors(2)
    for attack in (attacks.apgd, attacks.fgsm, attacks.mig_fast):
        with pytest.raises(SpilloverError, match="no usable gradient"):
            attack(Around(MASKS["rounding"]), images, labels, 0.1)
    with pytest.raises(SpilloverError, match="cannot reach the budget"):
        attacks.pgd(toys.matcher(), images, labels, 0.1, 5, step_size=0.01)
