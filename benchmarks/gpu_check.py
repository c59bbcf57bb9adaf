"""The tests, then four jobs beside their peers, on the best device here. It downloads nothing.

    make gpu-check
    python benchmarks/gpu_check.py [JOB ...]

It writes runs/gpu-check.csv, a row at a time, and exits with 1 if a test or a job failed. The
images are synthetic, and labelled by a shipped model. Without a GPU the jobs are smaller.
"""

import os
import subprocess
import sys
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import timm
import torch
import training
from timing import ON_GPU, isolated, publish, sample, seconds

import spillover
from spillover import attacks
from spillover.engine.devices import choose_device
from spillover.engine.passes import probe_images
from spillover.models import zoo

ROOT = Path(__file__).parents[1]
LABELLER = "cifar10/resnet-large-at"
SURROGATES = [name for name in zoo.shipped() if "resnet-small" in name]
TARGETS = [name for name in zoo.shipped() if "-large-" in name]
EPS, STEPS, POINTS = 16 / 255, 10, 20
WHITE_BOX_EPS = 2 / 255
MIG_IMAGES, VERDICT_IMAGES, STUDY_IMAGES, BATCHES = (
    (64, 256, 1000, 100) if ON_GPU else (1, 8, 32, 8)
)
MOST_WORKERS = 8


def write_images(path: Path) -> None:
    images = probe_images((3, 32, 32), 2 * 128 * (BATCHES + 10), torch.device("cpu"))
    images = images.mul(255).round().byte()
    labels = spillover.load_model(LABELLER).predict(images)
    np.savez(path, images=images.permute(0, 2, 3, 1).numpy(), labels=labels.numpy())


def plain(name: str) -> torch.nn.Module:
    model = spillover.load_model(name)
    return torch.nn.Sequential(model.preprocessing, model.network).eval()


def peer_mig(model, images, labels, batch: int, steps: int = STEPS) -> torch.Tensor:
    import torchattack

    attack = torchattack.MIG(
        model, lambda x: x, images.device, eps=EPS, steps=steps, s_factor=POINTS
    )
    return torch.cat([*map(attack, images.split(batch), labels.split(batch))]).detach()


def mig(data: str, is_peer: bool) -> dict:
    """On ResNet-50 at 224 pixels. The time does not depend on the weights, so they are random."""
    torch.manual_seed(0)
    network = timm.create_model("resnet50").to(choose_device(None)).eval()
    images, labels = sample(data, MIG_IMAGES, 224)
    model = spillover.load_model(network)

    def run(steps: int) -> None:
        if is_peer:
            peer_mig(network, images, labels, 4, steps)
        else:
            attacks.mig(model, images, labels, EPS, steps=steps, path_points=POINTS)

    run(3 if ON_GPU else 2)
    return {"seconds": seconds(lambda: run(STEPS))}


def cascade(data: str, is_peer: bool) -> dict:
    (images, labels), model, found = sample(data, VERDICT_IMAGES, 32), plain(LABELLER), []

    def own() -> torch.Tensor:
        return attacks.cascade(spillover.load_model(LABELLER), images, labels, WHITE_BOX_EPS)

    def peer() -> torch.Tensor:
        from pyautoattack import AutoAttack

        suite = AutoAttack(model, norm="Linf", eps=WHITE_BOX_EPS, seed=0, device=images.device)
        return suite.run_standard_evaluation(images, labels, batch_size=len(images))[0]

    took = seconds(lambda: found.append(peer() if is_peer else own()))
    right = model(found[0]).argmax(1) == labels
    return {"seconds": took, "accuracy": 100 * right.float().mean().item()}


def free_at(data: str, is_peer: bool) -> dict:
    case = "resnet-large", data, 128, BATCHES
    rate = training.plain(*case) if is_peer else training.own(*case)[0]
    return {"seconds": BATCHES * training.REPLAYS / rate}


def study(data: str, is_peer: bool) -> dict:
    """From loading to the matrix. Ours also checks, caches, and writes a report."""

    def own() -> None:
        spillover.transfer(
            data, surrogates=SURROGATES, targets=TARGETS, attacks="mig", steps=STEPS, eps=EPS,
            limit=STUDY_IMAGES, allow_chance=True, progress=False,
        )  # fmt: skip

    def peer() -> None:
        images, labels = sample(data, STUDY_IMAGES, 32)
        batch = 250 if ON_GPU else 8
        crafted = [peer_mig(plain(name), images, labels, batch) for name in SURROGATES]
        with torch.no_grad():
            for target in map(plain, TARGETS):
                for each in (images, *crafted):
                    (target(each).argmax(1) == labels).sum().item()

    return {"seconds": seconds(peer if is_peer else own)}


# For each job: its function, the peer, and the package that the peer needs.
JOBS = {
    "mig": (mig, "torchattack", "torchattack"),
    "cascade": (cascade, "AutoAttack", "pyautoattack"),
    "free-at": (free_at, "a plain loop", "torchvision"),
    "study": (study, "torchattack in a loop", "torchattack"),
}


def tests() -> dict:
    line = [sys.executable, "-m", "pytest", "--quiet"]
    if find_spec("xdist"):
        line += ["--numprocesses", str(min(MOST_WORKERS, os.cpu_count() or 1))]
    environment, done = os.environ | {"OMP_NUM_THREADS": "1"}, []
    took = seconds(lambda: done.append(subprocess.run(line, cwd=ROOT, env=environment)))
    return {"outcome": "failed" if done[0].returncode else "passed", "seconds": took}


def timed(job: str, data: str) -> dict:
    function, peer, package = JOBS[job]
    row = {"outcome": "passed", "peer": peer} | isolated(function, data, False)
    if not find_spec(package):
        return row | {"peer": f"{package} is not installed"}
    theirs = isolated(function, data, True)
    row |= {f"peer_{key}": value for key, value in theirs.items()}
    return row | {"speedup": theirs["seconds"] / row["seconds"]}


def main(jobs: list[str]) -> None:
    if not ON_GPU:
        print("There is no CUDA device here, so this measures another.")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SPILLOVER_CACHE"] = folder
        isolated(write_images, data := Path(folder) / "images.npz")
        for job in jobs or ["tests", *JOBS]:
            try:
                row = tests() if job == "tests" else timed(job, str(data))
            except Exception:
                traceback.print_exc()
                row = {"outcome": "failed"}
            rows.append({"job": job} | row)
            publish("gpu-check", rows, ROOT / "runs" / "gpu-check.csv")
    sys.exit(any(row["outcome"] == "failed" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1:])
