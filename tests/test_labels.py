"""Labels are right, or the run is refused."""

import numpy as np
import pytest
import toys

import spillover
from spillover import SpilloverError
from spillover.data import imagenet
from spillover.data.evidence import likely_fault
from spillover.data.labels import LabelSpace, readings
from spillover.data.sources import open_data

NUMBERS = [str(number) for number in range(12)]


def clean_accuracy(model, data, **settings):
    results = spillover.robustness(model, data, out="run", attacks="fgsm", eps=0, **settings)
    return results.table.accuracy[0]


def test_a_models_own_names_come_first(data):
    model = spillover.load_model(
        toys.matcher(order=[3, 1, 0, 2]), classes=["Dog", "bee", "ant", "cat"]
    )
    assert clean_accuracy(model, data) == 100


def test_a_name_that_the_model_lacks_is_refused(data):
    model = spillover.load_model(toys.matcher(), classes=["ant", "bee", "cat", "dogs"])
    with pytest.raises(SpilloverError, match="dog. Did you mean 'dogs'"):
        clean_accuracy(model, data)


@pytest.mark.parametrize("classes", [None, imagenet.wordnet_ids()])
def test_some_wordnet_folders_map_to_imagenet(tmp_path, classes):
    root = toys.write_folders(tmp_path / "nette", ["n01440764", "n02102040", "n03888257"], 3)
    (labels,) = readings(open_data(root), LabelSpace(1000, classes)).values()
    assert labels.tolist() == [0, 217, 701]


def test_imagenets_ambiguous_names_are_refused(tmp_path):
    space = LabelSpace(1000, imagenet.wordnet_ids())
    known = open_data(toys.write_folders(tmp_path / "known", ["goldfish", "golf_ball"], 2))
    assert readings(known, space)["named"].tolist() == [1, 574]
    with pytest.raises(SpilloverError, match="maillot"):
        readings(open_data(toys.write_folders(tmp_path / "two", ["maillot", "tench"], 2)), space)


def test_fewer_folders_than_outputs_are_refused(data):
    with pytest.raises(SpilloverError, match="4 classes .* 5 outputs"):
        clean_accuracy(toys.matcher(classes=5), data)


@pytest.mark.parametrize("order", [list(range(12)), sorted(range(12), key=str)])
def test_numbered_folders_are_settled_by_evidence(tmp_path, order):
    root = toys.write_folders(tmp_path / "numbered", NUMBERS, 48)
    assert clean_accuracy(toys.matcher(classes=12, order=order), root, limit=6) == 100


def test_numbered_folders_without_evidence_are_asked_about(tmp_path):
    root, blind = (
        toys.write_folders(tmp_path / "numbered", NUMBERS, 24),
        toys.smooth_net(classes=12),
    )
    with pytest.raises(SpilloverError, match="class_order"):
        clean_accuracy(blind, root)
    assert clean_accuracy(toys.matcher(classes=12), root, class_order="text") < 20


def test_chance_stops_the_run_unless_allowed(data):
    shuffled = toys.matcher(order=[2, 3, 1, 0])
    with pytest.raises(SpilloverError, match="class order.*allow_chance=True"):
        clean_accuracy(shuffled, data)
    assert clean_accuracy(shuffled, data, allow_chance=True) == 0


def test_the_likely_cause_is_named():
    random = np.random.default_rng(0)
    truth = random.integers(999, size=300)
    offset = np.where(np.arange(300) < 8, truth + 1, truth)
    assert "count from 1" in likely_fault(truth + 1, offset, 1000)
    assert "normalisation" in likely_fault(truth, 0 * truth, 1000)
    assert "normalisation" in likely_fault(truth, random.integers(1000, size=300), 1000)
    assert likely_fault(truth[:49], 0 * truth[:49], 1000) is None


@pytest.mark.parametrize(("classes", "accuracy"), [(2, 0.75), (10, 0.4), (1000, 0.15)])
def test_weak_but_real_models_pass(classes, accuracy):
    random = np.random.default_rng(0)
    for _ in range(50):
        truth, guesses = random.integers(classes, size=(2, 128))
        wrong = (truth + 1 + guesses % (classes - 1)) % classes
        assert (
            likely_fault(truth, np.where(random.random(128) < accuracy, truth, wrong), classes)
            is None
        )


@pytest.mark.parametrize(("count", "classes"), [(4, 1000), (8, 10), (32, 1000), (32, 4), (49, 10)])
def test_an_offset_is_found_in_a_small_sample(count, classes):
    truth = np.arange(count) % (classes - 1)
    assert "count from 1" in likely_fault(truth + 1, truth, classes)
    assert "too low" in likely_fault(truth, truth + 1, classes)


def test_an_offset_is_found_for_a_middling_model():
    truth = np.arange(32) * 7
    assert "count from 1" in likely_fault(truth + 1, np.where(truth < 112, truth, 999), 1000)


@pytest.mark.parametrize("classes", [3, 10, 1000])
@pytest.mark.parametrize("count", [1, 2, 4, 8, 32])
def test_small_honest_samples_are_not_taken_for_an_offset(classes, count):
    """The model is right half the time, and a tenth of its answers name the next class."""
    random = np.random.default_rng(0)
    truth = random.integers(classes, size=(500, count))
    errors = random.integers(1, classes, size=truth.shape)
    step = np.choose(random.choice(3, truth.shape, p=[0.5, 0.1, 0.4]), [0, 1, errors])
    pairs = zip(truth, (truth + step) % classes, strict=True)
    assert sum(bool(likely_fault(*pair, classes)) for pair in pairs) <= 2


def test_models_with_different_classes_never_share_a_matrix(data):
    first = spillover.load_model(toys.matcher(), classes=toys.CLASSES)
    second = spillover.load_model(toys.matcher(1), classes=toys.CLASSES[::-1])
    with pytest.raises(SpilloverError, match="different classes"):
        spillover.transfer(data, surrogates=first, targets=second, out="run")
