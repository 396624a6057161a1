"""Reads in any order, as the few sorted spans that a job takes."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from rangefetch.ranges import PAGE


class Spans:
    """Yields (url, offset, length) object by object, with reads joined where their pages touch."""

    def __init__(self, reads: Iterable[tuple[str, int, int]]) -> None:
        self._bounds: dict[str, array[int]] = {}
        for url, offset, length in reads:
            bounds = self._bounds.get(url) or self._bounds.setdefault(url, array("q"))
            bounds.extend((offset, offset + length))

    def __contains__(self, url: object) -> bool:
        return url in self._bounds

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        for url, bounds in self._bounds.items():
            pairs = np.frombuffer(bounds, np.int64).reshape(-1, 2)
            starts, ends = pairs[pairs[:, 0].argsort()].T
            ends = np.maximum.accumulate(ends)
            apart = starts[1:] // PAGE > -(-ends[:-1] // PAGE)
            for start, end in zip(starts[np.append(True, apart)], ends[np.append(apart, True)], strict=True):
                yield url, int(start), int(end - start)
