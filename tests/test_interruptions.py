"""Kills, full disks, second runs and several ranks."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
import toys

import spillover
from spillover import SpilloverError, files
from spillover.store.run_folder import RunFolder

STUDY = """
data = "data"
precision = "fp32"
allow_chance = true
steps = 3
[[train]]
arch = "resnet-small"
method = "free"
epochs = 3
batch_size = 15
[[transfer]]
surrogates = ["*", "cards/a.toml"]
targets = ["*", "cards/b.toml"]
[[robustness]]
models = ["cards/a.toml"]
"""
# The product's own command, with short shards and checkpoints, and without figures.
LAUNCHER = """
import os, signal, sys, torch
from spillover import cli, files
from spillover.report import page
from spillover.study.run import preparing
from spillover.training import loop
page._plots = lambda summary: []
preparing.shard_length = lambda *_: 4
loop.CHECKPOINT_SECONDS, loop.LOOK_EVERY_BATCHES = 0, 1

if os.environ.get("RANK") == "1" and (left := int(os.environ.get("DIE_AFTER", 0))):
    train_on = loop.Trainer.train_on
    def dying(self, batch):
        if self.updates >= left:
            os.kill(os.getpid(), signal.SIGKILL)
        train_on(self, batch)
    loop.Trainer.train_on = dying

# NCCL refuses two ranks on one GPU.
join = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **options: join("gloo", **options)

def main(*arguments):
    sys.argv = ["spillover", *arguments]
    cli.main()

if __name__ == "__main__":
    main(*sys.argv[1:])
"""
# Forking after the imports makes each start cost milliseconds.
KILLER = """
import os, random, shutil, signal, sys, time
import launcher
from spillover.study import commands
from spillover.training import optimizers
import timm.optim, scipy.optimize, scipy.special

def start(out, patience=None, how=None):
    if not (child := os.fork()):
        try:
            launcher.main("run", "study.toml", "--out", out)
        except SystemExit as stopped:
            os._exit(stopped.code or 0)
        finally:
            os._exit(130 if sys.exc_info()[0] is KeyboardInterrupt else 1)
    deadline = time.monotonic() + (patience or 600)
    while not (ended := os.waitpid(child, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.002)
    if not ended[0]:
        os.kill(child, how)
        ended = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(ended[1])

# A shell starts its background jobs with interrupts ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
began = time.monotonic()
assert start("whole") == 0
whole, dice, kills = time.monotonic() - began, random.Random(0), 0
signals = [signal.SIGKILL, signal.SIGKILL, signal.SIGINT]
while True:
    status = start("broken", whole * dice.uniform(0.1, 0.25 + kills / 40), signals[kills % 3])
    assert status in (0, -9, -2, 130), status
    if status:
        kills += 1
    elif kills >= 3:
        break
    else:
        # The machine has become less busy since the whole run was timed.
        shutil.rmtree("broken")
        whole, kills = whole / 2, 0
"""
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(toys.__file__).parent), *sys.path]),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture
def study(data, cards):
    Path("study.toml").write_text(STUDY)
    Path("launcher.py").write_text(LAUNCHER)


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=ENVIRONMENT | environment,
        capture_output=True,
        text=True,
        timeout=280,
    )


def two_ranks(*arguments, **environment):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launch, *local, "launcher.py", "run", *arguments, **environment)


def assert_same_runs(first, second):
    pd.testing.assert_frame_equal(*(spillover.Results(run).predictions for run in (first, second)))
    assert Path(first, "results.csv").read_text() == Path(second, "results.csv").read_text()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kills_and_interrupts_at_random_moments_change_nothing(study):
    result = python("-c", KILLER)
    assert result.returncode == 0, result.stderr[-3000:]
    assert_same_runs("whole", "broken")
    first, second = (
        next(Path(run).glob("models/*/last.safetensors")) for run in ("whole", "broken")
    )
    assert first.read_bytes() == second.read_bytes()


def test_a_full_disk_at_any_write_loses_only_that_write(data, cards, cli, monkeypatch):
    command = ["craft", cards[0], "--data", data, "--steps", 2, "--out"]
    assert cli(*command, "whole").status == 0
    room = 0

    def fsync(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", fsync)
    for attempt in range(40):
        room = max(1, attempt - 8)
        if (result := cli(*command, "cramped")).status == 0:
            break
        assert result.status == 2 and "Finished work is kept" in result.err
    assert attempt > 5
    assert_same_runs("whole", "cramped")
    assert not list(Path("cramped").rglob("*.partial"))


def test_a_second_run_on_a_busy_folder_is_refused(data, cards):
    with RunFolder(Path("run")).owned(), pytest.raises(SpilloverError, match="Another process"):
        spillover.robustness(cards[0], data, out="run")


def test_folders_from_a_later_release_are_refused(data, cards):
    spillover.robustness(cards[0], data, out="run", steps=1)
    Path("run/run.json").write_text('{"format": 99}')
    with pytest.raises(SpilloverError, match="Upgrade"):
        spillover.Results("run")


def test_two_ranks_survive_a_kill_resume_on_one_and_score_as_one(study):
    killed = two_ranks("study.toml", "--out", "run", DIE_AFTER="16")
    assert killed.returncode != 0 and "SIGKILL" in killed.stderr
    (folder,) = Path("run/models").iterdir()
    checkpoint = torch.load(folder / "checkpoint.pt")
    assert checkpoint["updates"] == 16 and checkpoint["perturbation"].shape[0] == 15
    assert (checkpoint["perturbation"].flatten(1).abs().amax(1) > 0).all()

    resumed = python("launcher.py", "run", "study.toml", "--out", "run")
    assert "after 16 updates" in resumed.stderr, resumed.stderr
    record = json.loads((folder / "model.json").read_text())
    assert record["updates"] == record["planned_updates"] == 3 * 3 * 4

    # With the same trained model, two ranks craft and score what one did.
    Path("sharded/models").mkdir(parents=True)
    Path("sharded/run.json").write_bytes(Path("run/run.json").read_bytes())
    folder.rename(Path("sharded/models", folder.name))
    sharded = two_ranks("study.toml", "--out", "sharded")
    assert sharded.returncode == 0, sharded.stderr[-3000:]
    assert_same_runs("run", "sharded")


@pytest.mark.parametrize(("arch", "device"), [("vit-small", "cpu"), ("mobilenet-small", "cuda:0")])
def test_two_ranks_take_the_updates_of_one_global_batch(study, arch, device):
    """A ViT has no BatchNorm, whose statistics are per rank on a CPU."""
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    Path("one.toml").write_text(
        f'data = "data"\nprecision = "fp32"\ndevice = "{device}"\n[[train]]\narch = "{arch}"\n'
        'method = "free"\nrecipe = "paper-cnn"\nsize = 12\nepochs = 1\nbatch_size = 15\n'
        "learning_rate = 0.01"
    )
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    exact = {"CUDA_VISIBLE_DEVICES": gpus, "NVIDIA_TF32_OVERRIDE": "0"}
    for result in (
        two_ranks("one.toml", "--out", "two", **exact),
        python("launcher.py", "run", "one.toml", "--out", "one", **exact),
    ):
        assert result.returncode == 0, result.stderr[-3000:]
    one, two = (
        safetensors.torch.load_file(next(Path(run).glob("models/*/last*")))
        for run in ("one", "two")
    )
    assert one.keys() == two.keys()
    assert max((one[key] - two[key]).abs().max() for key in one) < 1e-4


def test_help_and_reports_need_no_torch(data, cards):
    spillover.robustness(cards[0], data, out="run", steps=1)
    Path("run/report.html").unlink()
    blocked = "import sys; sys.modules['torch'] = None; from spillover.cli import main; main()"
    assert "transfer" in python("-c", blocked, "--help").stdout
    assert python("-c", blocked, "report", "run").returncode == 0
    assert "data:image/png" in Path("run/report.html").read_text()
