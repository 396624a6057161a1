"""Orders in which any one place is computed by itself, from a key. No I/O.

Every checkpoint that names a step depends on these results, so they must never change. They rest only on integer
arithmetic and on XXH64, whose definition is frozen.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh64_intdigest

_ROUNDS = 8
_LEAST_SIDE = 8  # On a smaller square, some orders would be much likelier than others.


def shuffled(index: int, size: int, key: bytes) -> int:
    """Where a shuffle of `range(size)` takes `index`.

    A Feistel network shuffles the smallest square that holds the range. A result past `size` goes through it again.
    """
    side = max(math.isqrt(size - 1) + 1, _LEAST_SIDE)
    while True:
        row, column = divmod(index, side)
        for turn in range(_ROUNDS):
            row, column = column, (row + xxh64_intdigest(key, column * _ROUNDS + turn)) % side
        if (index := row * side + column) < size:
            return index


class _Fork(NamedTuple):
    """Deals places to two branches. It cuts them into even stretches, and gives one of each to the light branch."""

    light: int
    heavy: int
    light_weight: int
    weight: int
    key: bytes

    def light_place(self, stretch: int) -> int:
        start = -(-stretch * self.weight // self.light_weight)
        end = -(-(stretch + 1) * self.weight // self.light_weight)
        return start + (xxh64_intdigest(self.key, stretch) * (end - start) >> 64)

    def heavy_place(self, turn: int) -> int:
        stretch = turn * self.light_weight // (self.weight - self.light_weight)
        return turn + stretch + (turn + stretch >= self.light_place(stretch))

    def light_before(self, place: int) -> tuple[int, bool]:
        """How many earlier places went to the light branch, and whether this one does."""
        stretch = place * self.light_weight // self.weight
        chosen = self.light_place(stretch)
        return stretch + (chosen < place), chosen == place


class Interleaving:
    """An endless sequence of places, dealt to sources by their weights.

    The sources are the leaves of a Huffman tree of forks. A fork is never a whole place off its share, and the errors
    of the forks above a source shrink on the way down, so they add up to a few places however many sources there are.
    """

    def __init__(self, weights: Sequence[int], key: bytes) -> None:
        self._sources = len(weights)
        self._forks: dict[int, _Fork] = {}
        self._parents: dict[int, int] = {}
        nodes = sorted((weight, node) for node, weight in enumerate(weights) if weight)
        while len(nodes) > 1:
            (light_weight, light), (heavy_weight, heavy) = heapq.heappop(nodes), heapq.heappop(nodes)
            node = self._parents[light] = self._parents[heavy] = self._sources + len(self._forks)
            self._forks[node] = _Fork(light, heavy, light_weight, light_weight + heavy_weight, b"%b %d" % (key, node))
            heapq.heappush(nodes, (light_weight + heavy_weight, node))
        self._root = nodes[0][1]

    def turn_at(self, place: int) -> tuple[int, int]:
        """The source that has the place, and how many earlier places it had."""
        node = self._root
        while fork := self._forks.get(node):
            light, is_light = fork.light_before(place)
            node, place = (fork.light, light) if is_light else (fork.heavy, place - light)
        return node, place

    def place_of(self, source: int, turn: int) -> int:
        """The inverse of `turn_at`."""
        node = source
        while node != self._root:
            fork = self._forks[parent := self._parents[node]]
            node, turn = parent, fork.light_place(turn) if node == fork.light else fork.heavy_place(turn)
        return turn

    def turns(self, places: int) -> list[int]:
        """How many of the first places each source has."""
        counts = {self._root: places}
        for node, fork in reversed(self._forks.items()):
            counts[fork.light] = light = fork.light_before(counts[node])[0]
            counts[fork.heavy] = counts[node] - light
        return [counts.get(source, 0) for source in range(self._sources)]
