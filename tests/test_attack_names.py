"""Attacks as a study names them: combinations, other libraries' classes, and a user's own."""

from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
import torch
import torchattack
import torchattacks
import torchvision
import toys
from timm.models.vision_transformer import VisionTransformer

import spillover
from spillover import SpilloverError, attacks
from spillover.engine.watching import has_hooks
from spillover.study.plan.attack_plans import AttackPlanner
from spillover.study.plan.config import Attack

EPS = 8 / 255
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")


def plan(named, steps=None):
    return AttackPlanner(steps, 0).plan(Attack.model_validate(named))


def craft(named, model, images, labels, eps=EPS, **options):
    planned = plan(named)
    return planned.function(model, images, labels, eps, **planned.arguments, **options)


def study(data, cards, *named, **options):
    options = {"eps": "8/255", "limit": 8, "out": "run"} | options
    spillover.transfer(
        data=data, surrogates=cards[:1], targets=cards[1:2], attacks=list(named), **options
    )
    table = pd.read_csv("run/results.csv")
    return table.drop_duplicates("attack").set_index("attack")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("admix", "370c5ad09f7b1cfeaecc"),
        ("mi-fgsm", "c04a4ee25bab8fafc26a"), ("mig", "a3a0d8e5c0ebbe4a97a9"),
        ("mig-fast", "1463ca818b1106814583"), ("mig-warp", "94c150f607ba193762c7"),
        ("ni-fgsm", "fea48322c0550d491303"), ("sim", "ed0ccaeda8a0b657c7ef"),
        ("tim", "f2e915b9522778ab3d51"), ("vmi-fgsm", "9f920e1ca9c596e91ee7"),
    ],
)  # fmt: skip
def test_run_folders_keep_their_sets(name, key):
    assert plan(name).key == key


def test_sets_of_the_earlier_bsr_and_dim_are_discarded_in_combinations_too():
    assert plan("dim").key != "4872a2d9713952f3d77b"
    assert plan("bsr").key != "68d481d44808c05c050e"
    assert plan("tim+bsr").declared.version > plan("tim+sia").declared.version


def test_a_combination_has_one_key_however_it_is_named():
    named = plan("dim+sgm,steps=20,decay=0.5")
    function = attacks.combine(attacks.dim, attacks.sgm)
    assert (named.label, named.passes, named.is_users) == ("dim+sgm", 20, False)
    assert plan("DIM + sgm,decay=0.5", steps=20).key == named.key
    assert plan({"function": function, "steps": 20, "decay": 0.5}).key == named.key
    assert plan(named.describe()).key == named.key
    assert len({named.key, plan("dim+sgm,steps=20").key, plan("dim+sgm,decay=0.5").key}) == 3


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("dim+sgm,gamma=1", "no parameter 'gamma'.*decay"),
        ("bsr+sia,copies=2", "Did you mean '..._copies'"),
        ("dim+sgm,decay=much", "decay: Input should be a valid number"),
        ("dim+sgm,decay=2", "decay must be a number from 0 to 1"),
        ("ilpd+bfa", "one objective"),
        ("dim+sgm,norm=l2", "use `norm`"),
        ("dim+torchattack:L2T", "L2T is a whole attack"),
        ("torchattacks:APGD,norm=L2", "use `norm`"),
        ("torchattacks:PGD,eps=0.1", "no parameter 'eps'"),
        ("torchattacks:PGD,stepz=3", "Did you mean 'steps'"),
        ("torchattacks:CW", "keeps to no budget"),
        ("torchattack:BIA", "takes no model"),
        ("torchattack:L3T", "Cannot import"),
    ],
)
def test_mistakes_are_named_before_any_work(named, message):
    with pytest.raises(SpilloverError, match=message):
        plan(named)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    ("named", "norm", "eps", "ours"),
    [
        ("torchattack:MIFGSM,steps=4", "linf", 0.05, attacks.mi_fgsm),
        ("torchattacks:PGD,steps=4,alpha=1/80,random_start=false", "linf", 0.05, attacks.pgd_paper),
        ("torchattacks:PGDL2,steps=4,alpha=0.1,random_start=false", "l2", 0.4, attacks.pgd_paper),
    ],
)
def test_a_library_gets_the_budget_the_norm_and_the_mode(named, norm, eps, ours, targeted):
    model, case = spillover.Classifier(toys.smooth_net().train()), (*toys.tensors(4), eps)
    crafted = craft(f"{named},targeted={str(targeted).lower()}", model, *case, norm=norm)
    assert model.passes == 4 * 4 and model.network.training
    expected = ours(model, *case, 4, norm=norm, targeted=targeted)
    assert torch.isclose(crafted, expected, atol=1e-4).float().mean() > 0.999


def test_a_class_with_a_norm_of_its_own_is_given_the_studys():
    images, labels = toys.tensors(4)
    change = craft("torchattacks:APGD", toys.matcher(), images, labels, 2.0, norm="l2") - images
    assert 1.5 < change.flatten(1).norm(dim=1).max() < 2.001


@pytest.mark.parametrize(
    ("named", "options", "message"),
    [
        ("torchattacks:PGD", {"norm": "l2", "eps": 0.5}, "works in linf"),
        ("torchattack:PGDL2", {}, "works in l2"),
        ("torchattacks:PGD", {"eps": 32 / 255}, "10 steps of 2/255 cannot reach"),
        ("torchattacks:APGD,targeted=true", {}, "no targeted mode"),
        ("torchattack:FDA,targeted=true", {}, "no targeted mode"),
        ("torchattack:SSP,targeted=true", {}, "no targeted mode"),
    ],
)
def test_what_a_library_would_ignore_is_refused(named, options, message):
    with pytest.raises(SpilloverError, match=message):
        craft(named, toys.matcher(), *toys.tensors(2), **options)


@pytest.mark.parametrize(
    ("named", "ours", "build"),
    [
        ("torchattack:BPA", attacks.bpa, lambda: torchvision.models.resnet18(num_classes=4)),
        (
            "torchattack:PNAPatchOut,pna_patchout=false,hook_cfg=vit_base_patch16_224",
            attacks.pna,
            lambda: VisionTransformer(32, 8, num_classes=4, embed_dim=16, num_heads=2),
        ),
    ],
)
def test_torchattacks_changes_reach_the_layers_of_a_copy(named, ours, build):
    torch.manual_seed(0)
    model = spillover.load_model(build().double(), mean=[0.5], std=[0.2], precision="fp32")
    case, layout = (torch.rand(1, 3, 32, 32).double(), torch.tensor([1]), EPS), repr(model)
    crafted = craft(f"{named},steps=2", model, *case)
    assert torch.allclose(crafted, ours(model, *case, 2))
    assert not torch.allclose(crafted, attacks.mi_fgsm(model, *case, 2))
    assert repr(model) == layout and not has_hooks(model.modules())


def test_a_backward_pass_that_stops_at_a_layer_is_counted_as_ours_is():
    model, (images, labels) = (
        spillover.Classifier(toys.smooth_net().requires_grad_(False)),
        toys.tensors(2),
    )
    craft('torchattack:BFA,feature_layer_cfg="2"', model, images, labels)
    assert (model.passes, model.queries) == (2 * plan("bfa").passes, 2)


def test_l2t_runs_without_cuda(monkeypatch):
    spectral = [op for op in torchattack.l2t.AUG_OPS if isinstance(op, torchattack.l2t.SSM)]
    monkeypatch.setattr(torchattack.l2t, "AUG_OPS", spectral[:1])
    monkeypatch.setattr(spectral[0], "num_spectrum", 2)
    model = spillover.Classifier(
        torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(12), toys.matcher())
    )
    images = torch.full((1, 3, 224, 224), 0.5)
    crafted = craft("torchattack:L2T,steps=1,num_scale=1", model, images, torch.tensor([0]))
    assert (crafted - images).abs().mean() == pytest.approx(EPS, rel=0.01) and model.passes == 4


def test_a_librarys_release_is_in_the_key(monkeypatch):
    before = plan("torchattacks:PGD").key
    assert plan("torchattacks:PGD").key == before != plan("torchattacks:PGD,steps=3").key
    monkeypatch.setattr(metadata, "version", lambda name: "99")
    assert plan("torchattacks:PGD").key != before


def test_a_study_runs_every_kind_of_name_and_counts_its_passes(data, cards, work):
    Path("own_parts.py").write_text(
        "from spillover import attacks\n"
        "@attacks.combinable(seeded=False)\n"
        "def twice(*, gain: float = 2.0):\n"
        "    rule = lambda batch, slope, at: slope(at) + slope(gain * at)\n"
        "    return attacks.Part(rule=rule, passes=2)\n"
    )
    named = [
        "dim+sim,scales=2", "cfm,targeted=true", "tim+own_parts:twice,gain=0.5",
        "torchattack:SINIFGSM,m=3", "torchattacks:PGD",
    ]  # fmt: skip
    table = study(data, cards, *named, steps=4)
    assert table.passes.drop(["clean", "noise"]).to_dict() == {
        "dim+sim": 8, "cfm-targeted": 4, "tim+own_parts:twice": 8, "torchattack:SINIFGSM": 12,
        "torchattacks:PGD": 4,
    }  # fmt: skip
    work.crafted.clear()
    spillover.Study.from_file("run/study.toml").run("run")
    assert not work.crafted


def test_a_librarys_class_may_be_given_from_python(data, cards):
    table = study(data, cards, torchattacks.FGSM, torchattack.MIFGSM)
    assert table.passes[["FGSM", "MIFGSM"]].tolist() == [1, 10]


@pytest.mark.parametrize(
    ("module", "body", "shown"),
    [
        (
            "fails_late",
            "    return model(images.flatten())\n",
            r"fails_late\.py, line 2, in attack\n.*flatten",
        ),
        (
            "fails_early",
            "    pass\nmissing\n",
            r"'missing' is not defined\n.*fails_early\.py, line 3",
        ),
    ],
)
def test_an_error_in_a_users_attack_shows_its_file_and_line(data, cards, module, body, shown):
    Path(f"{module}.py").write_text(f"def attack(model, images, labels, eps):\n{body}")
    with pytest.raises(SpilloverError, match=shown):
        study(data, cards, f"{module}:attack")


def test_an_error_in_a_library_shows_its_file_and_line(data, cards):
    with pytest.raises(SpilloverError, match=r"ssa\.py, line \d+, in transform"):
        study(data, cards, "torchattack:SSA")


def test_one_flag_gives_every_attack_the_same_passes(data, cards, cli):
    names = ["mi-fgsm", "bsr", "mig", "vmi-fgsm", "sim+dim", "pgn,steps=2", "fgsm"]
    command = ["transfer", "--data", data, "--surrogate", cards[0], "--target", cards[1]]
    command += ["--limit", 2, "--passes", 40, "--out", "run"]
    assert cli(*command, *(word for name in names for word in ("--attack", name))).status == 0
    results = spillover.Results("run")
    assert results.table.passes[2:].tolist() == [40, 40, 40, 37, 40, 40, 1]
    assert results.summary.record.attacks["bsr"].items() >= {"steps": 10, "copies": 4}.items()
    again = spillover.Study.from_file("run/study.toml").run("run")
    assert again.table.equals(results.table)
    assert "takes 400 passes" in cli(*command, "--attack", "mig,steps=20,path_points=20").err


def test_each_attack_seed_crafts_the_same_images_anew(data, cards):
    results = spillover.transfer(
        data, surrogates=cards[0], targets=cards[1], attacks=["dim", "fgsm"], attack_seeds=[1, 2],
        limit=4, out="run",
    )  # fmt: skip
    crafted = results.table[results.table.role == "transfer"]
    assert [results.summary.record.attacks[a].get("seed") for a in crafted.attack] == [1, 2, None]
    assert crafted.rms.nunique() == 3 and set(crafted.n) == {4}
