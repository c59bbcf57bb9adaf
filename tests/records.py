"""Synthetic records, for the analysis and the report."""

import numpy as np

from spillover.models.info import ModelInfo
from spillover.store.record import Cell, Record


def twins(archs):
    return {
        f"{arch}-{training}": ModelInfo(
            f"{arch}-{training}",
            arch,
            arch[:3],
            "vit" if "vit" in arch.lower() else "cnn",
            training,
            parameters=1000 + index,
        )
        for index, arch in enumerate(archs)
        for training in ("ST", "AT")
    }


def trained(name, level, seed):
    training = "AT" if level else "ST"
    record = {"method": "free" if level else "standard", "training": training, "history": []}
    record |= {"options": {"eps": f"{level or 2}/255", "seed": seed}, "recipe": {}, "images": {}}
    return ModelInfo(name, "resA", training=training, weights=[name], trained=record)


def cell(surrogate, target, right, attack="mig", eps=16 / 255):
    role = attack if not surrogate else "white-box" if surrogate == target else "transfer"
    return Cell(
        surrogate,
        target,
        attack,
        eps,
        role,
        np.arange(len(right)),
        1 - right.astype(int),
        1.0,
        20.0,
    )


def record_of(models, cells):
    count = max(len(each.images) for each in cells)
    return Record(
        models, [f"{i}.png" for i in range(count)], np.zeros(count, int), cells, ["a", "b"]
    )


def simulated(models, accuracy, images, random):
    """Some images are harder for every pair, as in real runs, so the pairing matters."""
    hardness = random.random(images)

    def right(share):
        return np.where(random.random(images) < 0.7, hardness, random.random(images)) < share

    cells = [cell("", name, right(0.9), "clean", 0.0) for name in models]
    cells += [
        cell(s.name, t.name, right(accuracy(s, t)))
        for s in models.values()
        for t in models.values()
    ]
    return record_of(models, cells)
