"""A text file of labels as a header and rows of cells, however it is delimited."""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from spillover.data.columns import heading
from spillover.data.folders import is_image
from spillover.data.pixels import SUFFIXES
from spillover.data.splits import ALL_SPLITS
from spillover.errors import SpilloverError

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
DELIMITERS = ",;\t|"
SPREADSHEETS = {".xlsx", ".xlsm", ".xls", ".ods"}
# A file name ends at its suffix, so it may hold spaces where spaces also part the cells.
FILE_FIRST = re.compile(
    rf'"?(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))"?(\s.*|$)', re.IGNORECASE
)

Rows = list[tuple[int, list[str]]]


class NoHeaderError(SpilloverError):
    pass


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: Rows
    """Each with its line number."""


def read_sheet(path: Path, lists: bool = True) -> Sheet:
    """`lists` also allows spaces between the cells, and `name label` lines without a header."""
    if path.suffix.lower() in SPREADSHEETS:
        raise SpilloverError(
            f"{path} is a spreadsheet. Save it as 'CSV UTF-8', with the columns filename and label."
        )
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    for delimiter in DELIMITERS:
        for index, (_, row) in enumerate(_delimited(path, text, delimiter, TITLE_ROWS)):
            if _is_header(row):
                return Sheet([*map(heading, row)], _delimited(path, text, delimiter)[index + 1 :])
    if lists and (sheet := _list(path, text)):
        return sheet
    raise NoHeaderError(f"{path} needs a header row with the columns filename and label.")


def _delimited(path: Path, text: str, delimiter: str, most: int | None = None) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in islice(reader, most)]
    except csv.Error as error:
        raise SpilloverError(f"{path}, line {reader.line_num}: {error}.") from None


def _is_header(row: list[str]) -> bool:
    names = set(map(heading, row))
    return bool(names & set(NAME_COLUMNS) and names & set(LABEL_COLUMNS))


def _list(path: Path, text: str) -> Sheet | None:
    for delimiter in DELIMITERS:
        first = _filled(_delimited(path, text, delimiter, TITLE_ROWS))
        if first and _is_entry(first[0][1]):
            return _headerless(path, _filled(_delimited(path, text, delimiter)))
    rows = _filled([(line, _spaced(row)) for line, row in enumerate(text.split("\n"), 1)])
    if rows and _is_entry(rows[0][1]):
        return _headerless(path, _joined(rows))
    if rows and _is_header(header := rows[0][1]):
        return Sheet([*map(heading, header)], _joined(rows[1:]) if len(header) == 2 else rows[1:])
    return None


def _filled(rows: Rows) -> Rows:
    """Without empty lines, comments, and empty cells at a line's end."""
    for _, row in rows:
        while row and not row[-1]:
            row.pop()
    return [(line, row) for line, row in rows if row and (row[0][:1] != "#" or is_image(row[0]))]


def _spaced(line: str) -> list[str]:
    named = FILE_FIRST.fullmatch(line.strip())
    return [named[1], *named[2].split()] if named else line.split()


def _joined(rows: Rows) -> Rows:
    """The words after a file name are one class name, unless some look like other columns."""

    def is_name(words: list[str]) -> bool:
        return not any(NUMBER.fullmatch(word) for word in words) and words[-1] not in ALL_SPLITS

    return [
        (line, [row[0], " ".join(row[1:])] if len(row) > 2 and is_name(row[1:]) else row)
        for line, row in rows
    ]


def _is_entry(row: list[str]) -> bool:
    """As against a header that is not understood, or a line of prose."""
    if len(row) < 2 or len(_spaced(row[0])) > 1:
        return False
    is_class = NUMBER.fullmatch(row[1]) or re.fullmatch(r"n\d{8}", row[1])
    return is_image(row[0]) or bool(is_class)


def _headerless(path: Path, rows: Rows) -> Sheet:
    for line, row in rows:
        # Tiny-ImageNet follows each class name with a box.
        is_box = [bool(NUMBER.fullmatch(cell)) for cell in row[1:]] == [False, *[True] * 4]
        if len(row) > 2 and not is_box:
            raise SpilloverError(
                f"{path}, line {line} has {len(row)} cells, so which is the label cannot be known. "
                "Add a header row that names the columns, filename and label among them."
            )
    return Sheet(["filename", "label"], [(line, row[:2]) for line, row in rows])
