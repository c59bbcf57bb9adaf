"""Which output of a model each class of a data set is. A doubt is a refusal."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from spillover.data import imagenet
from spillover.data.listing import Indices, Listing, natural_key
from spillover.errors import SpilloverError, nearest, some

ClassOrder = Literal["text", "numeric", "caseless"]


@dataclass(frozen=True)
class LabelSpace:
    outputs: int
    classes: tuple[str, ...] | None = None

    def agrees_with(self, other: "LabelSpace") -> bool:
        if self.classes is None or other.classes is None:
            return self.outputs == other.outputs
        return [*map(_plain, self.classes)] == [*map(_plain, other.classes)]

    def display_names(self) -> list[str]:
        if self.outputs == 1000 and self.classes == imagenet.wordnet_ids():
            return imagenet.short_names()
        return list(self.classes or map(str, range(self.outputs)))


def _plain(name: str) -> str:
    text = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
    return str(int(text)) if text.isdecimal() else text


def readings(listing: Listing, space: LabelSpace) -> dict[str, Indices]:
    """Each way to number the images' labels: one, or one per class order that is possible."""
    if listing.classes is None:
        return {"given": _numbers(listing, space)}
    if space.classes is None and space.outputs == 1000 and _are_wordnet_ids(listing.classes):
        space = LabelSpace(1000, imagenet.wordnet_ids())
    if space.classes is not None and (named := _by_name(listing, space)) is not None:
        return {"named": named[listing.labels]}
    if len(listing.classes) != space.outputs:
        raise SpilloverError(
            f"{listing.origin} has {len(listing.classes)} classes ({some(listing.classes, 3)}) "
            f"and the model has {space.outputs} outputs, so which is which cannot be known. Name "
            "the outputs with `classes` in its card (`spillover card`), or give class numbers in a "
            "CSV."
        )
    if listing.numbered:
        return {"given": listing.labels}
    found: dict[str, Indices] = {}
    for order, key in {"text": str, "numeric": natural_key, "caseless": str.casefold}.items():
        rank = {name: index for index, name in enumerate(sorted(listing.classes, key=key))}  # type: ignore[call-overload]
        found[order] = np.array([rank[name] for name in listing.classes])[listing.labels]
    return found


def goals_for(listing: Listing, space: LabelSpace, order: str) -> Indices | None:
    """The class that each row aims at, as the model numbers it under that key of `readings`."""
    if listing.goals is None:
        return None
    origin = f"The target column of {listing.origin}"
    unusable = listing.goals < 0
    if listing.classes is not None:
        unusable |= listing.goals >= len(listing.classes)
    if unusable.any():
        raise SpilloverError(
            f"{origin} gives no class for "
            f"{some(listing.names[row] for row in np.flatnonzero(unusable).tolist())}. Write "
            "one in every row, by name or by number as the labels are, or remove the column."
        )
    return readings(replace(listing, origin=origin, labels=listing.goals), space)[order]


def _are_wordnet_ids(names: tuple[str, ...]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def _numbers(listing: Listing, space: LabelSpace) -> Indices:
    numbers, allowed = listing.labels, f"0 to {space.outputs - 1}"
    if space.classes is not None and all(name.isdecimal() for name in space.classes):
        index = {int(name): output for output, name in enumerate(space.classes)}
        numbers = np.array([index.get(label, space.outputs) for label in numbers.tolist()])
        allowed = some(space.classes, 12)
    outside = np.flatnonzero(numbers >= space.outputs).tolist()
    if len(outside):
        listed = some(f"{listing.names[row]} ({listing.labels[row]})" for row in outside)
        hint = " They may count from 1; they must count from 0." if listing.labels.min() else ""
        raise SpilloverError(
            f"{listing.origin} has labels outside the model's classes, {allowed}: {listed}.{hint}"
        )
    return numbers


def _by_name(listing: Listing, space: LabelSpace) -> Indices | None:
    """None when the data's names are mere numbers, which say nothing against the model's."""
    assert listing.classes is not None and space.classes is not None
    if imagenet.canonical(listing.classes) == space.classes and listing.numbered:
        return np.arange(space.outputs)
    spellings = [space.classes]
    if space.classes == imagenet.wordnet_ids():
        spellings += [imagenet.lemmas(), tuple(imagenet.short_names())]
    outputs_of: dict[str, set[int]] = defaultdict(set)
    for names in spellings:
        for output, name in enumerate(names):
            outputs_of[_plain(name)].add(output)
    exact = {name: {output} for output, name in enumerate(space.classes)}
    matches = [exact.get(name) or outputs_of[_plain(name)] for name in listing.classes]
    unknown = [
        listing.classes[index] for index in np.unique(listing.labels) if len(matches[index]) != 1
    ]
    if not unknown:
        return np.array([min(match, default=-1) for match in matches])
    if not any(matches) and all(name.isdecimal() for name in listing.classes):
        return None
    raise SpilloverError(
        f"{listing.origin} has classes that match no single class of the model: {some(unknown)}."
        f"{nearest(unknown[0], space.classes)} The model's are {some(space.classes)}. "
        "Rename them, or set `classes` in its card (`spillover card`)."
    )
