"""A trained panel is fitted to the images and to its time, and is kept."""

import numpy as np
import pytest

from spillover import SpilloverError
from spillover.study.commands import audit_study
from spillover.study.plan import own_panel
from spillover.study.plan.config import StudyConfig


@pytest.fixture
def planned(monkeypatch):
    """On a machine where an image takes 0.1 microseconds a pixel."""
    monkeypatch.setattr(own_panel, "training_speed", lambda arch, size, *_: (1e-7 * size**2, 0))

    def plan(images, side, minutes):
        data = np.zeros((images, 2, 2, 3), np.uint8), np.arange(images) % 5
        config = StudyConfig.checked({"data": data, "robustness": {"models": ["any"]}})
        return own_panel.panel_tables(config, side, (), minutes)

    return plan


def test_many_small_images_train_small_networks_at_their_own_size(planned):
    _, table = planned(20_000, 32, 15)
    assert (table["size"], table["pretrained"], table["arch"][0]) == (32, False, "resnet-small")
    _, few = planned(500, 32, 15)
    assert (few["size"], few["pretrained"]) == (64, True)


def test_only_a_few_photographs_are_cropped_at_random(planned):
    recipes = [planned(*case, 15)[1].get("recipe") for case in ((400, 224), (400, 32), (9000, 224))]
    assert recipes == ["few-photos", None, None]


@pytest.mark.parametrize("images", [400, 100_000])
def test_photographs_shrink_until_enough_updates_fit_the_time(planned, images):
    sizes = []
    for minutes in (2, 5, 15, 60):
        standard, robust = tables = planned(images, 224, minutes)
        shown = [
            t["epochs"] * t.get("replays", 4) * min(t.get("limit", images), 0.8 * images)
            for t in tables
        ]
        seconds = sum(2e-7 * n * t["size"] ** 2 for n, t in zip(shown, tables, strict=True))
        assert min(60 * minutes / 4, 500) < seconds < 60 * minutes
        assert standard["size"] >= robust["size"] and shown[0] < shown[1]
        sizes.append(robust["size"])
    assert sizes == sorted(sizes) and sizes[0] < sizes[-1] == 224


def test_a_folder_keeps_its_panel_when_the_machine_is_timed_otherwise(data, cards, monkeypatch):
    def table(seconds, **more):
        monkeypatch.setattr(own_panel, "training_speed", lambda *_: (seconds, 0))
        return audit_study(cards[0], data, train_panel=True, **more).config.train

    assert table(0.001, out="run") == table(0.1, out="run") != table(0.1)
    assert table(0.1, out="run", panel_minutes=5) != table(0.1, out="run")
    with pytest.raises(SpilloverError, match="goes with"):
        audit_study(cards[0], data, panel_minutes=5)
