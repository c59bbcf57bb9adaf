"""A GPU gives what the CPU gives. The other tests also use one, where no device is named."""

import json
from pathlib import Path

import pytest
import torch
import toys
from test_attack_properties import NAMES, attack
from test_training import plan_for
from torch import nn

import spillover
from spillover import attacks
from spillover.engine.dice import Dice
from spillover.engine.graphs import Replayed
from spillover.training import loop
from spillover.training.loader import Loader
from spillover.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda:0")


def test_dice_roll_alike_on_both_devices():
    images = toys.tensors()[0]
    assert torch.equal(Dice(images.cuda(), 3).uniform(99).cpu(), Dice(images, 3).uniform(99))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("name", NAMES)
def test_each_attack_gives_the_cpus_examples(name, where):
    images, labels = toys.tensors()
    images, network = images.double(), toys.smooth_net().double()
    expected = attack(name, network, images, labels, 0.05)
    found = attack(name, network.cuda(), images.to(where), labels.to(where), 0.05)
    assert found.device.type == where
    assert torch.isclose(found.cpu(), expected).double().mean() > 0.999


@pytest.mark.parametrize("arch", ["resnet-small", "densenet-large", "mobilenet-small", "vit-small"])
def test_the_tuned_path_predicts_and_attacks_as_the_cpus_plain_one(arch):
    plain = spillover.load_model(f"cifar10/{arch}-at", device="cpu", precision="fp32")
    tuned = spillover.load_model(f"cifar10/{arch}-at")
    coarse = torch.rand(600, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(coarse, 32, mode="bilinear")
    labels = plain.predict(images)
    assert tuned.tuning_for((3, 32, 32), 10_000).dtype == "bf16"
    assert torch.equal(tuned.predict(images), labels)
    left = [
        (plain.predict(attacks.pgd(model, images, labels, 1 / 255, 5)) == labels).float().mean()
        for model in (plain, tuned)
    ]
    assert 0.05 < left[0] < 0.95 and left[1] == pytest.approx(left[0], abs=0.01)


def test_only_work_that_reads_nothing_back_is_replayed():
    doubling = Replayed(lambda x: 2 * x, CUDA)
    branching = Replayed(lambda x: x if x.sum() > 2 else -x, CUDA)
    for value in range(6):
        given = torch.tensor([value], device=CUDA)
        assert doubling(given) == 2 * value
        assert branching(given) == (value if value > 2 else -value)
    assert doubling.graph and not branching.graph


@pytest.mark.parametrize("name", ["pgd", "mig", "mig-warp"])
def test_replayed_passes_are_the_plain_ones(name):
    images, labels = toys.tensors()
    model = spillover.load_model(toys.smooth_net().cuda(), precision="bf16")
    own = type("OwnNetwork", (nn.Sequential,), {})(*model.network)
    unreplayed = spillover.load_model(own, precision="bf16")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for count in (8, 3):
            found, expected = (
                attack(name, each, images[-count:], labels[-count:], 0.05)
                for each in (model, unreplayed)
            )
            assert torch.isclose(found, expected).float().mean() > 0.999
    assert any(each.graph for each in model.engine(images.shape[1:], 0).replayed.values())
    assert not unreplayed.engine(images.shape[1:], 0).replayed


def test_a_compiled_engine_is_trusted_and_replayed():
    model = spillover.load_model("cifar10/resnet-small-at")
    engine = model.engine((3, 32, 32), 1e9)
    assert engine.tuning.compiled
    plain = spillover.load_model("cifar10/resnet-small-at", precision="fp32").engine((3, 32, 32), 0)
    for count in range(5, 10):
        points = torch.rand(count, 3, 32, 32, device=CUDA)
        labels = torch.arange(count, device=CUDA)
        found, expected = (each.gradient(points, labels).gradient for each in (engine, plain))
        assert torch.cosine_similarity(found.flatten(1), expected.flatten(1)).min() > 0.95
    assert any(each.graph for each in engine.replayed.values())


@pytest.mark.parametrize(
    ("method", "recipe"),
    [
        *((method, "quick") for method in ("standard", "free", "pgd", "trades", "free-ig")),
        ("free", "paper-cnn"),
        ("free", "paper-vit"),
    ],
)
def test_replayed_training_takes_the_updates_of_plain_training(data, method, recipe):
    plan = plan_for(data, method, recipe=recipe, size=12, batch_size=8, epochs=2, path_points=2)
    views = 4 if method in ("standard", "pgd", "trades") else 1
    loader = Loader(plan.images, 12, plan.recipe, flip=True, views=views, seed=0)

    def trained(replaying):
        trainer = Trainer(plan, plan.network(), CUDA, bf16=True)
        if not replaying:
            trainer.replayed._rehearse = lambda inputs: trainer._replays(*inputs)
        for batch in (*loader.epoch(0), *loader.epoch(1)):
            torch.manual_seed(trainer.updates)
            trainer.train_on(batch)
        assert bool(trainer.replayed.graph) == replaying
        return trainer.network.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.testing.assert_close(trained(True), trained(False))


@pytest.mark.parametrize("recipe", ["quick", "paper-cnn", "paper-vit"])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_training_resumes_on_the_other_device(data, monkeypatch, devices, recipe):
    options = {"method": "free", "recipe": recipe, "size": 12, "batch_size": 8, "epochs": 3}
    options |= {"precision": "fp32", "learning_rate": 0.003}
    spillover.train("resnet-small", data, device="cpu", out="whole", **options)
    save = loop._Run._save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop._Run, "_save", lambda run: (save(run), 1 / 0))
        spillover.train("resnet-small", data, device=devices[0], out="m", **options)
    state = torch.cuda.get_rng_state()
    spillover.train("resnet-small", data, device=devices[1], out="m", **options)
    resumed, whole = (json.loads(Path(out, "model.json").read_text()) for out in ("m", "whole"))
    assert resumed["updates"] == whole["updates"]
    assert resumed["history"][-1]["train_loss"] == pytest.approx(
        whole["history"][-1]["train_loss"], rel=0.1
    )
    assert devices[1] == "cpu" or torch.equal(torch.cuda.get_rng_state(), state)


def test_autoattack_takes_images_from_the_host():
    images, labels = toys.tensors(4)
    model = toys.matcher().cuda()
    crafted = attacks.autoattack(model, images, labels, 32 / 255)
    assert (model(crafted.cuda()).argmax(1).cpu() != labels).all()
