"""The digests that an index gives, against bytes as they pass."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from rangefetch.errors import printable


class Mismatch(NamedTuple):
    algorithm: str
    expected: str
    found: str


class Digests:
    """False when there is nothing to compute. `unknown` names the algorithms that this Python lacks."""

    def __init__(self, expected: Iterable[tuple[str, str]]) -> None:
        self._states: list[tuple[str, str, Any]] = []
        self.unknown: list[str] = []
        for algorithm, digest in expected:
            if algorithm in xxhash.algorithms_available:
                self._states.append((algorithm, digest, getattr(xxhash, algorithm)()))
            elif algorithm in hashlib.algorithms_guaranteed and not algorithm.startswith("shake"):
                self._states.append((algorithm, digest, hashlib.new(algorithm, usedforsecurity=False)))
            else:
                self.unknown.append(printable(algorithm, 40))

    def __bool__(self) -> bool:
        return bool(self._states)

    def update(self, data: bytes | memoryview) -> None:
        for _, _, state in self._states:
            state.update(data)

    def mismatch(self) -> Mismatch | None:
        for algorithm, digest, state in self._states:
            if state.hexdigest() != digest:
                return Mismatch(algorithm, printable(digest, 128), state.hexdigest())
        return None
