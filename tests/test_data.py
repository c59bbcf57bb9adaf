"""Every source and every way of saving a file gives the same images and labels, or a reason."""

import io
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from spillover import SpilloverError
from spillover.data import images as images_module
from spillover.data.images import load_images
from spillover.data.listing import hold_out, spread_order
from spillover.data.pixels import decode, encode, fit
from spillover.data.sources import open_data

PIXELS, LABELS = toys.pixels_and_labels(8)


def contents(source, use="evaluate"):
    images = load_images(open_data(source, use))
    pixels = images.read(range(len(images)), (12, 12), "crop")
    return sorted(zip(images.labels.tolist(), (p.tobytes() for p in pixels), strict=True))


EXPECTED = sorted(zip(LABELS.tolist(), (p.tobytes() for p in PIXELS), strict=True))


def write_parquet(path, rows, labels=LABELS):
    features = {"info": {"features": {"label": {"names": toys.CLASSES}}}}
    cells = [{"bytes": encode(image), "path": None} for image in PIXELS[rows]]
    table = pa.table(
        {"image": cells, "label": labels[rows]}, metadata={"huggingface": json.dumps(features)}
    )
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path, row_group_size=3)


@pytest.fixture
def flat(tmp_path):
    (tmp_path / "flat/images").mkdir(parents=True)
    for index, image in enumerate(PIXELS):
        Image.fromarray(image).save(tmp_path / f"flat/images/é{index}.PNG")
    return tmp_path / "flat"


def test_class_folders_ignore_strays(tmp_path):
    root = toys.write_folders(tmp_path / "données", count=8)
    for stray in (
        ".DS_Store",
        "ant/._000.png",
        "bee/Thumbs.db",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/a.png",
    ):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("junk")
    assert contents(root) == EXPECTED


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_arrays_datasets_and_parquet(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr(images_module, "CACHE_BYTES", cache_bytes)
    np.savez_compressed("a.npz", images=PIXELS, labels=LABELS)
    np.savez("b.npz", x_test=PIXELS.transpose(0, 3, 1, 2) / 255, y_test=LABELS[:, None])
    write_parquet(tmp_path / "hub/test-00000.parquet", slice(5))
    write_parquet(tmp_path / "hub/test-00001.parquet", slice(5, None))
    write_parquet(tmp_path / "hub/train-00000.parquet", slice(2))
    dataset = torch.utils.data.TensorDataset(*toys.tensors())
    for source in ("a.npz", "b.npz", "hub", dataset):
        assert contents(source) == EXPECTED
    assert len(contents("hub", "train")) == 2


def test_an_unlabelled_test_split_gives_way_to_validation(tmp_path):
    write_parquet(tmp_path / "hub/test-0.parquet", slice(None), LABELS * 0 - 1)
    write_parquet(tmp_path / "hub/validation-0.parquet", slice(None))
    assert contents("hub") == EXPECTED


def test_a_normalised_dataset_is_refused():
    images, labels = toys.tensors()
    with pytest.raises(SpilloverError, match="normalised"):
        contents(list(zip((images - 0.5) / 0.2, labels, strict=True)))


def test_torchvisions_mnist_folder(tmp_path):
    (raw := tmp_path / "root/MNIST/raw").mkdir(parents=True)
    for split, count in (("train", 8), ("t10k", 3)):
        header = struct.pack(">4i", 2051, count, 12, 12)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + PIXELS[:count, ..., 0].tobytes())
        labels = LABELS[:count].astype(np.uint8).tobytes()
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels)
    assert open_data("root").labels.tolist() == [0, 1, 2]
    assert (load_images(open_data("root/MNIST", "train")).pixels(5) == PIXELS[5][..., :1]).all()


@pytest.mark.parametrize(
    ("name", "folder"), [("CIFAR10", "cifar-10-batches-py"), ("CIFAR100", "cifar-100-python")]
)
def test_torchvisions_cifar_folders(tmp_path, monkeypatch, name, folder):
    import pickle

    import torchvision

    kind, rows = getattr(torchvision.datasets, name), np.arange(2 * 3072).astype(np.uint8)
    (tmp_path / folder).mkdir()
    batch = {"data": rows.reshape(2, -1), "labels" if name == "CIFAR10" else "fine_labels": [1, 0]}
    (tmp_path / folder / kind.test_list[0][0]).write_bytes(pickle.dumps(batch))
    (tmp_path / folder / kind.meta["filename"]).write_bytes(
        pickle.dumps({kind.meta["key"]: ["b", "a"]})
    )
    with pytest.raises(SpilloverError, match="incomplete or damaged"):
        open_data(folder)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    listing = open_data(folder)
    assert (listing.labels.tolist(), listing.classes) == ([1, 0], ("b", "a"))
    assert (
        load_images(listing).pixels(0) == rows[:3072].reshape(3, 32, 32).transpose(1, 2, 0)
    ).all()


def table(header="filename,label", row="é{i}.PNG,{y}", end="\n"):
    rows = [row.format(i=i, y=y, z=y + 1, name=toys.CLASSES[y]) for i, y in enumerate(LABELS)]
    return end.join([header, *rows]) + end


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(row="é{i}.PNG,{y:.18e}"),
        "\ufeff" + table(end="\r\n"),
        table("Filename;Label", "é{i}.PNG;{y},0"),
        table("filename\tlabel", "images\\é{i}.PNG\t{y}.0"),
        "My labels,\n,\n" + table(" FILE NAME , label ", ' "é{i}.png", {y} ', "\n,\n"),
        table("label,notes,filename", "{name},,e\u0301{i}"),
        table("ImageId,TrueLabel,TargetClass,,", "é{i},{z},1,,"),
    ],
)
def test_label_files_as_people_save_them(flat, text):
    (flat / "labels.csv").write_bytes(text.encode())
    assert contents(flat) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table() + "é0.PNG,1\n", "line 10: é0.PNG repeats line 2"),
        (table() + "gone.png,1\n", r"not found .* gone.png \(line 10\)"),
        (table() + "../../secret.png,1\n", "not found"),
        (table().replace("é3.PNG,3", "é3.PNG,"), "line 5: é3.PNG has no label"),
        (table().replace(",3", ",3.5"), "line 5: the label '3.5'"),
        (table().replace(",3", ",-1"), "line 5: the label '-1'"),
        (table().replace(",3", ",dog"), "line 5: the label 'dog'"),
        (table(row="é{i}.PNG,{name}").replace("cat", "Cat.", 1), "'cat' and 'Cat.' look like one"),
        (table("a,b"), "needs a header row"),
    ],
)
def test_faulty_label_files_name_the_line(flat, text, message):
    (flat / "labels.csv").write_text(text, encoding="utf-8")
    with pytest.raises(SpilloverError, match=message):
        contents(flat)


def test_kaggles_imagenet(tmp_path):
    (val := tmp_path / "kaggle/ILSVRC/Data/CLS-LOC/val").mkdir(parents=True)
    Image.fromarray(PIXELS[0]).save(val / "ILSVRC2012_val_00000001.JPEG")
    text = (
        "ImageId,PredictionString\nILSVRC2012_val_00000001,n01751748 1 2 3 4 n01751748 5 6 7 8 \n"
    )
    for name in ("LOC_val_solution.csv", "LOC_train_solution.csv", "LOC_sample_submission.csv"):
        (tmp_path / "kaggle" / name).write_text(text)
    assert open_data("kaggle").classes == open_data(val).classes == ("n01751748",)


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return decode(buffer.getvalue(), "image")


def test_image_modes():
    colour, grey = Image.fromarray(PIXELS[0]), PIXELS[0][..., 0]
    assert (saved(Image.fromarray(grey)) == grey[..., None]).all()
    assert (saved(Image.fromarray(grey.astype(np.uint16) * 257)) == grey[..., None]).all()
    assert (saved(colour.convert("RGBA")) == PIXELS[0]).all()
    assert (saved(colour.convert("CMYK"), "TIFF") == PIXELS[0]).all()
    palette = colour.quantize(256)
    assert (saved(palette) == np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]).all()
    assert (saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == 255).all()
    (exif := Image.Exif())[0x0112] = 6
    assert (saved(colour, exif=exif) == np.rot90(PIXELS[0], -1)).all()


def test_fitting_crops_the_middle_and_leaves_a_fitting_image_alone():
    wide = np.concatenate([0 * PIXELS[0], PIXELS[0], 0 * PIXELS[0]], axis=1)
    assert (fit(wide, (12, 12), "crop") == PIXELS[0]).all()
    assert fit(wide, (6, 6), "crop").mean() > 2 * fit(wide, (6, 6), "squash").mean()
    assert fit(wide, (12, 36), "crop") is wide


def test_corrupt_and_enormous_images(data):
    bad = data / "cat/002.png"
    bad.write_bytes(bad.read_bytes()[:200])
    with pytest.raises(SpilloverError, match=r"cat.002\.png"):
        contents(data)
    assert load_images(open_data(data), skip_corrupt=True).skipped == (str(bad),)
    with pytest.raises(SpilloverError, match="past the limit"):
        decode(b"P6 9000 9000 255\n", "header only")


@given(st.lists(st.integers(0, 5), min_size=2, max_size=60), st.integers(0, 9))
def test_samples_are_spread_and_splits_are_disjoint(labels, seed):
    labels = np.array(labels)
    order, classes = spread_order(labels, seed), len(set(labels))
    assert sorted(order) == list(range(len(labels)))
    assert len(set(labels[order[:classes]])) == classes
    kept, held = hold_out(labels, len(labels) // 2, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    for label in set(labels):
        assert abs((labels[held] == label).sum() - (labels == label).sum() / 2) <= 1.5
