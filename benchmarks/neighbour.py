"""Training and attacks beside one other busy process, as a multiple of their time alone.

python benchmarks/neighbour.py CIFAR10 NIPS2017
"""

import subprocess
import sys
import tempfile

from timing import isolated, publish, sample, seconds

import spillover
from spillover import attacks


def training(cifar: str, nips: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        options = {"method": "free", "epochs": 1, "limit": 10_000, "progress": False}
        return seconds(lambda: spillover.train("resnet-small", cifar, out=out, **options))


def small_attack(cifar: str, nips: str) -> float:
    model, batch = spillover.load_model("cifar10/resnet-small-st"), sample(cifar, 2000, 32)
    return seconds(lambda: attacks.mig_fast(model, *batch, "8/255"))


def large_attack(cifar: str, nips: str) -> float:
    model, batch = spillover.load_model("resnet18.a1_in1k"), sample(nips, 24, 224)
    return seconds(lambda: attacks.mig_fast(model, *batch, "8/255"))


def main(*data: str) -> None:
    rows = []
    for job in (training, small_attack, large_attack):
        alone = isolated(job, *data)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside = isolated(job, *data)
            finally:
                neighbour.kill()
        rows.append(
            {"job": job.__name__, "alone": alone, "beside": beside, "ratio": beside / alone}
        )
    publish("neighbour", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
