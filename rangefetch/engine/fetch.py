"""One fetch of a span of pages: its bytes as they arrive, and how much of them readers may take."""

import asyncio
import math

from rangefetch import buffers
from rangefetch.cache.cache import Claim
from rangefetch.clock import Clock
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader, SharedTask
from rangefetch.errors import Error
from rangefetch.ranges import page_floor
from rangefetch.stats import Stats
from rangefetch.waits import WaitState

Piece = tuple[int, bytes | memoryview]
"""Whole pages, with their offset."""


class Fetch(SharedTask[None]):
    def __init__(
        self, handle: ObjectHandle, start: int, end: int, reader: Reader, claim: Claim, clock: Clock, stats: Stats
    ) -> None:
        super().__init__(reader.own or handle.target, reader, clock, stats)
        self.state.may_spend_token = reader.privileged
        self.state.refetches = handle.damage is not None and self._now() < handle.damage.distrusted_until
        self.handle = handle
        self.start = start
        self.end = end
        self.claim = claim
        self.ready = start
        """Up to here its bytes may be taken: they have arrived, and been offered to the cache."""
        self.assembled = self.received = start
        """Up to `assembled` its bytes are in `pieces`."""
        self.launched_at = clock.elapsed()
        self.assembled_at = self.read_at = self._now()
        """`read_at` is when a reader with a lease on it last moved."""
        self.error: Error | None = None
        self.cached = True
        self.finished = False
        self.dropped = False
        self.awaits_reader = False
        """Whether it was read ahead, and its reader has not come to its end yet."""
        self.moved: asyncio.Future[None] = asyncio.get_running_loop().create_future()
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

    def time_left(self, reader: Reader, since: float) -> float:
        """A deadline is for the origin. It does not end a wait for the disk."""
        return math.inf if self.received == self.end else super().time_left(reader, since)

    def describe(self, reader: Reader, since: float) -> WaitState:
        wait = super().describe(reader, since)
        return wait._replace(cause="complete, and the cache's disk is slow") if self.received == self.end else wait

    def receive(self, data: memoryview) -> None:
        self._pending.append(data)
        self.received += len(data)

    def assemble(self) -> Piece | None:
        """Make a piece of the whole pages that have been received since the last one."""
        end = self.received if self.received == self.end else page_floor(self.received)
        if end <= self.assembled:
            return None
        data, self._pending = buffers.join(self._pending), []
        if end < self.received:
            view = memoryview(data)
            data, self._pending = view[: end - self.assembled], [view[end - self.assembled :]]
        self.pieces.append((self.assembled, data))
        self.assembled, self.assembled_at = end, self._now()
        return self.pieces[-1]

    def publish(self, _: object = None) -> None:
        """Readers get a piece once the cache has it, so that what has been read is there for the next reader."""
        while self.writes and ((write := self.writes[0][1]) is None or write.done()):
            self.ready = max(self.ready, self.writes.pop(0)[0])
            self.cached &= write is not None and not write.cancelled() and write.result()
        self.moved.set_result(None)
        self.moved = self.moved.get_loop().create_future()

    def drop(self) -> None:
        self.dropped, self.pieces, self._pending = True, [], []
