"""What the columns of a table of images are called, in any format."""

import re
from collections.abc import Iterable, Sequence

GOAL_COLUMNS = (
    "targetclass", "targetedlabel", "targetlabel", "targetedclass", "targetclassid",
    "targetedlabels", "targetlabels", "targetclasses", "attacktarget", "advtarget", "ytarget",
    "goal",
)  # fmt: skip
SPLIT_COLUMNS = ("subset", "set", "partition", "dataset", "usage", "phase", "stage", "fold")
# A column of yes and no: the split of each answer.
SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istest", "istesting"), ("test", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
}
# Of rows that hold their image, where a label file's rows name a file.
IMAGE_KEYS = (
    "image", "images", "img", "pixelvalues", "pixels", "x", "input", "inputs", "data", "jpg", "png",
)  # fmt: skip
LABEL_KEYS = ("label", "labels", "finelabel", "class", "truelabel", "target", "targets", "y")


def heading(name: object) -> str:
    """'File Name', 'file_name' and 'filename' are one column."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def find_column(present: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that is present, as it is spelt there."""
    spelling = {heading(name): name for name in reversed(list(present))}
    return next((spelling[name] for name in wanted if name in spelling), None)


def goal_column(present: Iterable[str], label: str) -> str | None:
    # Beside a plain `label`, `target` is usually the same class under its number.
    paired = ("target",) if heading(label) == "truelabel" else ()
    return find_column(present, GOAL_COLUMNS + paired)


def names_splits(name: str) -> bool:
    return "split" in heading(name) or heading(name) in {*SPLIT_COLUMNS, *SPLIT_FLAGS}


def side_columns(present: Iterable[str], label: str) -> list[str]:
    """Those that are read besides the images and labels."""
    present = list(present)
    goal = goal_column(present, label)
    return [name for name in present if name == goal or names_splits(name)]
