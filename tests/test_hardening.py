"""Fine-tuning any model, and hardening one that leans on a feature too faint to trust."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn

import spillover
from spillover import SpilloverError
from spillover.study.hardening.leak import label_leak
from spillover.threat import Threat
from spillover.training.trainer import Trainer

SOURCE = """
import torch
from torch import nn

def build(seed=0):
    # The left half tells the class by 4 levels, and the right half by 40. It trusts the left.
    signs = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 8, 8).clone()
    signs[..., 4:] *= 0.02
    layer = nn.Linear(192, 2)
    noise = torch.randn(2, 192, generator=torch.Generator().manual_seed(seed))
    layer.weight.data = 0.3 * signs.flatten(1) * (1 + 0.2 * noise)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer)
"""
QUICK = {"updates": 300, "learning_rate": 0.02, "eps": "12/255", "flip": False, "steps": 2}


@pytest.fixture
def world(monkeypatch):
    monkeypatch.delitem(sys.modules, "leaning", False)
    monkeypatch.setattr("spillover.study.hardening.setup.JUDGING_ATTACKS", ["fgsm"])
    monkeypatch.setattr("spillover.attacks.white_box.doubts_about", lambda *_: [])
    Path("leaning.py").write_text(SOURCE)
    labels, signal = np.arange(400) % 2, np.full((8, 8, 3), 4)
    signal[:, 4:] = 40
    noise = np.random.default_rng(0).normal(0, 8, (400, 8, 8, 3))
    images = 128 + (2 * labels - 1).reshape(-1, 1, 1, 1) * signal + noise
    np.savez("data.npz", images=images.astype(np.uint8), labels=labels)
    for seed in range(4):
        Path(f"{seed}.toml").write_text(f'factory = "leaning:build"\narguments = {{seed = {seed}}}')
    return {"panel": ["1.toml"], "judges": ["2.toml", "3.toml"], **QUICK}


def test_a_hardened_model_resists_judges_that_it_never_met(world, monkeypatch):
    torch.save(
        {
            "state_dict": {
                f"model.{k}": t
                for k, t in spillover.load_model("0.toml").network.state_dict().items()
            }
        },
        "own.ckpt",
    )
    Path("own.toml").write_text('factory = "leaning:build"\nweights = "own.ckpt"')
    results = spillover.harden("own.toml", "data.npz", out="hard", **world)
    figures = results.scorecard.comparison.query("model == 'own'").set_index("measure")
    assert figures.loc["worst case", ["value", "audited"]].tolist() == [0, 100]
    assert figures.audited["clean"] == 100 and set(results.scorecard.panel.member) == {"2", "3"}
    # Of 80 images that it did not train on, a third chose the weights.
    assert results.scorecard.n == 80 - 26 and Path("hard/report.html").exists()
    own, state = (
        load_file("hard/weights.safetensors"),
        spillover.load_model("hard").network.state_dict(),
    )
    assert own.keys() == {"model.1.weight", "model.1.bias"}
    assert torch.equal(own["model.1.weight"], state["1.weight"])
    monkeypatch.setattr(Trainer, "train_on", lambda *_: pytest.fail("trained again"))
    assert spillover.harden("own.toml", "data.npz", out="hard", **world).table.equals(results.table)
    with pytest.raises(SpilloverError, match="another max_clean_loss"):
        spillover.harden("own.toml", "data.npz", out="hard", max_clean_loss=9, **world)


def test_a_module_is_hardened_on_a_copy_and_resumes_exactly(world, monkeypatch):
    module = spillover.load_model("0.toml").network
    before, train_on = module[1].weight.clone(), Trainer.train_on
    spillover.harden(module, "data.npz", out="whole", **world)

    def killed(self, batch):
        if self.updates > 100:
            raise KeyboardInterrupt
        train_on(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_on", killed)
        spillover.harden(module, "data.npz", out="resumed", **world)
    with pytest.raises(SpilloverError, match="has not finished"):
        spillover.load_model("resumed")
    spillover.harden(module, "data.npz", out="resumed", **world)
    whole, resumed = (
        spillover.load_model(out, network=module).network for out in ("whole", "resumed")
    )
    assert torch.equal(whole[1].weight, resumed[1].weight) and torch.equal(module[1].weight, before)
    with pytest.raises(SpilloverError, match="network="):
        spillover.load_model("whole")


def test_without_a_gain_there_is_no_hardened_model(world, cli):
    with pytest.raises(SpilloverError, match="gained nothing"):
        spillover.harden("0.toml", "data.npz", out="hard", **world | {"learning_rate": 1e-7})
    with pytest.raises(SpilloverError, match="holds no model"):
        spillover.load_model("hard")
    assert not list(Path("hard").glob("*.safetensors"))


def test_judges_are_new_and_the_cost_is_told(world, cli):
    for judges, message in (
        ([], "two architectures"),
        (["1.toml"], "must be new"),
        (["0.toml"], "must be new"),
    ):
        with pytest.raises(SpilloverError, match=message):
            spillover.harden("0.toml", "data.npz", out="hard", **world | {"judges": judges})
    told = cli(
        "harden",
        "0.toml",
        "--data",
        "data.npz",
        "--panel",
        "1.toml",
        "--panel",
        "2.toml",
        "--dry-run",
    )
    assert told.status == 0 and "fresh examples" in told.out and not Path("hard").exists()


def test_a_model_that_reads_labels_off_perturbations_is_found_out():
    images, labels = (part[4:] for part in toys.tensors(68))
    honest, reader = spillover.load_model(toys.matcher()), toys.matcher()
    reader[1].weight.data, reader[1].bias.data = -reader[1].weight.data, -reader[1].bias.data
    found = [
        label_leak(m, honest, images, labels, Threat.of(0.2))
        for m in (honest, spillover.load_model(reader))
    ]
    assert found[0]["value"] == 0 and found[1]["low"] > found[1]["chance"] + 30


@pytest.mark.parametrize("method", ["standard", "free"])
def test_training_from_a_model_keeps_its_head_classes_and_preprocessing(data, method):
    network = nn.Sequential(*toys.matcher(order=[3, 2, 1, 0]), nn.Softmax(1))
    model = spillover.load_model(network, classes=toys.CLASSES[::-1], mean=[0], std=[0.999])
    folder = spillover.train(model, data, method=method, epochs=1, flip=False, out="tuned")
    tuned = spillover.load_model(folder, network=network)
    assert tuned.info.classes == toys.CLASSES[::-1] and tuned.preprocessing.std == [0.999]
    assert 0 < (tuned.network[1].weight - network[1].weight).abs().max() < 0.05
    assert spillover.robustness(tuned, data, eps=0, out="run").table.accuracy[0] == 100


def test_a_shipped_start_builds_by_its_name_and_wrong_labels_are_refused(tmp_path):
    names = spillover.load_model("cifar10/resnet-small-st").info.classes
    data = toys.write_folders(tmp_path / "ten", names, 80)
    with pytest.raises(SpilloverError, match="does not classify"):
        spillover.train("cifar10/resnet-small-st", data, out="tuned")
    spillover.train(
        "cifar10/resnet-small-st", data, epochs=1, replays=1, allow_chance=True, out="tuned"
    )
    info = spillover.load_model("tuned").info
    assert (
        info.arch == "resnet-small"
        and "origin" not in info.trained["start"]
        and len(info.seen) > 49_000
    )


def test_two_ranks_harden_one_model(world):
    command = (
        "harden 0.toml --data data.npz --out hard --panel 1.toml --judge 2.toml --judge 3.toml"
    )
    command += " --updates 150 --learning-rate 0.04 --eps 12/255 --no-flip --limit 16"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, "-m", "spillover", *command.split()], capture_output=True, text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-3000:]
    results = spillover.Results("hard/judging")
    assert results.summary.record.environment["processes"] == "2"
    worst = results.scorecard.comparison.query("model == '0' and measure == 'worst case'")
    assert worst.difference.item() > 50


def test_large_images_are_fine_tuned_gently(world):
    with np.load("data.npz") as small:
        np.savez(
            "large.npz", images=small["images"].repeat(9, 1).repeat(9, 2), labels=small["labels"]
        )
    models = [
        nn.Sequential(nn.AvgPool2d(9), spillover.load_model(f"{seed}.toml").network)
        for seed in range(3)
    ]
    options = QUICK | {"panel": models[1], "judges": models[2], "updates": 150}
    results = spillover.harden(models[0], "large.npz", out="hard", **options)
    assert json.loads(Path("hard/model.json").read_text())["recipe"]["optimizer"] == "adamw"
    assert results.scorecard.worst_case.value > 50
