"""`cascade` beside pyautoattack's standard suite, on the same images.

    python benchmarks/verdict.py CIFAR10 NIPS2017 TRADES_MNIST [PATTERN ...]

AutoAttack takes hours, so its per-image results and its time are kept in results/autoattack.csv,
and a case that is there for this processor is not run again. Delete its row to run both anew. Each
contender gets one thread and is timed by the processor time of its own process.
"""

import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from timing import RESULTS, isolated, publish
from torch import nn

import spillover
from spillover.data.images import load_images
from spillover.data.listing import spread_order
from spillover.data.sources import open_data
from spillover.engine.devices import describe_device

KEPT = RESULTS / "autoattack.csv"


class Case(NamedTuple):
    model: str
    eps: str
    norm: str = "linf"
    images: int = 500

    @property
    def name(self) -> str:
        return f"{self.model} {self.norm} {self.eps}"

    @property
    def budget(self) -> float:
        top, _, bottom = self.eps.partition("/")
        return float(top) / float(bottom or 1)


CASES = [
    # The steps and thresholds were chosen on these models, with other images.
    Case("cifar10/resnet-small-at", "2/255"),
    Case("cifar10/resnet-small-at", "0.5", "l2"),
    Case("cifar10/resnet-small-st", "2/255"),
    Case("cifar10/resnet-small-st", "3/255"),
    Case("cifar10/vit-small-at", "4/255"),
    Case("cifar10/vit-small-at", "6/255"),
    Case("trades-mnist", "0.3", images=1000),
    # Not on these.
    Case("resnet18.a1_in1k", "0.1/255", images=8),
    Case("cifar10/vit-small-st", "2/255"),
    Case("cifar10/vit-small-st", "1/255"),
    Case("cifar10/mobilenet-small-at", "4/255"),
    Case("cifar10/mobilenet-small-at", "6/255"),
    Case("cifar10/mobilenet-small-st", "2/255"),
    Case("cifar10/mobilenet-small-st", "1/255"),
]


def trades_mnist(folder: Path) -> nn.Module:
    network = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()),
        nn.Linear(200, 10),
    )
    weights = torch.load(folder / "weights.pt", map_location="cpu").values()
    network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
    return network.eval().requires_grad_(False)


def problem(case: Case, paths: list[str]):
    """The model, and the first images of a study's seeded order."""
    torch.set_num_threads(1)
    cifar, nips, mnist = paths
    if case.model == "trades-mnist":
        model, data, side = trades_mnist(Path(mnist)), f"{mnist}/test.npz", 28
    else:
        model, (data, side) = case.model, (cifar, 32) if "cifar" in case.model else (nips, 224)
    listing = open_data(data)
    chosen = load_images(listing, spread_order(listing.labels, 0)[: case.images])
    pixels = torch.from_numpy(chosen.read(range(case.images), (side, side), "crop"))
    images = pixels.permute(0, 3, 1, 2)[:, : 1 if side == 28 else 3].contiguous() / 255
    return spillover.load_model(model, device="cpu"), images, torch.from_numpy(chosen.labels)


def survivors(model, crafted, images, labels, case: Case) -> str:
    """A digit for each image, judged by the plain network."""
    order = 2 if case.norm == "l2" else np.inf
    assert (crafted - images).flatten(1).norm(order, 1).max() <= case.budget * (1 + 1e-4) + 1e-6
    assert crafted.min() >= 0 and crafted.max() <= 1
    with torch.no_grad():
        return "".join(str(int(right)) for right in model(crafted).argmax(1) == labels)


def reference(case: Case, paths: list[str]) -> dict:
    from pyautoattack import AutoAttack

    model, images, labels = problem(case, paths)
    plain = nn.Sequential(model.preprocessing, model.network).eval()
    suite = AutoAttack(plain, norm=case.norm.capitalize(), eps=case.budget, seed=0)
    start = time.process_time()
    crafted = suite.run_standard_evaluation(images, labels, batch_size=125)[0].detach()
    took = time.process_time() - start
    kept = survivors(model, crafted, images, labels, case)
    return {"seconds": round(took, 1), "survivors": kept}


def own(case: Case, paths: list[str]) -> tuple[float, float, str]:
    model, images, labels = problem(case, paths)
    start = time.process_time()
    crafted = spillover.attacks.cascade(model, images, labels, case.budget, norm=case.norm)
    took = time.process_time() - start
    return took, model.passes / len(images), survivors(model, crafted, images, labels, case)


def kept_reference(case: Case, paths: list[str]) -> dict:
    def read() -> list[dict]:
        return (
            pd.read_csv(KEPT, dtype={"survivors": str}).to_dict("records") if KEPT.exists() else []
        )

    key = {"case": case.name, "hardware": describe_device(torch.device("cpu"))}
    if not (found := [row for row in read() if key.items() <= row.items()]):
        found = [key | isolated(reference, case, paths)]
        pd.DataFrame(read() + found).to_csv(KEPT, index=False)
    return found[0]


def main(paths: list[str], patterns: list[str]) -> None:
    torch.set_num_threads(1)
    rows = []
    for case in CASES:
        if patterns and not any(fnmatch(case.name, pattern) for pattern in patterns):
            continue
        peer = kept_reference(case, paths)
        took, passes, kept = isolated(own, case, paths)
        ours, theirs = (np.array([*digits]) == "1" for digits in (kept, peer["survivors"]))
        rows.append(
            {"case": case.name, "images": case.images}
            | {"cascade": 100 * ours.mean(), "autoattack": 100 * theirs.mean()}
            | {"missed": (ours & ~theirs).sum(), "gained": (theirs & ~ours).sum()}
            | {"passes": passes, "seconds": took, "autoattack_seconds": peer["seconds"]}
            | {"speedup": peer["seconds"] / took}
        )
    publish("verdict-part" if patterns else "verdict", rows)


if __name__ == "__main__":
    main(sys.argv[1:4], sys.argv[4:])
