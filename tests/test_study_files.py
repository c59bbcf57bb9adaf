"""Study files, presets and estimates."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import toys
from torch import nn

import spillover
from spillover import SpilloverError, Study
from spillover.study.plan.schedule import Schedule

STUDY = """
data = "data"
steps = 2
precision = "fp32"
allow_chance = true
[training]
epochs = 1
[[train]]
arch = "resnet-small"
[[transfer]]
surrogates = ["*"]
targets = ["*", "cards/a.toml"]
"""


def schedule(preset):
    config = Study.from_file(preset).config
    return Schedule(config)


def test_a_study_trains_twins_and_scores_them_on_other_images(data, cards):
    Path("study.toml").write_bytes(("\ufeff" + STUDY.replace("\n", "\r\n")).encode())
    estimate = Study.from_file("study.toml").estimate().groupby("stage").passes.sum()
    results = Study.from_file("study.toml").run("run")
    trained = [spillover.load_model(folder).info for folder in Path("run/models").iterdir()]
    assert len({info.trained["updates"] for info in trained}) == 1
    assert results.table.n.tolist() == [13] * 12 and len(trained[0].seen) == 51
    assert estimate["craft"] == 2 * 13 * results.table.passes.max()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "surrogates",
            "surogates",
            "transfer.0: unknown key 'surogates'. Did you mean 'surrogates'",
        ),
        ("epochs", "epoch", "unknown key 'epoch'. Did you mean 'epochs'"),
        ("steps = 2", "steps = 2/255", r"not valid TOML: [^.]*\. Text, paths"),
        ("steps = 2", "steps =\xa02", "no-break spaces"),
        ('"*",', '"*-xt",', "matches '\\*-xt'"),
        ('"resnet-small"', '"resnet-smal"', "Did you mean 'resnet-small'"),
    ],
)
def test_typos_are_named(old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new), encoding="utf-8")
    with pytest.raises(SpilloverError, match=message):
        Study.from_file("study.toml").run("run")


@pytest.mark.parametrize(
    ("preset", "trained", "cells"),
    [("paper-benchmark", 12, 8 * 16), ("paper", 36, 8 * 16 + 25), ("paper-full", 38, 72 * 72 + 25)],
)
def test_the_presets_have_the_papers_shape(preset, trained, cells):
    planned = schedule(preset)
    rows = [row for row in planned.rows if row.job.model and not row.job.white_box]
    assert len(planned.roster.to_train()) == trained
    assert sum(len(row.targets) for row in rows if row.job.attack.name == "mig") == cells
    assert {row.job.limit for row in rows} == {2000}
    tables = {
        (r.job.model, r.job.attack.name, r.job.limit) for r in planned.rows if r.job.white_box
    }
    assert len(tables) == (0 if preset == "paper-benchmark" else 36 * 2 + 2)


@pytest.mark.parametrize("preset", ["paper-benchmark", "paper", "paper-full"])
def test_the_paper_presets_run_scaled_down_by_overrides(cli, preset):
    pixels, labels = toys.pixels_and_labels(12, classes=2)
    np.savez("tiny.npz", images=pixels, labels=labels)
    overrides = {
        "only": '["MobileNetV2", "MobileNetV3Large"]', "model_size": 32, "training.size": 32,
        "training.public": "false", "training.epochs": 1, "training.replays": 1,
        "training.learning_rate": 0.001,
    }  # fmt: skip
    flags = [part for key, value in overrides.items() for part in ("--set", f"{key}={value}")]
    result = cli(
        "run",
        preset,
        "--data",
        "tiny.npz",
        "--size",
        32,
        "--steps",
        1,
        "--precision",
        "fp32",
        "--out",
        "run",
        *flags,
    )
    assert result.status == 0, result.err
    results = spillover.Results("run")
    assert {"MobileNetV3Large-at", "MobileNetV3Large-st"} <= set(results.matrix("mig").index)
    assert preset == "paper-benchmark" or "mig-shared 5/255" in results.white_box


def test_a_dry_run_prints_costs_and_writes_nothing(cli):
    result = cli("run", "demo", "--dry-run", "--out", "run", "--set", 'only=["vit-small"]')
    assert result.status == 0 and not Path("run").exists()
    assert all(word in result.out for word in ("vit-small-at", "passes", "MB", "total"))


def test_the_transferattack_preset_runs_its_protocol(monkeypatch):
    """Each of its eight networks is replaced by a tiny one, and what was asked for is noted."""
    asked = []

    def tiny(name, *_, **options):
        asked.append((name.partition(".")[0], options.get("weights")))
        torch.manual_seed(len(name))
        network = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 1000))
        network.num_classes = 1000
        return network

    monkeypatch.setattr(timm, "create_model", tiny)
    for name in ("resnet50", "vgg16", "mobilenet_v2", "inception_v3"):
        monkeypatch.setattr(torchvision.models, name, partial(tiny, name))
    data = (
        np.random.default_rng(0).integers(256, size=(4, 299, 299, 3), dtype=np.uint8),
        [0, 1, 2, 3],
    )
    changes = {"data": data, "allow_chance": True, "transfer.0.passes": 2}
    results = Study.from_file("transferattack", changes).run("run")
    assert {("resnet50", "IMAGENET1K_V2"), ("vgg16", "IMAGENET1K_V1")} <= set(asked)
    assert len({name for name, _ in asked}) == 8
    board = results.leaderboard()
    assert (board.success_rate == 100 - board.accuracy).all() and set(board.eps) == {16 / 255}
    assert "error rate" in results.finding


def test_the_public_preset_needs_no_training():
    planned = schedule("public")
    assert not planned.roster.to_train() and len(planned.models) == 6


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("studies/*.toml")), ids=lambda p: p.stem
)
def test_the_projects_own_studies_are_valid(path):
    assert schedule(path).clean


def test_lists_of_budgets_and_seeds_train_one_model_each():
    def models(**table):
        (table,) = spillover.Study(train={"arch": "vit-small"} | table).config.train
        return {m.name: (round(255 * m.options.eps), m.options.seed) for m in table.models()}

    assert models(eps="4/255", seed=3) == {"vit-small-st": (4, 3), "vit-small-at": (4, 3)}
    assert models(eps=["1/255", "4/255"], seed=[0, 5]) == {
        "vit-small-st-seed0": (1, 0), "vit-small-st-seed5": (1, 5),
        "vit-small-at-eps1-seed0": (1, 0), "vit-small-at-eps1-seed5": (1, 5),
        "vit-small-at-eps4-seed0": (4, 0), "vit-small-at-eps4-seed5": (4, 5),
    }  # fmt: skip
    assert list(models(eps=["1/255", "4/255"], name="e{eps}s{seed}")) == ["e0s0", "e1s0", "e4s0"]
    with pytest.raises(SpilloverError, match="makes one model"):
        spillover.train("vit-small", "data", out="m", seed=[0, 1])


def test_a_renamed_model_is_not_trained_again(data):
    table = {"arch": "resnet-small", "method": "standard", "epochs": 1, "replays": 1}
    for name in ("first", "second"):
        results = spillover.Study(data=data, train=table | {"name": name}).run("run")
    assert len(list(Path("run/models").iterdir())) == 1
    assert list(results.summary.models) == ["second"]
