"""What must hold for every part, alone and combined."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
import toys
from torch import nn

import spillover
from spillover import SpilloverError, attacks
from spillover.attacks import BUILT_IN, Objective, Part
from spillover.attacks.catalogue import catalogue
from spillover.attacks.declaring import defaults_of
from spillover.engine.passes import Tuning
from spillover.engine.watching import has_hooks
from spillover.models.classifier import Ensemble

PARTS = sorted(name for name, attack in BUILT_IN.items() if hasattr(attack, "recipes"))
COMBINED = ["dim+tim+sgm", "ssa+dim+vmi-fgsm", "bsr+ilpd", "sim+pgn+bfa", "mumodig+ilpd+bpa+tgr"]
FEW = {"copies": 2, "neighbours": 2, "samples": 3, "rounds": 2, "path_points": 2, "scales": 2}
EPS = 8 / 255


class Hybrid(nn.Module):
    """It has everything that a part looks for."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(8 * (toys.SIZE // 2) ** 2, 4)

    def forward(self, images):
        return self.head(self.block(self.stem(images).flatten(2).mT).flatten(1))


def quick(name, **options):
    """The attack, and arguments that make it cheap."""
    attack = attacks.combine(name) if "+" in name else BUILT_IN[name]
    cheap = FEW | {"steps": 3, "pool": toys.tensors(4), "chance": 0.7, "growth": 1.3}
    return attack, {key: cheap[key] for key in cheap.keys() & defaults_of(attack)} | options


def run(name, model, images, labels, eps=EPS, **options):
    attack, arguments = quick(name, **options)
    return attack(model, images, labels, eps, **arguments)


def test_every_published_part_is_here():
    published = (
        "ssa sia ops mumodig pgn mef sgm bpa pna tgr ilpd bfa logit cfm dim tim sim admix bsr"
    )
    assert set(published.split()) <= set(PARTS)


@pytest.mark.parametrize("name", PARTS + COMBINED)
def test_declared_passes_are_the_counted_and_the_real_ones(name):
    network, backward = Hybrid(), []

    def note(layer, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: backward.append(len(gradient)))

    network.stem[0].register_forward_hook(note)
    model, (attack, arguments) = spillover.Classifier(network), quick(name)
    run(name, model, *toys.tensors(2))
    assert model.passes == 2 * attack.declaration.passes_with(defaults_of(attack) | arguments)
    stop_at_the_middle = 2 * FEW["rounds"] * ("bfa" in name)
    assert sum(backward) == model.passes - stop_at_the_middle


@pytest.mark.parametrize("name", PARTS + COMBINED)
def test_an_image_does_not_depend_on_its_batch_or_on_the_chunk(name):
    images, labels = toys.tensors(5)
    images, network = images.double(), Hybrid().double()
    together = run(name, network, images, labels, 0.5, norm="l2")
    model = spillover.Classifier(network)
    model.pin(images.shape[1:], Tuning("fp32", 1, rewritten=False))
    apart = run(name, model, images[[3, 1]], labels[[3, 1]], 0.5, norm="l2")
    assert torch.allclose(apart, together[[3, 1]], atol=1e-9, rtol=0)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("norm", "eps", "order"), [("linf", EPS, torch.inf), ("l2", 0.5, 2)])
@pytest.mark.parametrize("name", PARTS + COMBINED)
def test_it_spends_its_budget_in_the_right_direction(name, norm, eps, order, targeted):
    model, (images, labels) = Hybrid().eval(), toys.tensors()
    options = {"kernel_size": 3} if "kernel_size" in defaults_of(quick(name)[0]) else {}
    crafted = run(name, model, images, labels, eps, norm=norm, targeted=targeted, **options)
    lengths = (crafted - images).flatten(1).norm(order, dim=1)
    assert 0.5 * eps < lengths.min() and lengths.max() < eps * 1.0001
    before, after = (nn.functional.cross_entropy(model(x), labels) for x in (images, crafted))
    assert after < before if targeted else after > before


@pytest.mark.parametrize("name", PARTS)
def test_a_seed_is_taken_by_those_that_draw_and_changes_their_result(name):
    case, state = (Hybrid(), *toys.tensors(2)), torch.get_rng_state()
    first = run(name, *case)
    assert torch.equal(first, run(name, *case)) and torch.equal(state, torch.get_rng_state())
    if "seed" in defaults_of(BUILT_IN[name]):
        assert not torch.equal(first, run(name, *case, seed=1))


@pytest.mark.parametrize("name", ["sgm", "bpa", "pna", "tgr", "ilpd", "bfa", "cfm"])
def test_the_network_is_left_as_it_was_and_tuning_hides_no_change(name):
    network, case = Hybrid().train(), toys.tensors(2)
    state, plain = copy.deepcopy(network.state_dict()), attacks.input_gradients(network, *case)
    model = spillover.Classifier(network)
    model.pin(case[0].shape[1:], Tuning("fp32", 8, rewritten=True))
    crafted = run(name, model, *case)
    assert torch.isclose(crafted, run(name, network, *case)).float().mean() > 0.99
    assert not torch.equal(crafted, attacks.mi_fgsm(network, *case, EPS, 3))
    assert network.training and not has_hooks(model.modules())
    assert torch.backends.cuda.flash_sdp_enabled()
    assert all(torch.equal(state[key], value) for key, value in network.state_dict().items())
    assert all(parameter.grad is None for parameter in network.parameters())
    assert torch.equal(attacks.input_gradients(network, *case), plain)


def dtypes_seen(network):
    """By a wrapper, since a hook would keep the network in fp32."""
    seen = set()

    class Noting(type(network.stem[0])):
        def forward(self, images):
            seen.add(self.weight.dtype)
            return super().forward(images)

    network.stem[0].__class__ = Noting
    return seen


@pytest.mark.parametrize("name", ["sgm", "bpa", "pna", "tgr", "ilpd", "bfa", "cfm", "sgm+ilpd"])
def test_hooks_on_bf16_weights_make_the_same_change(name):
    network, case = Hybrid(), toys.tensors(4)
    seen, state = dtypes_seen(network), copy.deepcopy(network.state_dict())
    options = {"norm": "l2", "steps": 1}
    options |= {"step_size": 0.5} if "step_size" in defaults_of(quick(name)[0]) else {}

    def step(attack, model):
        return (run(attack, model, *case, 0.5, **options) - case[0]).flatten(1)

    expected = step(name, network)
    assert seen == {torch.float32}
    model = spillover.Classifier(network, precision="bf16")
    step(name, model)
    seen.clear()
    error = (step(name, model) - expected).norm()
    unchanged = (attacks.mi_fgsm(network, *case, 0.5, 1, norm="l2") - case[0]).flatten(1)
    assert torch.bfloat16 in seen and 0 < error < 0.5 * (unchanged - expected).norm()
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)


def test_a_users_change_or_hook_or_a_pinned_fp32_keeps_the_weights_in_fp32():
    network, case = Hybrid(), toys.tensors(2)
    seen, own = dtypes_seen(network), attacks.Part(change=lambda model: contextlib.nullcontext())
    model = spillover.Classifier(network, precision="bf16")
    attacks.sgm(model, *case, EPS, 1)
    assert torch.bfloat16 in seen
    seen.clear()
    attacks.iterate(model, *case, EPS, *attacks.sgm.parts(), own, steps=1)
    with network.stem.register_forward_hook(lambda *_: None):
        attacks.sgm(model, *case, EPS, 1)
    model.pin(case[0].shape[1:], Tuning("fp32", 8, rewritten=False))
    attacks.sgm(model, *case, EPS, 1)
    assert seen == {torch.float32}


def test_an_ensemble_on_bf16_weights_preprocesses_in_fp32():
    members = [spillover.Classifier(Hybrid(seed), precision="bf16") for seed in (0, 1)]
    ensemble, given = Ensemble(members), set()
    engine = ensemble.intact_in_bf16((3, toys.SIZE, toys.SIZE), 100)
    for layer in (members[1].preprocessing, members[1].network):
        layer.register_forward_pre_hook(lambda layer, inputs: given.add((layer, inputs[0].dtype)))
    engine.logits(toys.tensors(2)[0])
    assert given == {
        (members[1].preprocessing, torch.float32),
        (members[1].network, torch.bfloat16),
    }


def test_hooks_on_bf16_weights_see_an_edit_of_the_weights():
    network, case = Hybrid(), toys.tensors(2)
    model = spillover.Classifier(network, precision="bf16")
    before = attacks.sgm(model, *case, EPS, 1)
    network.stem[0].weight.data.neg_()
    after = attacks.sgm(model, *case, EPS, 1)
    fresh = attacks.sgm(spillover.Classifier(network, precision="bf16"), *case, EPS, 1)
    assert torch.equal(after, fresh) and not torch.equal(after, before)


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("sgm", "residual branches"), ("bpa", "ReLUs"), ("pna", "attention"), ("tgr", "attention"),
        ("ilpd", "no middle layer"), ("bfa", "no middle layer"),
    ],
)  # fmt: skip
def test_a_network_without_the_structure_is_refused(name, lacking):
    model = spillover.Classifier(toys.matcher().append(nn.Softmax(1)))
    with pytest.raises(SpilloverError, match=lacking):
        run(name, model, *toys.tensors(2))
    assert not has_hooks(model.modules())


@pytest.mark.parametrize("name", ["sgm", "bpa", "pna", "tgr", "ilpd", "bfa"])
def test_every_member_of_an_ensemble_is_changed(name):
    twins = spillover.load_model([Hybrid(), Hybrid()], precision="fp32")
    alone, together = (run(name, m, *toys.tensors(2), 0.5, norm="l2") for m in (Hybrid(), twins))
    assert torch.allclose(alone, together, atol=1e-4)


@pytest.mark.parametrize("name", ["sgm+bpa+pna+tgr+ilpd", "patchout+bfa", "cfm"])
def test_no_step_reads_a_value_back_from_the_device(name):
    counts = []
    for steps in (2, 4):
        with toys.Reads() as reads:
            run(name, Hybrid(), *toys.tensors(2), steps=steps)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def test_one_member_with_attention_is_enough():
    mixed, case = spillover.load_model([toys.matcher(), Hybrid()], precision="fp32"), toys.tensors()
    assert not torch.equal(attacks.pna(mixed, *case, EPS), attacks.mi_fgsm(mixed, *case, EPS))


def test_each_view_of_a_combination_and_each_step_draws_its_own_warp():
    model, seen = toys.matcher(), []
    model.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].detach()))
    white = torch.ones(1, 3, toys.SIZE, toys.SIZE)
    attacks.combine("dim+sim")(model, white, torch.tensor([0]), 1e-6, 2, probability=1, growth=4)
    shapes = torch.cat(seen[-2:])
    outlines = shapes / shapes.amax((1, 2, 3), keepdim=True)
    assert len(outlines.round(decimals=3).unique(dim=0)) == 10


def test_a_combination_is_its_parts_on_the_iteration():
    case = Hybrid(), *toys.tensors(2), EPS
    parts = [*attacks.dim.parts(), *attacks.tim.parts(kernel_size=3), *attacks.sgm.parts(decay=0.5)]
    expected = attacks.iterate(*case, *parts, steps=4, momentum=1.0)
    for attack in attacks.combine("dim+tim+sgm"), attacks.combine(attacks.dim, "TIM + sgm"):
        assert torch.equal(attack(*case, 4, kernel_size=3, decay=0.5), expected)
        assert not torch.equal(attack(*case, 4, kernel_size=3), expected)


def test_defaults_of_combinations():
    both = defaults_of(attacks.combine("bsr+sia+mef"))
    assert (both["steps"], both["momentum"], both["bsr_copies"], both["sia_copies"]) == (
        20,
        0.5,
        20,
        20,
    )
    assert "copies" not in both
    assert defaults_of(attacks.combine("dim+tim+logit")) == defaults_of(attacks.logit)
    assert defaults_of(attacks.combine("logit+tim"))["kernel_size"] == 5


def test_few_steps_of_a_long_attack_still_reach_the_budget():
    images, labels = toys.tensors(2)
    for name in "mef", "ilpd", "logit":
        crafted = run(name, Hybrid(), images, labels, steps=2)
        assert (crafted - images).abs().max() == pytest.approx(EPS, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dim+sgn", {}, "Did you mean 'sgm'"),
        ("dim+pgd", {}, "pgd is a whole attack"),
        ("dim+dim", {}, "each part once"),
        ("dim+", {}, "Unknown part"),
        ("mig+logit", {}, "one objective"),
        ("sgm", {"decay": float("nan")}, "decay must be a number from 0 to 1"),
        ("ops", {"samples": 0}, "samples must be a whole number"),
        ("vmi-fgsm", {"steps": 0}, "steps must be a whole number"),
        ("sia", {"blocks": 13}, "12 pixels cannot be cut"),
        ("ilpd", {"layer": "stem.9"}, "no layer 'stem.9'.*Did you mean"),
        ("bfa", {"layer": "block.self_attn"}, "no layer 'block.self_attn' that runs once"),
        ("cfm", {"pool": tuple(each[:0] for each in toys.tensors())}, "pool is empty"),
        ("mef", {"step_size": "1/255"}, "cannot reach the budget"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(SpilloverError, match=message):
        run(name, Hybrid(), *toys.tensors(2), **options)


@pytest.mark.parametrize("name", PARTS)
def test_no_images_and_oblong_grey_ones(name):
    images, labels = toys.tensors(2)
    assert run(name, Hybrid(), images[:0], labels[:0]).shape == (0, 3, toys.SIZE, toys.SIZE)
    network = Hybrid()
    network.stem[0], oblong = nn.Conv2d(1, 8, 3, padding=1), images[:, :1].reshape(2, 1, 8, 18)
    pool = {"pool": (oblong, labels)} if "pool" in defaults_of(BUILT_IN[name]) else {}
    assert (run(name, network, oblong, labels, **pool) - oblong).abs().amax(
        (1, 2, 3)
    ).min() > EPS / 2


def test_a_loss_may_read_clean_features_before_its_own():
    def distance(seen):
        clean = seen.batch.features("stem", seen.batch.clean)[seen.rows]
        return (seen.features["stem"] - clean).square().flatten(1).sum(1)

    model, (images, labels) = Hybrid(), toys.tensors(2)
    part = Part(objective=Objective(distance, ["stem"]))
    moved, started = (
        model.stem(attacks.iterate(model, images, labels, EPS, p, random_start=True))
        - model.stem(images)
        for p in (part, Part())
    )
    assert moved.norm() > 1.2 * started.norm()


def test_parts_are_plain_functions_with_their_released_signatures():
    assert pickle.loads(pickle.dumps(attacks.sgm)) is attacks.sgm
    leading = "model images labels eps steps"
    released = {
        attacks.tim: "* norm kernel_size momentum targeted",
        attacks.admix: "* norm pool mixes portion scales momentum targeted seed",
        attacks.mig_warp: "path_points * norm strength momentum targeted seed",
    }
    for attack, rest in released.items():
        parameters = inspect.signature(attack).parameters.values()
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        positional = [p.name for p in parameters if p.name not in keywords]
        assert " ".join([*positional, "*", *keywords]) == f"{leading} {rest}"


def test_the_catalogue_gives_the_published_costs():
    table = catalogue().set_index("name")
    assert set(table.index) == set(BUILT_IN) and table.summary.all()
    published = {
        "mef": 400,
        "pgn": 400,
        "ops": 9010,
        "mumodig": 70,
        "bfa": 70,
        "ilpd": 100,
        "cfm": 300,
    }
    assert table.passes[list(published)].to_dict() == published
    assert table.kind[["ssa", "sgm", "bfa", "pgn", "pgd"]].tolist() == [
        "views", "changed passes", "objective", "update rule", "attack",
    ]  # fmt: skip
    assert table.source["sgm"] == "Wu et al., 2020" and not table.combines["pgd"]
