"""Folders as they are found: the right images with the right labels, or a named cause."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
from PIL import Image

from spillover import SpilloverError
from spillover.data.folders import unlabelled_images
from spillover.data.labels import LabelSpace, goals_for
from spillover.data.listing import UnlabelledError
from spillover.data.pixels import encode
from spillover.data.sampling import choose_images
from spillover.data.sources import open_data

PIXELS, _ = toys.pixels_and_labels(8)
PETS = ["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"]
FLAT = ["a.png", "b.png", "c.png", "d.png"]


def make(images, **files):
    """A keyword such as labels_csv is the file labels.csv."""
    for index, name in enumerate(images):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[index]).save(Path("set", name), "PNG")
    for name, text in files.items():
        Path("set", ".".join(name.rsplit("_", 1))).write_text(text, encoding="utf-8")
    return Path("set")


def table(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


def labels_of(data, use="evaluate"):
    listing = open_data(data, use)
    named = [listing.classes[n] if listing.classes else n for n in listing.labels.tolist()]
    return dict(zip((Path(name).stem for name in listing.names), named, strict=True))


def notes_of(data):
    listing = open_data(data)
    return " ".join(choose_images(listing, np.arange(len(listing.names)), None, 0, [], False)[1])


BY_FOLDER = {"a": "cat", "b": "cat", "c": "dog", "d": "dog"}


def test_predictions_never_replace_class_folders():
    root = make(PETS, predictions_csv=table("filename,label", PETS, ["dog", "cat", "dog", "dog"]))
    assert labels_of(root) == BY_FOLDER
    assert "predictions.csv was not used" in notes_of(root)


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        (PETS, ["dog", "cat", "dog", "dog"], "in cat 2 different labels"),
        (FLAT, [1, 0, 1, 1], "in cat 2 different labels"),
        (FLAT, [281, 285, 207, 207], "in cat 2 different labels"),
        (PETS, ["dog", "dog", "cat", "cat"], "in cat the label dog"),
        (PETS, [0, 0, 0, 0], "all one label"),
        (PETS[1:], ["cat", "dog", "dog"], "only 3 of their 4"),
    ],
)
def test_a_file_at_odds_with_class_folders_must_be_named(names, labels, message):
    root = make(PETS, out_csv=table("filename,label", names, labels))
    with pytest.raises(SpilloverError, match=f"out.csv .*{message}.*`data`"):
        open_data(root)
    assert list(labels_of(root / "out.csv").values()) == labels


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["cat", "cat", "dog", "dog"], [5, 5, 3, 3]),
        (["images_part_1"] * 2 + ["images_part_2"] * 2, [0, 1, 1, 0]),
        (["paris", "paris", "rome", "rome"], [0, 1, 2, 3]),
    ],
)
def test_a_file_that_folders_do_not_contradict_is_used(folders, labels):
    files = [f"{folder}/{name}" for folder, name in zip(folders, FLAT, strict=True)]
    root = make(files, index_csv=table("filename,label", FLAT, labels))
    assert list(labels_of(root).values()) == labels


def test_predictions_alone_are_no_labels():
    root = make(FLAT, preds_csv=table("filename,label", FLAT, range(4)))
    with pytest.raises(UnlabelledError, match=r"preds\.csv is named as predictions"):
        open_data(root)


def test_a_file_with_scores_is_used_with_a_word():
    root = make(FLAT, out_csv=table("filename,label,confidence", FLAT, range(4), [0.9] * 4))
    assert "out.csv. Check" in notes_of(root)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("split", ["train", "Train", "test", "val"]),
        ("data set", ["training", "train", "valid", "train"]),
        ("purpose", ["train", "train", "dev", "train"]),
        ("is_valid", [False, False, True, False]),
    ],
)
def test_a_split_column_chooses_the_rows(column, cells):
    names = ["cat", "dog", "dog", "cat"]
    root = make(FLAT, labels_csv=table(f"filename,label,{column}", FLAT, names, cells))
    for data in (root, root / "labels.csv"):
        assert labels_of(data) == {"c": "dog"}
        assert {"a", "b"} <= labels_of(data, "train").keys() <= {"a", "b", "d"}
    assert open_data(root).classes == ("cat", "dog") and "1 of the 4 rows" in notes_of(root)


@pytest.mark.parametrize("withheld", ["", -1])
def test_unlabelled_test_rows_give_way_to_validation(withheld):
    text = table("id,label,split", "aaab", [0, 1, withheld, 2], ["train", "val", "test", "train"])
    root = make(["train/a.png", "val/a.png", "test/a.png", "train/b.png"], labels_csv=text)
    assert (open_data(root).names, labels_of(root)) == (["val/a.png"], {"a": 1})


@pytest.mark.parametrize("cells", [[0, 0, 1, 2], ["train", "test", "tset", "test"]])
def test_a_split_column_that_is_not_understood_is_refused(cells):
    root = make(FLAT, labels_csv=table("filename,label,split", FLAT, range(4), cells))
    with pytest.raises(SpilloverError, match="column split holds .* train, val or test"):
        open_data(root)


def test_one_file_for_split_folders_keeps_them_apart():
    files = ["train/a.png", "train/b.png", "test/c.png"]
    root = make(files, labels_csv=table("filename,label", FLAT[:3], [0, 1, 1]))
    assert (labels_of(root), labels_of(root, "train")) == ({"c": 1}, {"a": 0, "b": 1})
    assert len(labels_of((root / "labels.csv").rename(root / "val.csv"))) == 3


def test_splits_and_goals_in_parquet_and_npz():
    columns = {"split": ["train", "test", "test"], "targeted_label": [1, 2, 0]}
    images = [encode(image) for image in PIXELS[:3]]
    pq.write_table(pa.table({"image": images, "label": [0, 1, 2], **columns}), "all.parquet")
    np.savez("all.npz", images=PIXELS[:3], labels=[0, 1, 2], **columns)
    for data in ("all.parquet", "all.npz"):
        listing = open_data(data)
        assert (listing.labels.tolist(), listing.goals.tolist()) == ([1, 2], [2, 0])
        images, _ = choose_images(listing, np.array([0]), None, 0, [], False)
        assert (images.pixels(0) == PIXELS[1]).all()
        assert open_data(data, "train").labels.tolist() == [0]


def test_a_lone_training_split_is_announced():
    root = make([f"train/{name}" for name in PETS])
    np.savez("only.npz", x_train=PIXELS, y_train=np.arange(8))
    assert "training split" in notes_of(root) and "training split" in notes_of("only.npz")
    assert open_data(root, "train").split is None and not open_data(root, "train").notes
    make([f"val/{name}" for name in PETS])
    assert notes_of(root) == ""


@pytest.mark.parametrize("target", ["..", ".", "../..", "all"])
def test_a_link_loop_adds_no_image(target):
    root = make(PETS)
    (root / "cat/all").symlink_to(target)
    if target == "all":
        with pytest.raises(SpilloverError, match="link"):
            open_data(root)
    else:
        assert open_data(root).names == PETS


def test_a_link_between_classes_is_refused():
    root = make(PETS)
    (root / "cat/other").symlink_to("../dog")
    (root / "dog/other").symlink_to("../cat")
    with pytest.raises(SpilloverError, match="two labels. Remove the link"):
        open_data(root)


def test_linked_classes_are_read_until_one_dangles():
    root, linked = make(PETS).resolve(), Path("linked")
    linked.mkdir()
    for name in ("cat", "dog", "notes.md"):
        (linked / name).symlink_to(root / name)
    assert labels_of(linked) == BY_FOLDER
    (root / "dog").rename(root / "moved")
    with pytest.raises(SpilloverError, match="dog is a link .* does not exist"):
        open_data(linked)


@pytest.mark.parametrize(
    "text",
    [
        "a.png 3\nb c.png 1\n",
        "a.png\t3\r\n\r\nb c.png\t1",
        "# name, then class\na.png,3\nb c.png,1\n",
        "filename label\na.png   3\nb c.png 1\n",
        "a;3\nb c;1\n",
    ],
)
@pytest.mark.parametrize("name", ["val_txt", "list_csv"])
def test_lists_without_a_header_or_commas(name, text):
    root = make(["a.png", "b c.png"], README_txt="Each image has a label.", **{name: text})
    assert labels_of(root) == labels_of(root / name.replace("_", ".")) == {"a": 3, "b c": 1}


def test_a_listed_class_name_may_have_spaces():
    root = make(FLAT[:2], labels_txt="a.png sea lion\nb.png cat\n")
    assert labels_of(root) == {"a": "sea lion", "b": "cat"}


@pytest.mark.parametrize("text", ["a.png 1 2\n", "a.png,1,2\n", "a.png cat train\n"])
def test_a_list_with_more_columns_needs_a_header(text):
    with pytest.raises(SpilloverError, match=r"labels\.txt, line 1 has 3 cells"):
        open_data(make(FLAT[:1], labels_txt=text))


def test_a_spreadsheet_is_named():
    root = make(FLAT, labels_xlsx="")
    for data in (root, root / "labels.xlsx"):
        with pytest.raises(SpilloverError, match=r"labels\.xlsx is a spreadsheet.*CSV"):
            open_data(data)


def test_text_files_do_not_replace_class_folders():
    root = make(PETS, labels_txt="a.png 7\n", counts_csv="cat,2,4\ndog,2,4\n")
    assert labels_of(root) == BY_FOLDER and "labels.txt was not used" in notes_of(root)


def test_tiny_imagenet():
    images = ["train/n01/images/a.JPEG", "train/n02/images/b.JPEG", "test/images/t.JPEG"]
    root = make([*images, "val/images/c.JPEG", "val/images/d.JPEG"], words_txt="n01\tcat\n")
    (root / "val/val_annotations.txt").write_text(
        "c.JPEG\tn02\t0\t3\t44\t62\nd.JPEG\tn01\t1\t2\t3\t4\n"
    )
    assert labels_of(root) == labels_of(root / "val") == {"c": "n02", "d": "n01"}
    assert labels_of(root, "train") == {"a": "n01", "b": "n02"}


@pytest.mark.parametrize("below", ["", "ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_imagenet_from_any_level(below):
    images = ["train/n01/a.JPEG", "train/n02/b.JPEG", "val/c.JPEG", "test/t.JPEG"]
    header = "ImageId,PredictionString\n"
    root = make(
        [f"ILSVRC/Data/CLS-LOC/{name}" for name in images],
        LOC_val_solution_csv=header + "c,n02 1 2 3 4",
        LOC_train_solution_csv=header + "a,n01 1 2 3 4",
    )
    assert labels_of(root / below) == {"c": "n02"}
    assert labels_of(root / below, "train") == {"a": "n01", "b": "n02"}


def test_a_flat_folder_is_listed_only_on_request():
    root = make(FLAT)
    with pytest.raises(UnlabelledError):
        open_data(root)
    listing = unlabelled_images(root)
    assert (listing.names, listing.labels.tolist()) == (FLAT, [0] * 4)


@pytest.mark.parametrize(
    ("header", "goals"),
    [
        ("ImageId,TrueLabel,TargetClass", [0, 1, 2, 8]),
        ("filename,label,targeted_label", [1, 2, 3, 9]),
        ("File,Label,Target Label", [1, 2, 3, 9]),
        ("filename,label,target", None),
    ],
)
def test_goals_count_as_the_labels_do(header, goals):
    root = make(FLAT, labels_csv=table(header, FLAT[::-1], [4, 5, 6, 7], [9, 3, 2, 1]))
    found = goals_for(open_data(root), LabelSpace(10), "given")
    assert goals == (None if found is None else found.tolist())


def test_goals_take_the_models_numbers():
    header = "filename,label,target_class"
    root = make(FLAT[:2], labels_csv=table(header, FLAT[:2], ["c2", "c10"], ["c10", "c1"]))
    listing = open_data(root)
    assert goals_for(listing, LabelSpace(4, ("c10", "x", "c2", "c1")), "named").tolist() == [0, 3]
    assert goals_for(listing, LabelSpace(3), "text").tolist() == [1, 0]
    assert goals_for(listing, LabelSpace(3), "numeric").tolist() == [2, 0]


@pytest.mark.parametrize("cells", [["", ""], [-1, -1], [0, 1]])
def test_a_column_that_aims_at_nothing_gives_no_goals(cells):
    root = make(FLAT[:2], labels_csv=table("file,label,target_label", FLAT[:2], [0, 1], cells))
    assert open_data(root).goals is None


@pytest.mark.parametrize("cell", ["", "dog", 10])
def test_a_faulty_goal_stops_only_what_needs_it(cell):
    root = make(FLAT[:2], labels_csv=table("file,label,target_label", FLAT[:2], [0, 1], [1, cell]))
    assert labels_of(root) == {"a": 0, "b": 1}
    with pytest.raises(SpilloverError, match=r"target column .*b\.png"):
        goals_for(open_data(root), LabelSpace(10), "given")


@pytest.mark.parametrize("name", ["test", "test-00001.parquet", "labels.csv"])
def test_a_dangling_split_or_shard_is_refused(name):
    root = make([f"val/{file}" for file in PETS])
    (root / name).symlink_to("unmounted")
    with pytest.raises(SpilloverError, match=f"{name} is a link to unmounted"):
        open_data(root)
