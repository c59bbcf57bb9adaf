"""Defences in front of a model, against Pillow, SciPy and their own definitions."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from scipy.fft import dctn, idctn

import spillover
from spillover import SpilloverError, attacks
from spillover.models import defences

FAST = {"attacks": "mi-fgsm", "steps": 2, "eps": "12/255"}


def test_jpeg_is_pillows():
    pixels, buffer = toys.pixels_and_labels(1)[0][0], io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=40)
    ours = defences.jpeg(toys.tensors(1)[0], 40)[0].permute(1, 2, 0) * 255
    assert np.array_equal(ours.round(), np.array(Image.open(buffer)))


def test_bit_depth_leaves_that_many_bits():
    ramp = torch.linspace(0, 1, 256).view(1, 1, 16, 16)
    assert torch.allclose(defences.bit_depth(ramp, 3).unique(), torch.arange(8) / 7)


def test_feature_distillation_quantises_scipys_dct():
    block = toys.tensors(1)[0][..., :8, :8].double()
    steps = np.full((8, 8), 30.0)
    steps[:4, :4] = 25
    kept = np.round(dctn(255 * block.numpy(), axes=(2, 3), norm="ortho") / steps) * steps
    expected = idctn(kept, axes=(2, 3), norm="ortho").clip(0, 255) / 255
    assert np.allclose(defences.feature_distillation(block), expected, atol=1e-6)


def test_resize_pad_covers_the_published_share_of_its_canvas():
    torch.manual_seed(0)
    images = torch.linspace(0.5, 1, 40).view(-1, 1, 1, 1).expand(-1, 1, 299, 299)
    sides = 331 * (defences.resize_pad(images) / images).mean((1, 2, 3)).sqrt()
    assert 309.5 < sides.min() < 313 and 327 < sides.max() < 330.5


def test_smoothing_adds_noise_of_its_sigma():
    torch.manual_seed(0)
    images = toys.tensors(32)[0]
    assert (defences.smoothing(images, 0.3) - images).std() == pytest.approx(0.3, rel=0.03)


def test_one_crafting_serves_every_defence_and_controls_pass_through(data, cards, work):
    Path("wiping.py").write_text("def blank(images):\n    return images * 0 + 0.5\n")
    table = spillover.transfer(
        data, surrogates=cards[0], targets=cards[:2], defence=["bit-depth,bits=3", "wiping:blank"],
        out="run", **FAST,
    ).table  # fmt: skip
    assert work.crafted.count("a") == 1
    blanked = table[table.defence == "wiping:blank"]
    assert set(blanked.accuracy) == {25} and set(blanked.success_rate.dropna()) == {0}
    own = table[(table.surrogate == "a") & (table.target == "a")].set_index("defence")
    assert own.role.to_dict() == {
        "": "white-box",
        "bit-depth": "transfer",
        "wiping:blank": "transfer",
    }


@pytest.mark.parametrize("defence", ["resize-pad", "smoothing,sigma=2,votes=3"])
def test_a_random_defence_is_seeded(data, cards, defence):
    def predictions(out, seed):
        torch.seed()
        rows = spillover.transfer(
            data, surrogates=cards[0], targets=cards[1], defence=defence, seed=seed, out=out, **FAST
        ).predictions
        return rows[rows.defence != ""].sort_values(["attack", "image"]).prediction.tolist()

    assert predictions("one", 0) == predictions("two", 0) != predictions("three", 1)


@pytest.mark.parametrize("defence", ["jpeg,quality=90", "bit-depth", "feature-distillation"])
def test_the_gradient_passes_straight_through_a_defence_that_has_none(defence):
    model, (images, labels) = spillover.load_model(toys.matcher(), defence=defence), toys.tensors()
    assert (model.predict(images) == labels).all()
    assert (model.predict(attacks.pgd(model, images, labels, 0.15)) != labels).all()


def test_a_cards_defence_is_part_of_its_model(data, cards, tmp_path):
    behind = toys.write_card(tmp_path / "behind.toml", 0, 'defence = "bit-depth,bits=2"')
    table = spillover.transfer(data, surrogates=cards[0], targets=behind, out="run", **FAST).table
    assert table.iloc[-1][["role", "same_weights"]].tolist() == ["transfer", True]


@pytest.mark.parametrize(
    ("defence", "message"),
    [("jpg", "jpeg"), ("jpeg,quality=0", "quality"), (lambda images: images * 255, "floats in")],
)
def test_a_bad_defence_is_named(defence, message):
    with pytest.raises(SpilloverError, match=message):
        spillover.load_model(toys.matcher(), defence=defence)(toys.tensors()[0])
