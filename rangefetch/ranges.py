"""Range arithmetic and the two range headers. Every span here is half-open: `start` is in it, `end` is not."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rangefetch.errors import OutOfRange

Span = tuple[int, int]

PAGE = 16 * 1024
"""The unit of fetching, caching and verifying."""

SEGMENT = 4096 * PAGE
"""How much of an object one cache file holds. No request to an origin crosses a multiple of it."""

SMALL_OBJECT = 256 * 1024
"""An object below this size is fetched whole, where its size is known or can be guessed."""
MAX_OFFSET = 2**63 - 1

_RANGE = re.compile(r"\s*bytes\s*=[\s,]*([0-9]*)\s*-\s*([0-9]*)[\s,]*", re.IGNORECASE)
_CONTENT_RANGE = re.compile(
    r"\s*(?:bytes[\s=]*)?(?:([0-9]{1,19})\s*-\s*([0-9]{1,19})|\*)\s*/\s*(?:([0-9]{1,19})|\*)\s*",
    re.IGNORECASE,
)


class Wanted(NamedTuple):
    """A Range header before the size is known. A negative start counts from the end, as in a slice."""

    start: int
    end: int | None

    def clip(self, size: int) -> tuple[int, int]:
        """The span that this selects in an object of `size` bytes. Raises OutOfRange if it selects nothing."""
        start = max(size + self.start, 0) if self.start < 0 else self.start
        if start >= size:
            raise OutOfRange(f"the range starts past the end of the object, which has {size} bytes")
        return start, size if self.end is None else min(self.end, size)


class ContentRange(NamedTuple):
    """A Content-Range header; `*` is None."""

    span: tuple[int, int] | None
    total: int | None


def _number(digits: str) -> int:
    digits = digits.lstrip("0")
    return MAX_OFFSET if len(digits) > 18 else int(digits or "0")


def parse_range(header: str) -> Wanted | None:
    """The single byte range in a Range header, or None if the header is anything else."""
    match = _RANGE.fullmatch(header)
    if match is None:
        return None
    first, last = match.groups()
    if not first:
        if not last:
            return None
        count = _number(last)
        return Wanted(-count if count else MAX_OFFSET, None)  # The last 0 bytes are unsatisfiable.
    if not last:
        return Wanted(_number(first), None)
    start, end = _number(first), _number(last) + 1
    return Wanted(start, end) if start < end else None


def parse_content_range(header: str) -> ContentRange | None:
    """None if the header is malformed or contradicts itself."""
    match = _CONTENT_RANGE.fullmatch(header)
    if match is None:
        return None
    first, last, size = match.groups()
    total = None if size is None else int(size)
    if first is None:
        return ContentRange(None, total)
    start, end = int(first), int(last) + 1
    if start >= end or (total is not None and end > total):
        return None
    return ContentRange((start, end), total)


def page_floor(offset: int) -> int:
    return offset - offset % PAGE


def page_ceil(offset: int) -> int:
    return offset + -offset % PAGE


def segment_end(offset: int) -> int:
    """Where the segment that holds `offset` ends."""
    return offset - offset % SEGMENT + SEGMENT


def merge(spans: Iterable[Span]) -> list[Span]:
    """The same bytes as sorted spans that neither overlap nor touch."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def without(spans: Sequence[Span], others: Sequence[Span]) -> list[Span]:
    """The parts of merged spans that are in none of the merged others."""
    left, index = [], 0
    for start, end in spans:
        while index < len(others) and others[index][0] < end:
            first, last = others[index]
            if start < first:
                left.append((start, first))
            start = max(start, last)
            if last > end:
                break
            index += 1
        if start < end:
            left.append((start, end))
    return left
