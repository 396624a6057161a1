"""Objects that an origin can serve without holding them. Like bytes, each has a length and can be sliced."""

import hashlib
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_BLOCK = 4096
_WINDOWS = 1_048_573  # A prime, so that neighbouring blocks never share a window.
_POOL = memoryview(random.Random(0).randbytes(_WINDOWS + _BLOCK))


@dataclass(frozen=True)
class Virtual:
    """Random-looking bytes that are a cheap function of key, version and offset."""

    key: str
    size: int
    version: int = 0

    def __len__(self):
        return self.size

    def __getitem__(self, span):
        start, end, _ = span.indices(self.size)
        seed = int(self.tag[:15], 16)
        base, step, first = seed % _WINDOWS, seed % 999_983, start // _BLOCK
        windows = [(base + n * (n + step)) % _WINDOWS for n in range(first, -(-end // _BLOCK))]
        blocks = b"".join([_POOL[window : window + _BLOCK] for window in windows])
        return blocks[start - first * _BLOCK : max(start, end) - first * _BLOCK]

    @cached_property
    def tag(self):
        return hashlib.md5(repr((self.key, self.size, self.version)).encode()).hexdigest()


@dataclass(frozen=True)
class File:
    """A local file, read on demand."""

    path: Path

    def __len__(self):
        return self.path.stat().st_size

    def __getitem__(self, span):
        start, end, _ = span.indices(len(self))
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(max(end - start, 0))

    @property
    def tag(self):
        stat = self.path.stat()
        return f"{stat.st_mtime_ns:x}-{stat.st_size:x}"


@dataclass(frozen=True)
class Part:
    """A span of another object."""

    whole: object
    start: int
    end: int

    def __len__(self):
        return self.end - self.start

    def __getitem__(self, span):
        start, end, _ = span.indices(len(self))
        return self.whole[self.start + start : self.start + end]
