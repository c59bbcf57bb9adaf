"""Transfer, robustness and craft, from the settings to the run folder."""

import gc
import json
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from PIL import Image

import spillover
from spillover import SpilloverError, attacks
from spillover.study.run import lineup

FAST = {"attacks": "mi-fgsm", "steps": 2, "eps": "12/255"}


def test_the_matrix_is_what_the_attack_and_the_models_give(data, cards):
    results = spillover.transfer(
        data, surrogates=cards[0], targets=cards[:2], out="run", precision="fp32", **FAST
    )
    images, labels = toys.tensors(64)
    crafted = (attacks.mi_fgsm(toys.matcher(0), images, labels, 12 / 255, 2) * 255).round() / 255
    right = toys.matcher(1)(crafted).argmax(1) == labels
    table = pd.read_csv("run/results.csv").set_index(["attack", "target"])
    row = table.loc["mi-fgsm", "b"]
    assert (
        0 < row.accuracy == pytest.approx(100 * right.float().mean().item()) and row.accuracy < 100
    )
    assert row.success_rate == pytest.approx(100 - row.accuracy)
    assert row.rms == pytest.approx(
        255 * (crafted - images).square().mean().sqrt().item(), rel=1e-4
    )
    assert (row.n, row.passes, row.surrogate_training, row.target_training) == (64, 2, "ST", "AT")
    assert table.loc["noise", "b"].rms == pytest.approx(12, abs=0.01)
    assert table.loc["clean", "b"].accuracy == 100 and table.loc["mi-fgsm", "a"].role == "white-box"
    assert len(results.predictions) == 64 * 6
    rows = results.table
    drop = results.difference(rows.role == "clean", rows.role == "transfer")
    assert drop.low < drop.value == pytest.approx(100 - row.accuracy)


def test_a_rerun_computes_only_what_is_new(data, cards, work):
    def run(targets, **changes):
        work.crafted.clear()
        work.scored.clear()
        return spillover.transfer(
            data, surrogates=cards[0], targets=targets, out="run", **FAST | changes
        ).table

    first = run(cards[1])
    assert run(cards[1]).equals(first) and not work.crafted and not work.scored
    run(cards[1:])
    assert not work.crafted and set(work.scored) == {"c"}
    for changes in (
        {"steps": 3},
        {"eps": "4/255"},
        {"precision": "fp32"},
        {"size": 12, "limit": 9},
    ):
        run(cards[1], **changes)
        assert "a" in work.crafted
    toys.write_card(cards[1], seed=7)
    assert not run(cards[1]).equals(first) and not work.crafted
    Image.fromarray(toys.pixels_and_labels(1, seed=5)[0][0]).save(data / "ant/000.png")
    run(cards[1])
    assert "a" in work.crafted


def test_a_live_module_is_rescored_when_it_changes_outside_its_weights(data, cards):
    class Flipping(torch.nn.Sequential):
        sign = 1

        def forward(self, x):
            return self.sign * super().forward(x)

    model, settings = Flipping(*toys.matcher(1)), FAST | {"allow_chance": True, "out": "run"}
    assert spillover.robustness(model, data, **settings).table.accuracy[0] == 100
    model.sign = -1
    assert spillover.robustness(model, data, **settings).table.accuracy[0] == 0


def test_the_resolved_study_reruns_from_anywhere(data, cards, cli, monkeypatch):
    cli(
        "transfer",
        "--data",
        "data",
        "--surrogate",
        "cards/a.toml",
        "--target",
        "cards/b.toml",
        "--steps",
        2,
        "--out",
        "run",
    )
    monkeypatch.chdir("cards")
    assert cli("run", "../run/study.toml", "--out", "again").status == 0
    assert Path("again/results.csv").read_text() == Path("../run/results.csv").read_text()


def test_models_of_different_sizes_share_a_matrix_one_at_a_time(data, cards, monkeypatch):
    Path("cards/large.py").write_text(
        "import toys, torch\ndef build():\n"
        "    return torch.nn.Sequential(torch.nn.AvgPool2d(2), toys.matcher(5))"
    )
    Path("cards/large.toml").write_text('factory = "large:build"\nsize = 24')
    alive, load = weakref.WeakSet(), lineup.load_model

    def watched(*arguments, **options):
        gc.collect()
        assert not alive
        alive.add(model := load(*arguments, **options))
        return model

    monkeypatch.setattr(lineup, "load_model", watched)
    results = spillover.transfer(
        data, surrogates="cards/large.toml", targets=cards[0], out="run", **FAST
    )
    assert results.matrix().loc["a", "large"] < 100
    assert "large (to 24)" in results.summary.record.notes[0]


def test_one_set_of_weights_is_one_model_and_names_never_collide(data, cards):
    copy, other = toys.write_card(Path("x/a.toml"), 0), toys.write_card(Path("y/a.toml"), 4)
    table = spillover.transfer(
        data, surrogates=cards[0], targets=[copy, other], out="run", **FAST
    ).table
    crafted = table[table.attack == "mi-fgsm"]
    assert crafted[["surrogate", "target", "role"]].to_numpy().tolist() == [
        ["cards/a", "x/a", "white-box"],
        ["cards/a", "y/a", "transfer"],
    ]


def test_ensembles_targets_labels_and_jpeg(data, cards):
    chosen = ["mi-fgsm", "mi-fgsm,steps=1", "mi-fgsm,targeted=true", "mi-fgsm,jpeg=30"]
    results = spillover.transfer(
        data,
        surrogates=f"{cards[0]}+{cards[1]}",
        targets=cards[1:],
        attacks=chosen,
        eps="24/255",
        out="run",
    )
    table = results.table[results.table.surrogate == "a+b"].set_index(["target", "attack"])
    assert set(table.role) == {"transfer"}
    assert table.loc["b"].same_weights.all() and not table.loc["c"].same_weights.any()
    assert table.loc["c"].passes.to_dict() == {
        "mi-fgsm": 20,
        "mi-fgsm(steps=1)": 2,
        "mi-fgsm-targeted": 20,
        "mi-fgsm+jpeg30": 20,
    }
    assert table.targeted_success["c", "mi-fgsm-targeted"] > 90
    compressed = results.table[(results.table.defence == "jpeg") & (results.table.target == "c")]
    assert compressed.attack.tolist() == ["clean", "noise", "mi-fgsm+jpeg30"]


def test_robustness_defaults_and_keeps_no_sets(data, cards):
    table = spillover.robustness(cards[0], data, out="run").table
    assert table.attack.tolist() == ["clean"] + ["cascade"] * 5
    assert (table.eps * 255).round().tolist() == [0, 1, 2, 3, 4, 5]
    steep = spillover.robustness(
        cards[0],
        data,
        eps=["8/255", "10/255", "40/255"],
        attacks=["pgd", "mig-shared,path_points=2"],
        out="run",
    ).table
    for _, rows in steep[1:].groupby("attack"):
        assert rows.accuracy.is_monotonic_decreasing and rows.accuracy.iloc[-1] == 0
    stored = [np.load(file) for file in Path("run/jobs").glob("craft-*/*.npz")]
    assert {len(arrays["pixels-0"]) for arrays in stored} == {4}


def test_a_budget_between_levels_is_refused_unless_floats_are_scored(data, cards, cli):
    command = [
        "robustness",
        cards[0],
        "--data",
        data,
        "--eps",
        "0.031",
        "--attack",
        "fgsm",
        "--out",
        "run",
    ]
    refused = cli(*command)
    assert refused.status == 2 and "7/255 or 8/255" in refused.err and "--floats" in refused.err
    assert cli(*command, "--floats").status == 0
    assert pd.read_csv("run/results.csv").rms[1] == pytest.approx(0.031 * 255, rel=1e-3)


def test_crafted_sets_come_back_as_examples(data, cards):
    direct = spillover.transfer(data, surrogates=cards[0], targets=cards[:2], out="direct", **FAST)
    spillover.craft(cards[0], data, out="set", **FAST)
    assert len(list(Path("set/images").glob("*.png"))) == len(pd.read_csv("set/labels.csv")) == 64
    paired = spillover.transfer(data, examples="set", targets=cards[:2], out="paired")
    columns = ["attack", "target"]
    pd.testing.assert_frame_equal(
        *(r.table.set_index(columns).sort_index() for r in (direct, paired))
    )
    alone = spillover.transfer(examples="set", targets=cards[:2], out="alone").table
    assert alone.accuracy.tolist() == direct.table.accuracy[-2:].tolist()
    assert alone.success_rate.isna().all() and alone.rms.isna().all()
    with pytest.raises(SpilloverError, match="past the budget of 8/255"):
        spillover.transfer(
            data, examples={"path": "set", "eps": "8/255"}, targets=cards[1], out="x"
        )


def test_a_later_craft_leaves_every_earlier_set_whole_and_readable(data, cards):
    spillover.craft(cards[0], data, out="set", **FAST)
    Path("set/images/mine.txt").write_text("kept")
    first = {path: path.read_bytes() for path in Path("set/images").iterdir()}
    spillover.craft(cards[0], data, out="set", **FAST | {"eps": ["4/255", "8/255"]})
    spillover.craft(cards[0], data, out="set", **FAST | {"eps": "4/255"})
    assert first == {path: path.read_bytes() for path in Path("set/images").iterdir()}
    table = spillover.transfer(examples="set", targets=cards[1], out="run").table
    assert (table.eps * 255).round().tolist() == [12, 4, 8]


def test_awkward_names_stay_inside_and_apart(tmp_path, cards):
    pixels, labels = toys.pixels_and_labels(4)
    names = ["a/1.png", "b/1.png", "a/1.bmp", "=cmd(..).png"]
    for name, image in zip(names, pixels, strict=True):
        Path("odd", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("odd", name))
    pd.DataFrame({"filename": names, "label": labels}).to_csv("odd/labels.csv")
    spillover.craft(cards[0], "odd", out="set", **FAST | {"eps": 0})
    sources = json.loads(Path("set/manifest.json").read_text())["sources"]
    assert len(sources) == 4 and not any(file.startswith("=") for file in sources)
    for file, source in sources.items():
        assert (np.array(Image.open(f"set/images/{file}")) == pixels[names.index(source)]).all()
    assert (
        spillover.transfer("odd", examples="set", targets=cards[1], out="run").table.rms.max() == 0
    )


def test_examples_reach_the_model_untouched(cards):
    pixels, labels = toys.pixels_and_labels(4)
    np.savez(
        "floats.npz", images=(images := (pixels + 0.3).astype(np.float32) / 256), labels=labels
    )
    model, seen = toys.matcher(), []
    model.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs[0].detach().cpu()))
    spillover.transfer(examples="floats.npz", targets=model, out="run")
    for image in torch.from_numpy(images).permute(0, 3, 1, 2):
        assert any(torch.equal(image, other) for other in seen)


def test_a_users_attack_is_counted_checked_and_rerun_when_its_source_changes(
    data, cards, cli, work
):
    Path("mine.py").write_text(
        "import torch\nfrom step import SCALE\n"
        "def attack(model, images, labels, eps, repeats=1):\n"
        "    for _ in range(repeats):\n"
        "        loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)\n"
        "        gradient, = torch.autograd.grad(loss, images)\n"
        "    return (images + SCALE * eps * gradient.sign()).clamp(0, 1)\n"
    )

    def run(scale):
        Path("step.py").write_text(f"SCALE = {scale}")
        for module in ("mine", "step"):
            sys.modules.pop(module, None)
        work.crafted.clear()
        return cli(
            "transfer",
            "--data",
            data,
            "--surrogate",
            cards[0],
            "--target",
            cards[1],
            "--attack",
            "mine:attack,repeats=3",
            "--out",
            "run",
        )

    assert run(1).status == 0 and pd.read_csv("run/results.csv").passes.max() == 3
    assert run(1).status == 0 and not work.crafted
    assert "past its budget of 16/255" in run(1.25).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data nowhere", "nowhere does not exist"),
        ("--attack mgi", "Did you mean 'mig'"),
        ("--attack mig,pathpoints=3", "Did you mean 'path_points'"),
        ("--attack mig,steps=few", "valid integer"),
        ("--steps 0", "greater than or equal to 1"),
        ("--eps 16", "did you mean 16/255?"),
        ("--device toaster", "Cannot use the device"),
        ("--precision half", "'auto', 'fp32' or 'bf16'"),
        ("--size 20", "cannot run on images"),
        ("--out data", "not a Spillover run"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(data, cards, cli, arguments, message):
    flags = {"--data": data, "--out": "run"} | dict([arguments.split()])
    result = cli("robustness", cards[0], *(word for pair in flags.items() for word in pair))
    assert result.status == 2 and message in result.err
    assert sorted(path.name for path in data.iterdir()) == list(toys.CLASSES)
