"""A small world whose answers are known: each class is a noisy template."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.overrides import TorchFunctionMode

SIZE = 12
CLASSES = ("ant", "bee", "cat", "dog")
SHARED = Path(__file__).parents[2] / "shared"


def templates(classes=4):
    return np.random.default_rng(1).choice([-1.0, 1.0], (classes, SIZE, SIZE, 3))


def pixels_and_labels(count=64, classes=4, seed=0):
    labels = np.arange(count) % classes
    noise = np.random.default_rng(seed).normal(0, 25, (count, SIZE, SIZE, 3))
    return (128 + 12 * templates(classes)[labels] + noise).clip(0, 255).astype(np.uint8), labels


def tensors(count=8, classes=4):
    pixels, labels = pixels_and_labels(count, classes)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(labels)


def matcher(seed=0, classes=4, order=None):
    """Correlates an image with each template. The seed blurs them, so that models differ."""
    weights = templates(classes) + np.random.default_rng(seed).normal(
        0, 1, (classes, SIZE, SIZE, 3)
    )
    weights = torch.tensor(weights[order or slice(None)]).float().permute(0, 3, 1, 2).flatten(1) / 4
    layer = nn.Linear(weights.shape[1], classes)
    layer.weight.data, layer.bias.data = weights, -weights.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer)


def smooth_net(seed=0, classes=4):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(),
        nn.Linear(8 * (SIZE - 2) ** 2, classes),
    ).eval()  # fmt: skip


def write_folders(root, names=CLASSES, count=64, seed=0):
    pixels, labels = pixels_and_labels(count, len(names), seed)
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index:03d}.png")
    return root


def write_card(path, seed=0, extra=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'factory = "toys:matcher"\narguments = {{seed = {seed}}}\n{extra}\n')
    return path


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reading = {"item", "tolist", "nonzero", "cpu", "__bool__", "__float__", "__int__"}
        self.count += getattr(func, "__name__", "") in reading
        return func(*args, **(kwargs or {}))


def traced(network, example):
    """As TorchScript, which torch 2.16 still runs but no longer names in public."""
    return torch.jit._trace.trace(network, example)
