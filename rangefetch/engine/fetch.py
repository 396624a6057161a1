"""One fetch of a span of pages: its bytes as they arrive, and how much of them readers may take."""

import asyncio
import math
from collections.abc import Callable

from rangefetch import buffers
from rangefetch.cache.cache import Claim
from rangefetch.engine.context import EngineContext
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.work import Work
from rangefetch.errors import Error, Unavailable
from rangefetch.origin.backend import Demand
from rangefetch.origin.transfer import Transfer
from rangefetch.ranges import page_floor
from rangefetch.stats import Caller, Wait, WaitState

Piece = tuple[int, bytes | memoryview]
"""Whole pages, with their offset."""


class Fetch(Work[None]):
    error: Error | None = None
    transfer: Transfer | None = None
    cached = True
    dropped = False
    awaits_reader = False
    """Whether the fetch was started by readahead, and its reader has not come to its end yet."""
    _first_reader: tuple[Wait, Callable[[], None]] | None = None

    def __init__(
        self,
        context: EngineContext,
        handle: ObjectHandle,
        start: int,
        end: int,
        reader: Reader,
        claim: Claim,
        settle: Callable[["Fetch"], None],
    ) -> None:
        """`settle` is called once the fetch has finished."""
        self.handle = handle
        demand = self.demand_of(reader)
        if handle.damage is not None and context.clock.now() < handle.damage.distrusted_until:
            demand = demand._replace(refetches=True)
        super().__init__(context, handle.target_for(reader) if reader.own else handle.target, demand)
        self._settle = settle
        version, target = handle.version, self.target
        is_labelled = target.immutable or any(version.validators.get("", ()))
        self.is_vouched_for = is_labelled and not (target.has_mirrors or version.uncompared)
        """Whether each reply's labels are enough to show that it is of this version."""
        self.start = start
        self.end = end
        self.claim = claim
        self.ready = start
        """Up to here its bytes may be taken: they have arrived, and been offered to the cache."""
        self.assembled = self.received = start
        """Up to `assembled` its bytes are in `pieces`."""
        self.launched_at = context.clock.elapsed()
        self.assembled_at = self.read_at = self.wanted_at
        """`read_at` is when a reader with a lease on the fetch last moved."""
        self.pieces: list[Piece] = []
        self.writes: list[tuple[int, asyncio.Task[bool] | None]] = []
        self._pending: list[memoryview] = []

    @property
    def ahead(self) -> bool:
        return self.claim is Claim.AHEAD

    def take(self, start: int, end: int) -> memoryview:
        """Ready bytes from `start` on, perhaps not all the way to `end`."""
        for first, data in reversed(self.pieces):
            if first <= start:
                return memoryview(data)[start - first : end - first]
        raise AssertionError

    def demand_of(self, reader: Reader) -> Demand:
        return Demand(reader.urgent, reader.pays, reader.via, self.handle.version.private, reader.privileged)

    def time_left(self, reader: Reader, since: float, now: float) -> float:
        """A deadline is for the origin. It does not end a wait for the disk."""
        return math.inf if self.received == self.end else super().time_left(reader, since, now)

    def describe(self, reader: Reader, since: float) -> WaitState:
        wait = super().describe(reader, since)
        return wait._replace(cause="complete, and the cache's disk is slow") if self.received == self.end else wait

    def await_with(self, callback: Callable[[], None], reader: Reader, caller: Caller) -> None:
        """The reader that has launched the fetch waits until it is ready, has ended or is late."""
        self._first_reader = self.begin_wait(reader, caller, self.began, self.began), callback

    def dismiss_first_reader(self, *, call: bool = True) -> None:
        if self._first_reader is not None:
            (wait, callback), self._first_reader = self._first_reader, None
            self.end_wait(wait)
            if call:
                callback()

    def _linger(self) -> None:
        self.dismiss_first_reader()
        super()._linger()

    def receive(self, data: memoryview) -> None:
        self._pending.append(data)
        self.received += len(data)

    def assemble(self) -> Piece | None:
        """Make a piece of the whole pages that have been received since the last one."""
        end = self.received if self.received == self.end else page_floor(self.received)
        if end <= self.assembled:
            return None
        data = self._pending[0] if len(self._pending) == 1 else buffers.join(self._pending)
        self._pending = []
        if end < self.received:
            view = memoryview(data)
            data, self._pending = view[: end - self.assembled], [view[end - self.assembled :]]
        self.pieces.append((self.assembled, data))
        self.assembled = end
        return self.pieces[-1]

    def publish(self, _: object = None) -> None:
        """Readers get a piece once the cache has it, so that what has been read is there for the next reader."""
        writes = self.writes
        while writes and ((write := writes[0][1]) is None or write.done()):
            self.ready = max(self.ready, writes.pop(0)[0])
            self.cached &= write is not None and not write.cancelled() and write.result()
        if self.ready == self.end:
            self.dismiss_first_reader()
        if self.progress.waiters:
            self.progress.news.announce()

    def _ended(self) -> None:
        if self.writes:
            self.publish()
        self.ready, self.ended, self.transfer = self.assembled, True, None
        if not self.task.cancelled() and (bug := self.task.exception()) is not None:
            self.error = Unavailable(f"{self.handle}: internal error ({type(bug).__name__}); see the daemon's log")
        self.dismiss_first_reader()
        self._settle(self)
        super()._ended()

    def drop(self) -> None:
        self.dropped, self.pieces, self._pending = True, [], []
