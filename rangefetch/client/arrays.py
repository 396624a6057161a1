"""A remote `.npy` or token file, indexed like a NumPy array."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rangefetch.client.reader import RangeReader
from rangefetch.errors import Invalid
from rangefetch.parsers import npy
from rangefetch.ranges import PAGE
from rangefetch.urls import redact

_RUN = 1024 * 1024
"""Scattered rows that lie close together are read as one range, of about this length at most."""
_RUNS_AT_ONCE = 64


def size_and_head(client: RangeReader, url: str) -> tuple[int, bytes]:
    """A file's size and first bytes: as a rule, all that `layout_of` needs."""
    size = client.size(url)
    return size, client.read(url, 0, min(size, npy.FIRST_READ))


def layout_of(
    client: RangeReader, url: str, dtype: DTypeLike | None, size: int, first: bytes, start: int | None = None
) -> npy.Layout:
    def read(offset: int, length: int) -> bytes:
        return first if (offset, length) == (0, len(first)) else client.read(url, offset, length)

    try:
        wanted = None if dtype is None else npy.parse_dtype(dtype)
        return npy.complete_layout(npy.read_header(read, size), size, wanted, start)
    except Invalid as error:
        raise Invalid(f"{redact(url)}: {error}") from None


class Array:
    """Indexing reads the rows that the first index selects, and returns a new, writable NumPy array."""

    def __init__(self, client: RangeReader, url: str, dtype: DTypeLike | None = None) -> None:
        self._client = client
        self._url = url
        self._layout = layout_of(client, url, dtype, *size_and_head(client, url))
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._layout.count

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{redact(self._url)} holds a single value, which has no length. Read it with [()].")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<rangefetch array {redact(self._url)} shape={self.shape} dtype={self.dtype}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._whole(), dtype)

    def __iter__(self) -> Iterator[Any]:
        step = max(_RUN // max(self._row_bytes, 1), 1)
        return itertools.chain.from_iterable(self[row : row + step] for row in range(0, len(self), step))

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if not self.shape or first is None or first is ... or (isinstance(key, tuple) and not key):
            return self._whole()[key]
        if isinstance(first, slice):
            rows = range(*first.indices(len(self)))
            if rows.step == 1:
                block = self._rows(rows.start, len(rows))
            else:
                ascending = rows if rows.step > 0 else rows[::-1]
                block = self._scattered(np.arange(ascending.start, ascending.stop, ascending.step))
                block = block if rows.step > 0 else block[::-1].copy()
            return block[(slice(None), *rest)] if rest else block
        if isinstance(first, int | np.integer) and not isinstance(first, bool):
            row = operator.index(first)  # A NumPy integer would overflow when multiplied.
            self._check_bounds(row, row)
            return self._rows(row % len(self), 1)[(0, *rest)]
        numbers = self._row_numbers(first)
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._scattered(distinct)[(places.reshape(numbers.shape), *rest)]

    def _row_numbers(self, index: Any) -> NDArray[np.int64]:
        given = np.asarray(index)
        if given.dtype == bool and given.shape == self.shape[:1]:
            return np.flatnonzero(given)
        if given.size == 0:
            return given.astype(np.int64)
        if given.dtype.kind not in "iu":
            raise IndexError(
                f"rows are chosen by an integer, a slice, integers or a mask of {len(self)} booleans, "
                f"not by {type(index).__name__} of {given.dtype}"
            )
        self._check_bounds(int(given.min()), int(given.max()))
        return np.asarray(given.astype(np.int64) % len(self))

    def _check_bounds(self, lowest: int, highest: int) -> None:
        if lowest < -len(self) or highest >= len(self):
            row = highest if highest >= len(self) else lowest
            raise IndexError(f"{redact(self._url)}: row {row} is out of range for {len(self)} rows")

    def _check_row_major(self) -> None:
        if not self._layout.row_major:
            raise Invalid(
                f"{redact(self._url)} is in Fortran order, so its rows are not contiguous. "
                "Read all of it with [:], or save it in C order."
            )

    def _whole(self) -> NDArray[Any]:
        if self._layout.row_major:
            return self._read(self._layout.offset, self.shape)
        return self._read(self._layout.offset, self.shape[::-1]).T

    def _rows(self, first: int, count: int) -> NDArray[Any]:
        if count == len(self):
            return self._whole()
        self._check_row_major()
        return self._read(self._layout.offset + first * self._row_bytes, (count, *self.shape[1:]))

    def _read(self, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        memory = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        if memory.size:
            self._client.read_into(self._url, offset, memory)
        return np.ndarray(shape, self.dtype, memory)

    def _scattered(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """`rows` must be in ascending order, with no repeats."""
        self._check_row_major()
        block = np.empty((len(rows), *self.shape[1:]), self.dtype)
        if block.nbytes == 0:
            return block
        width, offsets = self._row_bytes, rows * self._row_bytes
        apart = (np.diff(offsets) - width > PAGE) | (np.diff(offsets // _RUN) > 0)
        runs = itertools.pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)])
        while batch := list(itertools.islice(runs, _RUNS_AT_ONCE)):
            spans = [(int(offsets[first]), int(offsets[end - 1]) + width) for first, end in batch]
            pieces = self._client.read_many((self._url, self._layout.offset + at, end - at) for at, end in spans)
            for (first, end), piece in zip(batch, pieces, strict=True):
                run = np.ndarray((len(piece) // width, *self.shape[1:]), self.dtype, piece)
                block[first:end] = run[rows[first:end] - rows[first]]
        return block
