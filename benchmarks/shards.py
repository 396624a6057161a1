"""The files that an origin serves, and against which every read is checked."""

import contextlib
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

KiB = 1024
MiB = 1024 * KiB
GiB = 1024 * MiB
SMALL = 16 * KiB
SEGMENT = 64 * MiB
PRIMER = "primer.bin"
"""An object that no origin spoils. Reading it opens connections and loads code before the clock starts."""


class Failed(Exception):
    """A measurement could not be made, or its bytes were wrong."""


@dataclass(frozen=True)
class Shards:
    folder: Path
    count: int
    size: int
    extents: tuple[tuple[int, int, int], ...] = ()
    """The (index, start, end) that hold data, if the files are sparse. Nothing else is read."""
    suffix: str = ".bin"

    @property
    def names(self):
        """The primer is last, so its index is -1."""
        return [*(f"shard-{index:03}{self.suffix}" for index in range(self.count)), PRIMER]

    @property
    def paths(self):
        return [str(self.folder / name) for name in self.names]

    def plan(self, length, seed, shift=0):
        """Every block of `length` bytes once, shuffled, as (index, offset, length)."""
        extents = self.extents or [(index, 0, self.size) for index in range(self.count)]
        reads = [
            (index, offset, length)
            for index, start, end in extents
            for offset in range(start + shift, end - length + 1, length)
        ]
        random.Random(seed).shuffle(reads)
        return reads


@contextlib.contextmanager
def written(count, size):
    with tempfile.TemporaryDirectory(prefix="rf-shards-") as folder:
        shards = Shards(Path(folder), count, size)
        for index, path in enumerate(shards.paths):
            length = size if index < count else MiB
            np.random.default_rng(index).bit_generator.random_raw(length // 8).tofile(path)
        yield shards


@contextlib.contextmanager
def sparse(count, size, extents):
    """`extents` holds (start, length) in the files laid end to end."""
    spans = tuple((at // size, at % size, at % size + length) for at, length in extents)
    with written(0, 0) as primer:
        shards, chance = Shards(primer.folder, count, size, spans), np.random.default_rng(0)
        paths = shards.paths
        for path in paths[:-1]:
            with open(path, "wb") as file:
                file.truncate(size)
        for index, start, end in spans:
            with open(paths[index], "r+b") as file:
                file.seek(start)
                file.write(chance.bytes(end - start))
        yield shards


def scaled(size, scale):
    return max(round(size * scale / MiB), 2) * MiB
