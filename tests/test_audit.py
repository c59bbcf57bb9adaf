"""The audit's figures against the predictions themselves, and gates that need evidence."""

import json
import os
import re
import shlex
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
import yaml
from scipy.stats import binomtest
from test_cascade import MASKS, Around

import spillover
from spillover import SpilloverError
from spillover.analysis.gates import Gate
from spillover.analysis.intervals import around, paired

FAST = {"attacks": ["fgsm", "mi-fgsm"], "steps": 2, "eps": "13/255"}
FLAGS = ["--attack", "fgsm", "--attack", "mi-fgsm", "--steps", 2, "--eps", "13/255"]


def rights(results):
    rows = results.predictions
    return rows.assign(right=rows.prediction == rows.label)


def sharp():
    """The templates themselves, which no other linear model beats for robustness."""
    model = toys.matcher()
    weights = torch.tensor(toys.templates()).float().permute(0, 3, 1, 2).flatten(1) / 4
    model[1].weight.data, model[1].bias.data = weights, -weights.sum(1) / 2
    return model


def test_each_gate_takes_the_unfavourable_end_of_its_interval(data, cards, cli):
    command = ["audit", cards[2], "--data", data, "--panel", cards[0], "--panel", cards[1], *FLAGS]
    command += ["--white-box-eps", "8/255", "--json", "--out", "run"]
    card, rows = json.loads(cli(*command).out), rights(spillover.Results("run"))
    on_it = rows[(rows.target == "c") & (rows.surrogate != "c")].groupby("image").right.all()
    by_it = rows[(rows.surrogate == "c") & (rows.target != "c")].groupby(["target", "image"]).right
    interval = binomtest(int(on_it.sum()), 64).proportion_ci(method="wilson")
    expected = [100 * value for value in (on_it.mean(), *interval)]
    assert list(card["worst_case"].values()) == pytest.approx(expected)
    assert 0 < expected[0] < card["resistance"][0]["accuracy"]
    assert card["propensity"] == pytest.approx(100 * (1 - by_it.all().mean()))
    (line,) = (line for line in card["white_box"] if round(255 * line["eps"]) == 8)
    assert 10 < line["accuracy"] < 90
    for flag, end, inward in (
        ("--min-resistance", card["worst_case"]["accuracy_low"], 0.1),
        ("--max-propensity", card["propensity_interval"]["high"], -0.1),
        ("--min-clean", card["clean"]["accuracy_low"], 0.1),
        ("--min-white-box", line["accuracy_low"], 0.1),
    ):
        assert cli(*command, flag, end - inward).status == 0
        failed = cli(*command, flag, end + inward)
        assert (
            failed.status == 1 and "images would settle it" in json.loads(failed.out)["failures"][0]
        )


@pytest.mark.parametrize(("value", "threshold"), [(25, 20), (99.5, 98), (60, 59)])
def test_the_images_that_would_settle_a_gate_do(value, threshold):
    def gate(images):
        return Gate("min_clean", "clean", threshold, True, around(value, images), images)

    needed = gate(50).images_needed
    assert gate(needed + 1).passed and not gate(needed - 2).passed


def test_a_member_counts_by_what_it_does_and_not_by_its_label(data):
    def partly_blind(net, x):
        return net(x) - 1e3 * (torch.arange(4) >= 2)

    members = {
        "robust": sharp(),
        "standard": toys.matcher(1),
        "near chance": toys.smooth_net(),
        "too weak": Around(partly_blind),
        "masked": Around(MASKS["a side path"]),
    }
    called_at = {name: spillover.load_model(m, training="AT") for name, m in members.items()}

    def scorecard(*names):
        panel = {name: called_at[name] for name in names}
        return spillover.audit(
            toys.matcher(2), data, panel=panel, attacks="fgsm", eps="48/255", min_resistance=0,
            max_propensity=100, allow_chance=True, out="run",
        ).scorecard  # fmt: skip

    card = scorecard(*members)
    assert card.panel.member.tolist() == card.panel.counts_as.tolist() and card.passed
    assert card.panel.clean.tolist()[::3] == [100, 50]
    assert [gate.passed for gate in scorecard("standard", "masked").gates] == [False, True]
    unsound = scorecard("near chance", "too weak", "masked")
    assert unsound.worst_case is None and not any(gate.passed for gate in unsound.gates)


def test_a_masked_model_has_true_white_box_lines_and_no_propensity(data, cards):
    def scorecard(model):
        return spillover.audit(
            model, data, panel=cards[1], limit=16, max_propensity=100, out="run", **FAST
        ).scorecard

    masked, bare = scorecard(Around(MASKS["a reversed gradient"])), scorecard(toys.matcher())
    assert masked.white_box.accuracy.tolist() == bare.white_box.accuracy.tolist()
    assert masked.propensity is None and not masked.passed and "masking" in masked.warnings[0]
    assert bare.passed and not bare.warnings


def test_the_worst_case_takes_in_the_models_own_bare_weights(data):
    bare = toys.matcher()
    defended = spillover.load_model(bare, defence="bit-depth,bits=7", name="defended")
    panel = {"bare": bare, "other": toys.matcher(1)}
    card = spillover.audit(defended, data, panel=panel, out="run", **FAST).scorecard
    assert card.most_dangerous == "bare" and card.worst_case.value < 10


def test_each_surrogate_is_set_beside_the_model_on_the_same_targets(data):
    panel = {str(seed): toys.matcher(seed) for seed in (1, 2, 3)}
    results = spillover.audit({"own": toys.matcher()}, data, panel=panel, out="run", **FAST)
    rows = rights(results)
    rows = rows[rows.surrogate != ""].astype({"surrogate": str, "target": str, "image": str})
    broken = ~rows.groupby(["surrogate", "target", "image"]).right.all()
    rates = 100 * broken.groupby(["surrogate", "target"]).mean().unstack()
    table = results.scorecard.propensities.set_index("surrogate")
    for name in panel:
        own, its = rates.loc[["own", name], sorted(panel.keys() - {name})].mean(axis=1)
        found = table.loc[name, ["audited", "success_rate", "difference"]].tolist()
        assert found == pytest.approx([own, its, its - own])


def test_a_release_is_gated_on_being_no_worse_than_the_last(data, cards):
    def scorecard(**models):
        return spillover.audit(
            models, data, panel=cards[1:], max_regression=20, out="run", **FAST
        ).scorecard

    def failed(card):
        return {gate.measure for gate in card.gates if not gate.passed}

    better, worse = scorecard(new=sharp(), old=cards[0]), scorecard(new=cards[0], old=sharp())
    assert not any(measure.startswith(("white-box", "clean")) for measure in failed(better))
    assert any(measure.startswith("white-box") for measure in failed(worse))
    assert better.comparison.difference.tolist() == pytest.approx(-worse.comparison.difference)
    assert scorecard(new=cards[0], old=toys.matcher(0)).gates[0].passed


def test_the_guides_ci_job_reports_each_gate_and_fails_with_one(data, cli):
    guide = (Path(__file__).parents[1] / "docs/audit.md").read_text(encoding="utf-8")
    (job,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])["jobs"].values()
    audit, publish = (step for step in job["steps"] if "runs/audit" in step.get("run", ""))
    program, *arguments = shlex.split(audit["run"])
    data.rename("images")
    toys.write_card(Path("model.toml"))
    assert program == "spillover" and publish["if"] == "always()"
    assert cli(*arguments).status == 0
    arguments[arguments.index("--min-clean") + 1] = 99
    failed = cli(*arguments)
    environment = os.environ | {"GITHUB_STEP_SUMMARY": "step.md"}
    subprocess.run(publish["run"], shell=True, check=True, env=environment)
    assert failed.status == 1
    for text in (failed.out, Path("step.md").read_text(encoding="utf-8")):
        assert "min-clean fails" in text and "min-white-box passes" in text


def test_a_few_images_that_agree_prove_nothing():
    assert paired(np.ones(5), np.ones(5)).low < -30 and paired(np.ones(999), np.ones(999)).low > -1


def test_without_a_panel_it_gives_the_white_box_lines_in_either_norm(data, cards, cli):
    card = spillover.audit(
        cards[0], data, norm="l2", eps=1.6, min_resistance=0, out="run"
    ).scorecard
    assert card.white_box.eps.tolist() == [0.1, 0.2, 0.4, 0.8, 1.6] and not card.passed
    assert card.white_box.accuracy.is_monotonic_decreasing and "no sound panel" in card.warnings[0]
    assert "cascade" in cli("audit", cards[0], "--data", data, "--dry-run").out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 0}, "budget of 0"),
        ({"min_white_box": 5}, "its budget"),
        ({"max_regression": 1}, "second"),
    ],
)
def test_a_gate_that_would_mean_nothing_is_refused(data, cards, settings, message):
    with pytest.raises(SpilloverError, match=message):
        spillover.audit(cards[0], data, panel=cards[1], out="run", **settings)


def test_damage_never_exits_as_a_failed_gate_does(data, cards, cli, monkeypatch):
    command = ["audit", cards[0], "--panel", cards[1], *FLAGS, "--limit", 8, "--out", "run"]
    assert cli(*command, "--data", data).status == 0
    kinds = {path.parent.name.partition("-")[0]: path for path in Path("run/jobs").glob("*/*.npz")}
    choices = {path.name.partition("-")[0]: path for path in Path("run/choices").glob("*.json")}
    for path in (
        kinds["craft"],
        kinds["score"],
        choices["size"],
        choices["tuning"],
        Path("run/.written.json"),
    ):
        whole = path.read_bytes()
        for damaged in (whole[: len(whole) // 2], bytes(len(whole))):
            path.write_bytes(damaged)
            stopped = cli(*command, "--data", data)
            assert stopped.status == 0 or (stopped.status == 2 and path.name in stopped.err), path
        path.write_bytes(whole)
    with zipfile.ZipFile("bad.npz", "w") as archive:
        archive.writestr("images.npy", b"\x93NUMPY\x01\x00zz")
        archive.writestr("labels.npy", b"")
    stopped = cli(*command, "--data", "bad.npz")
    assert stopped.status == 2 and "bad.npz" in stopped.err and "Traceback" not in stopped.err
    monkeypatch.setattr(spillover.Study, "run", lambda *_: 1 / 0)
    assert cli(*command, "--data", data).status == 2


def test_a_trained_panel_uses_the_models_classes_and_other_images(data, monkeypatch):
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **o: create(name, **o))
    monkeypatch.setattr("spillover.training.plan.training_sizes", lambda *_: (12, 16))
    model = spillover.load_model(toys.matcher(order=[3, 2, 1, 0]), classes=toys.CLASSES[::-1])
    results = spillover.audit(
        model, data, train_panel=["test_resnet"], attacks="fgsm", steps=1, precision="fp32",
        out="run",
    )  # fmt: skip
    assert results.scorecard.n == 13 and len(results.scorecard.resistance) == 2
    assert results.summary.models["test_resnet-at"].trained["classes"] == list(toys.CLASSES[::-1])


def test_members_meet_each_other_on_few_images_and_are_ranked_on_those(data, cards, monkeypatch):
    monkeypatch.setattr("spillover.study.plan.schedule.RANKING_IMAGES", 24)
    results = spillover.audit(cards[2], data, panel=cards[:2], **FAST, out="run")
    table, rows = results.table, rights(results)
    among = table.surrogate.isin(["a", "b"]) & table.target.isin(["a", "b"])
    transfers = table.attack.isin(FAST["attacks"])
    assert set(table.n[transfers & among]) == {24} and set(table.n[transfers & ~among]) == {64}
    ranked = results.scorecard.propensities.set_index("surrogate").loc["a"]
    first = rows.image[(rows.surrogate == "a") & (rows.target == "b") & (rows.attack == "fgsm")]
    on_b = rows[(rows.target == "b") & rows.image.isin(first)]
    broken = 100 * (
        1 - on_b.groupby(["surrogate", "image"]).right.all().groupby("surrogate").mean()
    )
    assert [ranked.success_rate, ranked.audited] == pytest.approx([broken["a"], broken["c"]])
    assert 0 < broken["c"] < 100


@pytest.mark.parametrize("size", [toys.SIZE, None])
def test_a_smaller_member_does_not_shrink_the_audited_models_images(data, size):
    model = spillover.load_model(toys.matcher(), size=size)
    member = spillover.load_model(
        torch.nn.Sequential(torch.nn.Upsample(toys.SIZE), toys.matcher(1)), size=8
    )
    results = spillover.audit(model, data, panel=[member], **FAST, allow_chance=True)
    assert f"size = {toys.SIZE}" in results.summary.record.settings


@pytest.mark.skipif(not (toys.SHARED / "data/cifar10").exists(), reason="needs CIFAR-10")
def test_a_near_copy_in_the_panel_is_used_to_the_full():
    bare, data = "cifar10/resnet-small-st", toys.SHARED / "data/cifar10"
    blur = torch.nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False, padding_mode="replicate")
    blur.weight.data.fill_(1 / 18)[:, :, 1, 1] += 1 / 2
    near = torch.nn.Sequential(blur, spillover.load_model(bare))
    options = {"eps": "4/255", "limit": 60}
    plain = spillover.transfer(data, surrogates=bare, targets=near, attacks="pgd-paper", **options)
    left = plain.table.set_index("attack").accuracy["pgd-paper"]
    assert spillover.audit(near, data, panel=bare, **options).scorecard.worst_case.value <= left + 2
