"""Comparing an object's bytes, as they pass, with the digests that a store, a lock, an index or a list gives.

An algorithm has its name in hashlib or xxhash, or is one of the CRCs below, or is `git-sha1`, the id of a Git blob.
`NAME/SIZE` is S3's composite checksum: the digest of the digests of parts of that size. Values are hexadecimal.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import xxhash

from rangefetch.errors import printable

Digest = tuple[str, str]
"""An algorithm and its value."""

_CRCS = {"crc64nvme": ("CRC64-NVME", 8), "crc32c": ("CRC32-ISCSI", 4), "crc32": ("CRC32-ISO-HDLC", 4)}
_CHEAPEST_FIRST = (*_CRCS, "sha256", "sha1", "git-sha1", "sha512", "md5")


class Mismatch(NamedTuple):
    algorithm: str
    expected: str
    found: str


def cheapest(digests: Mapping[str, str]) -> list[Digest]:
    """The one of a store's digests that is worth computing, if it gives any."""
    usable = [digest for digest in digests.items() if digest[0].partition("/")[0] in _CHEAPEST_FIRST]
    return sorted(usable, key=lambda digest: _CHEAPEST_FIRST.index(digest[0].partition("/")[0]))[:1]


def is_crc(algorithm: str) -> bool:
    """A CRC costs little, and those of an object's pieces can be combined."""
    return algorithm.partition("/")[0] in _CRCS


@cache
def _model(name: str) -> Any:
    import anycrc  # The client's environment need not have it.

    return anycrc.Model(_CRCS[name][0])


class _Crc:
    def __init__(self, name: str) -> None:
        self._model, self._width, self._value = _model(name), _CRCS[name][1], 0

    def update(self, data: bytes | memoryview) -> None:
        self._value = self._model.calc(data, self._value)

    def skip(self, length: int, crc: int) -> None:
        self._value = self._model.combine(self._value, crc, length)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._width, "big")


class _Composite:
    def __init__(self, new: Callable[[], Any], part_size: int) -> None:
        self._new, self._part_size = new, part_size
        self._part, self._room, self._ended = new(), part_size, b""

    def update(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            self._part.update(some := view[: self._room])
            view = view[len(some) :]
            self._advance(len(some))

    def skip(self, length: int, crc: int) -> None:
        """The bytes must lie within one part."""
        self._part.skip(length, crc)
        self._advance(length)

    def _advance(self, length: int) -> None:
        self._room -= length
        if not self._room:
            self._part, self._room, self._ended = self._new(), self._part_size, self._ended + self._part.digest()

    def digest(self) -> bytes:
        whole = self._new()
        whole.update(self._ended + (self._part.digest() if self._room < self._part_size else b""))
        return bytes(whole.digest())


def _new_state(algorithm: str, size: int) -> Any:
    """None for an algorithm that is not known."""
    name, _, part_size = algorithm.partition("/")
    if part_size:
        known = name in _CHEAPEST_FIRST and part_size.isascii() and part_size.isdigit() and int(part_size[:19])
        return _Composite(partial(_new_state, name, size), int(part_size[:19])) if known else None
    if name in _CRCS:
        return _Crc(name)
    if name == "git-sha1":
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    if name in xxhash.algorithms_available:
        return getattr(xxhash, name)()
    if name in hashlib.algorithms_guaranteed and not name.startswith("shake"):
        return hashlib.new(name, usedforsecurity=False)
    return None


class Digests:
    """False when there is nothing to compute. `unknown` names the algorithms that cannot be computed."""

    def __init__(self, expected: Iterable[Digest], size: int = 0) -> None:
        """Only `git-sha1` needs the object's `size`."""
        self.expected: list[Digest] = []
        self.unknown: list[str] = []
        self._states: dict[str, Any] = {}
        for algorithm, value in dict.fromkeys(expected):
            if (state := _new_state(algorithm, size)) is None:
                self.unknown.append(printable(algorithm, 40))
            else:
                self.expected.append((algorithm, value))
                self._states[algorithm] = state

    def __bool__(self) -> bool:
        return bool(self._states)

    @property
    def algorithms(self) -> set[str]:
        return set(self._states)

    def update(self, data: bytes | memoryview) -> None:
        for state in self._states.values():
            state.update(data)

    def skip(self, length: int, crc: int) -> None:
        """In place of `update`, with a piece from the `PieceSums` of its only algorithm."""
        (state,) = self._states.values()
        state.skip(length, crc)

    def mismatch(self) -> Mismatch | None:
        for algorithm, value in self.expected:
            if (found := self._states[algorithm].digest().hex()) != value:
                return Mismatch(algorithm, printable(value, 128), found)
        return None


class PieceSums:
    """The CRCs of an object's pieces, taken in the order in which they arrive, so that they need not be read again."""

    def __init__(self, algorithm: str) -> None:
        self.algorithm = algorithm
        name, _, part_size = algorithm.partition("/")
        self._model, self._part_size = _model(name), int(part_size or 1 << 63)
        self._pieces: dict[int, tuple[int, int]] = {}

    def add(self, start: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            some = view[: self._part_size - start % self._part_size]
            self._pieces[start] = start + len(some), self._model.calc(some)
            start, view = start + len(some), view[len(some) :]

    def in_order(self) -> Iterator[tuple[int, int, int]]:
        """The start, end and CRC of each. There are none if two overlap, since either may be the one that was kept."""
        pieces = sorted((start, *rest) for start, rest in self._pieces.items())
        return iter(() if any(first[1] > second[0] for first, second in pairwise(pieces)) else pieces)
