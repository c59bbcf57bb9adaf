"""Put trained CIFAR-10 models into the package: fp16 weights, and their accuracy as shipped.

spillover run cifar10 --data CIFAR10 --out runs/cifar10
python scripts/ship_zoo.py CIFAR10 runs/cifar10/models/*

Without folders, it measures the shipped models again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import spillover
from spillover.files import write_json
from spillover.models import trained_format, zoo
from spillover.models.checkpoints import read_weights
from spillover.models.trained import write_weights


def ship(source: Path, data: str) -> None:
    record = trained_format.read_finished(source)
    name = f"cifar10/{record['arch']}-{record['training'].lower()}"
    folder = zoo.SHIPPED_FOLDER / name
    weights = read_weights(source / trained_format.BEST)
    halved = {key: t.half() if t.is_floating_point() else t for key, t in weights.items()}
    assert all(tensor.isfinite().all() for tensor in halved.values())
    write_weights(folder / trained_format.BEST, halved)
    # They all trained on the same images, so they share one list.
    shutil.copyfile(source / record["seen"], folder.parent / trained_format.SEEN)
    record["seen"] = f"../{trained_format.SEEN}"
    write_json(folder / trained_format.DESCRIPTION, record)
    measure(name, data)


def measure(name: str, data: str) -> None:
    folder = zoo.SHIPPED_FOLDER / name
    record = trained_format.read_description(folder)
    with tempfile.TemporaryDirectory() as out:
        table = spillover.robustness(name, data, eps="2/255", out=out).table
    clean, left = table.accuracy.round(2)
    record["test"] = {"images": int(table.n[0]), "clean": clean}
    record["test"] |= {"attack": table.attack[1], "attacked": left, "eps": "2/255"}
    write_json(folder / trained_format.DESCRIPTION, record)
    print(name, record["test"], flush=True)


if __name__ == "__main__":
    for path in sys.argv[2:]:
        ship(Path(path), sys.argv[1])
    for name in () if sys.argv[2:] else zoo.shipped():
        measure(name, sys.argv[1])
