"""Published weights: their names, and how photographs reach them."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import timm
import toys
from PIL import Image

import spillover
from spillover import SpilloverError
from spillover.data.pixels import fit
from spillover.models.architectures import find_architecture

ATTACK = {"attacks": "fgsm", "eps": "8/255", "limit": 8}


@pytest.fixture
def offline(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **options: create(name, **options))


def test_a_bare_name_records_its_tag(offline):
    assert spillover.load_model("test_resnet").info.source == "test_resnet.r160_in1k"


def test_a_deprecated_name_is_its_successor(offline):
    model = spillover.load_model("adv_inception_v3")
    assert (model.info.source, model.size) == ("inception_v3.tf_adv_in1k", 299)
    assert model.info.training == "AT"
    for old, new in list(timm.models.get_deprecated_models().items())[::20]:
        assert find_architecture(old) == find_architecture(new)


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (299, 299), (100, 141), (256, 301)])
@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet50.tv_in1k", "convnext_base.fb_in22k_ft_in1k_384"]
)
def test_a_photograph_is_fitted_as_timm_fits_it(name, shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    config = timm.data.resolve_data_config({}, timm.models.get_pretrained_cfg(name).to_dict())
    theirs = timm.data.create_transform(**config, normalize=False)(Image.fromarray(pixels))
    architecture = find_architecture(name)
    ours = fit(pixels, (architecture.size, architecture.size), architecture.resize)
    assert np.array_equal(ours, theirs.permute(1, 2, 0))


@pytest.fixture
def framed():
    """The toy images inside a wide border, which only a crop of a half removes."""
    pixels, labels = toys.pixels_and_labels(8)
    for index, image in enumerate(np.pad(pixels, [(0, 0), (6, 6), (6, 6), (0, 0)])):
        folder = Path("framed", toys.CLASSES[labels[index]])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    return "framed"


def card(name, fraction, seed=0):
    return toys.write_card(
        Path(f"{name}.toml"), seed, f'size = 12\nresize = "crop,fraction={fraction}"'
    )


def resize_of(run):
    return tomllib.loads(Path(run, "study.toml").read_text())["resize"]


def test_a_study_crops_photographs_as_its_model_does_and_nothing_twice(framed):
    model = card("half", 0.5)
    crafted = spillover.craft(model, framed, out="set", **ATTACK).table
    assert crafted.accuracy[crafted.attack == "clean"].item() == 100
    # Pairing checks the budget, so it holds only if the clean images are cropped alike.
    paired = spillover.transfer(
        framed, examples="set", targets=[model, card("whole", 1, 1)], out="pair"
    )
    scored = paired.table.query("attack == 'fgsm' and target == 'half'")
    assert scored.accuracy.item() == crafted.accuracy[crafted.attack == "fgsm"].item()
    assert resize_of("set") == resize_of("pair") == "crop,fraction=0.5"


def test_images_at_the_models_size_keep_their_jobs(data, work):
    spillover.robustness(card("m", 1), data, out="run", **ATTACK)
    work.crafted.clear()
    spillover.robustness(card("m", 0.5), data, out="run", **ATTACK)
    assert not work.crafted and resize_of("run") == "crop"


def test_models_that_disagree_share_the_widest_crop_and_the_report_says_so(framed):
    models = [card("half", 0.5), card("most", 0.9, 1)]
    spillover.robustness(models, framed, out="run", **ATTACK)
    assert resize_of("run") == "crop,fraction=0.9"
    assert "pipelines for: half (crop,fraction=0.5)." in Path("run/report.html").read_text()


def test_a_run_keeps_its_crop_when_models_are_added_and_a_stated_one_wins(framed):
    spillover.robustness(card("half", 0.5), framed, out="run", **ATTACK)
    spillover.robustness([card("half", 0.5), card("whole", 1, 1)], framed, out="run", **ATTACK)
    assert resize_of("run") == "crop,fraction=0.5"
    spillover.robustness(card("half", 0.5), framed, out="run", resize="crop", **ATTACK)
    assert resize_of("run") == "crop"


@pytest.mark.parametrize("resize", ["stretch", "crop,fraction=87.5", "crop,fraction=0"])
def test_an_unknown_way_to_resize_is_refused(data, resize):
    with pytest.raises(SpilloverError, match="no way to resize"):
        spillover.robustness(toys.matcher(), data, out="run", resize=resize)
