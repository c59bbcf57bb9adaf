"""Which files in a folder are its labels, and whether its subfolders say otherwise."""

import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from spillover.data.folders import image_files, is_storage
from spillover.data.label_file import LabelFile, read_label_file
from spillover.data.listing import Listing
from spillover.data.sheets import SPREADSHEETS, NoHeaderError
from spillover.data.splits import split_of
from spillover.errors import SpilloverError

TABLES = {".csv", ".tsv"}
LISTS = {*TABLES, ".txt", *SPREADSHEETS}
PREDICTIONS = re.compile(r"(?<![a-z])preds?(?![a-z])|predict|submission", re.IGNORECASE)
LABELS = re.compile(r"label|annot|truth", re.IGNORECASE)
SCORES = re.compile(r"conf(idence)?|probs?|probability|scores?|logits?|pred(icted.*|iction)?")


def label_tables(inside: list[Path]) -> dict[Path, LabelFile]:
    """The CSV files with a header of names and labels."""
    tables = {}
    for entry in inside:
        if entry.suffix.lower() in TABLES and not PREDICTIONS.search(entry.name):
            with suppress(NoHeaderError):
                tables[entry] = read_label_file(entry, lists=False)
    return tables


def label_lists(folder: Path, inside: list[Path]) -> tuple[dict[Path, LabelFile], list[str]]:
    """Any other file that labels images here, and why the rest were passed over."""
    candidates = [entry for entry in inside if entry.suffix.lower() in LISTS and entry.is_file()]
    stems = {_stem(file) for file in image_files(folder)} if candidates else set()
    lists, reasons = {}, []
    for entry in candidates:
        # Detection sets keep one text file for each image.
        if _stem(entry.name) in stems:
            continue
        if PREDICTIONS.search(entry.name):
            reasons.append(
                f"{entry} is named as predictions; if it is the truth, give it to --data."
            )
            continue
        try:
            table = read_label_file(entry)
        except NoHeaderError as error:
            reasons.append(str(error))
        except SpilloverError as error:
            # Another split must not stand in for one whose list has a fault.
            if split_of(entry):
                raise
            reasons.insert(0, str(error))
        else:
            if any({_stem(name), name.casefold()} & stems for name in table.names):
                lists[entry] = table
            else:
                reasons.append(f"{entry} names none of the images.")
    return lists, reasons


def _stem(name: str) -> str:
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).stem.casefold()


def noting_unread(listing: Listing, inside: list[Path]) -> Listing:
    """Names any file that a user may expect to have given the labels, though it did not."""
    for entry in inside:
        is_likely = LABELS.search(entry.name) or PREDICTIONS.search(entry.name)
        if entry.suffix.lower() in SPREADSHEETS or (entry.suffix.lower() in LISTS and is_likely):
            listing = listing.noting(f"{entry} was not used as labels.")
    return listing


def noting_doubt(listing: Listing, table: LabelFile) -> Listing:
    """With nothing else to go by the file is used, though it might be a model's output."""
    is_named = LABELS.search(table.path.name) or split_of(table.path)
    if is_named or (table.path.suffix.lower() in TABLES and not _has_scores(table)):
        return listing
    return listing.noting(f"The labels come from {table.path}. Check that they are the true ones.")


def _has_scores(table: LabelFile) -> bool:
    return any(SCORES.fullmatch(column) for column in table.others)


def check_against_folders(table: LabelFile, listing: Listing, folder: Path) -> None:
    """A file that was found, not named, must not silently overrule class folders."""
    places = {name: _place(name) for name in listing.names}
    if not any(owner for _, owner in places.values()):
        return
    stores = {store for store, _ in places.values()}
    around = {
        name: place[1] for name in image_files(folder) if (place := _place(name))[0] in stores
    }
    if len(set(around.values())) < 2:
        return
    given: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for name, label in zip(listing.names, listing.labels.tolist(), strict=True):
        given[places[name][1]][listing.classes[label] if listing.classes else str(label)] += 1
    problem = _contradiction(table, given)
    if len(around) > len(places) and not listing.split and not split_of(table.path):
        problem = problem or f"lists only {len(places):,} of their {len(around):,} images"
    if not problem:
        return
    raise SpilloverError(
        f"{folder} seems to have class folders, and {table.path.name} {problem}. To use the file, "
        f"give --data {table.path}. To use the folders, move the file elsewhere."
    )


def _place(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """An image's folders: those that merely store it, and those that may be its class."""
    folders = name.split("/")[:-1]
    return tuple(filter(is_storage, folders)), tuple(filterfalse(is_storage, folders))


def _contradiction(table: LabelFile, given: dict[tuple[str, ...], Counter[str]]) -> str | None:
    labels = set[str]().union(*given.values())
    folders = {name for owner in given for name in owner}
    # Folders of a site or a day are few, and each holds a mixture of classes.
    commonest = sum(max(counts.values()) for counts in given.values())
    is_mixed = 2 * commonest <= sum(counts.total() for counts in given.values())
    is_apart = len(labels) > len(given) and not labels & folders
    if is_apart and not _has_scores(table) and (is_mixed or LABELS.search(table.path.name)):
        return None
    for owner, counts in given.items():
        if len(counts) > 1:
            return f"gives the images in {'/'.join(owner)} {len(counts)} different labels"
        if labels <= folders and not counts.keys() <= set(owner):
            return f"gives the images in {'/'.join(owner)} the label {next(iter(counts))}"
    return "gives them all one label" if len(labels) == 1 < len(given) else None
