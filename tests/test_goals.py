"""Targets from the data's own column, and sets in the form that TransferAttack writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toys
from PIL import Image

import spillover
from spillover import SpilloverError, attacks

PIXELS, LABELS = toys.pixels_and_labels(16)
GOALS = (LABELS + 1 + np.arange(16) // 8) % 4
NAMES = [f"{index}.png" for index in range(16)]


def write(folder, pixels):
    Path(folder).mkdir()
    for name, image in zip(NAMES, pixels, strict=True):
        Image.fromarray(image).save(Path(folder, name))


@pytest.fixture(params=["TransferAttack", "NIPS"])
def clean(request):
    write("clean", PIXELS)
    columns = {"filename": NAMES, "label": LABELS, "targeted_label": GOALS}
    if request.param == "NIPS":
        columns = {"ImageId": range(16), "TrueLabel": LABELS + 1, "TargetClass": GOALS + 1}
    pd.DataFrame(columns).to_csv("clean/labels.csv", index=False)
    return "clean"


def test_a_targeted_attack_aims_at_the_datas_goals_and_craft_writes_them(clean, cards):
    spillover.craft(cards[0], clean, attacks="mi-fgsm,targeted=true", eps=0.2, out="set")
    written = pd.read_csv("set/labels.csv").set_index("filename").targeted_label
    assert written[NAMES].tolist() == GOALS.tolist()
    results = spillover.transfer(examples="set", targets=cards[1], out="run")
    predicted = results.predictions.set_index("image").prediction
    assert predicted[NAMES].tolist() == GOALS.tolist() and results.table.targeted_success[0] == 100


def test_a_flat_truncated_folder_takes_its_labels_from_the_clean_images(clean, cards):
    images = toys.tensors(16)[0]
    crafted = attacks.mi_fgsm(toys.matcher(), images, GOALS, 24 / 255, targeted=True)
    write("flat", (crafted.permute(0, 2, 3, 1).numpy() * 255).astype(np.uint8))
    stated = {"path": "flat", "targeted": True, "eps": "24/255"}
    for examples in (stated, "flat"):
        results = spillover.transfer(clean, examples=examples, targets=cards[0], out="run")
        assert "truncated" in " ".join(results.summary.record.notes)
    row = spillover.transfer(clean, examples=stated, targets=cards[0], out="run").table
    assert row.targeted_success.max() > 70
    with pytest.raises(SpilloverError, match="past the budget"):
        spillover.transfer(clean, examples=stated | {"eps": "23/255"}, targets=cards[0], out="run")
    with pytest.raises(SpilloverError, match="--data"):
        spillover.transfer(examples="flat", targets=cards[0], out="run")
