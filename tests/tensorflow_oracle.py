"""Runs under TensorFlow's own Python: FOLDER, then any number of NAME:SIZE:LAYOUT.

For each, writes Keras 2 weights, and images with TensorFlow's probabilities and gradients.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras


def randomised(network, images):
    """Fresh layers are nearly all alike, and a fresh deep network forgets its input."""
    random = np.random.default_rng(0)
    for weight in network.trainable_weights:
        if weight.shape.rank == 1:
            centre = 0.5 if "gamma" in weight.name else 0.1
            weight.assign(random.normal(centre, 0.1, weight.shape))
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(images, training=True)
    for weight in network.non_trainable_weights:
        if "moving_variance" in weight.name:
            weight.assign(weight + 0.1 * tf.reduce_mean(weight))
    return network


def write(folder, name, size, layout):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    build, shape = getattr(keras.applications, name), (size, size, 3)
    preprocess = sys.modules[build.__module__].preprocess_input
    coarse = tf.random.uniform((8, 5, 5, 3), 0, 200)
    pixels = tf.round(tf.image.resize(coarse, shape[:2]) + tf.random.uniform((8, *shape), 0, 55))
    classes = 1000 if layout == "paper" else 7
    network = build(weights=None, input_shape=shape, classes=classes)
    network = randomised(network, preprocess(pixels))
    model = keras.Sequential([keras.layers.Lambda(preprocess, input_shape=shape), network])
    (model if layout == "paper" else network).save_weights(folder / f"{name}.h5")
    pixels = pixels[:2]
    with tf.GradientTape() as tape:
        tape.watch(pixels)
        probabilities = model(pixels, training=False)
        loss = tf.math.log(probabilities[:, 3])
    gradient = tape.gradient(loss, pixels)
    np.savez(folder / name, pixels=pixels, probabilities=probabilities, gradient=gradient)


if __name__ == "__main__":
    for case in sys.argv[2:]:
        name, size, layout = case.split(":")
        write(Path(sys.argv[1]), name, int(size), layout)
