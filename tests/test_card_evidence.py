"""Cards are held against the user's images, and written from them."""

import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import toys
from PIL import Image
from torch import nn

import spillover
from spillover import SpilloverError
from spillover.models import identifying
from spillover.models.architectures import find_architecture
from spillover.models.feeding import Feeding
from spillover.study.carding import measuring
from spillover.study.carding.draft import Draft
from spillover.study.run.trials import Trials

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RIGHT = {"mean": MEAN, "std": STD, "size": 32}
ATTACK = {"attacks": "fgsm", "eps": "1/255", "precision": "fp32"}


def world(count, seed):
    """A class is a level of red and a direction of fine stripes, so every key of a card matters."""
    labels, random = np.arange(count) % 12, np.random.default_rng(seed)
    pixels = random.normal(128, 10, (count, 32, 32, 3))
    pixels[..., 0] += 30 * (labels % 4 - 1.5)[:, None, None]
    stripes = 20 * (np.arange(32) % 2 - 0.5)[:, None]
    pixels[labels // 4 == 1] += 2 * stripes
    pixels[labels // 4 == 2] += 2 * stripes[:, None]
    return pixels.clip(0, 255).astype(np.uint8), labels


def fitted(mean, std, bgr=False):
    """A random network whose head picks the nearest class mean."""
    torch.manual_seed(0)
    network, (pixels, labels) = find_architecture("resnet-small").build(12, 32).eval(), world(96, 1)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    images = torchvision.transforms.Normalize(mean, std)(images.flip(1) if bgr else images)
    with torch.no_grad():
        features = network.forward_features(images).mean((2, 3))
        means = torch.stack([features[labels == label].mean(0) for label in range(12)])
        network.fc.weight.copy_(means)
        network.fc.bias.copy_(-means.square().sum(1) / 2)
    torch.save(network.state_dict(), "w.pt")
    return network


@pytest.fixture
def images():
    return world(72, 0)


def card(**keys):
    lines = [f"{key} = {value!r}" for key, value in (RIGHT | keys).items()]
    Path("m.toml").write_text("\n".join(['arch = "resnet-small"', 'weights = "w.pt"', *lines]))
    return "m.toml"


def clean(model, images, **settings):
    return spillover.robustness(model, images, out="run", **ATTACK, **settings).table.accuracy[0]


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"mean": [0], "std": [1]}, r"with mean = \[0\.4"),
        ({"channels": "bgr"}, 'with channels = "rgb"'),
        ({"size": 16}, "with size = 32"),
        ({"mean": [0.5], "std": [0.5], "channels": "bgr"}, r'with mean = \[0\.4.*channels = "rgb"'),
    ],
)
def test_a_card_that_an_alternative_beats_is_refused_and_the_alternative_named(
    images, wrong, named
):
    fitted(MEAN, STD)
    with pytest.raises(SpilloverError, match=f"{named}.*--allow-chance"):
        clean(card(**wrong), images)
    assert clean(card(**wrong), images, allow_chance=True) < 80 < clean(card(), images)


def test_a_member_of_an_ensemble_is_checked(images):
    fitted(MEAN, STD)
    Path(card()).rename("right.toml")
    with pytest.raises(SpilloverError, match='Member 2 of .* with channels = "rgb"'):
        clean(f"right.toml+{card(channels='bgr')}", images)


def test_a_right_card_is_checked_cheaply_and_once(images, monkeypatch):
    fitted(MEAN, STD)
    seen, run = [], Trials._run
    monkeypatch.setattr(Trials, "_run", lambda *given: seen.extend(given[2]) or run(*given))
    pixels, labels = images
    noisy = pixels, np.where(np.arange(72) % 5, labels, (labels + 5) % 12)
    clean(card(), noisy)
    assert 64 < len(seen) < 500
    seen.clear()
    clean(card(), noisy)
    assert not seen


def test_a_stated_accuracy_must_lie_in_the_measured_interval(images):
    fitted(MEAN, STD)
    pixels, labels = images
    noisy = pixels, np.where(np.arange(72) % 5, labels, (labels + 5) % 12)
    measured = clean(card(accuracy=85), noisy)
    for stated, cause in ((99, "preprocessing"), (40, "easier images")):
        with pytest.raises(SpilloverError, match=rf"{measured:.1f}%.*interval.*{stated}%.*{cause}"):
            clean(card(accuracy=stated), noisy)


def hollow(build):
    with torch.device("meta"):
        return build().state_dict()


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("resnet34", {"num_classes": 3, "in_chans": 1}, None),
        ("efficientnet_b0", {"num_classes": 1}, None),
        ("convnext_tiny", {"num_classes": 37}, None),
        ("vit_tiny_patch16_224", {"num_classes": 5}, 224),
        ("vit_small_patch16_224", {"img_size": 160}, 160),
    ],
)
def test_timm_architectures_are_identified(name, options, size):
    fits = identifying.identify(hollow(lambda: timm.create_model(name, **options)))
    assert {fit.keys.get("arch"): fit.size for fit in fits}[name] == size


def test_identifying_builds_few_networks(monkeypatch):
    weights = hollow(lambda: torchvision.models.mobilenet_v3_small(num_classes=7))
    identifying.identify(weights)
    built, outline = set(), identifying.outline
    monkeypatch.setattr(identifying, "outline", lambda n, *a: built.add(n) or outline(n, *a))
    (fit,) = identifying.identify(weights)
    assert fit.keys["arguments"] == {"num_classes": 7}
    assert built == {fit.keys["factory"]} == {"torchvision.models:mobilenet_v3_small"}


@pytest.mark.slow
def test_the_index_is_current():
    for name, listed in identifying._index().items():
        assert listed == identifying.signature(identifying.outline(name)), name


@pytest.mark.parametrize(
    ("mean", "std", "channels"), [([0.0], [1.0], "rgb"), ([0.5], [0.5], "bgr")]
)
def test_card_recovers_how_a_network_was_fed(images, mean, std, channels):
    fitted(mean, std, channels == "bgr")
    draft = spillover.card("w.pt", images, out="cards/m.toml")
    written = tomllib.loads(Path("cards/m.toml").read_text())
    expected = {"mean": mean, "std": std, "channels": channels, "size": 32}
    assert written == expected | {"arch": "resnet-small", "weights": "../w.pt"}
    assert clean("cards/m.toml", images) == pytest.approx(draft.evidence.accuracy[0])


def test_the_command_prints_its_evidence_and_names_the_classes_in_the_models_order(cli, images):
    fitted([0.5], [0.25])
    for index, (pixels, label) in enumerate(zip(*images, strict=True)):
        Path(f"data/c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"data/c{label}/{index}.png")
    done = cli("card", "w.pt", "--data", "data", "--out", "m.toml")
    assert done.status == 0 and "ImageNet" in done.out and "bgr" in done.out
    assert spillover.load_model("m.toml").info.classes == tuple(f"c{n}" for n in range(12))


def template(*given):
    draft = spillover.card(*given, out="m.toml", force=True)
    with pytest.raises(SpilloverError):
        spillover.load_model("m.toml")
    return draft.missing


def test_without_evidence_the_card_is_a_template_that_says_what_is_missing(images):
    network = fitted(MEAN, STD)
    missing = template("w.pt")
    assert [*missing] == ["mean", "std"] and "--data" in missing["mean"]
    Path("m.toml").write_text(Path("m.toml").read_text() + f"mean = {MEAN}\nstd = {STD}")
    assert clean("m.toml", images) > 80
    shuffled = images[0], np.random.default_rng(0).permutation(images[1])
    assert "classifies these images" in template("w.pt", shuffled)["mean"]
    network.conv1 = nn.Conv2d(3, 32, 3, bias=False)
    torch.save(network.state_dict(), "w.pt")
    assert "Wrong shape: conv1.weight" in template("w.pt", images)["arch"]
    torch.save(toys.smooth_net().state_dict(), "w.pt")
    assert "No timm or torchvision" in template("w.pt", images)["arch"]


def test_ties_are_settled_only_by_what_is_published():
    usual, draft = Feeding((0.5,), (0.25,), 32), Draft(Path("m.toml"))
    ties = [usual.normalised([0], [1]), usual.normalised([0.5], [0.5])]
    measuring._settle_colouring(draft, usual, ties)
    measuring._settle_size(draft, (32,), [replace(usual, size=size) for size in (128, 160)])
    assert [*draft.missing] == ["mean", "std", "size"] and "-1 to 1" in draft.missing["mean"]
    measuring._settle_colouring(draft, usual, [usual, *ties])
    assert draft.keys["std"] == [0.25] and "0 to 1; -1 to 1" in draft.notes[0]


def test_names_for_one_function_are_no_doubt_but_other_functions_are():
    torch.save(torchvision.models.resnet18().state_dict(), "w.pt")
    draft = spillover.card("w.pt", out="m.toml")
    assert draft.keys["arch"] == "resnet18"
    assert "resnetblur18" in draft.notes[0] and "torchvision" not in draft.notes[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_gets_a_card(images):
    torch.onnx.export(fitted([0], [1]), (torch.rand(8, 3, 32, 32),), "w.onnx", dynamo=False)
    draft = spillover.card("w.onnx", images, out="m.toml")
    assert [draft.keys[key] for key in ("mean", "std", "size")] == [[0], [1], 32]


def test_a_keras_file_gets_a_card():
    from spillover.models.adapters import import_keras

    keras = import_keras()
    inputs = keras.Input((32, 32, 3))
    layers = [keras.layers.Permute((3, 1, 2)), keras.layers.Flatten(), keras.layers.Dense(4)]
    whole = keras.Sequential([inputs, keras.layers.Rescaling(1 / 255), *layers])
    whole.save("w.keras")
    assert spillover.card("w.keras", out="m.toml").keys["size"] == 32


def test_an_existing_file_is_replaced_only_on_request(cli):
    fitted(MEAN, STD)
    Path("m.toml").write_text("mine")
    refused = cli("card", "w.pt", "--out", "m.toml")
    assert refused.status == 2 and "--force" in refused.err and Path("m.toml").read_text() == "mine"
    assert cli("card", "w.pt", "--out", "w.pt", "--force").status == 2
    assert "Fill in: mean, std" in cli("card", "w.pt", "--out", "m.toml", "--force").out
