"""`audit --train-panel` on classes that no shipped panel has: do its members pass the checks?

    python benchmarks/own_panel.py cifar5 CIFAR10 OUT
    python benchmarks/own_panel.py photographs NIPS2017 OUT

The audited model is a published one, whose outputs are pooled into the new classes.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import publish

import spillover
from spillover.data.images import load_images
from spillover.data.sources import open_data

# ImageNet's classes begin with the animals, and end with food, landscapes and plants.
COARSE = {"animal": range(398), "artefact": range(398, 924), "food or nature": range(924, 1000)}
CASES = {
    "cifar5": ("cifar10/resnet-large-st", {str(label): [label] for label in range(5)}),
    "photographs": ("resnet18.a1_in1k", COARSE),
}


class Pooled(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, groups: list[list[int]]) -> None:
        super().__init__()
        self.model, self.groups = model, groups

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.model(images)
        return torch.stack([logits[:, group].logsumexp(1) for group in self.groups], 1)


def write_folders(data: str, split: str, classes: dict, first_label: int, root: Path) -> None:
    listing = open_data(data, split)
    for name, labels in classes.items():
        images = load_images(listing, np.flatnonzero(np.isin(listing.labels - first_label, labels)))
        (folder := root / name).mkdir(parents=True)
        for number in range(len(images)):
            Image.fromarray(images.pixels(number)).save(folder / f"{number}.png")


def main(case: str, data: str, out: str) -> None:
    (name, classes), folder = CASES[case], Path(out) / "images"
    # NIPS 2017 has no splits, and counts its labels from 1.
    splits, first_label = (["train", "test"], 0) if case == "cifar5" else ([""], 1)
    for split in splits:
        if not (folder / split).exists():
            write_folders(data, split or "test", classes, first_label, folder / split)
    published = spillover.load_model(name)
    pooled = Pooled(published, [list(labels) for labels in classes.values()])
    model = spillover.load_model(pooled, size=published.size, classes=list(classes))
    start = time.process_time()
    results = spillover.audit(model, folder, train_panel=True, out=Path(out) / "audit")
    trained = results.summary.record.models
    rows = [
        member
        | {"size": trained[member["member"]].size, "images": results.scorecard.n}
        | {"training_seconds": trained[member["member"]].trained["history"][-1]["seconds"]}
        for member in results.scorecard.panel.to_dict("records")
    ]
    publish(f"own-panel-{case}", rows)
    print(
        f"{results.finding}\nThe whole audit took {time.process_time() - start:.0f} core-seconds."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
