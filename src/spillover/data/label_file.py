"""Images with a CSV of labels, as scripts write it and as spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from spillover.data.folders import image_files
from spillover.data.listing import Indices, Listing, in_memory, number_classes
from spillover.errors import SpilloverError, some

NAME_COLUMNS = (
    "filename", "filepath", "file", "imageid", "imagename", "imagepath", "image", "path", "id",
    "name",
)  # fmt: skip
LABEL_COLUMNS = (
    "truelabel", "label", "labels", "class", "classid", "classname", "category", "target",
    "predictionstring",
)  # fmt: skip
NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?")
TITLE_ROWS = 20
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


class NoHeaderError(SpilloverError):
    pass


@dataclass(frozen=True)
class LabelFile:
    path: Path
    lines: list[int]
    names: list[str]
    labels: list[str]
    counts_from: int


def read_label_file(path: Path) -> LabelFile:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for _, row in zip(range(TITLE_ROWS), reader, strict=False):
                header = [re.sub(r"[\W_]", "", cell).casefold() for cell in row]
                if set(header) & set(NAME_COLUMNS) and set(header) & set(LABEL_COLUMNS):
                    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
                    return _columns(path, header, rows)
        except csv.Error as error:
            raise SpilloverError(f"{path}, line {reader.line_num}: {error}.") from None
    raise NoHeaderError(f"{path} needs a header row with the columns filename and label.")


def _columns(path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> LabelFile:
    name = next(column for column in NAME_COLUMNS if column in header)
    label = next(column for column in LABEL_COLUMNS if column in header)
    for column in (name, label):
        if header.count(column) > 1:
            raise SpilloverError(f"{path} has two columns named {column}. Remove one.")
    lines, names, labels = [], [], []
    for line, row in rows:
        if not any(row):
            continue
        if any(row[len(header) :]):
            raise SpilloverError(f"{path}, line {line} has more cells than the header.")
        cells = dict(zip(header, row, strict=False))
        file, value = cells.get(name, ""), cells.get(label, "")
        if not file or value.casefold() in MISSING:
            lacks = f"{file} has no label" if file else "there is no file name"
            raise SpilloverError(f"{path}, line {line}: {lacks}.")
        lines.append(line)
        names.append(file)
        # Kaggle's ImageNet file follows each WordNet id with its box.
        labels.append(value.split()[0] if label == "predictionstring" else value)
    # The NIPS 2017 competition kept 0 for a background class.
    return LabelFile(path, lines, names, labels, int((name, label) == ("imageid", "truelabel")))


def labelled_images(table: LabelFile, folder: Path) -> Listing:
    """Entries are looked up among the files below `folder`, so none can point outside it."""
    files = image_files(folder)
    exact = {unicodedata.normalize("NFC", file): file for file in files}
    by_ending = defaultdict(list)
    for name, file in exact.items():
        parts = name.casefold().split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            by_ending[ending].append(file)
            by_ending[ending.rpartition(".")[0]].append(file)

    line_of: dict[str, int] = {}
    missing = []
    for line, name in zip(table.lines, table.names, strict=True):
        name = str(PurePosixPath(name.replace("\\", "/")))
        name = name.removeprefix(f"{folder.resolve().as_posix()}/")
        matches = [exact[name]] if name in exact else by_ending.get(name.casefold(), [])
        where = f"{table.path}, line {line}: {name}"
        if not matches:
            missing.append(f"{name} (line {line})")
        elif len(matches) > 1:
            raise SpilloverError(f"{where} could be {some(matches)}. Give its whole path.")
        elif matches[0] in line_of:
            raise SpilloverError(f"{where} repeats line {line_of[matches[0]]}.")
        else:
            line_of[matches[0]] = line
    if missing:
        raise SpilloverError(f"{table.path} lists images not found in {folder}: {some(missing)}.")

    labels, classes = _labels(table)
    # Sorted, so that reordering the rows does not change a seeded sample.
    listed = list(line_of)
    order = sorted(range(len(listed)), key=listed.__getitem__)
    names = [listed[row] for row in order]
    paths = [folder / name for name in names]
    return Listing(
        str(table.path), names, labels[order], in_memory(paths), classes, numbered=classes is None
    )


def _labels(table: LabelFile) -> tuple[Indices, tuple[str, ...] | None]:
    # A decimal comma has one or two zeros after it; three would be a thousands mark.
    texts = [re.sub(r",00?$", "", label) for label in table.labels]
    if not any(NUMBER.fullmatch(text) for text in texts):
        return _named(table)
    numbers = []
    for line, text in zip(table.lines, texts, strict=True):
        value = float(text) if NUMBER.fullmatch(text) else math.nan
        if not (value.is_integer() and table.counts_from <= value < 2**31):
            raise SpilloverError(
                f"{table.path}, line {line}: the label '{text}' is not a whole number from "
                f"{table.counts_from}. Use class numbers throughout, or class names throughout."
            )
        numbers.append(int(value) - table.counts_from)
    return np.array(numbers, dtype=np.int64), None


def _named(table: LabelFile) -> tuple[Indices, tuple[str, ...]]:
    """One class typed in two ways would otherwise be trained as two."""
    labels, classes = number_classes(table.labels)
    spelling: dict[str, str] = {}
    for name in classes:
        plain = re.sub(r"[\s_.\x00-]", "", unicodedata.normalize("NFKC", name)).casefold()
        if len(plain) > 1 and spelling.setdefault(plain, name) != name:
            line = table.lines[table.labels.index(name)]
            raise SpilloverError(
                f"{table.path}, line {line}: '{name}' and '{spelling[plain]}' look like one "
                "class. Spell it one way."
            )
    return labels, classes
