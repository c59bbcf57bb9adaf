"""Weights that Keras 2 wrote, held to TensorFlow's own outputs and gradients."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import spillover

pytestmark = pytest.mark.slow

TENSORFLOW = Path(__file__).parents[1] / ".venv/tensorflow/bin/python"
PAPER = [
    "DenseNet121", "ResNet50", "ResNetRS50", "EfficientNetB0", "EfficientNetV2B0",
    "EfficientNetV2S", "MobileNet", "MobileNetV3Small", "NASNetMobile",
]  # fmt: skip
CASES = {
    **dict.fromkeys(PAPER, (64, "paper")),
    "MobileNetV2": (224, "paper"),
    "InceptionV3": (107, "bare"),
    "Xception": (71, "bare"),
    "ResNet50V2": (64, "bare"),
    "ConvNeXtTiny": (32, "bare"),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not TENSORFLOW.exists():
        pytest.skip("needs TensorFlow's environment, which `make test-slow` makes")
    folder = tmp_path_factory.mktemp("tensorflow")
    cases = [f"{name}:{size}:{layout}" for name, (size, layout) in CASES.items()]
    script = Path(__file__).with_name("tensorflow_oracle.py")
    subprocess.run([TENSORFLOW, script, folder, *cases], check=True)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_tensorflows(written, name):
    size, layout = CASES[name]
    card = written / f"{name}.toml"
    arch = name if layout == "paper" else f"keras:{name}"
    card.write_text(f'arch = "{arch}"\nweights = "{name}.h5"\n' + f"size = {size}" * (size != 224))
    model = spillover.load_model(card, device="cpu")
    given = {key: torch.from_numpy(x) for key, x in np.load(written / f"{name}.npz").items()}
    pixels = given["pixels"].requires_grad_()
    found = model(pixels.permute(0, 3, 1, 2) / 255).log_softmax(1)
    (gradient,) = torch.autograd.grad(found[:, 3].sum(), pixels)

    expected = given["probabilities"].log()
    error, between_images = (found - expected).abs().max(), expected.diff(dim=0).abs().max()
    gradient_error = (gradient - given["gradient"]).norm() / given["gradient"].norm()
    print(f"{name}: {error:.1e} of {between_images:.1e}, gradient {gradient_error:.1e}")
    assert model.size == size
    assert error < 1e-3 * between_images
    # Rounding can tip a ReLU either way, which moves a gradient far more than an output.
    assert gradient_error < 0.02
