"""What a job's spans take in the cache. No I/O."""

from collections.abc import Iterable, Iterator, Sequence

from rangefetch.protocol.segment import NAME_COST
from rangefetch.ranges import PAGE, SEGMENT, Span, merge, page_ceil, page_floor, segment_end

_BLOCK = 4096
_COVERED = _BLOCK // 8 * PAGE  # By one block of a segment's table.


def by_segment(reads: Iterable[tuple[int, int]], size: int) -> Iterator[list[Span]]:
    """The pages of sorted (offset, length) reads of one object: merged spans, a list for each segment."""
    spans: list[Span] = []
    for offset, length in reads:
        start, end = page_floor(offset), min(page_ceil(offset + length), size)
        while length and start < end:
            if spans and (spans[0][0] // SEGMENT != start // SEGMENT or len(spans) >= SEGMENT // PAGE):
                yield merge(spans)
                spans = []
            spans.append((start, min(end, segment_end(start))))
            start = spans[-1][1]
    if spans:
        yield merge(spans)


def length(spans: Iterable[Span]) -> int:
    return sum(end - start for start, end in spans)


def on_disk(spans: Sequence[Span]) -> int:
    """The space for spans of one segment, with its header, its name and the blocks of its table."""
    tables = {n for start, end in spans for n in range(start // _COVERED, (end - 1) // _COVERED + 1)}
    blocks = sum(-((start - end) // _BLOCK) for start, end in spans)
    # A file system needs blocks of its own to map a file of many holes.
    return (blocks + len(tables) + 1 + (len(spans) + 252) // 256) * _BLOCK + NAME_COST if spans else 0
