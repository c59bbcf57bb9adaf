"""`audit --train-panel` on classes that no shipped panel has: do its members pass the checks?

    python benchmarks/own_panel.py cifar5 CIFAR10 OUT
    python benchmarks/own_panel.py photographs NIPS2017 OUT

The audited model is what a user would have: for the photographs, a ResNet-34 fine-tuned on the
same four fifths as the panel. For CIFAR-10 it is a shipped model with five of its outputs.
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
from spillover.data.listing import Listing
from spillover.data.sources import open_data

# ImageNet's classes begin with the animals, and end with food, landscapes and plants.
COARSE = {"animal": range(398), "artefact": range(398, 924), "food or nature": range(924, 1000)}
FIVE = {str(label): [label] for label in range(5)}


class FirstFive(torch.nn.Sequential):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images)[:, :5]


def write_folders(listing: Listing, classes: dict, first_label: int, root: Path) -> None:
    for name, labels in classes.items() if not root.exists() else ():
        images = load_images(listing, np.flatnonzero(np.isin(listing.labels - first_label, labels)))
        (folder := root / name).mkdir(parents=True)
        for number in range(len(images)):
            Image.fromarray(images.pixels(number)).save(folder / f"{number}.png")


def cifar5(data: str, folder: Path):
    write_folders(open_data(data, "train"), FIVE, 0, folder / "train")
    write_folders(open_data(data), FIVE, 0, folder / "test")
    return spillover.load_model(FirstFive(spillover.load_model("cifar10/resnet-large-st")), size=32)


def photographs(data: str, folder: Path):
    write_folders(open_data(data), COARSE, 1, folder)
    return spillover.train(
        "resnet34.a1_in1k", folder, pretrained=True, replays=2, out=folder.with_name("model")
    )


def main(case: str, data: str, out: str) -> None:
    folder = Path(out) / "images"
    model = {"cifar5": cifar5, "photographs": photographs}[case](data, folder)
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
