"""Arrays on disk and data from Python give the same images and labels, or a reason."""

import io
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

from spillover import SpilloverError
from spillover.data.images import load_images
from spillover.data.pixels import encode
from spillover.data.sources import open_data

PIXELS, LABELS = toys.pixels_and_labels(8)
IMAGES, TARGETS = toys.tensors()
DATASET = TensorDataset(IMAGES, TARGETS)
ROWS = [{"image": Image.fromarray(x), "label": y} for x, y in zip(PIXELS, LABELS, strict=True)]
NAMES = [toys.CLASSES[label] for label in LABELS]


def holds(data, rows=slice(None), use="evaluate", pixels=PIXELS, labels=LABELS):
    images = load_images(open_data(data, use))
    read = images.read(range(len(images)), (12, 12), "crop")
    return np.array_equal(read, pixels[rows]) and np.array_equal(images.labels, labels[rows])


FORMS = {
    "tensors": (IMAGES, TARGETS),
    "arrays": [PIXELS, LABELS[:, None]],
    "lists": (list(PIXELS), NAMES),
    "columns": {"images": PIXELS, "labels": LABELS},
    "frame": pd.DataFrame({"image": list(PIXELS), "label": NAMES}, index=range(8, 0, -1)),
    "dicts": ROWS,
    "splits": {"train": ROWS[:2], "test": ROWS},
    "half": (IMAGES.half(), TARGETS),
    "shuffled": DataLoader(DATASET, 3, shuffle=True, drop_last=True),
    "unbatched": DataLoader(DATASET, None),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_from_python(form):
    assert holds(FORMS[form])


def test_two_rows_are_not_taken_for_images_and_labels():
    assert holds([DATASET[0], DATASET[1]], slice(2)) and holds((IMAGES[:2], [0, 1]), slice(2))


def test_bfloat16():
    rounded = (IMAGES.bfloat16().float() * 255).round().byte().permute(0, 2, 3, 1).numpy()
    assert holds(TensorDataset(IMAGES.bfloat16(), TARGETS), pixels=rounded)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": torch_data.SubsetRandomSampler([6, 1, 3]), "batch_size": 2, "drop_last": True},
        {"batch_sampler": [[6, 1], [3]]},
    ],
)
def test_a_loader_gives_the_rows_that_it_draws(options):
    state = torch.get_rng_state()
    assert holds(DataLoader(DATASET, **options), [1, 3, 6])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("pack", [lambda x, y: (x, y), lambda x, y: {"pixel_values": x, "y": y}])
def test_a_loaders_collate_function_is_applied(pack):
    def collate(rows):
        return pack(IMAGES[rows], 3 - TARGETS[rows])

    assert holds(DataLoader(range(8), 4, shuffle=True, collate_fn=collate), labels=3 - LABELS)


class Streamed(torch_data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)

    def __len__(self):
        return 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, TARGETS[:5]), "8 images and 5 labels"),
        ((IMAGES, TARGETS / 2), "whole number"),
        (IMAGES, r"give \(images, labels\)"),
        ([{"photo": PIXELS[0], "label": 0}], "keys image and label; it has photo"),
        (DataLoader(Streamed()), "give a list"),
        (DataLoader(DATASET, sampler=torch_data.DistributedSampler(DATASET, 2, 0, False)), "proc"),
        (
            DataLoader(range(999), sampler=torch_data.RandomSampler(range(999), True, 9)),
            "each pass",
        ),
    ],
)
def test_what_cannot_be_read_says_why(data, message):
    with pytest.raises(SpilloverError, match=message):
        open_data(data)


def test_a_trimmed_image_folder(tmp_path):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(toys.write_folders(tmp_path / "data", count=8))
    dataset.samples = dataset.samples[::-2]
    assert holds(dataset, [7, 6, 5, 4]) and open_data(dataset).classes == toys.CLASSES


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    features = {"photo": datasets.Image(), "label": datasets.ClassLabel(names=[*toys.CLASSES])}
    cells = {"photo": [{"bytes": encode(x), "path": None} for x in PIXELS], "label": LABELS}
    table = datasets.Dataset.from_dict(cells, datasets.Features(features))
    changed = table.with_transform(lambda rows: {"image": rows["photo"], "label": rows["label"]})
    splits = datasets.DatasetDict(train=table.select([5, 2]), validation=table)
    for form in (table, table.with_format("torch"), changed, splits, DataLoader(table, 3, True)):
        assert holds(form) and open_data(form).classes == toys.CLASSES
    assert holds(splits, [5, 2], "train") and holds(DataLoader(table, sampler=[4, 1]), [1, 4])
    flipped = table.with_transform(
        lambda rows: {"image": rows["photo"], "label": [3 - label for label in rows["label"]]}
    )
    assert holds(flipped, labels=3 - LABELS) and open_data(flipped).classes is None
    with pytest.raises(SpilloverError, match="give a list"):
        open_data(table.to_iterable_dataset())


@pytest.mark.parametrize(
    ("images", "labels"),
    [("images", "labels"), ("X", "y"), ("test_data", "test_labels"), ("testX", "testY")],
)
def test_a_pair_of_npy_files(tmp_path, images, labels):
    np.save(images, np.asfortranarray(PIXELS) if images == "X" else PIXELS)
    np.save(labels, LABELS)
    np.save("y_pred", 0 * LABELS)
    assert holds(tmp_path) and holds(f"{images}.npy") and holds((f"{images}.npy", f"{labels}.npy"))


def test_npy_splits_and_doubts(tmp_path):
    for split, rows in (("train", slice(3)), ("test", slice(3, None))):
        np.save(f"x_{split}", PIXELS[rows])
        np.save(f"y_{split}", LABELS[rows])
    assert holds(tmp_path, slice(3, None)) and holds(tmp_path, slice(3), "train")
    np.save("test_targets", LABELS[:5])
    with pytest.raises(SpilloverError, match=r"several \(test_targets.npy, y_test.npy"):
        open_data(tmp_path)


def test_the_whole_set_decides_what_uint16_means():
    np.savez("narrow.npz", images=np.asfortranarray(PIXELS, np.uint16), labels=LABELS)
    assert holds("narrow.npz") and holds((PIXELS.astype(np.uint16), LABELS))
    dark = PIXELS.copy()
    dark[0] = 0
    wide = dark.astype(np.uint16) * 257
    wide[0] = 100
    assert holds((wide, LABELS), pixels=dark)
    assert load_images(open_data((wide, LABELS)), np.array([0])).pixels(0).max() == 0


def test_names_stored_as_bytes():
    names = np.array(["ant", "bée", "cat", "dog"])
    np.savez("a.npz", images=PIXELS, labels=LABELS, classes=np.char.encode(names, "utf-8"))
    np.savez("b.npz", images=PIXELS, labels=np.char.encode(names, "utf-8")[LABELS])
    for data in ("a.npz", "b.npz", (PIXELS, [name.encode() for name in names[LABELS]])):
        assert holds(data) and open_data(data).classes == tuple(names)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"images": (1, 9000, 9000, 3), "labels": (1,)}, "limit of 80,000,000 pixels"),
        ({"images": (1, 900, 900, 900), "labels": (1,)}, "not a grey or RGB image"),
        ({"images": (10**9, 1, 1), "labels": (10**9,)}, "limit of 20,000,000 rows"),
        ({"images": (8, 4, 4), "labels": (8,)}, "Cannot read"),
    ],
)
def test_an_archive_is_judged_by_its_headers(shapes, message):
    with zipfile.ZipFile("large.npz", "w") as archive:
        for name, shape in shapes.items():
            fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(SpilloverError, match=message):
        open_data("large.npz")


def test_an_enormous_array_is_refused_before_it_is_copied():
    tracemalloc.start()
    with pytest.raises(SpilloverError, match="past the limit"):
        load_images(open_data((np.broadcast_to(np.uint8(0), (1, 9000, 9000)), [0])))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
