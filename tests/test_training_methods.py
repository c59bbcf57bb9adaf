"""Each method's perturbation and loss, against a linear model's closed form."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from test_training import plan_for

import spillover
from spillover.data.images import load_images
from spillover.data.sources import open_data
from spillover.models.classifier import Classifier
from spillover.threat import Threat
from spillover.training import validation
from spillover.training.loader import Loader
from spillover.training.methods import METHODS
from spillover.training.recipes import TrainingOptions

EPS = 4 / 255


class Case:
    """Two classes, so the worst neighbour of an image is a corner known in advance."""

    def __init__(self, method, **options):
        torch.manual_seed(0)
        self.network = toys.matcher(classes=2)
        for parameter in self.network.parameters():
            parameter.data /= 10
        self.images, self.labels = toys.tensors(8, classes=2)
        self.images = self.images.clamp(0.1, 0.9)
        rows = self.network[1].weight.detach()
        self.uphill = (rows[1 - self.labels] - rows[self.labels]).view_as(self.images)
        self.method = METHODS[method](
            TrainingOptions(**{"eps": EPS} | options), Classifier(self.network)
        )

    def step(self, replay=0):
        """The loss, and the change to the images that it was taken on."""
        seen = []
        loss = self.method.loss(
            lambda x: self.network(seen.append(x) or x), self.images, self.labels, replay
        )
        return loss, seen[0].detach()[-len(self.images) :] - self.images


def test_pgd_trains_on_the_worst_corner():
    case = Case("pgd")
    loss, change = case.step()
    # Seven steps of a quarter budget end within a quarter of the corner, from any start.
    assert (change * case.uphill.sign()).min() >= 0.75 * EPS - 1e-6
    assert change.abs().max() <= EPS + 1e-6
    assert loss == F.cross_entropy(case.network(case.images + change), case.labels)


def test_trades_adds_six_times_the_divergence_from_a_far_corner():
    case = Case("trades")
    loss, change = case.step()
    along = (change * case.uphill.sign()).flatten(1)
    assert (along * along[:, :1].sign()).min() >= 0.75 * EPS - 1e-6
    p, q = (case.network(x).softmax(1) for x in (case.images, case.images + change))
    divergence = (p * (p / q).log()).sum(1).mean()
    natural = F.cross_entropy(case.network(case.images), case.labels)
    assert divergence > 0.01 * natural
    assert loss.item() == pytest.approx((natural + 6 * divergence).item(), rel=1e-4)


def test_free_ig_goes_one_step_further_uphill_on_each_replay():
    case = Case("free-ig", path_points=3)
    for replay in (0, 1, 2, 3, 0):
        expected = replay * EPS / 4 * case.uphill.sign()
        assert torch.allclose(case.step(replay)[1], expected, atol=1e-6)


def test_validation_reports_clean_and_attacked_accuracy(data):
    plan = plan_for(data)
    loader = Loader(plan.images, 12, plan.recipe, flip=False, views=1, seed=0)
    network = toys.matcher()
    rows = {
        eps: validation.validate(Classifier(network), plan.images, loader, eps and Threat.of(eps))
        for eps in (None, 1 / 255, 40 / 255)
    }
    assert [row["held_out_pgd_accuracy"] for row in rows.values()] == [None, 100, 0]
    assert {row["held_out_accuracy"] for row in rows.values()} == {100}


def test_always_naming_the_commonest_class_is_not_the_best_epoch():
    def history(*rows):
        names = "held_out_accuracy", "held_out_pgd_accuracy", "held_out_chance"
        return [dict(zip(names, row, strict=True)) for row in rows]

    constant, learnt = (70, 70, 70), (85, 30, 55)
    assert validation.best_epoch(history(constant, learnt), by_loss=False) == 1
    assert validation.best_epoch(history(learnt, constant), by_loss=False) == 0


def test_chance_is_what_the_models_own_guesses_would_get(data):
    images = load_images(open_data(data), np.array([0, 1, 2, 16]))
    network = toys.matcher()
    network[1].bias.data[0] += 1e6
    loader = SimpleNamespace(size=(toys.SIZE, toys.SIZE), resize="crop")
    row = validation.validate(spillover.load_model(network, device="cpu"), images, loader, None)
    assert row["held_out_accuracy"] == row["held_out_chance"] == 75


def test_the_best_epoch_weighs_robustness_and_noise_is_no_collapse():
    def history(*pairs):
        return [{"held_out_accuracy": c, "held_out_pgd_accuracy": r} for c, r in pairs]

    assert validation.best_epoch(history((70, 50), (80, 30)), by_loss=False) == 0
    assert validation.best_epoch(history((70, 50), (69, 55)), by_loss=False) == 1
    assert validation.collapsed(history((70, 50), (80, 20)), 500)
    assert not validation.collapsed(history((70, 50), (80, 20)), 10)
    assert not validation.collapsed(history((70, 50), (80, 30)), 500)


def test_held_out_images_are_not_trained_on_and_batches_keep_their_labels(data):
    plan = plan_for(data, batch_size=8)
    assert len(plan.held_out) == 6 and not set(plan.images.names) & set(plan.held_out.names)
    for flip in (False, True):
        loader = Loader(plan.images, 12, plan.recipe, flip=flip, views=1, seed=0)
        loader.resident[:] = torch.arange(12, dtype=torch.uint8)[:, None] + 20
        loader.resident[..., 0] = plan.images.labels[:, None, None]
        first, second = (list(loader.epoch(epoch)) for epoch in (0, 1))
        views, labels = torch.cat([b.views[0] for b in first]), torch.cat([b.labels for b in first])
        assert torch.equal(views[:, 0, 0, 0].long(), labels)
        assert not torch.equal(labels, torch.cat([batch.labels for batch in second]))
        mirrored = (views[:, 0, 3, 1] > views[:, 0, 8, 1]).float().mean()
        assert 0.25 < mirrored < 0.75 if flip else mirrored == 0
