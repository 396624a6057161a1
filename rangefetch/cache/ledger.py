"""What the cache holds, and what should go next. No I/O. `Cache` documents the operations that it passes on.

An epoch reads everything once in a new order, so LRU would evict each page just before its turn. Keeping what is
cached does better. Space is therefore taken, in this order, from:

1. pages that a plan has consumed;
2. the corpus idle longest, if it is idle, and segments that the busy corpus has stopped reading;
3. the pages fetched most recently, which a reader has just consumed (the latest twentieth of the cache is kept for
   repeats, such as a neighbouring sample or another node);
4. the segment unused longest;
5. what was fetched ahead and not read yet;
6. pins and running jobs, but only for the free-space floor.

Time is counted in bytes read, so that a pause in training ages nothing.
"""

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.ranges import SEGMENT

_RECENT_SHARE = 1 / 20
_IDLE_SHARE = 1 / 4
_MAX_EXTENTS = 65536
_MAX_EVICTED = 65536
_NUMBERING = re.compile(r"[0-9a-f]{8,}|[0-9]{2,}|[0-9](?=[^0-9]*$)")


def corpus_of(url: str) -> str:
    """Shards belong together if they share a folder and, but for their numbers, a name."""
    folder, _, name = url.rpartition("/")
    return f"{folder}/{_NUMBERING.sub('#', name.partition('.')[0])}"


@dataclass(eq=False, slots=True)
class ShardGroup:
    """The cached shards of one corpus."""

    name: str
    used: int = 0
    members: int = 0
    evictable: OrderedDict["Segment", None] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class LedgerVersion:
    record: Record
    corpus: ShardGroup
    segments: dict[int, "Segment"] = field(default_factory=dict)

    @property
    def allocated(self) -> int:
        return sum(part.allocated for part in self.segments.values())


@dataclass(eq=False, slots=True)
class Segment:
    """A segment's size and read history. The entry outlives eviction, to keep that history."""

    owner: LedgerVersion
    number: int
    allocated: int = 0
    used: int = 0
    ahead: bool = False
    removed: bool = False
    """Set by the disk's thread, which knows before the ledger does."""
    queue: OrderedDict["Segment", None] | None = None
    lap_read: int = 0
    laps: tuple[int, int, int] = (0, 0, 0)
    """When the current and the last two passes over all of its bytes began."""


class Victim(NamedTuple):
    segment: Segment
    start: int
    end: int
    most: int


class Ledger:
    def __init__(self) -> None:
        self.allocated = 0
        self.held_bytes = 0
        self.files = 0
        self.versions: dict[str, LedgerVersion] = {}
        self.newest: dict[str, LedgerVersion] = {}
        """By object key."""
        self.wanted: list[Callable[[str, int, int], bool]] = []
        """Asked whether a span of an object is about to be read."""
        self._clock = 1
        self._holds: Counter[str] = Counter()
        self._corpora: dict[str, ShardGroup] = {}
        self._by_idleness: OrderedDict[ShardGroup, None] = OrderedDict()
        self._ahead: OrderedDict[Segment, None] = OrderedDict()
        self._held: OrderedDict[Segment, None] = OrderedDict()
        self._evicted: OrderedDict[Segment, None] = OrderedDict()
        self._spent: deque[Victim] = deque(maxlen=_MAX_EXTENTS)
        self._recent: deque[Victim] = deque()
        self._recent_bytes = 0

    def find(self, etag: str, number: int) -> Segment | None:
        stored = self.versions.get(etag)
        return stored.segments.get(number) if stored else None

    def segment(self, record: Record, number: int) -> Segment:
        stored = self.versions.get(record.etag)
        if stored is None:
            name = corpus_of(record.url)
            corpus = self._corpora.get(name) or self._corpora.setdefault(name, ShardGroup(name))
            corpus.members += 1
            stored = self.versions[record.etag] = self.newest[record.key] = LedgerVersion(record, corpus)
        part = stored.segments.get(number)
        if part is None:
            part = stored.segments[number] = Segment(stored, number)
            self._enqueue(part)
        return part

    def touch(self, record: Record, number: int, count: int) -> None:
        stored = self.versions.get(record.etag)
        part = (stored.segments.get(number) if stored else None) or self.segment(record, number)
        if not part.lap_read:
            part.laps = (self._clock, *part.laps[:2])
        part.lap_read += count
        if part.lap_read >= min(record.size - number * SEGMENT, SEGMENT):
            part.lap_read = 0
        corpus = part.owner.corpus
        part.used = corpus.used = self._clock = self._clock + count
        if part.ahead:
            part.ahead = False
            self._enqueue(part)
        elif part.queue is not None:
            part.queue.move_to_end(part)
        if corpus.evictable:
            self._by_idleness.move_to_end(corpus)

    def resize(self, record: Record, number: int, allocated: int) -> None:
        part = self.segment(record, number)
        self._dequeue(part)
        self.allocated += allocated - part.allocated
        self.files += bool(allocated) - bool(part.allocated)
        part.allocated = allocated
        self._enqueue(part)

    def wrote(self, record: Record, start: int, end: int, capacity: int, ahead: bool) -> None:
        part = self.segment(record, start // SEGMENT)
        part.used = part.owner.corpus.used = self._clock
        if ahead:
            part.ahead = True
            self._enqueue(part)
            return
        self._recent.append(Victim(part, start, end, end - start))
        self._recent_bytes += end - start
        while len(self._recent) > _MAX_EXTENTS or self._recent_bytes - self._recent[0].most > capacity * _RECENT_SHARE:
            self._recent_bytes -= self._recent.popleft().most

    def spend(self, record: Record, start: int, end: int) -> None:
        if part := self.find(record.etag, start // SEGMENT):
            self._spent.append(Victim(part, start, end, end - start))

    def hold(self, key: str, change: int) -> None:
        self._holds[key] += change
        if self._holds[key] <= 0:
            del self._holds[key]
        if stored := self.newest.get(key):
            for part in list(stored.segments.values()):
                self._enqueue(part)

    def is_held(self, key: str) -> bool:
        return key in self._holds

    def victim(self, needed: int, capacity: int, wanted: Segment | None, *, floor: bool = False) -> Victim | None:
        """What to evict to free `needed` bytes, which are for `wanted`. One victim may not be enough."""
        while self._spent:
            extent = self._spent.popleft()
            if self._may_go(extent):
                return extent
        idlest = next(iter(self._by_idleness), None)
        oldest = next(iter(idlest.evictable)) if idlest else None
        part = self._stale(oldest, wanted, capacity)
        while part is None and self._recent and (self._recent_bytes > capacity * _RECENT_SHARE / 2 or oldest is None):
            extent = self._recent.popleft()
            self._recent_bytes -= extent.most
            if self._may_go(extent):
                return extent
        part = part or oldest or next(iter(self._ahead), None) or (next(iter(self._held), None) if floor else None)
        if part is None:
            return None
        start = part.number * SEGMENT
        return Victim(part, start, start + SEGMENT, max(needed, capacity // 64))

    def _may_go(self, extent: Victim) -> bool:
        part = extent.segment
        if not part.allocated or part.queue is self._held:
            return False
        return not any(wants(part.owner.record.key, extent.start, extent.end) for wants in self.wanted)

    def _stale(self, oldest: Segment | None, wanted: Segment | None, capacity: int) -> Segment | None:
        if oldest is None:
            return None
        corpus = oldest.owner.corpus
        if wanted is None:
            return oldest
        _, last_lap, lap_before = wanted.laps if wanted.lap_read else (0, *wanted.laps[:2])
        own = wanted.owner.corpus
        if corpus is not own and (wanted.ahead or corpus.used < max(self._clock - capacity * _IDLE_SHARE, last_lap)):
            return oldest
        # Every shard in use is read at least once in any two epochs.
        return next((part for part in (oldest, next(iter(own.evictable), oldest)) if part.used < lap_before), None)

    def _dequeue(self, part: Segment) -> None:
        if part.queue is not None:
            del part.queue[part]
            self.held_bytes -= part.allocated if part.queue is self._held else 0
            part.queue = None

    def _enqueue(self, part: Segment) -> None:
        """Put a segment at the newest end of the queue where it belongs."""
        self._dequeue(part)
        corpus = part.owner.corpus
        if not part.allocated:
            part.queue = self._evicted
        elif part.owner.record.etag[:KEY_LENGTH] in self._holds:
            part.queue = self._held
            self.held_bytes += part.allocated
        else:
            part.queue = self._ahead if part.ahead else corpus.evictable
        part.queue[part] = None
        if corpus.evictable:
            self._by_idleness.setdefault(corpus)
        else:
            self._by_idleness.pop(corpus, None)
        if len(self._evicted) > _MAX_EVICTED:
            self._discard(next(iter(self._evicted)))

    def _discard(self, part: Segment) -> None:
        self._dequeue(part)
        stored = part.owner
        del stored.segments[part.number]
        if not stored.segments:
            del self.versions[stored.record.etag]
            if self.newest.get(stored.record.key) is stored:
                del self.newest[stored.record.key]
            stored.corpus.members -= 1
            if not stored.corpus.members:
                del self._corpora[stored.corpus.name]
