"""Checked images with random access, in memory when small and read again when large."""

import hashlib
import io
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spillover.data.listing import Indices, Listing
from spillover.data.pixels import CorruptImageError, Pixels, Resize, Stored, decode, fit
from spillover.errors import SpilloverError

CACHE_BYTES = 256 * 2**20
WORKERS = min(16, os.cpu_count() or 1)
# Below this, Python's share of decoding is so large that threads only fight over its lock.
THREADED_FROM_PIXELS = 96 * 96


def ahead[T, R](work: Callable[[T], R], items: Iterable[T], workers: int = WORKERS) -> Iterator[R]:
    """Like map, but up to `workers` items are in hand while the caller uses the last."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Spill:
    """A temporary file for images that their source can only give in order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, stored: Stored, pixels: Pixels) -> Callable[[], Stored]:
        encoded = isinstance(stored, bytes)
        start = self._file.seek(0, io.SEEK_END)
        length = self._file.write(stored if isinstance(stored, bytes) else pixels.tobytes())
        dtype, shape = pixels.dtype, pixels.shape

        def fetch() -> Stored:
            with self._lock:
                self._file.seek(start)
                content = self._file.read(length)
            return content if encoded else np.frombuffer(content, dtype).reshape(shape)

        return fetch


@dataclass(frozen=True)
class Images:
    listing: Listing
    rows: Indices
    digests: NDArray[np.uint64]
    """Of each image's pixels: they key results, and tell which images a model trained on."""
    sizes: Indices
    skipped: tuple[str, ...]
    _kept: Sequence[Pixels | Path | Callable[[], Stored]]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> Indices:
        return self.listing.labels[self.rows]

    @property
    def names(self) -> list[str]:
        return [self.listing.names[row] for row in self.rows]

    @property
    def shared_size(self) -> tuple[int, int] | None:
        height, width = self.sizes[0].tolist()
        return (height, width) if (self.sizes == self.sizes[0]).all() else None

    def take(self, positions: Indices) -> "Images":
        return replace(
            self,
            rows=self.rows[positions],
            digests=self.digests[positions],
            sizes=self.sizes[positions],
            _kept=[self._kept[position] for position in positions],
        )

    def pixels(self, position: int) -> Pixels:
        kept = self._kept[position]
        stored = kept() if callable(kept) else kept
        if isinstance(stored, np.ndarray):
            return stored
        return decode(stored, self.listing.names[self.rows[position]])

    def read(self, positions: Iterable[int], size: tuple[int, int], resize: Resize) -> Pixels:
        """N x H x W x 3, decoded in parallel."""

        def one(position: int) -> Pixels:
            return fit(self.pixels(position), size, resize)

        threaded = self.sizes[0].prod() >= THREADED_FROM_PIXELS
        return np.stack(list(ahead(one, positions) if threaded else map(one, positions)))


def load_images(
    listing: Listing,
    rows: Indices | None = None,
    *,
    skip_corrupt: bool = False,
    keep_floats: bool = False,
    after: Images | None = None,
) -> Images:
    """Decode every chosen image once, so that a bad one stops the run before any work.

    The images of `after` come first, and are not read again.
    """
    wanted = np.arange(len(listing.names)) if rows is None else rows
    ascending = np.unique(wanted)

    def check(entry: tuple[int, Stored]) -> tuple[int, Stored, Pixels | None, int]:
        row, stored = entry
        try:
            pixels = decode(stored, f"{listing.names[row]} of {listing.origin}", keep_floats)
        except CorruptImageError:
            if skip_corrupt:
                return row, stored, None, 0
            raise
        digest = hashlib.sha256(np.ascontiguousarray(pixels).data)
        digest.update(str(pixels.shape).encode())
        return row, stored, pixels, int.from_bytes(digest.digest()[:8])

    def checked() -> Iterator[tuple[int, Stored, Pixels | None, int]]:
        entries = zip(ascending.tolist(), listing.stream(ascending), strict=True)
        for first in map(check, islice(entries, 1)):
            yield first
            small = first[2] is not None and first[2].size < 3 * THREADED_FROM_PIXELS
            yield from map(check, entries) if small else ahead(check, entries)

    spill, room = _Spill(), CACHE_BYTES
    found: dict[int, tuple[Any, ...]] = {}
    skipped = []
    if after is not None:
        earlier = zip(after._kept, after.digests.tolist(), after.sizes.tolist(), strict=True)
        found.update(zip(after.rows.tolist(), earlier, strict=True))
        room -= sum(kept.nbytes for kept in after._kept if isinstance(kept, np.ndarray))
        wanted, skipped = np.concatenate([after.rows, wanted]), list(after.skipped)
    for row, stored, pixels, digest in checked():
        if pixels is None:
            skipped.append(str(stored) if isinstance(stored, Path) else listing.names[row])
            continue
        room -= pixels.nbytes
        if room >= 0:
            found[row] = pixels, digest, pixels.shape[:2]
        else:
            kept = stored if isinstance(stored, Path) else spill.keep(stored, pixels)
            found[row] = kept, digest, pixels.shape[:2]
    usable = [row for row in wanted.tolist() if row in found]
    if not usable:
        raise SpilloverError(f"None of the images of {listing.origin} can be read.")
    held, digests, sizes = zip(*(found[row] for row in usable), strict=True)
    return Images(
        listing,
        np.array(usable),
        np.array(digests, dtype=np.uint64),
        np.array(sizes),
        tuple(skipped),
        held,
    )
