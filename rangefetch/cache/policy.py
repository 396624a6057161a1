"""What a full cache takes in, and what goes for it. No I/O.

An epoch reads everything once in a new order, so any cached page is as useful as any other, and LRU would evict each
one just before its turn. A page is therefore written only in place of a page that is known to be less useful, or if
it is itself about to be read again. Space is taken, in this order, from:

1. pages that a plan has consumed;
2. the segment unused longest, if it is stale;
3. the pages written last, which readers have just consumed (a twentieth of the cache serves such repeats);
4. the segment unused longest;
5. what was fetched ahead and not read yet;
6. pins and running jobs, but only for the free-space floor.

A segment is stale in any of these cases:

- The origin has replaced or removed its version.
- It was not read while another segment was read three times, which takes two epochs.
- Its corpus has rested while another corpus was read.
- It was not read during many times the cache's size of reads.

The clock counts the bytes that all shards have read, so that a pause in training ages nothing.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from rangefetch.cache.entries import SegmentRow
from rangefetch.cache.holds import page_set
from rangefetch.cache.ledger import AHEAD, EVICTABLE, HELD, PARTLY_HELD, Ledger
from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.ranges import SEGMENT

# Shares of the capacity.
_SOON = 1 / 20
_IDLE = 1 / 4
_LARGE_CORPUS = 1 / 8
_ABANDONED = 32
_ORDER_STEP = 1 / 1024  # Segments used within this much of each other are in no particular order.

_IDLE_SECONDS = 600.0
_MAX_EXTENTS = 65536
_MAX_REFUSED = 32768
_REFUSAL_GRID = 256 * 1024
_CREDIT = 16  # A byte that was fetched twice lets this many be written the first time.


class Claim(Enum):
    """Why pages want room."""

    READ = auto()
    """A reader has consumed them. They may take only space of the first two kinds."""
    REPEAT = auto()
    """Another reader is expected soon."""
    AHEAD = auto()
    """A job or a plan fetched them for later."""


class Victim(NamedTuple):
    version_id: str
    start: int
    end: int
    most: int
    keep: int = 0
    """The set of its segment's pages that are held."""


class Demand(NamedTuple):
    """What is known of a segment that readers want, against which others are judged to be stale."""

    last_lap: float
    lap_before: float
    """When these began, or 0."""
    corpus: int
    id: int = 0
    """Its row, if it is this shard's."""


class Policy:
    def __init__(self, ledger: Ledger, capacity: Callable[[], int], now: Callable[[], float]) -> None:
        self.wanted: list[Callable[[str, int, int], bool]] = []
        """Asked whether a span of an object is about to be read."""
        self._ledger = ledger
        self._capacity = capacity
        self._now = now
        self.clock = 1.0
        self._consumed: deque[Victim] = deque(maxlen=_MAX_EXTENTS)
        self._recent: deque[Victim] = deque()
        self._recent_bytes = 0
        self._refused: tuple[dict[int, float], dict[int, float]] = ({}, {})
        self._credit = 0.0

    def touch(self, part: SegmentRow, size: int, count: int) -> None:
        """A reader got `count` bytes of this segment of an object of `size` bytes."""
        capacity, before, now = self._capacity(), self.clock, self._now()
        clock = self.clock = before + count
        if not part.lap_read and self._begins_lap(part, before):
            part.lap_before, part.last_lap = part.last_lap, part.lap_began and before - part.lap_began
            part.lap_began = before
        read = part.lap_read + count
        part.lap_read = read if read < SEGMENT and read < size - part.number * SEGMENT else 0
        if part.ahead or not part.used or clock - part.used > capacity * _ORDER_STEP:
            part.used, part.ahead = clock, False
            self._ledger.place(part, as_newest=True)
        corpus = self._ledger.corpus(part)
        if corpus.used and corpus.used < before:
            corpus.longest_rest = max(corpus.longest_rest, before - corpus.used)
            corpus.longest_rest_seconds = max(corpus.longest_rest_seconds, now - corpus.used_at)
        corpus.used, corpus.used_at = clock, now

    def _begins_lap(self, part: SegmentRow, clock: float) -> bool:
        """Several ranks that read one shard at about the same time make one lap."""
        return not part.lap_began or clock - part.lap_began > self._capacity() * _SOON

    def wrote(self, record: Record, start: int, end: int, claim: Claim) -> None:
        part = self._ledger.segment(record, start // SEGMENT)
        corpus = self._ledger.corpus(part)
        part.used = corpus.used = self.clock
        corpus.used_at = self._now()
        if part.only_held and page_set([(start, end)]) & ~self._ledger.holds.pages((record.version_id, part.number)):
            part.only_held = False
        if claim is Claim.AHEAD:
            part.ahead = True
        else:
            self._recent.append(Victim(record.version_id, start, end, end - start))
            self._recent_bytes += end - start
            most = self._capacity() * _SOON
            while len(self._recent) > _MAX_EXTENTS or self._recent_bytes - self._recent[0].most > most:
                self._recent_bytes -= self._recent.popleft().most
        self._ledger.place(part, as_newest=True)

    def mark_consumed(self, record: Record, start: int, end: int) -> None:
        self._consumed.append(Victim(record.version_id, start, end, end - start))

    def admit(self, record: Record, start: int, end: int, disks: Sequence[int] = (0,)) -> Claim | None:
        """The claim of pages that a reader has fetched while the cache is full. None if they are not to be written."""
        if self._consumed or self._stale(self._ledger.segment(record, start // SEGMENT), disks):
            return Claim.READ
        window = self._capacity() * _SOON
        if self._was_refused(record.version_id, start, end, self.clock - window):
            self._credit = min(self._credit + _CREDIT * (end - start), _CREDIT * window)
            return Claim.REPEAT
        if self._credit >= end - start:
            self._credit -= end - start
            return Claim.REPEAT
        return None

    def _was_refused(self, version_id: str, start: int, end: int, since: float) -> bool:
        """Whether some of a span was offered since then. It is noted as offered now."""
        newer, older = self._refused
        found = False
        for offset in range(start + -start % _REFUSAL_GRID, end, _REFUSAL_GRID) or (start,):
            name = hash((version_id, offset))
            found |= (newer.get(name) or older.get(name, since)) > since
            newer[name] = self.clock
        if len(newer) > _MAX_REFUSED:
            self._refused = ({}, newer)
        return found

    def offer(self, disks: Sequence[int]) -> float:
        """How little use the next victim is, to compare with another shard's. 0 if there is none."""
        if self._consumed:
            return math.inf
        if oldest := self._ledger.oldest(EVICTABLE, disks):
            return 4 + self.clock - oldest.used
        return 1 if self._ledger.oldest(AHEAD, disks) else 0

    def victim(
        self,
        needed: int,
        wanted: SegmentRow | Demand | None,
        claim: Claim,
        disks: Sequence[int] = (0,),
        *,
        floor: bool = False,
    ) -> Victim | None:
        """What to evict to free `needed` bytes, which are for `wanted`. One victim may not be enough.

        Pages that were consumed or written last may lie on other disks than these.
        """
        ledger = self._ledger
        while self._consumed:
            if extent := self._unless_wanted(self._consumed.popleft()):
                return extent
        oldest = ledger.oldest(EVICTABLE, disks)
        part = self._stale(wanted, disks) if wanted else oldest
        if part is None and claim is Claim.READ:
            return None
        while part is None and self._recent and (self._recent_is_long() or oldest is None):
            self._recent_bytes -= self._recent[0].most
            if extent := self._unless_wanted(self._recent.popleft()):
                return extent
        part = part or oldest or ledger.oldest(AHEAD, disks)
        spared = part is not None
        if floor:
            part = part or ledger.oldest(PARTLY_HELD, disks) or ledger.oldest(HELD, disks)
        if part is None:
            return None
        version_id, start = ledger.owner(part).version_id, part.number * SEGMENT
        keep = ledger.holds.pages((version_id, part.number)) if spared else 0
        return Victim(version_id, start, start + SEGMENT, max(needed, self._capacity() // 64), keep)

    def _recent_is_long(self) -> bool:
        return self._recent_bytes > self._capacity() * _SOON / 2 or len(self._recent) > _MAX_EXTENTS / 2

    def _unless_wanted(self, extent: Victim) -> Victim | None:
        part = self._ledger.find(extent.version_id, extent.start // SEGMENT)
        if part is None or part.queue not in (EVICTABLE, AHEAD):
            return None
        if any(wants(extent.version_id[:KEY_LENGTH], extent.start, extent.end) for wants in self.wanted):
            return None
        return extent._replace(keep=self._ledger.holds.pages((extent.version_id, part.number)))

    def _stale(self, wanted: SegmentRow | Demand, disks: Sequence[int]) -> SegmentRow | None:
        """A segment that has stopped being read, judged against one that is being read."""
        ahead = self._ledger.oldest(AHEAD, disks)
        if ahead and self.clock - ahead.used > _ABANDONED * self._capacity():
            return ahead
        oldest = self._ledger.oldest(EVICTABLE, disks) or ahead
        if oldest is None or oldest.id == wanted.id:
            return None
        return oldest if self._is_stale(oldest, wanted if isinstance(wanted, Demand) else self.demand(wanted)) else None

    def demand(self, wanted: SegmentRow) -> Demand:
        last_lap = wanted.last_lap and wanted.lap_began - wanted.last_lap
        lap_before = wanted.lap_before and last_lap - wanted.lap_before
        if not wanted.lap_read and self._begins_lap(wanted, self.clock):  # Its bytes are offered before they are read.
            last_lap, lap_before = wanted.lap_began, last_lap
        return Demand(last_lap, lap_before, self._ledger.owner(wanted).corpus, wanted.id)

    def _is_stale(self, part: SegmentRow, wanted: Demand) -> bool:
        clock, capacity, last_lap = self.clock, self._capacity(), wanted.last_lap
        if part.used + capacity * _ORDER_STEP < wanted.lap_before:
            return True  # Three readings of one segment enclose a whole epoch. This needs no names.
        if not last_lap and clock - part.used > _ABANDONED * capacity:
            return True
        corpus = self._ledger.corpus(part)
        if self._ledger.owner(part).corpus == wanted.corpus:
            return False
        rest = clock - corpus.used
        if last_lap:
            # If each shard counts as a corpus of its own, resting for one lap is normal. So the rest must be long too.
            return corpus.used < last_lap and min(rest, corpus.most_allocated) > capacity * _LARGE_CORPUS
        # In a first epoch, a wrong guess costs a write but no hit.
        return rest > max(capacity * _IDLE, 2 * corpus.longest_rest) or (
            self._now() - corpus.used_at > max(_IDLE_SECONDS, 2 * corpus.longest_rest_seconds)
        )
