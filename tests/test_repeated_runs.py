"""A finished run loads no trained folder again, and still notices every change to one."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch

import spillover
from spillover.models import zoo

SHIPPED = "cifar10/resnet-small-st"


@pytest.fixture
def images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", images=pixels, labels=np.arange(20) % 10)
    return tmp_path / "images.npz"


def measured(model, images, out, **settings):
    results = spillover.robustness(
        model, images, attacks="fgsm", eps="2/255", allow_chance=True, out=out, **settings
    )
    (info,) = results.summary.record.models.values()
    return results.predictions.prediction.tolist(), info.answers, info.size


def test_it_repeats_without_timm(images):
    first = measured(SHIPPED, images, "run")
    again = f"""
import sys, spillover
spillover.robustness({SHIPPED!r}, {str(images)!r}, attacks="fgsm", eps="2/255", allow_chance=True,
                     out="run")
assert "timm" not in sys.modules and "torchvision" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", again], check=True)
    assert measured(SHIPPED, images, "run") == first


def test_nothing_follows_a_commands_last_line(images):
    line = f"-m spillover robustness {SHIPPED} --attack fgsm --eps 2/255 --allow-chance --out run"
    done = subprocess.run(
        [sys.executable, *line.split(), "--data", images], check=True, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert done.stdout.rstrip().endswith("report.html")


def reverse_the_head(folder):
    weights = safetensors.torch.load((folder / "best.safetensors").read_bytes())
    weights["fc.weight"] = weights["fc.weight"].flip(0)
    safetensors.torch.save_file(weights, folder / "best.safetensors")
    return {}


def shift_the_mean(folder):
    record = json.loads((folder / "model.json").read_text())
    record["preprocessing"]["mean"] = [0.0, 1.0, 0.0]
    (folder / "model.json").write_text(json.dumps(record))
    return {}


@pytest.mark.parametrize("change", [reverse_the_head, shift_the_mean, lambda _: {"model_size": 16}])
def test_a_changed_model_gives_what_a_new_folder_gives(images, tmp_path, change):
    model = shutil.copytree(zoo.shipped()[SHIPPED], tmp_path / "model")
    shutil.copy(zoo.shipped()[SHIPPED].parent / "seen.npy", tmp_path)
    before, settings = measured(model, images, "run", size=32), change(model)
    after = measured(model, images, "run", size=32, **settings)
    assert before != after == measured(model, images, "new", size=32, **settings)
