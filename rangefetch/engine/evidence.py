"""Choosing the bytes of a version with which a replica is compared."""

from collections.abc import Sequence
from typing import TypeVar

import xxhash

from rangefetch.cache.cache import Cache
from rangefetch.engine.handle import ObjectHandle
from rangefetch.origin.compare import KnownSpan
from rangefetch.ranges import SEGMENT, page_floor, without

T = TypeVar("T")

_MOST_SPANS = 16
_LONGEST_SPAN = 1024 * 1024


async def known_spans(cache: Cache, handle: ObjectHandle, many: bool) -> list[KnownSpan]:
    """All that is cached of the version, or an even sample if that is much. Without `many`, one page."""
    record, found = handle.record, [handle.latest_page] if handle.latest_page else []
    if found and not many:
        return found
    spans = []
    for number in _evenly(await cache.segments(record)):
        segment = number * SEGMENT, min(number * SEGMENT + SEGMENT, record.size)
        for start, end in without([segment], await cache.gaps(record, *segment)):
            spans += [(at, min(at + _LONGEST_SPAN, end)) for at in range(start, end, _LONGEST_SPAN)]
    for start, end in _evenly(spans) if many else [(page_floor(end - 1), end) for _, end in spans[-1:]]:
        if data := await cache.read(record, start, end):
            found = [span for span in found if not start <= span.start < start + len(data)]
            found.append(KnownSpan(start, start + len(data), xxhash.xxh3_64_hexdigest(data)))
    return found


def _evenly(items: Sequence[T]) -> Sequence[T]:
    """The first and the last item are among the chosen."""
    if len(items) <= _MOST_SPANS:
        return items
    return [items[place * (len(items) - 1) // (_MOST_SPANS - 1)] for place in range(_MOST_SPANS)]
