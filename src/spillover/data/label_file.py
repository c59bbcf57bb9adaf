"""Images with a CSV of labels, as scripts write it and as spreadsheets save it."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from spillover.data.columns import find_column, goal_column, names_splits
from spillover.data.folders import image_files
from spillover.data.listing import (
    NO_CLASS,
    Indices,
    Listing,
    UnlabelledError,
    in_memory,
    number_with_goals,
    real_goals,
)
from spillover.data.sheets import LABEL_COLUMNS, NAME_COLUMNS, NUMBER, read_sheet
from spillover.data.sheets import NoHeaderError as NoHeaderError
from spillover.data.splits import (
    ALL_SPLITS,
    IN_COLUMNS,
    SPLITS,
    Use,
    by_split,
    by_split_column,
    split_of,
)
from spillover.errors import SpilloverError, some

MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


@dataclass(frozen=True)
class LabelFile:
    path: Path
    lines: list[int]
    names: list[str]
    labels: list[str]
    """Empty where a row has none, which only a split that is not used may do."""
    counts_from: int
    goals: list[str] = field(default_factory=list)
    others: dict[str, list[str]] = field(default_factory=dict)


def read_label_file(path: Path, lists: bool = True) -> LabelFile:
    sheet = read_sheet(path, lists)
    header, rows = sheet.header, [(line, row) for line, row in sheet.rows if any(row)]
    name, label = find_column(header, NAME_COLUMNS), find_column(header, LABEL_COLUMNS)
    assert name and label
    goal = goal_column(header, label)
    for column in filter(None, (name, label, goal, *filter(names_splits, header))):
        if header.count(column) > 1:
            raise SpilloverError(f"{path} has two columns named {column}. Remove one.")
    columns: dict[str, list[str]] = {column: [] for column in header}
    for line, row in rows:
        if any(row[len(header) :]):
            raise SpilloverError(f"{path}, line {line} has more cells than the header.")
        cells = dict(zip(header, row, strict=False))
        if not cells.get(name):
            raise SpilloverError(f"{path}, line {line}: there is no file name.")
        for column, values in columns.items():
            values.append(cells.get(column, ""))

    def classes_in(column: str) -> list[str]:
        values = ["" if cell.casefold() in MISSING else cell for cell in columns.pop(column)]
        # Kaggle's ImageNet file follows each WordNet id with its box.
        return [v.partition(" ")[0] for v in values] if column == "predictionstring" else values

    # The NIPS 2017 competition kept 0 for a background class.
    counts_from = int((name, label) == ("imageid", "truelabel"))
    names, labels, goals = columns.pop(name), classes_in(label), classes_in(goal) if goal else []
    return LabelFile(path, [line for line, _ in rows], names, labels, counts_from, goals, columns)


def labelled_images(table: LabelFile, folder: Path, use: Use = "evaluate") -> Listing:
    """Entries are looked up among the files below `folder`, so none can point outside it."""

    def read(rows: Indices, split: str | None) -> Listing:
        if unlabelled := [row for row in rows.tolist() if not table.labels[row]]:
            # With labels in some of its rows, a split has a fault and is not passed over.
            error = UnlabelledError if len(unlabelled) == len(rows) else SpilloverError
            line, name = table.lines[unlabelled[0]], table.names[unlabelled[0]]
            raise error(f"{table.path}, line {line}: {name} has no label.")
        split = split or IN_COLUMNS.get(split_of(table.path) or "")
        row_of = _find_files(table, rows, folder, split)
        tops = [file.partition("/")[0].lower() for file in row_of]
        # Where nothing else gives splits, the folders train and test do.
        if split is None and set(tops) <= ALL_SPLITS and set(tops) & set(SPLITS["train"]):
            parts = zip(tops, row_of.items(), strict=True)
            return by_split(table.path, use, parts, lambda own: _listing(table, folder, dict(own)))
        return _listing(table, folder, row_of)

    return by_split_column(table.path, use, len(table.names), table.others, read)


def _listing(table: LabelFile, folder: Path, row_of: dict[str, int]) -> Listing:
    labels, goals, classes = _classes(table, np.array([*row_of.values()], dtype=np.int64))
    # Sorted, so that reordering the rows does not change a seeded sample.
    names = sorted(row_of)
    rows = [row_of[name] for name in names]
    has_goals = bool(table.goals) and any(table.goals[row] not in {"", "-1"} for row in rows)
    return Listing(
        str(table.path),
        names,
        labels[rows],
        in_memory([folder / name for name in names]),
        classes,
        numbered=classes is None,
        goals=real_goals(labels[rows], goals[rows]) if has_goals else None,
    )


def _find_files(table: LabelFile, rows: Indices, folder: Path, split: str | None) -> dict[str, int]:
    """The file that each row names, and that row."""
    exact = {unicodedata.normalize("NFC", file): file for file in image_files(folder)}
    by_ending = defaultdict(list)
    for name, file in exact.items():
        parts = name.casefold().split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            by_ending[ending].append(file)
            by_ending[ending.rpartition(".")[0]].append(file)

    row_of: dict[str, int] = {}
    missing, root = [], f"{folder.resolve().as_posix()}/"
    for row in rows.tolist():
        line = table.lines[row]
        name = str(PurePosixPath(table.names[row].replace("\\", "/"))).removeprefix(root)
        matches = [exact[name]] if name in exact else by_ending.get(name.casefold(), [])
        if split and len(matches) > 1:
            matches = [
                m for m in matches if IN_COLUMNS.get(m.split("/")[0].lower()) == split
            ] or matches
        where = f"{table.path}, line {line}: {name}"
        if not matches:
            missing.append(f"{name} (line {line})")
        elif len(matches) > 1:
            raise SpilloverError(f"{where} could be {some(matches)}. Give its whole path.")
        elif matches[0] in row_of:
            raise SpilloverError(f"{where} repeats line {table.lines[row_of[matches[0]]]}.")
        else:
            row_of[matches[0]] = row
    if missing:
        raise SpilloverError(f"{table.path} lists images not found in {folder}: {some(missing)}.")
    return row_of


def _classes(table: LabelFile, rows: Indices) -> tuple[Indices, Indices, tuple[str, ...] | None]:
    """Labels and goals of the whole table, so that its splits number their classes alike."""
    if not any(NUMBER.fullmatch(_without_comma(label)) for label in table.labels):
        return _named(table)
    labels, goals = (
        np.array([_number(cell, table.counts_from) for cell in cells], dtype=np.int64)
        for cells in (table.labels, table.goals)
    )
    for row in rows[labels[rows] < 0][:1]:
        is_withheld = len(rows) < len(labels) and {table.labels[r] for r in rows} == {"-1"}
        raise (UnlabelledError if is_withheld else SpilloverError)(
            f"{table.path}, line {table.lines[row]}: the label '{table.labels[row]}' is not a "
            f"whole number from {table.counts_from}. Use class numbers throughout, or class "
            "names throughout."
        )
    return labels, goals, None


def _without_comma(cell: str) -> str:
    # A decimal comma has one or two zeros after it; three would be a thousands mark.
    return re.sub(r",00?$", "", cell)


def _number(cell: str, first: int) -> int:
    text = _without_comma(cell)
    is_whole = NUMBER.fullmatch(text) and float(text).is_integer()
    return int(float(text)) - first if is_whole and first <= float(text) < 2**31 else NO_CLASS


def _named(table: LabelFile) -> tuple[Indices, Indices, tuple[str, ...]]:
    """One class typed in two ways would otherwise be trained as two."""
    aimed = [None if NUMBER.fullmatch(goal) else goal for goal in table.goals]
    labels, goals, classes = number_with_goals([label or None for label in table.labels], aimed)
    spelling: dict[str, str] = {}
    for name in classes:
        plain = re.sub(r"[\s_.\x00-]", "", unicodedata.normalize("NFKC", name)).casefold()
        if len(plain) > 1 and spelling.setdefault(plain, name) != name:
            line = table.lines[[*table.labels, *table.goals].index(name) % len(table.lines)]
            raise SpilloverError(
                f"{table.path}, line {line}: '{name}' and '{spelling[plain]}' look like one "
                "class. Spell it one way."
            )
    return labels, goals, classes
