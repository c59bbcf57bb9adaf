"""Synthetic records, for the analysis and the report."""

from dataclasses import replace

import numpy as np

import spillover
from spillover.models.info import ModelInfo
from spillover.store.record import Cell, Record, write_record
from spillover.store.run_folder import RunFolder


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


def first(count, of=100):
    """Right on the first `count` images."""
    return np.arange(of) < count


def opened(record, path):
    folder = RunFolder(path)
    folder.mark()
    write_record(folder, replace(record, digests=record.images))
    return spillover.Results(path)


def rivals(left, clean=None, attacks=None):
    """`left` gives, for each attack from s-ST, how many of 100 images each target keeps."""
    targets = list(next(iter(left.values())))
    models = {name: ModelInfo(name, name) for name in ["s-ST", *targets]}
    cells = [cell("", t, first((clean or {}).get(t, 100)), "clean", 0.0) for t in targets]
    cells += [
        cell("s-ST", target, first(kept), attack)
        for attack, own in left.items()
        for target, kept in own.items()
    ]
    described = {label: {"name": label} for label in left} | (attacks or {})
    return replace(record_of(models, cells), attacks=described)


def audited(models, members=("standard", "robust"), **audit):
    """`models` gives what each keeps of 100 images: clean, under the panel's sets, and white-box
    at 4/255; and what its own sets leave the panel. The first is the audited one.
    """
    labels, cells = np.arange(100) % 2, []
    panel = {name: (90, 40, 50 * ("robust" in name), 40) for name in members}

    def add(surrogate, target, kept, attack="mig", eps=16 / 255, **facts):
        made = cell(surrogate, target, first(kept), attack, eps)
        cells.append(replace(made, predictions=made.predictions ^ labels, **facts))

    for name, (clean, transferred, white_box, spared) in (models | panel).items():
        add("", name, clean, "clean", 0.0, norm="")
        add("", name, clean, "noise")
        add(name, name, white_box // 10)
        for level, kept in ((4, white_box), (16, white_box // 10)):
            add(name, name, kept, "cascade", level / 255, stages={"steps": [100, 100 - kept]})
        for member in (member for member in panel if member != name):
            if name in models:
                add(member, name, transferred)
            add(name, member, spared)
    record = record_of({name: ModelInfo(name, name) for name in models | panel}, cells)
    model, *others = models
    facts = {"model": model, "others": others, "panel": list(panel), "missing": []}
    facts |= {"robust_eps": 4 / 255, "max_propensity": None}
    return replace(record, labels=labels, audit=facts | audit)


def hardened(worst_case=70, **changes):
    history = [(0, 90, 20, False), (1, 83, 68, False), (0.85, 87, 66, True)]
    columns = ("share", "held_out_accuracy", "held_out_transfer_accuracy", "best")
    facts = {
        "gained": True,
        "allowed_clean_loss": 5,
        "trained_against": ["one", "two"],
        "trained_attacks": ["mi-fgsm"],
        "history": [dict(zip(columns, row, strict=True)) for row in history],
        "checks": {
            "label_leak": {"value": 52, "low": 42, "high": 62, "chance": 50},
            "adaptive": "tuned",
        },
    }
    models = {"result": (88, worst_case, 10, 81), "net": (90, 20, 0, 36), "tuned": (89, 60, 0, 54)}
    return audited(models, hardening=facts | changes)


def dosed(left):
    """`left` gives, for each training level, what its examples leave an AT target."""
    models = twins(["denA"])
    cells = [cell("", "denA-AT", first(90), "clean", 0.0)]
    for level, kept in left.items():
        name = f"net{level}"
        models[name] = trained(name, level, 0)
        cells += [cell(name, "denA-AT", first(kept)), cell(name, name, first(level), "pgd")]
    return record_of(models, cells)
