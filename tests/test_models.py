"""Users' own models and files."""

import argparse
import os
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import toys
from torch import nn

import spillover
from spillover import SpilloverError, attacks
from spillover.models.architectures import find_architecture

MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
NORMALISATION = "mean = [0.4, 0.5, 0.6]\nstd = [0.2, 0.3, 0.4]\n"
IMAGES, LABELS = toys.tensors()


@pytest.fixture(autouse=True)
def as_exact_as_a_cpu():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def network():
    return find_architecture("resnet-small").build(7, 12).eval()


def card(weights, rest=NORMALISATION, arch="resnet-small"):
    Path("card.toml").write_text(f'arch = "{arch}"\nweights = "{weights}"\nsize = 12\n{rest}')
    return "card.toml"


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def madry(state, **options):
    state = prefixed("model.", state) | {"normalizer.new_mean": MEAN, "normalizer.new_std": STD}
    attacker = {key.replace("normalizer", "normalize"): value for key, value in state.items()}
    return {"model": prefixed("module.", state | prefixed("attacker.", attacker)), "epoch": 90}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("file", "layout"),
    [
        ("w.pt", lambda s: s),
        ("w.pth", lambda s: prefixed("module._orig_mod.", s)),
        ("w.ckpt", lambda s: {"state_dict": prefixed("model.", s), "epoch": 3}),
        (
            "w.pth.tar",
            lambda s: {
                "model": s,
                "args": argparse.Namespace(lr=Path("a")),
                "best": np.float64(1),
                "seen": np.ones(2),
            },
        ),
        ("w.ckpt", madry),
    ],
)
def test_checkpoint_layouts(network, file, layout, zipped):
    torch.save(layout(network.state_dict()), file, _use_new_zipfile_serialization=zipped)
    model = spillover.load_model(card(file, "" if layout is madry else NORMALISATION))
    assert torch.allclose(model(IMAGES), network((IMAGES - MEAN) / STD), atol=1e-5)


def test_robust_zoo_names_load_files_of_the_published_layout(monkeypatch):
    network, asked = timm.create_model("resnet18").eval(), []
    torch.save(madry(network.state_dict()), "file.ckpt")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or "file.ckpt"
    )
    model, images = spillover.load_model("robust/resnet18-eps4"), torch.rand(1, 3, 224, 224)
    assert asked == [("madrylab/robust-imagenet-models", "resnet18_linf_eps4.0.ckpt")]
    assert model.info.training == "AT"
    assert torch.allclose(model(images), network((images - MEAN) / STD), atol=1e-4)


def test_a_mismatch_names_the_keys_and_normalisation_is_never_guessed(network):
    state = network.state_dict()
    safetensors.torch.save_file(state, "good.safetensors")
    with pytest.raises(SpilloverError, match="never guessed"):
        spillover.load_model(card("good.safetensors", ""))
    state["stem.weight"] = state.pop("conv1.weight")
    torch.save(state, "bad.pt")
    with pytest.raises(SpilloverError, match=r"Missing: conv1\.weight\. Unexpected: stem\.weight"):
        spillover.load_model(card("bad.pt"))


def test_loading_runs_no_code(network):
    class Trap:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    torch.save({"model": network.state_dict(), "x": Trap(open, ("sprung", "w"))}, "quiet.pt")
    spillover.load_model(card("quiet.pt"))
    torch.save({"model": network.state_dict(), "x": Trap(os.mkdir, ("sprung",))}, "loud.pt")
    with pytest.raises(SpilloverError, match="without running code"):
        spillover.load_model(card("loud.pt"))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("file", ["w.pt", "w.safetensors"])
def test_files_that_are_not_weights_are_named(network, file):
    (safetensors.torch.save_file if "safe" in file else torch.save)(network.state_dict(), file)
    Path(file).write_bytes(Path(file).read_bytes()[:50_000])
    with pytest.raises(SpilloverError, match="truncated"):
        spillover.load_model(card(file))
    Path(file).write_text("\n<!DOCTYPE html><html>Sign in</html>")
    with pytest.raises(SpilloverError, match="HTML page"):
        spillover.load_model(card(file))


def test_a_pickled_module_gets_instructions(network):
    torch.save(network, "whole.pt")
    with pytest.raises(SpilloverError, match=r"whole pickled module.*state_dict\(\)"):
        spillover.load_model(card("whole.pt"))


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner, self.wrap = toys.matcher(), wrap

    def forward(self, x):
        return self.wrap(self.inner(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: z.softmax(1),
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
        lambda z: z.log_softmax(1),
        lambda z: (z, None),
        lambda z: SimpleNamespace(logits=z),
        lambda z: namedtuple("Outputs", "aux logits")(None, z),
        lambda z: {"logits": z},
    ],
)
def test_any_form_of_output_is_attacked_as_logits(wrap):
    expected = attacks.mig(toys.matcher(), IMAGES, LABELS, 0.05, 3, 3)
    found = attacks.mig(Returning(wrap), IMAGES, LABELS, 0.05, 3, 3)
    assert torch.isclose(found, expected).float().mean() > 0.999


def test_a_single_sigmoid_output_is_two_classes():
    model = spillover.load_model(Returning(lambda z: (z[:, 1] - z[:, 0]).sigmoid()))
    assert model.predict(IMAGES[:2]).tolist() == [0, 1]


def test_a_background_class_is_dropped():
    network = toys.matcher(classes=1001)
    assert torch.equal(spillover.load_model(network)(IMAGES), network(IMAGES)[:, 1:])


def test_greyscale_models_see_luma_and_can_be_attacked():
    network = timm.create_model("resnet10t", in_chans=1, num_classes=4).eval()
    torch.save(network.state_dict(), "grey.pt")
    model = spillover.load_model(card("grey.pt", "mean = 0.5\nstd = 0.25", "resnet10t"))
    grey = IMAGES[:, :1]
    assert torch.allclose(model(grey.expand(-1, 3, -1, -1)), network((grey - 0.5) * 4), atol=1e-4)
    assert (attacks.fgsm(model, IMAGES, LABELS, 0.03) != IMAGES).any()


def test_nan_logits_are_no_prediction(data):
    model = Returning(lambda z: z.index_fill(1, z.new_zeros(1).long(), float("nan")))
    assert spillover.load_model(model).predict(IMAGES).tolist() == [-1] * 8
    with pytest.raises(SpilloverError, match="NaN"):
        spillover.robustness(model, data, out="run")


def test_a_model_that_rounds_its_input_is_not_called_robust(data):
    model = toys.matcher()
    model.register_forward_pre_hook(lambda module, inputs: (inputs[0] * 255).round() / 255)
    with pytest.raises(SpilloverError, match="no usable gradient"):
        spillover.robustness(model, data, attacks="pgd", out="run")
    assert spillover.robustness(model, data, eps=0.2, out="run").table.accuracy[1] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_is_a_target_and_not_a_surrogate(data, cards):
    torch.onnx.export(toys.matcher(1), (IMAGES[:3],), "b.onnx", dynamo=False)
    Path("deployed.toml").write_text('weights = "b.onnx"\nmean = [0]\nstd = [1]')
    results = spillover.transfer(
        data, surrogates=cards[0], targets=[cards[1], "deployed.toml"], out="run"
    )
    assert results.matrix().loc["deployed"].tolist() == results.matrix().loc["b"].tolist()
    with pytest.raises(SpilloverError, match="forward only"):
        spillover.transfer(data, surrogates="deployed.toml", targets=cards[0], out="run")
    card = spillover.audit(
        "deployed.toml", data, panel=[cards[2]], out="audit", max_propensity=100
    ).scorecard
    assert card.worst_case and card.propensity is None and not card.passed


def test_a_transformers_classifier_brings_its_preprocessing():
    import transformers

    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
        image_size=12, patch_size=4, id2label=dict(enumerate(toys.CLASSES)),
    )  # fmt: skip
    torch.manual_seed(0)
    network = transformers.ViTForImageClassification(config).eval()
    # Untrained scores can all lie in [0,1], where they would pass for probabilities.
    network.classifier.bias.data[0] = -1
    processor = transformers.ViTImageProcessor(
        size=12, image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 1, 2]
    )
    network.save_pretrained("hub")
    processor.save_pretrained("hub")
    model = spillover.load_model("transformers:hub")
    expected = network(**processor(list(toys.pixels_and_labels(8)[0]), return_tensors="pt")).logits
    assert (model.info.classes, model.info.kind) == (toys.CLASSES, "vit")
    assert torch.allclose(model(IMAGES), expected, atol=1e-5)


def test_wrong_names_and_failed_downloads_are_explained(monkeypatch):
    with pytest.raises(SpilloverError, match=r"Did you mean 'resnet18\.a1_in1k'"):
        spillover.load_model("resnet18.a1_1k")
    with pytest.raises(SpilloverError, match="no pretrained weights"):
        spillover.load_model("NASNetMobile")
    with pytest.raises(SpilloverError, match="does not exist"):
        spillover.load_model("./gone")
    with pytest.raises(SpilloverError, match="unknown key 'meen'. Did you mean 'mean'"):
        spillover.load_model(card("w.pt", "meen = [1]"))

    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(SpilloverError, match="Could not download .*no route"):
        spillover.load_model("resnet18")


def test_a_stock_factory_needs_its_normalisation_stated():
    Path("stock.toml").write_text('factory = "torchvision.models:squeezenet1_1"')
    with pytest.raises(SpilloverError, match="never guessed"):
        spillover.load_model("stock.toml")


def test_two_factories_of_one_name_are_not_confused():
    for folder in map(Path, "xy"):
        folder.mkdir()
        (folder / "namesake.py").write_text("from toys import matcher as build")
        (folder / "card.toml").write_text('factory = "namesake:build"')
    spillover.load_model("x/card.toml")
    with pytest.raises(SpilloverError, match="both the module namesake"):
        spillover.load_model("y/card.toml")
