"""Keras models, held to Keras's own answers and to torch twins with the same weights."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys

import spillover
from spillover import SpilloverError, attacks
from spillover.models.adapters import import_keras
from spillover.models.describing import describe

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

IMAGES, LABELS = toys.tensors()
PIXELS = (255 * IMAGES).permute(0, 2, 3, 1)
UNIT = "mean = [0]\nstd = [1]\n"


@pytest.fixture
def keras():
    keras = import_keras()
    keras.utils.set_random_seed(0)
    with keras.device("cpu"):
        yield keras


def load(weights, rest=UNIT, **options):
    Path("card.toml").write_text(f'weights = "{weights}"\n{rest}')
    return spillover.load_model("card.toml", device="cpu", **options)


def key(model):
    return describe(model, (12, 12), 0).key


def small(keras, *middle, shape=(12, 12, 3), **layout):
    layers = keras.layers
    return keras.Sequential([
        keras.Input(shape), *middle, layers.Conv2D(4, 3, **layout), layers.BatchNormalization(),
        layers.Dropout(0.5), layers.Conv2D(4, 3, activation="tanh", **layout), layers.Flatten(),
        layers.Dense(4, activation="softmax"),
    ])  # fmt: skip


def matcher(keras, seed=0, gain=1):
    """toys.matcher, with a softmax."""
    layers, linear = keras.layers, toys.matcher(seed)[1]
    head = layers.Dense(4, activation="softmax")
    shape = (12, 12, 3)
    model = keras.Sequential(
        [keras.Input(shape), layers.Permute((3, 1, 2)), layers.Flatten(), head]
    )
    head.set_weights([gain * linear.weight.data.T.numpy(), gain * linear.bias.data.numpy()])
    return model


@pytest.mark.parametrize("file", ["whole.keras", "whole.h5"])
def test_a_whole_model_gives_keras_own_answers(keras, file):
    inner = keras.Sequential([keras.Input((12, 12, 3)), keras.layers.Normalization()])
    inner.layers[0].adapt(PIXELS.numpy())
    original = small(keras, inner)
    original.compile(loss=lambda true, predicted: predicted)
    original.save(file)
    model = load(file, "mean = [0]\nstd = [0.00392157]")
    assert (model.size, model.info.kind) == (12, "cnn")
    assert torch.allclose(model(IMAGES).softmax(1), original(PIXELS), atol=1e-5)
    with pytest.raises(SpilloverError, match="never guessed"):
        load(file, "")


def test_grey_and_channels_first_inputs(keras):
    grey = small(keras, keras.layers.Reshape((12, 12, 1)), shape=(12, 12))
    grey.save("grey.keras")
    found = load("grey.keras")(IMAGES[:, :1].expand(-1, 3, -1, -1))
    assert torch.allclose(found.softmax(1), grey(IMAGES[:, 0]), atol=1e-5)
    first = small(keras, shape=(3, 12, 12), data_format="channels_first")
    first.save("first.keras")
    assert torch.allclose(load("first.keras")(IMAGES).softmax(1), first(IMAGES), atol=1e-5)


def test_mixed_precision_runs_in_fp32(keras):
    original = small(keras, keras.layers.Normalization())
    original.layers[0].adapt(PIXELS.numpy() / 255)
    expected = original(PIXELS / 255)
    for layer in original.layers:
        layer.dtype_policy = "mixed_bfloat16"
    original.save("half.keras")
    assert torch.allclose(load("half.keras")(IMAGES).softmax(1), expected, atol=1e-5)


def test_a_saturated_softmax_does_not_stall_an_attack(keras):
    original = matcher(keras, gain=1000)
    original.save("sure.keras")
    assert original(PIXELS / 255).unique().tolist() == [0, 1]
    with torch.inference_mode():
        model = load("sure.keras")
    crafted = attacks.fgsm(model, IMAGES, LABELS, 0.1)
    assert model.predict(IMAGES).equal(LABELS)
    assert not (toys.matcher()(crafted).argmax(1) == LABELS).any()


def test_a_study_gives_the_figures_of_a_torch_twin_and_resumes(keras, data, cards, work):
    matcher(keras, seed=0).save("twin.keras")
    Path("twin.toml").write_text(f'weights = "twin.keras"\n{UNIT}')
    models = [cards[0], "twin.toml", cards[1]]
    surrogates = [*models[:2], [cards[1], cards[0]], [cards[1], "twin.toml"]]

    def study():
        work.crafted.clear()
        options = {"attacks": ["pgd-paper"], "eps": [10 / 255], "out": "run"}
        return spillover.transfer(data, surrogates=surrogates, targets=models, **options).table

    accuracy = study().set_index(["surrogate", "target"]).sort_index().accuracy
    assert 10 < accuracy["a", "b"].item() < 95
    # The torch twin may craft in bf16.
    assert accuracy["twin"].tolist() == pytest.approx(accuracy["a"].tolist(), abs=5)
    assert accuracy["b+twin"].tolist() == pytest.approx(accuracy["b+a"].tolist(), abs=5)
    assert accuracy[:, "twin"].tolist() == accuracy[:, "a"].tolist()
    study()
    assert not work.crafted
    matcher(keras, seed=2).save("twin.keras")
    study()
    assert set(work.crafted) == {"twin", "b+twin"}


def test_the_key_covers_the_graph(keras):
    keys = []
    for scale in (1, 2):
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        small(keras, keras.layers.Rescaling(scale)).save("m.keras")
        keys.append(describe(load("m.keras"), (12, 12), 0))
    assert keys[0].weights == keys[1].weights and keys[0].key != keys[1].key


def test_a_live_model_is_shared_and_its_copy_is_not(keras):
    original = matcher(keras)
    model = spillover.load_model(original)
    copied = copy.deepcopy(model)
    original.set_weights([2 * each for each in original.get_weights()])
    assert torch.allclose(model(IMAGES), 2 * toys.matcher()(IMAGES), atol=1e-4)
    assert torch.allclose(copied(IMAGES), toys.matcher()(IMAGES), atol=1e-4)


def test_a_factory_may_return_a_keras_model(keras):
    small(keras, keras.layers.Lambda(lambda x: 2 * x)).save("own.keras")
    arguments = 'arguments = {filepath = "own.keras", safe_mode = false}'
    Path("own.toml").write_text(f'factory = "keras.saving:load_model"\n{arguments}\n{UNIT}')
    expected = keras.saving.load_model("own.keras", safe_mode=False)(PIXELS / 255)
    found = spillover.load_model("own.toml", device="cpu")(IMAGES)
    assert torch.allclose(found.softmax(1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "file", "cause"),
    [
        ("lambda", "m.keras", "without running code: it holds a Lambda layer"),
        ("lambda", "m.h5", "without running code: it holds a Lambda layer"),
        ("pickle", "m.keras", "without running code: it holds a pickled torch module"),
        ("layer", "m.keras", "without running code: it holds the custom object Doubling"),
        ("layer", "m.h5", "Doubling"),
        ("function", "m.keras", "without running code: it holds the custom object doubled"),
    ],
)
def test_code_in_a_file_is_named_and_not_run(keras, kind, file, cause):
    class Doubling(keras.Layer):
        def call(self, x):
            return 2 * x

    def doubled(x):
        return 2 * x

    layer = {
        "lambda": keras.layers.Lambda(lambda x: (open("sprung", "w").close(), x)[1]),  # noqa: PTH123
        "pickle": keras.layers.TorchModuleWrapper(torch.nn.Linear(3, 3)),
        "layer": Doubling(),
        "function": keras.layers.Activation(doubled),
    }[kind]
    small(keras, layer).save(file)
    Path("sprung").unlink(missing_ok=True)
    with pytest.raises(SpilloverError, match=cause):
        load(file)
    assert not Path("sprung").exists()


def test_files_and_shapes_that_cannot_work_are_named(keras):
    small(keras, shape=(12, 16, 3)).save("wide.keras")
    small(keras).save("m.keras")
    small(keras).save_weights("m.weights.h5")
    Path("cut.keras").write_bytes(Path("m.keras").read_bytes()[:5000])
    Path("checkpoint.index").write_text("TensorFlow's")
    for file, rest, cause in [
        ("wide.keras", UNIT, "12x16 images"),
        ("cut.keras", UNIT, "truncated"),
        ("gone.h5", UNIT, "does not exist"),
        ("m.keras", f"{UNIT}size = 16", r"its Keras input has the shape \(12, 12, 3\)"),
        ("m.keras", 'arch = "keras:VGG16"', "its own architecture"),
        ("m.weights.h5", UNIT, "weights alone. Name their network"),
        ("m.weights.h5", 'arch = "keras:Mobilenet"', "Did you mean 'MobileNet'"),
        ("m.weights.h5", 'arch = "MobileNet"', "to MobileNet: it holds 10 tensors"),
        ("checkpoint.index", 'arch = "keras:MobileNet"', "must be converted first"),
    ]:
        with pytest.raises(SpilloverError, match=cause):
            load(file, rest)(IMAGES)


def test_an_application_brings_its_preprocessing_and_has_one_key(keras):
    original = keras.applications.MobileNet((32, 32, 3), weights=None, classes=5)
    for layer in original.layers:
        layer.momentum = 0
    images = torch.nn.functional.interpolate(IMAGES, 32)
    ready = keras.applications.mobilenet.preprocess_input(255 * images.permute(0, 2, 3, 1))
    original(ready, training=True)
    original.save_weights("m.weights.h5")
    keras.Sequential([keras.Input((32, 32, 3)), original]).save("wrapped.h5")
    bare = load("m.weights.h5", 'arch = "keras:MobileNet"\nsize = 32')
    wrapped = load("wrapped.h5", 'arch = "MobileNet"\nsize = 32')
    assert torch.allclose(bare(images).softmax(1), original(ready), atol=1e-3)
    assert key(bare) == key(wrapped)
    assert (bare.info.arch, bare.info.family) == ("mobilenetv1_100", "MobileNet")
    assert describe(bare, (32, 32), 0).parameters == original.count_params()


@pytest.mark.slow
def test_efficientnet_weights_that_began_as_imagenets(keras, monkeypatch):
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    build, images = (
        keras.applications.EfficientNetB0,
        torch.nn.functional.interpolate(IMAGES[:2], 224),
    )
    published = build(weights=None)
    statistics = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, 0
    published.layers[2].set_weights([*map(np.array, statistics)])
    published.save("published.h5")
    monkeypatch.setattr("keras.src.utils.file_utils.get_file", lambda *a, **k: "published.h5")
    downloaded = build(weights="imagenet", classifier_activation=None)
    expected = downloaded(255 * images.permute(0, 2, 3, 1))
    found = load("published.h5", 'arch = "keras:EfficientNetB0"')(images)
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_another_backend_is_overridden_or_named(keras, monkeypatch):
    matcher(keras).save("m.keras")
    Path("card.toml").write_text(f'weights = "m.keras"\n{UNIT}')
    script = (
        "import os, spillover, toys\n"
        "print(spillover.load_model('card.toml').predict(toys.tensors(4)[0]).tolist())\n"
        "print(os.environ['KERAS_BACKEND'])"
    )
    folders = [str(Path(module.__file__).parents[up]) for module, up in ((toys, 0), (spillover, 1))]
    environment = os.environ | {"KERAS_BACKEND": "jax", "PYTHONPATH": os.pathsep.join(folders)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.splitlines() == ["[0, 1, 2, 3]", "jax"]
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(SpilloverError, match="set to jax.*KERAS_BACKEND=torch"):
        load("m.keras")
