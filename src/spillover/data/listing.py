"""What a data set holds, before any image is decoded; and seeded samples of it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spillover.data.pixels import Stored
from spillover.errors import SpilloverError

Indices = NDArray[np.int64]
NO_CLASS = -1


class UnlabelledError(SpilloverError):
    pass


@dataclass(frozen=True)
class Listing:
    origin: str
    names: Sequence[str]
    labels: Indices
    """Positions in `classes` where there are names, otherwise the source's own numbers."""
    stream: Callable[[Indices], Iterator[Stored]]
    """Yields the images of ascending rows."""
    classes: tuple[str, ...] | None = None
    numbered: bool = True
    """False when the source gives names alone, so that their order is our guess."""
    split: str | None = None
    goals: Indices | None = None
    """The class that a targeted attack aims at, numbered like `labels`; negative where unusable."""
    notes: tuple[str, ...] = ()
    """What the user should know about how these images were chosen and labelled."""

    def __post_init__(self) -> None:
        if not len(self.names):
            raise SpilloverError(f"{self.origin} holds no images.")
        outside = self.labels < 0
        if self.classes is not None:
            outside |= self.labels >= len(self.classes)
        if outside.any():
            row = int(outside.argmax())
            raise UnlabelledError(
                f"{self.origin}: {self.names[row]} has the label {self.labels[row]}, which is no "
                "class. Unlabelled images cannot be scored."
            )

    def noting(self, note: str) -> "Listing":
        return self if note in self.notes else replace(self, notes=(*self.notes, note))


def natural_key(text: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


def number_classes(names: Iterable[str]) -> tuple[Indices, tuple[str, ...]]:
    """Each image's class name becomes a position in the sorted names."""
    names = list(names)
    classes = tuple(sorted(set(names), key=lambda name: (natural_key(name), name)))
    position = {name: index for index, name in enumerate(classes)}
    return np.array([position[name] for name in names], dtype=np.int64), classes


def number_with_goals(
    labels: Sequence[str | None], goals: Sequence[str | None]
) -> tuple[Indices, Indices, tuple[str, ...]]:
    """One numbering for both, since an attack may aim at a class that no image here has."""
    names = [*labels, *(goal or None for goal in goals)]
    numbers = np.full(len(names), NO_CLASS, dtype=np.int64)
    present = np.array([name is not None for name in names], dtype=bool)
    numbers[present], classes = number_classes(name for name in names if name is not None)
    return numbers[: len(labels)], numbers[len(labels) :], classes


def real_goals(labels: Indices, goals: Indices) -> Indices | None:
    """A column that only repeats the labels is no attack's aim."""
    return None if np.array_equal(labels, goals) else goals


def in_memory(images: Any) -> Callable[[Indices], Iterator[Stored]]:
    return lambda rows: (images[row] for row in rows)


def spread_order(labels: Indices, seed: int) -> Indices:
    """A shuffle that takes one image of each class in turn, so every prefix is balanced."""
    shuffled, turn = turns(labels, seed)
    return shuffled[np.argsort(turn, kind="stable")]


def hold_out(labels: Indices, count: int, seed: int) -> tuple[Indices, Indices]:
    """Split rows into those kept and `count` held out, each class in proportion."""
    shuffled, turn = turns(labels, seed)
    _, inverse, sizes = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    order = shuffled[np.argsort((turn + 1) / (sizes[inverse] + 1), kind="stable")]
    return np.sort(order[count:]), np.sort(order[:count])


def turns(labels: Indices, seed: int) -> tuple[Indices, Indices]:
    """Shuffled rows, and how many rows of the same class come before each."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = np.argsort(labels[shuffled], kind="stable")
    grouped = labels[shuffled][by_class]
    turn = np.empty(len(labels), dtype=np.int64)
    turn[by_class] = np.arange(len(labels)) - np.searchsorted(grouped, grouped)
    return shuffled, turn
