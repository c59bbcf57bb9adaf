"""The paper's architectures, the small ones, and the shipped models."""

import numpy as np
import pandas as pd
import pytest
import torch
import toys

import spillover
from spillover import attacks
from spillover.data.images import load_images
from spillover.data.sources import open_data
from spillover.models import small, zoo
from spillover.models.architectures import find_architecture
from spillover.models.describing import count_parameters, weights_digests
from spillover.training.loader import TrainingBatch
from spillover.training.plan import make_plan
from spillover.training.recipes import TrainingOptions
from spillover.training.trainer import Trainer

BEYOND_THE_PAPER = [
    "deit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
    "mobilevit_xxs",
    "mambaout_femto",
]
QUICK = ["NASNetMobile", "ViT-Tiny/32", "MobileNetV3Small", *small.ARCHITECTURES]


@pytest.mark.parametrize("name", zoo.PAPER)
def test_parameter_counts_are_the_papers(name):
    count = count_parameters(find_architecture(name).outline(1000))
    assert count / 1e6 == pytest.approx(zoo.PAPER[name].millions, abs=0.1)
    assert name != "NASNetMobile" or count == 5_326_716


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 32 if name in small.ARCHITECTURES else 64) for name in QUICK + BEYOND_THE_PAPER),
        *(pytest.param(name, 224, marks=pytest.mark.slow) for name in zoo.PAPER),
    ],
)
def test_a_free_step_and_a_mig_step(name, size):
    pixels = np.random.default_rng(0).integers(256, size=(4, size, size, 3), dtype=np.uint8)
    images = load_images(open_data(list(zip(pixels, [0, 1, 2, 0], strict=True))))
    plan = make_plan(name, "free", TrainingOptions(size=size, replays=1, batch_size=2), images)
    trainer, labels = (
        Trainer(plan, plan.network(), torch.device("cpu"), False),
        torch.tensor([0, 1]),
    )
    before = weights_digests(trainer.model)
    trainer.train_on(TrainingBatch(0, [torch.from_numpy(pixels[:2])], labels))
    assert trainer.loss_sum.isfinite() and weights_digests(trainer.model) != before
    assert trainer.method.perturbation.abs().max() == pytest.approx(0.6 / 255, rel=1e-3)
    clean = torch.from_numpy(pixels[:1]).permute(0, 3, 1, 2) / 255
    crafted = attacks.mig(trainer.model, clean, labels[:1], 4 / 255, steps=1, path_points=2)
    assert (crafted - clean).abs().max() == pytest.approx(4 / 255, rel=1e-3)


def test_shipped_models_are_twins_and_small(cli):
    listed = cli("models").out
    assert len(zoo.shipped()) >= 14
    assert sum(path.stat().st_size for path in zoo.SHIPPED_FOLDER.rglob("*.*")) < 20e6
    for name in (name for name in zoo.shipped() if name.endswith("-st")):
        standard, robust = (spillover.load_model(name[:-2] + end).info for end in ("st", "at"))
        assert (standard.training, robust.training, standard.classes[3]) == ("ST", "AT", "cat")
        assert all(standard.trained[key] == robust.trained[key] for key in ("recipe", "updates"))
        assert name in listed


def test_a_shipped_model_has_its_stated_accuracy(shared):
    name = "cifar10/resnet-small-at"
    stated = spillover.load_model(name).info.trained["test"]
    results = spillover.robustness(
        name, shared / "data/cifar10", attacks=stated["attack"], eps=stated["eps"], limit=400
    )
    for row, value in zip(
        results.table.itertuples(), (stated["clean"], stated["attacked"]), strict=True
    ):
        assert row.accuracy_low < value < row.accuracy_high


@pytest.mark.slow
def test_the_released_benchmark_gives_the_expected_row(shared):
    folder = toys.SHARED / "data/released-benchmark"
    results = spillover.transfer(examples=folder, targets="densenet201.tv_in1k", out="run")
    expected = pd.read_csv(folder / "expected.csv", index_col="set").accuracy
    found = results.table.set_index("surrogate").accuracy
    assert len(found) == 8 and (found - expected).abs().max() <= 1
