"""Fetching just ahead of a reader whose reads are known. A plan is only a hint, and is not stored."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rangefetch.engine.reader import Reader
from rangefetch.errors import Denied, Error, Invalid, NotFound
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.pool import Pool
from rangefetch.prefetch.read_list import AT_ONCE, ReadList, locate
from rangefetch.prefetch.window import STEP, Step, Window
from rangefetch.protocol.pieces import Piece
from rangefetch.ranges import MAX_OFFSET, PAGE
from rangefetch.stats import Caller
from rangefetch.tasks import Signal

log = logging.getLogger(__name__)

_MOST_REACH = 512 * 1024 * 1024  # For all plans together.
_FETCHES = 96
LOOKAHEAD = 250_000  # Reads that a lazy sender is asked for in advance. As many are kept behind.
_STRAYS = 3  # After so many reads in a row outside the window, the plan is searched for the reader's place.
_LOST_AFTER = 1.0  # The window does not jump while any worker has read within it this recently.
_STRAGGLERS = 5.0  # How long a finished plan waits for slower workers.


class PlanProgress(NamedTuple):
    """Of one shard."""

    reads: int = 0
    position: int = 0
    unreached: int = 0
    weight: int = 0
    fetched: int = 0
    failures: int = 0
    idle_for: float = 0.0
    is_lost: bool = False
    is_done: bool = False
    """Whether the whole plan is. Only the shard that has its last read can tell."""


class PlanParts:
    def __init__(self, context: PrefetchContext) -> None:
        self._context = context
        self._plans: dict[str, FollowedPlan] = {}
        self._stop_observing: Callable[[], None] = lambda: None

    def begin(self, id: str) -> None:
        if not self._plans:
            self._stop_observing = self._context.reads.observe(self._note_read)
        self._plans[id] = FollowedPlan(self._context, id, self._plans.__len__)

    async def receive(self, id: str, piece: Piece) -> None:
        if plan := self._plans.get(id):
            await plan.receive(piece)

    async def progress(self, id: str, position: int) -> PlanProgress | None:
        """The reader has got to `position`, in whichever shard."""
        return plan.progress(position) if (plan := self._plans.get(id)) else None

    def end(self, id: str) -> None:
        if plan := self._plans.pop(id, None):
            plan.task.cancel()
            if not self._plans:
                self._stop_observing()

    def _note_read(self, key: str, start: int, end: int) -> None:
        """Ranks read the same files, so a read that one plan expects is no sign that another has lost its reader."""
        expected = [plan.note_expected(key, start, end) for plan in self._plans.values()]
        if not any(expected):
            for plan in self._plans.values():
                plan.note_stray(key, start, end)


class FollowedPlan:
    def __init__(self, context: PrefetchContext, id: str, count_plans: Callable[[], int]) -> None:
        """`count_plans` gives the number of live plans, which share the cache."""
        self.id = id
        self._is_done, self._has_latest_read = False, True
        self.read_list = ReadList()
        self._context = context
        self._now = context.clock.now
        self._count_plans = count_plans
        self._reader = Reader(context.deadline, urgent=False, caller=Caller(job=id))
        self._window = Window()
        self._keys: list[str] = []
        self._numbers: dict[str, int] = {}
        self._limits: dict[int, int] = {}
        """The sizes of objects, once known; 0 for an object that cannot be read."""
        self._next = 0
        """The first read that no step has been made of."""
        self._steps: Iterator[Step] = iter(())
        self._strays: deque[tuple[int, int]] = deque(maxlen=_STRAYS)
        self._lost = False
        self._search_after = 0.0
        self.followed_at = self._now()
        self._fetched = self._failures = 0
        self._wake = Signal()
        self._stop_protecting = context.cache.evict_last(self._window.covers)
        self.task = context.tasks.spawn("plan", self._run())
        self.task.add_done_callback(self._ended)

    @property
    def unreached(self) -> int:
        return self.read_list.count - self._next

    def progress(self, position: int) -> PlanProgress | None:
        """None if it has failed."""
        if self.task.done() and not self._is_done:
            return None
        self.read_list.forget_before(min(position, self._next) - LOOKAHEAD)
        counts = self.read_list.count, self._window.position, self.unreached, self.read_list.weight
        results = self._fetched, self._failures, self._now() - self.followed_at, self._lost
        return PlanProgress(*counts, *results, self._is_done)

    async def receive(self, piece: Piece) -> None:
        if not await self.read_list.add(piece) or self.task.done():
            return
        urls = self.read_list.urls
        try:
            for number in range(len(self._keys), len(urls)):
                if self._context.siblings.place.owns(key := self._context.resolver.resolve(urls[number]).key):
                    self._numbers.setdefault(key, number)
                else:
                    urls[number] = key = ""
                self._keys.append(key)
                if not (number + 1) % AT_ONCE:
                    await asyncio.sleep(0)
                    if self.task.done():
                        return
        except Error:
            self.task.cancel()
            await asyncio.wait([self.task])
            raise
        self._wake.announce()

    def note_expected(self, key: str, start: int, end: int) -> bool:
        """Take in a read, if it is in the window."""
        if expected := self._window.note(key, start, end):
            self.followed_at = self._now()
            self._strays.clear()
            self._lost = False
            self._wake.announce()
        return expected

    def note_stray(self, key: str, start: int, end: int) -> None:
        if (number := self._numbers.get(key)) is not None and (number, start) not in self._strays:
            # A reader of whole shards makes few reads, so one long read outside the window is enough.
            self._strays.extend([(number, start)] * (_STRAYS if end - start >= 4 * STEP else 1))
            self._wake.announce()

    async def _run(self) -> None:
        async with Pool(_FETCHES, self._context.clock) as pool:
            while self._now() < (ends_at := await self._advance(pool)):
                await self._wake.wait(min(ends_at, self._search_at()) - self._now())
            self._is_done = True
            self.task.cancel()  # Ends what is still being fetched.

    async def _advance(self, pool: Pool) -> float:
        """Fill the window. Returns the time at which the plan ends, unless a read or a piece comes first."""
        window, cache = self._window, self._context.cache
        while True:
            room = max(cache.capacity - cache.usage().held, 0)
            shards = self._context.siblings.place.shards
            window.reach = min(room // 2 // shards, _MOST_REACH // min(shards, 4)) // max(self._count_plans(), 1)
            self._mark_consumed()
            if self._now() >= self._search_at():
                await self._search()
            if not window.has_room or (step := await self._next_step()) is None:
                break
            window.add(step)
            await pool.start(step.end - step.start, self._fetch, step)
        if self._is_at_end():
            return -math.inf if window.all_read else self.followed_at + _STRAGGLERS
        return math.inf

    def _is_at_end(self) -> bool:
        return self.read_list.complete and not self.unreached and self._window.at_end and self._has_latest_read

    def _search_at(self) -> float:
        return max(self._search_after, self.followed_at + _LOST_AFTER) if len(self._strays) == _STRAYS else math.inf

    async def _next_step(self) -> Step | None:
        while (step := next(self._steps, None)) is None:
            self.read_list.forget_before(self._window.position - LOOKAHEAD)
            if not self.unreached or len(self._keys) < len(self.read_list.urls):
                return None
            await asyncio.sleep(0)  # A whole piece may make one step, or none.
            self._steps = self._cut(0)
        return step

    def _cut(self, from_offset: int) -> Iterator[Step]:
        """The steps of the rest of a piece. Long reads are split, and neighbours joined."""
        first, columns = self.read_list.piece_with(self._next)
        longest = STEP
        while longest > max(self._window.reach // 8, PAGE):
            longest //= 2
        step = None
        for position, (number, start, length) in enumerate(columns.reads(self._next - first), self._next):
            self._has_latest_read = bool(self._keys[number])
            if not self._has_latest_read:
                continue
            end, start, from_offset = min(start + length, MAX_OFFSET), max(start, from_offset), 0
            while start < min(end, self._limits.get(number, end)):
                stop = min(end, start - start % longest + longest)
                joins = step and step.number == number and 0 <= start - step.end < PAGE
                if step and joins and step.start // longest == start // longest:
                    step.end = stop
                else:
                    if step:
                        yield step
                    step = Step(position, number, self._keys[number], start, stop)
                start = stop
        self._next = first + columns.count
        if step:
            yield step

    async def _search(self) -> None:
        """The reader has resumed elsewhere, skipped a stretch, or outrun the window."""
        began, strays = self._now(), list(dict.fromkeys(self._strays))
        self._strays.clear()
        pieces = list(self.read_list.pieces)
        found = None
        with contextlib.suppress(RuntimeError):  # With no thread to spare, the plan stays where it is.
            found = await asyncio.to_thread(locate, pieces, self._window.position, strays)
        now = self._now()
        self._search_after = now + 4 * (now - began) if found is None else now
        if self.followed_at > began:
            return
        self._lost = found is None
        if found is not None and len(self._keys) == len(self.read_list.urls):
            self._mark_consumed(everything=True)
            self._next = self._window.position = found
            self._steps = self._cut(strays[-1][1])
            self.followed_at = now
            if step := await self._next_step():  # This step is the read that was found.
                self._window.add(step)
                self._window.note(step.key, step.start, step.start + 1)

    async def _fetch(self, step: Step) -> None:
        context = self._context
        if context.cache.state != "ok" or step.start >= self._limits.get(step.number, MAX_OFFSET):
            return
        try:
            if self._window.wants(step):
                target = context.resolver.resolve(self.read_list.urls[step.number])
                handle = await context.versions.open(
                    target, self._reader.of(target), step.start, step.end, will_read=True
                )
                self._limits[step.number] = handle.record.size
                if step.unread < min(step.end, handle.record.size):
                    fetched = await context.reads.fill(handle, self._reader, step.unread, step.end)
                    self._fetched += fetched
        except Error as error:
            if isinstance(error, NotFound | Denied | Invalid):
                self._limits[step.number] = 0
            self._failures += 1
            if self._failures == 1:
                log.warning("plan %s could not fetch ahead: %s", self.id, error, extra={"event": "plan"})

    def _mark_consumed(self, *, everything: bool = False) -> None:
        for key, start, end in self._window.retire(everything=everything):
            if handle := self._context.versions.known(key):
                self._context.cache.mark_consumed(handle.record, start, end)

    def _ended(self, _: object) -> None:
        self._stop_protecting()
        self._mark_consumed(everything=True)
        self.read_list.forget_before(self.read_list.count)
        self.read_list.urls, self._keys, self._numbers, self._limits = [], [], {}, {}
        self._steps = iter(())
