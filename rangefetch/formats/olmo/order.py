"""The order in which OLMo and OLMo-core visit their instances: computed, or mapped from their file."""

import mmap
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rangefetch.corpus.locations import show
from rangefetch.errors import Invalid

Indices = NDArray[np.uint32]

MAX_INSTANCES = 2**32 - 2
_PROBE = 64


class ShuffledOrder:
    """Takes 4 bytes of memory for each run of `run` instances. Past its end, it starts again."""

    def __init__(self, instances: int, seed: int, run: int) -> None:
        self._run = run
        try:
            self._runs = np.arange(instances // run, dtype=np.uint32)
        except MemoryError:
            raise Invalid(
                f"there is not enough memory to shuffle {instances:,} instances. Give --global-indices."
            ) from None
        np.random.Generator(np.random.PCG64(seed)).shuffle(self._runs)

    def between(self, start: int, end: int) -> Indices:
        runs, within = np.divmod(np.arange(start, end), self._run)
        indices: Indices = (self._runs[runs % len(self._runs)] * self._run + within).astype(np.uint32)
        return indices


class SavedOrder:
    """A `global_indices` file of `length` entries below `instances`. Only the entries asked for are read."""

    def __init__(self, path: str, instances: int, length: int) -> None:
        self._path, self._instances, self._length = path, instances, length
        try:
            self._stamp = self._stat()
            if self._stamp[0] != 4 * length:
                raise self._bad(
                    f"it has {self._stamp[0]:,} bytes, where this run's order has {length:,} entries of 4. "
                    "It belongs to other data or another world size, or is not yet complete"
                )
            with open(path, "rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except Invalid:
            raise
        except OSError as error:
            raise self._bad(str(error.strerror)) from None
        self.between(max(length - _PROBE, 0), length)  # An incomplete file lacks its end.

    def between(self, start: int, end: int) -> Indices:
        # OLMo truncates and rewrites the file for each epoch, and a mapped page past the end is a SIGBUS.
        if not os.path.exists(self._path) or self._stat() != self._stamp:
            raise self._bad("it changed while it was being read. Run the prefetch again")
        indices = np.frombuffer(self._map[4 * start : 4 * end], "<u4")
        if len(indices) - np.count_nonzero(indices) > -(-self._length // self._instances):
            raise self._bad(
                f"entries {start:,}-{end - 1:,} hold more zeros than a shuffle can. "
                "If the run is still writing it, try again in a moment"
            )
        if indices.max(initial=0) >= self._instances:
            raise self._bad(
                f"it names instance {indices.max():,}, but the data has {self._instances:,}. It belongs to other data"
            )
        return indices

    def is_shuffle(self, seed: int, run: int) -> bool:
        """Whether this is the order for `seed`, judged by its last entries."""
        compared = 0
        for place, value in _shuffle_backwards(self._instances // run, seed):
            if (start := place * run) < self._length:
                if self.between(start, start + 1)[0] != value * run:
                    return False
                if (compared := compared + 1) == _PROBE:
                    break
        return compared > 0

    def _stat(self) -> tuple[int, int]:
        status = os.stat(self._path)
        return status.st_size, status.st_mtime_ns

    def _bad(self, why: str) -> Invalid:
        return Invalid(f"{show(self._path)} cannot be the run's order: {why}.")


def _shuffle_backwards(count: int, seed: int) -> Iterator[tuple[int, int]]:
    """(place, value) from the end of NumPy's shuffle, which settles the last place first.

    If NumPy changes its draws, a saved order goes unrecognised and is computed instead.
    """
    bits = np.random.PCG64(seed)
    words = (int(raw) >> shift & 0xFFFFFFFF for raw in iter(bits.random_raw, None) for shift in (0, 32))
    moved: dict[int, int] = {}
    for place in range(count - 1, 0, -1):
        mask = (1 << place.bit_length()) - 1
        while (other := next(words) & mask) > place:
            pass
        yield place, moved.get(other, other)
        moved[other] = moved.get(place, place)
