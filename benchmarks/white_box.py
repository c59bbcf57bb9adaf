"""A five-budget table for an AT model, beside the peers run once per budget.

    python benchmarks/white_box.py CIFAR10

Spillover's time is the whole of `robustness`, with its checks, its files and its report.
"""

import sys
import tempfile

import torch
from timing import ON_GPU, isolated, publish, sample, seconds

import spillover

MODEL, IMAGES = "cifar10/resnet-large-at", 10_000 if ON_GPU else 2000
BUDGETS = [level / 255 for level in range(1, 6)]
# A peer spends the same on every image, so a part of them gives its time.
PEER_IMAGES, PEER_BATCH = (2048, 2048) if ON_GPU else (256, 128)


def own(data: str, precision: str) -> tuple[float, list[float]]:
    run = spillover.robustness
    with tempfile.TemporaryDirectory() as out:
        took = seconds(
            lambda: run(MODEL, data, attacks="pgd", limit=IMAGES, precision=precision, out=out)
        )
        return took, spillover.Results(out).table.accuracy.round(2).tolist()


def peer(data: str, library: str) -> float:
    import foolbox
    import torchattacks

    loaded = spillover.load_model(MODEL)
    model = torch.nn.Sequential(loaded.preprocessing, loaded.network).eval()
    images, labels = sample(data, PEER_IMAGES, 32)

    def table(steps: int) -> None:
        for eps in BUDGETS[: 5 if steps > 1 else 1]:
            for x, y in zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True):
                if library == "foolbox":
                    attack = foolbox.attacks.LinfPGD(rel_stepsize=1 / 8, steps=steps)
                    attack(foolbox.PyTorchModel(model, (0, 1), x.device), x, y, epsilons=eps)
                else:
                    model(torchattacks.PGD(model, eps, eps / 8, steps)(x, y)).argmax(1)

    table(1)
    return seconds(lambda: table(20)) * IMAGES / PEER_IMAGES


if __name__ == "__main__":
    times = {name: (isolated(peer, sys.argv[1], name), []) for name in ("torchattacks", "foolbox")}
    fastest = min(took for took, _ in times.values())
    times |= {f"spillover {p}": isolated(own, sys.argv[1], p) for p in ("auto", "fp32")}
    rows = [
        {
            "contender": name,
            "seconds": took,
            "speedup": fastest / took,
            "clean, then 1-5/255": found,
        }
        for name, (took, found) in times.items()
    ]
    publish("white-box", rows)
