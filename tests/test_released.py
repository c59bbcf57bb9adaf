"""Folders of format 1, as commit 52ab707 wrote them, open whole and resume."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import spillover
from spillover.training.trainer import Trainer

ARCHIVE = Path(__file__).parent / "released/52ab707.tar.xz"
TRAINING = {"method": "free", "replays": 2, "precision": "fp32"}
ATTACK = {"attacks": "mi-fgsm", "steps": 2, "eps": "12/255"}


@pytest.fixture(autouse=True)
def released(isolated):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    yield
    sys.modules.pop("linear", None)


@pytest.fixture
def trainers(monkeypatch):
    made, start = [], Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", lambda *a, **k: made.append(start(*a, **k)))
    return made


def files(folder, pattern):
    return {path: path.read_bytes() for path in Path(folder).rglob(pattern)}


def accuracies(folder):
    table = pd.read_csv(f"{folder}/results.csv", keep_default_na=False)
    # A compressed attack has since gained controls of its own.
    table = table[(table.get("defence", "") == "") | (table.surrogate != "")]
    return table.set_index(["surrogate", "target", "attack", "eps"]).accuracy.to_dict()


@pytest.mark.parametrize("folder", ["study", "audit", "export", "trained"])
def test_a_report_is_rebuilt_with_the_same_figures(folder, cli):
    before = folder == "trained" or accuracies(folder)
    assert cli("report", folder).status == 0 and Path(folder, "report.html").exists()
    assert before == (folder == "trained" or accuracies(folder))


def test_a_study_keeps_its_trained_model_its_sets_and_its_pictures(work, trainers):
    before, weights = accuracies("study"), files("study", "*.safetensors")
    assert spillover.Results("study").summary.record.pictures
    spillover.Study.from_file("study.toml").run("study")
    assert not work.crafted and not trainers and weights == files("study", "*.safetensors") != {}
    assert before.items() <= accuracies("study").items()
    shutil.rmtree("study/jobs")
    assert "attributions" in spillover.Results("study").summary.record.pictures


def test_an_audit_keeps_its_transfer_sets():
    old, sets = spillover.Results("audit").scorecard, files("audit/jobs", "craft-*/*")
    panel = ["a.toml", "b.toml"]
    new = spillover.audit("c.toml", "data.npz", panel=panel, limit=8, out="audit", **ATTACK)
    added = files("audit/jobs", "craft-*/*").keys() - sets.keys()
    assert all(b"digest" not in path.read_bytes() for path in added)
    assert new.scorecard.resistance.accuracy.tolist() == old.resistance.accuracy.tolist()


def test_an_export_is_scored_repeated_and_added_to(work):
    images = files("export", "*.png")
    spillover.craft("a.toml", "data.npz", limit=4, out="export", **ATTACK)
    assert not work.crafted and images == files("export", "*.png")
    spillover.craft("b.toml", "data.npz", limit=4, out="export", **ATTACK)
    assert images.items() < files("export", "*.png").items()
    table = spillover.transfer("data.npz", examples="export", targets="a.toml", out="run").table
    assert table.set_index("surrogate").role[["a", "b"]].tolist() == ["white-box", "transfer"]


def test_a_trained_model_loads_and_is_not_trained_again(trainers):
    spillover.train("mobilenet-small", "data.npz", epochs=1, out="trained", **TRAINING)
    assert not trainers and spillover.load_model("trained").info.training == "AT"


def test_an_interrupted_training_goes_on_from_its_checkpoint():
    first = pd.read_csv("interrupted/metrics.csv")
    spillover.train("mobilenet-small", "data.npz", epochs=2, out="interrupted", **TRAINING)
    history = json.loads(Path("interrupted/model.json").read_text())["history"]
    assert len(first) == 1 and len(history) == 2
    pd.testing.assert_frame_equal(pd.read_csv("interrupted/metrics.csv")[first.columns][:1], first)
