"""The files that an origin serves, and against which every read is checked."""

import contextlib
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

KiB = 1024
MiB = 1024 * KiB
SMALL = 16 * KiB
PRIMER = "primer.bin"
"""An object that no origin spoils. Reading it opens connections and loads code before the clock starts."""


class Failed(Exception):
    """A measurement could not be made, or its bytes were wrong."""


@dataclass(frozen=True)
class Shards:
    folder: Path
    count: int
    size: int

    @property
    def names(self):
        """The primer is last, so its index is -1."""
        return [*(f"shard-{index:03}.bin" for index in range(self.count)), PRIMER]

    @property
    def paths(self):
        return [str(self.folder / name) for name in self.names]

    def plan(self, length, seed, shift=0):
        """Every block of `length` bytes once, shuffled, as (index, offset, length)."""
        offsets = range(shift, self.size - length + 1, length)
        reads = [(index, offset, length) for index in range(self.count) for offset in offsets]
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


def scaled(size, scale):
    return max(round(size * scale / MiB), 2) * MiB
