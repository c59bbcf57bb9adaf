"""A sample stands for the whole set, and holds each image once."""

import numpy as np
import pytest
import toys

import spillover
from spillover.data import images as images_module
from spillover.data.images import load_images
from spillover.data.listing import hold_out, spread_order
from spillover.data.sampling import choose_images, sample_order
from spillover.data.sources import open_data

PIXELS, LABELS = toys.pixels_and_labels(40)


def choose(data, limit=None, seen=()):
    listing = open_data(data)
    return choose_images(listing, np.arange(len(listing.names)), limit, 0, seen, False)


def test_equal_classes_take_turns():
    assert sample_order(LABELS, 3).tolist() == spread_order(LABELS, 3).tolist()


def test_the_orders_that_key_trained_models_are_fixed():
    labels = np.array([0, 0, 0, 0, 0, 1, 1, 2])
    assert spread_order(labels, 0).tolist() == [2, 6, 7, 4, 5, 3, 0, 1]
    assert hold_out(labels, 3, 0)[1].tolist() == [2, 4, 6]


@pytest.mark.parametrize("seed", range(5))
def test_every_prefix_holds_the_classes_in_proportion(seed):
    labels = np.repeat([0, 1, 7], [900, 70, 30])
    order = sample_order(labels, seed)
    assert sorted(order) == list(range(1000))
    for label, share in ((0, 0.9), (1, 0.07), (7, 0.03)):
        assert np.abs(np.cumsum(labels[order] == label) - share * np.arange(1, 1001)).max() < 2


def test_a_long_tail_gets_its_share():
    labels = np.concatenate([np.zeros(500, int), np.arange(1, 501)])
    shares = [(labels[sample_order(labels, seed)[:100]] > 0).mean() for seed in range(40)]
    assert np.mean(shares) == pytest.approx(0.5, abs=0.02)


def test_a_limit_estimates_the_whole_sets_accuracy():
    pixels, labels = toys.pixels_and_labels(360)
    kept = (labels == 0) | ((np.arange(360) < 40) & (labels == 1))
    model = toys.matcher()
    model[1].bias.data[1] -= 1000
    data = pixels[kept], labels[kept]
    results = spillover.robustness(model, data, attacks="fgsm", eps=0, limit=20, out="run")
    assert results.table.accuracy[0] == 90


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
@pytest.mark.parametrize(("limit", "count"), [(None, 40), (30, 30), (100, 40)])
def test_repeated_images_count_once(monkeypatch, cache_bytes, limit, count):
    monkeypatch.setattr(images_module, "CACHE_BYTES", cache_bytes)
    pixels = np.tile(PIXELS, (5, 1, 1, 1))
    images, (note,) = choose((pixels, np.tile(LABELS, 5)), limit)
    assert len(images) == len(set(images.rows % 40)) == count
    assert (images.read(range(count), (12, 12), "crop") == pixels[images.rows]).all()
    assert "repeat another's pixels" in note


def test_making_up_for_a_repeat_reads_no_image_twice():
    class Counted(list):
        def __getitem__(self, row):
            read.append(row)
            return super().__getitem__(row)

    read, order = [], sample_order(LABELS, 0)
    pixels = PIXELS.copy()
    first, second = order[LABELS[order] == 0][:2]
    pixels[second] = pixels[first]
    images, _ = choose((Counted(pixels), LABELS), 20)
    assert images.rows.tolist() == [row for row in order[:21] if row != second]
    assert len(read) == 21


def test_one_image_under_two_labels_is_kept_and_named():
    images, (note,) = choose((PIXELS[[0, 0, 1]], [0, 1, 1]))
    assert len(images) == 3 and "another label" in note and "row-0000000, row-0000001." in note


def test_leaving_out_trained_images_keeps_the_proportions():
    pixels, labels = toys.pixels_and_labels(200)[0], np.repeat([0, 1], [180, 20])
    seen = load_images(open_data((pixels[::2], labels[::2]))).digests
    images, (note,) = choose((pixels, labels), 20, [seen])
    assert len(images) == 20 and (images.rows % 2).all() and "trained on" in note
    assert images.labels.sum() <= 4
