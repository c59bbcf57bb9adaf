import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import toys

import spillover
from spillover import SpilloverError
from spillover.data.images import load_images
from spillover.data.sources import open_data
from spillover.training import loader, loop, validation
from spillover.training.optimizers import make_optimizer
from spillover.training.plan import make_plan
from spillover.training.recipes import RECIPES, TrainingOptions
from spillover.training.trainer import Trainer

QUICK = {"epochs": 2, "replays": 2, "precision": "fp32", "path_points": 2}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("spillover.report.charts.training_curves", lambda histories: [])


def record(folder):
    return json.loads(Path(folder, "model.json").read_text())


def weights(folder, which="last"):
    return Path(folder, f"{which}.safetensors").read_bytes()


def plan_for(data, method="free", **options):
    return make_plan(
        "resnet-small", method, TrainingOptions(**options), load_images(open_data(data))
    )


@pytest.mark.parametrize("method", ["standard", "free", "pgd", "trades", "free-ig"])
def test_each_method_learns_with_the_same_updates(tmp_path, method):
    random = np.random.default_rng(0)
    labels = np.arange(80) % 2
    np.savez(
        "tones.npz",
        images=(
            random.integers(120, size=(80, 12, 12, 3)) + 100 * labels[:, None, None, None]
        ).astype(np.uint8),
        labels=labels,
    )
    folder = spillover.train(
        "resnet-small", "tones.npz", out="model", method=method, **QUICK | {"epochs": 4}
    )
    assert record(folder)["updates"] == 4 * 3 * 2
    assert record(folder)["training"] == ("ST" if method == "standard" else "AT")
    assert len(pd.read_csv(folder / "metrics.csv")) == 4
    table = spillover.robustness(folder, "tones.npz", eps="1/255", out="run").table
    assert (table.n == 16).all() and (table.accuracy == 100).all()


def test_free_follows_equations_4_to_6(data):
    plan = plan_for(data, recipe="paper-cnn", size=12, batch_size=8, replays=3)
    trainer, network = Trainer(plan, plan.network(), torch.device("cpu"), False), plan.network()
    optimizer, delta = make_optimizer(network, plan.recipe), 0
    batches = loader.Loader(plan.images, 12, plan.recipe, flip=False, views=1, seed=0).epoch(0)
    for _, batch in zip(range(2), batches, strict=False):
        trainer.train_on(batch)
        x = batch.views[0].permute(0, 3, 1, 2) / 255
        for _ in range(3):
            perturbed = (x + delta).clamp(0, 1).requires_grad_()
            optimizer.zero_grad()
            F.cross_entropy(network(plan.preprocessing()(perturbed)), batch.labels).backward()
            stepped = perturbed.detach() + 0.6 / 255 * perturbed.grad.sign()
            delta = (x + (stepped - x).clamp(-2 / 255, 2 / 255)).clamp(0, 1) - x
            optimizer.step()
    assert torch.isclose(trainer.method.perturbation, delta, atol=1e-6).float().mean() > 0.98
    assert torch.allclose(trainer.network.fc.weight, network.fc.weight, atol=2e-3)


def test_the_papers_schedules_and_decoupled_decay():
    cnn, vit = RECIPES["paper-cnn"], RECIPES["paper-vit"]
    assert [cnn.rate_at(u, 10) for u in (0, 79, 80, 160)] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    assert [vit.rate_at(u, 10) for u in (0, 150, 300, 1650, 3000)] == pytest.approx(
        [0, 5e-4, 1e-3, 5e-4, 0]
    )
    layer = torch.nn.Linear(1, 1, bias=False).double()
    start, optimizer = layer.weight.item(), make_optimizer(layer, cnn)
    for _ in range(5):
        layer.weight.grad = torch.zeros_like(layer.weight)
        optimizer.step()
    assert layer.weight.item() == pytest.approx(start * (1 - 0.1 * 1e-4) ** 5, rel=1e-9)


@pytest.mark.parametrize(
    ("method", "batches"), [("free", 1), ("free", 4), ("pgd", 3), ("trades", 2)]
)
def test_a_resumed_run_has_the_unbroken_runs_weights(data, monkeypatch, method, batches):
    options = QUICK | {"method": method, "device": "cpu"}
    spillover.train("resnet-small", data, out="whole", **options)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "LOOK_EVERY_BATCHES", 1)
    train_on, calls = Trainer.train_on, []

    def interrupted(self, batch):
        train_on(self, batch)
        calls.append(batch)
        if len(calls) == batches:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "train_on", interrupted)
    with pytest.raises(KeyboardInterrupt):
        spillover.train("resnet-small", data, out="broken", **options)
    with pytest.raises(SpilloverError, match="has not finished"):
        spillover.load_model("broken")
    spillover.train("resnet-small", data, out="broken", **options)
    assert len(calls) == record("whole")["updates"] // 2 + 1
    assert weights("broken") == weights("whole")


def scripted(monkeypatch, losses, robust):
    rows = iter(zip(losses, robust, strict=True))
    names = ("held_out_loss", "held_out_pgd_accuracy")
    monkeypatch.setattr(
        validation,
        "validate",
        lambda *_: dict(zip(names, next(rows), strict=True), held_out_accuracy=50.0),
    )


@pytest.mark.parametrize(
    ("losses", "robust", "patience", "reason"),
    [
        ([1.0, 0.9, 0.1], [80.0, 100.0, 0.0], None, "catastrophic overfitting"),
        ([1.0, 0.9, 0.1], [80.0, 100.0, 0.0], 5, "catastrophic overfitting"),
        ([1.0, 0.9, float("nan")], [10.0, 20.0, 90.0], None, "non-finite"),
        ([1.0, 0.9, 0.895, 0.93], [9.0] * 4, 2, "did not improve"),
    ],
)
def test_stopping_keeps_the_last_sound_best(data, monkeypatch, losses, robust, patience, reason):
    scripted(monkeypatch, losses, robust)
    saved, write = [], loop.trained.write_weights
    monkeypatch.setattr(
        loop.trained, "write_weights", lambda p, w: (saved.append(p.stem), write(p, w))
    )
    spillover.train(
        "resnet-small", data, out="m", method="free", patience=patience, **QUICK | {"epochs": 9}
    )
    assert reason in record("m")["stopped"]
    assert record("m")["best"]["epoch"] == saved.count("best") == 2


def test_a_run_that_diverges_at_once_saves_no_model(data):
    with pytest.raises(SpilloverError, match="non-finite"):
        spillover.train(
            "resnet-small", data, out="m", recipe="paper-cnn", size=12, learning_rate=1e30, **QUICK
        )
    assert not Path("m/best.safetensors").exists()


def test_a_trained_model_is_never_overwritten_or_scored_on_its_own_images(data):
    spillover.train("resnet-small", data, out="m", **QUICK)
    before = weights("m")
    with pytest.raises(SpilloverError, match="other epochs"):
        spillover.train("resnet-small", data, out="m", **QUICK | {"epochs": 3})
    assert weights("m") == before
    split = json.loads(Path("m/split.json").read_text())
    results = spillover.robustness("m", data, attacks="fgsm", eps=0, out="run")
    assert set(results.predictions.image) == {
        name for name, role in split.items() if role == "test"
    }


@pytest.mark.parametrize("recipe", ["quick", "paper-vit"])
def test_streamed_batches_are_the_resident_ones(data, monkeypatch, recipe):
    plan = plan_for(data, recipe=recipe, size=12, batch_size=8)

    def batches():
        each = loader.Loader(plan.images, 12, plan.recipe, flip=True, views=2, seed=0).epoch(1)
        return torch.stack([torch.stack(batch.views) for batch in each])

    resident = batches()
    monkeypatch.setattr(loader, "CACHE_BYTES", 0)
    assert torch.equal(batches(), resident)
    assert not torch.equal(resident[:, 0], resident[:, 1])


def test_fine_tuning_starts_from_the_public_weights(data, monkeypatch):
    import timm

    create, asked = timm.create_model, []
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **o: asked.append(pretrained) or create(name, **o),
    )
    spillover.train("test_resnet", data, out="m", pretrained=True, size=32, **QUICK)
    assert True in asked and record("m")["recipe"]["name"] == "fine-tune"
    assert spillover.load_model("m")(toys.tensors()[0]).shape == (8, 4)
