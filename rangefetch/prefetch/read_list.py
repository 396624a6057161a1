"""The reads of a job or a plan, kept compressed: a few bytes for each."""

import asyncio
import copy
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from rangefetch import urls
from rangefetch.digests import Digest
from rangefetch.errors import Invalid
from rangefetch.protocol.pieces import Columns, Piece
from rangefetch.ranges import MAX_OFFSET

MAX_OBJECTS = 2_000_000

AT_ONCE = 1024
"""How many URLs are worked on in one turn of the loop."""
_CLOSE = 256


class ReadList:
    def __init__(self) -> None:
        self.urls: list[str] = []
        self.sizes: dict[int, list[int]] = {}
        """What an index allows, by the object's number."""
        self.digests: dict[int, list[Digest]] = {}
        self.pieces: deque[tuple[int, Columns]] = deque()
        """Each with the number of its first read."""
        self.count = 0
        self.weight = 0
        """The memory that the pieces take."""
        self.complete = False
        self._received = 0

    async def add(self, piece: Piece) -> bool:
        """False if it had that piece already."""
        _check(piece, len(self.urls))
        named: list[str] = []
        for at in range(0, len(piece.urls), AT_ONCE):
            named += map(urls.normalize, piece.urls[at : at + AT_ONCE])
            await asyncio.sleep(0)
        if piece.number < self._received:
            return False
        if piece.number > self._received or self.complete:
            raise Invalid(f"piece {piece.number} came out of turn, after {self._received} pieces")
        self._received += 1
        for given, url in zip(piece.urls, named, strict=True):
            if sizes := piece.sizes.get(given):
                self.sizes[len(self.urls)] = sizes
            if digests := piece.digests.get(given):
                self.digests[len(self.urls)] = digests
            self.urls.append(url)
        self.append(piece.columns)
        self.complete = piece.last
        return True

    def share(self, numbers: Iterable[int]) -> "ReadList":
        """The same reads, with the URLs of only these objects."""
        share = copy.copy(self)
        share.urls, share.sizes, share.digests = [""] * len(self.urls), {}, {}
        for number in numbers:
            share.urls[number] = self.urls[number]
            if number in self.sizes:
                share.sizes[number] = self.sizes[number]
            if number in self.digests:
                share.digests[number] = self.digests[number]
        return share

    def append(self, columns: Columns) -> None:
        if columns.count:
            self.pieces.append((self.count, columns))
            self.count += columns.count
            self.weight += len(columns.deflated)

    def reads(self) -> Iterator[tuple[int, int, int]]:
        for _, columns in self.pieces:
            yield from columns.reads()

    def piece_with(self, position: int) -> tuple[int, Columns]:
        return self.pieces[bisect_right(self.pieces, position, key=itemgetter(0)) - 1]

    def forget_before(self, position: int) -> None:
        while self.pieces and self.pieces[0][0] + self.pieces[0][1].count <= position:
            self.weight -= len(self.pieces.popleft()[1].deflated)


def _check(piece: Piece, known: int) -> None:
    objects = known + len(piece.urls)
    if objects > MAX_OBJECTS:
        raise Invalid(f"a job or a plan may name at most {MAX_OBJECTS:,} objects. Split it.")
    numbers, count = memoryview(piece.columns.inflate()).cast("q"), piece.columns.count
    if count and (min(numbers) < 0 or max(numbers[:count]) >= objects):
        raise Invalid("the piece has a negative number, or a read of an object that it does not name")


def locate(pieces: Sequence[tuple[int, Columns]], position: int, bytes_read: Sequence[tuple[int, int]]) -> int | None:
    """The number of the read with the last of these (object, offset) bytes. Blocks.

    The other bytes must be in reads close by, since another epoch has the same reads in another order. Of
    several such places it is one nearest to `position`.
    """
    import numpy as np  # Most daemons never need it.

    for first, columns in sorted(pieces, key=lambda p: max(p[0] - position, position - p[0] - p[1].count)):
        objects, offsets, lengths = np.frombuffer(columns.inflate(), np.int64).reshape(3, -1)
        ends = offsets + np.minimum(lengths, MAX_OFFSET - offsets)
        *earlier, found = (
            first + np.flatnonzero((objects == number) & (offsets <= offset) & (offset < ends))
            for number, offset in bytes_read
        )
        for other in earlier:
            found = found[other.searchsorted(found - _CLOSE) < other.searchsorted(found + _CLOSE)]
        if len(found):
            return int(found[np.abs(found - position).argmin()])
    return None
