"""Guessing that a new object is small, from the last ones of its kind, so that one request fetches it. No I/O."""

import posixpath

from cachetools import LRUCache

from rangefetch.origin.target import Target
from rangefetch.ranges import SMALL_OBJECT

_SURE, _MOST, _FOR_A_LARGE_ONE = 8, 32, -4


def _kind(target: Target) -> tuple[str, str]:
    return target.origin, posixpath.splitext(target.url.partition("?")[0])[1]


class SmallFiles:
    def __init__(self) -> None:
        self._scores = LRUCache[tuple[str, str], int](1024)

    def is_likely(self, target: Target) -> bool:
        if target.locked is not None:
            return target.locked.size < SMALL_OBJECT
        return self._scores.get(_kind(target), 0) >= _SURE

    def note(self, target: Target, size: int) -> None:
        score = self._scores.get(kind := _kind(target), 0) + (1 if size < SMALL_OBJECT else _FOR_A_LARGE_ONE)
        self._scores[kind] = min(max(score, 0), _MOST)
