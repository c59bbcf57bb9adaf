"""ResNet-RS (Bello et al., 2021), which Keras 2 had among its applications and Keras 3 has not.

A file's weights are matched to layers by their depth in the graph, so even the layers that do
nothing here stand where Keras 2 had them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from spillover.models.adapters import import_keras
from spillover.models.feeding import IMAGENET

BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def preprocess_input(pixels: Any) -> Any:
    return pixels


def _builder(blocks: tuple[int, ...]) -> Callable[..., Any]:
    def build(*, input_shape: Any, classes: int, **_: Any) -> Any:
        keras = import_keras()
        layers = keras.layers
        images = keras.Input(input_shape or (224, 224, 3))
        mean, std = IMAGENET
        variance = [each**2 for each in std]
        x = layers.Rescaling(1 / 255)(images)
        x = layers.Normalization(mean=mean, variance=variance)(x)
        for width, stride in ((32, 2), (32, 1), (64, 1), (64, 2)):
            x = layers.ReLU()(_normalised_convolution(layers, x, width, 3, stride))
        for stage, count in enumerate(blocks):
            for block in range(count):
                x = _bottleneck(layers, x, 64 << stage, 2 if stage and not block else 1)
        return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))

    return build


def _normalised_convolution(layers: Any, x: Any, width: int, kernel: int, stride: int = 1) -> Any:
    x = layers.ZeroPadding2D(kernel // 2)(x) if stride > 1 else x
    x = layers.Conv2D(width, kernel, stride, "valid" if stride > 1 else "same", use_bias=False)(x)
    return layers.BatchNormalization(epsilon=1e-5)(x)


def _bottleneck(layers: Any, x: Any, width: int, stride: int) -> Any:
    convolve = partial(_normalised_convolution, layers)
    shortcut = layers.AveragePooling2D(2, padding="same")(x) if stride > 1 else x
    shortcut = shortcut if x.shape[-1] == 4 * width else convolve(shortcut, 4 * width, 1)
    x = layers.ReLU()(convolve(x, width, 1))
    x = layers.ReLU()(convolve(x, width, 3, stride))
    x = convolve(x, 4 * width, 1)
    gate = layers.Reshape((1, 1, 4 * width))(layers.GlobalAveragePooling2D()(x))
    gate = layers.Conv2D(width, 1, activation="relu")(gate)
    gate = layers.Conv2D(4 * width, 1, activation="sigmoid")(gate)
    x = layers.Dropout(0)(layers.Multiply()([x, gate]))
    return layers.ReLU()(layers.Add()([x, shortcut]))


BUILDERS = {f"ResNetRS{depth}": _builder(blocks) for depth, blocks in BLOCKS.items()}
