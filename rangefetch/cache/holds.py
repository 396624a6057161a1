"""What pins and running jobs keep from eviction: whole objects, or some pages of a segment. No I/O."""

import operator
from collections import Counter
from collections.abc import Iterable
from functools import reduce

from rangefetch.protocol.segment import NAME_COST, PAGES
from rangefetch.ranges import PAGE, Span

SegmentName = tuple[str, int]
"""A version's id, and the segment's number."""

_BLOCK = 4096
_PAGES_PER_TABLE_BLOCK = _BLOCK // 8


def page_set(spans: Iterable[Span]) -> int:
    """The pages of spans within one segment, as one bit for each."""
    pages = 0
    for start, end in spans:
        pages |= (1 << -(-end // PAGE) - start // PAGE) - 1 << start // PAGE % PAGES
    return pages


def _space(pages: int) -> int:
    """What they take on disk, with their file's header, table and name, and the blocks that map its holes."""
    block = (1 << _PAGES_PER_TABLE_BLOCK) - 1
    tables = sum(bool(pages >> first & block) for first in range(0, PAGES, _PAGES_PER_TABLE_BLOCK))
    runs = (pages & ~(pages << 1)).bit_count()
    return pages and pages.bit_count() * PAGE + (tables + 1 + (runs + 252) // 256) * _BLOCK + NAME_COST


def _count(counter: Counter[str], name: str, change: int) -> None:
    counter[name] += change
    if counter[name] <= 0:
        del counter[name]


class Holds:
    def __init__(self) -> None:
        self.keys: Counter[str] = Counter()
        self.pinned: Counter[str] = Counter()
        """Those of the keys that a pin holds."""
        self.version_ids: Counter[str] = Counter()
        """The versions that have held pages."""
        self.page_space = 0
        """What the held pages take, or will once they are fetched."""
        self._pages: dict[SegmentName, list[int]] = {}

    def hold_object(self, key: str, change: int) -> None:
        _count(self.keys, key, change)

    def pin_object(self, key: str, change: int) -> None:
        _count(self.pinned, key, change)

    def pages(self, name: SegmentName) -> int:
        return reduce(operator.or_, self._pages.get(name, ()), 0)

    def space_to_hold(self, name: SegmentName, pages: int) -> int:
        """What holding these pages too would add to `page_space`."""
        held = self.pages(name)
        return _space(held | pages) - _space(held)

    def hold_pages(self, name: SegmentName, pages: int, change: int) -> None:
        _count(self.version_ids, name[0], change)
        if change > 0:
            self.page_space += self.space_to_hold(name, pages)
            self._pages.setdefault(name, []).append(pages)
            return
        self._pages[name].remove(pages)
        if not self._pages[name]:
            del self._pages[name]
        self.page_space -= self.space_to_hold(name, pages)
