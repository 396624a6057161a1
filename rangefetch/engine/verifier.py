"""Comparing a version's bytes with its digests, whenever all of them pass through one reply or one job.

After a mismatch the pages are dropped, so the next try fetches them again. After a second one, every read of the
version fails until its bytes have matched. A digest that only a list gives fails only those who gave the list.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property

import xxhash

from rangefetch.cache.disk import Disk, DiskQueue
from rangefetch.cache.record import Record
from rangefetch.digests import Digest, Digests, Mismatch, PieceSums, is_crc
from rangefetch.engine.checks import BRIEF_WAIT
from rangefetch.engine.context import EngineContext
from rangefetch.engine.cursor import Cursor, Send
from rangefetch.engine.handle import Damage, ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.state import Hold
from rangefetch.engine.versions import Versions
from rangefetch.engine.work import Work
from rangefetch.errors import Error, Unavailable
from rangefetch.origin.backend import Demand
from rangefetch.ranges import MAX_OFFSET
from rangefetch.stats import NOBODY, Caller
from rangefetch.tasks import SingleFlight, shared

log = logging.getLogger(__name__)

TRIES = 2

_PIECE = 1024 * 1024
_WORTH_A_THREAD = 128 * 1024
_THREADS = 8
_RESUMED_WITHIN = 60.0
_LEAST_REST, _REST_FOR_A_GIB = 10.0, 60.0  # Before a damaged version is fetched again for a reader.
_DISTRUSTED_FOR = 600.0
_ASK_AGAIN_AFTER = 30.0


class WrongDigest(Unavailable):
    reason = "checksum"


async def _anybody_may(record: Record, caller: Caller) -> bool:
    return True


class Verifier:
    def __init__(self, context: EngineContext, versions: Versions, disk: Disk) -> None:
        self._context, self._cache, self._stats, self._clock = context, context.cache, context.stats, context.clock
        self._versions, self._fetches = versions, versions.fetches
        self._disk = disk
        self.may_empty: Callable[[Record, Caller], Awaitable[bool]] = _anybody_may
        """Whether the jobs that hold a version let this caller have its pages dropped."""
        self._dropping = asyncio.Lock()
        self._verifying = SingleFlight[asyncio.Task[bool]]()
        self._describing = SingleFlight[Work[None]]()

    @cached_property
    def _threads(self) -> DiskQueue:
        return self._disk.queue(_THREADS)

    async def describe(self, handle: ObjectHandle, reader: Reader, *, pinned: bool = False) -> None:
        """Ask the store for the version's digests, where the reply that taught us the version could not have them.

        A reader that could do without the origin waits briefly, and does not ask at all if the object is `pinned`.
        """
        origins, now = self._context.origins, self._clock.now
        if not handle.lacks_digests or origins.offline or now() < handle.undescribed_until:
            return
        has_answered = handle.record.checked >= reader.began
        needs_origin = has_answered or bool(await self._cache.gaps(handle.record, 0, handle.record.size))
        if pinned and not needs_origin:
            return

        def start() -> Work[None]:
            demand = Demand(False, reader.pays, reader.via, handle.version.private, wants_digests=True)
            work = Work[None](self._context, handle.target, demand)
            return work.launch("probe", self._ask_for_digests(handle, work))

        work, health = self._describing.join(handle.record.version_id, start), origins.health(handle.target)
        until = now() + (0.0 if health.slow else min(BRIEF_WAIT, reader.deadline / 2))
        # A mirror can serve the read in the origin's place. A child daemon decides for itself how long it waits.
        must_wait = reader.via or (needs_origin and not handle.target.has_mirrors)
        if not await work.finish(reader, handle, None if must_wait else lambda: until - now()):
            health.slow_at = now()

    async def _ask_for_digests(self, handle: ObjectHandle, work: Work[None]) -> None:
        origins = self._context.origins
        with contextlib.suppress(Error):  # A refusal, or the object's removal, is for its reads to meet.
            handle.version.learn_digests(await origins.describe(handle.target, work.progress, handle.version))
            origins.health(handle.target).slow_at = -math.inf
        if handle.lacks_digests:
            handle.undescribed_until = self._clock.now() + _ASK_AGAIN_AFTER
        else:
            handle.save(self._cache)

    # For readers

    async def whole_cursor(self, handle: ObjectHandle, reader: Reader) -> "WholeCursor | None":
        """None if the version has no digest."""
        await self.describe(handle, reader, pinned=Hold.PIN in handle.state.holds)
        if not handle.digests:
            return None
        size = handle.record.size
        trusted = not handle.unverified and (size <= _PIECE or not await self._cache.gaps(handle.record, 0, size))
        if not trusted:
            self._context.siblings.require(handle.target.key)
        return WholeCursor(self, handle, reader, trusted)

    def plain_cursor(self, handle: ObjectHandle, reader: Reader, start: int, end: int, counted: bool = True) -> Cursor:
        return Cursor(self._context, self._versions, handle, reader, (start, end), counted)

    async def require_sound(self, handle: ObjectHandle, reader: Reader, start: int, end: int) -> None:
        """Raises if the version is known to be damaged, or the span would complete a reply that was broken off."""
        if (damage := handle.damage) is None:
            return
        self._context.siblings.require(handle.target.key)
        now = self._clock.now()
        if 0 < start <= damage.sent and end == handle.record.size and now < damage.sent_until:
            raise WrongDigest(f"{damage.cause} A reply was broken off for that, and cannot be resumed. Read it again.")
        if damage.failures >= TRIES:
            if now < damage.retry_at:
                raise WrongDigest(damage.cause)
            await self.verify(handle, reader)
        elif not damage.failures and now > max(damage.sent_until, damage.distrusted_until):
            handle.damage = None

    async def verify_once(self, handle: ObjectHandle, reader: Reader, listed: Sequence[Digest]) -> bool:
        """As `verify`, unless the version has ever matched these digests. That is kept with the tar indexes."""
        if not (expected := sorted({*handle.digests, *listed})):
            return False
        name = f"{handle.record.version_id}-matches-{xxhash.xxh3_128_hexdigest(ascii(expected).encode())}"
        if handle.damage is None and await self._cache.records.get_index(name):
            return False
        refetched = await self.verify(handle, reader, listed)
        await self._cache.records.put_index(name, b"yes")
        return refetched

    async def verify(self, handle: ObjectHandle, reader: Reader, listed: Sequence[Digest] = ()) -> bool:
        """Raises unless the bytes match, at the first try or the second. True if it was the second."""

        async def work() -> bool:
            for tries in range(1, TRIES + 1):
                if (error := await self.compare(handle, reader, listed)) is None:
                    return tries > 1
            assert error is not None
            raise error

        def start() -> asyncio.Task[bool]:
            return self._context.tasks.spawn("fetch", work(), expected=(Error,))

        return await shared(self._verifying.join((handle.record.version_id, *listed), start))

    # For jobs

    def sum_pieces(self, handle: ObjectHandle, listed: Sequence[Digest]) -> None:
        """If a CRC is all that `compare` will need, take it of the bytes as they arrive. `forget_pieces` ends that."""
        algorithms = {algorithm for algorithm, _ in (*handle.digests, *listed)}
        if len(algorithms) == 1 and is_crc(algorithm := algorithms.pop()) and handle.record.size > _PIECE:
            self._fetches.piece_sums.setdefault(handle.record.version_id, PieceSums(algorithm))

    def forget_pieces(self, version_id: str) -> None:
        self._fetches.piece_sums.pop(version_id, None)

    async def compare(self, handle: ObjectHandle, reader: Reader, listed: Sequence[Digest] = ()) -> Error | None:
        """One try at the version's own digests and the `listed` ones, from the cache as far as it has the bytes."""
        size, at, copy = handle.record.size, 0, handle.copy
        digests = Digests((one for one in (*handle.digests, *listed) if one not in handle.matched), size)
        if digests:
            sums = self._fetches.piece_sums.pop(handle.record.version_id, None)
            for start, end, crc in sums.in_order() if sums and digests.algorithms == {sums.algorithm} else ():
                await self.feed(digests, handle, reader, at, start)
                digests.skip(end - start, crc)
                at = end
            await self.feed(digests, handle, reader, at, size)
        return await self.conclude(handle, digests, copy, listed, lister=reader.caller)

    async def feed(self, digests: Digests, handle: ObjectHandle, reader: Reader, start: int, end: int) -> None:
        with contextlib.closing(self.plain_cursor(handle, reader, start, end, counted=False)) as cursor:
            while cursor.position < end:
                await self.update(digests, await cursor.next(_PIECE))
                await asyncio.sleep(0)

    # What both have in common

    async def update(self, digests: Digests, data: bytes | memoryview) -> None:
        if len(data) < _WORTH_A_THREAD or all(map(is_crc, digests.algorithms)):
            digests.update(data)
        else:
            await self._threads.run(digests.update, data)

    async def conclude(
        self,
        handle: ObjectHandle,
        digests: Digests,
        copy: int,
        listed: Sequence[Digest] = (),
        sent: int = 0,
        lister: Caller = NOBODY,
    ) -> Error | None:
        """`digests` has had all the bytes, beginning with those of `copy`. A reader has been `sent` so many."""
        own = handle.digests
        if (wrong := digests.mismatch()) is None:
            if handle.damage is not None:
                handle.damage.failures, handle.damage.distrusted_until = 0, 0.0
            if not handle.matched.issuperset(proven := {*own, *listed}):
                handle.matched |= proven
                handle.save(self._cache)
            return None
        error, now = WrongDigest(f"{handle}: {(cause := _in_words(handle, wrong))}."), self._clock.now()
        if is_own := (wrong.algorithm, wrong.expected) in own:
            damage = handle.damage = handle.damage or Damage()
            damage.cause = str(error)
            handle.recall()
            if sent:
                damage.sent, damage.sent_until = sent, now + _RESUMED_WITHIN
        async with self._dropping:
            if copy == handle.copy:  # Several readers of one bad copy make one failure.
                self._stats.fail(handle.target.origin, self._clock.wall(), str(handle), error.reason, cause)
                log.warning("%s", error, extra={"event": "origin_failure", "reason": error.reason})
                if is_own:
                    damage.failures += 1
                    damage.retry_at = now + _LEAST_REST + _REST_FOR_A_GIB * handle.record.size / 2**30
                await self.distrust(handle, NOBODY if is_own else lister)
        return self._versions.pinned.explain(handle, error)

    async def distrust(self, handle: ObjectHandle, caller: Caller) -> None:
        """Drop the version's bytes, and what was made of them, on the word of this caller."""
        if not await self._may_drop(handle, caller):
            return
        handle.damage = handle.damage or Damage()
        handle.damage.distrusted_until = self._clock.now() + _DISTRUSTED_FOR
        handle.recall()
        await self._fetches.discard(handle, 0, MAX_OFFSET)
        await self._cache.records.put_index(handle.record.version_id, None)
        handle.copy += 1

    async def distrust_for_child(self, handle: ObjectHandle, caller: Caller, start: int, end: int) -> None:
        """A child daemon has found the object damaged. Bytes that have matched here are not the cause."""
        if not handle.matched and await self._may_drop(handle, caller):
            await self._fetches.discard(handle, start, end)

    async def _may_drop(self, handle: ObjectHandle, caller: Caller) -> bool:
        may_be_only_copy = self._versions.holds(handle.target) & (Hold.PIN | Hold.OFFLINE)
        return not may_be_only_copy and await self.may_empty(handle.record, caller)


def _in_words(handle: ObjectHandle, wrong: Mismatch) -> str:
    digest, locked = (wrong.algorithm, wrong.expected), handle.target.locked
    if digest in (handle.version.digests or {}).items():
        giver = "its store"
    else:
        giver = "the lock" if locked and digest in locked.digests.items() else "its index or list"
    return f"its {wrong.algorithm} is {wrong.found}, but {giver} says {wrong.expected}"


class WholeCursor:
    """As a Cursor over all of an object that has digests. It must be closed."""

    def __init__(self, verifier: Verifier, handle: ObjectHandle, reader: Reader, trusted: bool) -> None:
        """The cached bytes are `trusted` if they have matched already."""
        self.position, self.end = 0, handle.record.size
        self._verifier, self._handle, self._reader = verifier, handle, reader
        self._cursor = verifier.plain_cursor(handle, reader, 0, self.end)
        self._digests = None if trusted else Digests(handle.digests, self.end)
        self._copy = handle.copy

    @property
    def waited(self) -> bool:
        return self._cursor.waited

    async def next(self, most: int) -> memoryview:
        if not self.position and self.end <= most:
            data = await self._all_at_once()
        else:
            data = await self._cursor.next(most)
            if self._digests is None and self._handle.unverified:  # Some page has had to be fetched again.
                self._digests = Digests(self._handle.digests, self.end)
                await self._verifier.feed(self._digests, self._handle, self._reader, 0, self.position)
            if self._digests is not None:
                await self._verifier.update(self._digests, data)
                if self._cursor.position == self.end:
                    await self._conclude(self._digests)
        self.position += len(data)
        return data

    def pour(self, send: Send) -> None:
        if self._digests is None and not self._handle.unverified:
            self._cursor.pour(send)
            self.position = self._cursor.position

    async def _all_at_once(self) -> memoryview:
        """Nothing has been given out, so a mismatch costs only a second fetch."""
        for _ in range(TRIES):
            pieces = []
            while self._cursor.position < self.end:
                pieces.append(await self._cursor.next(self.end))
            data = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
            if self._digests is None and not self._handle.unverified:
                return data
            self._digests = Digests(self._handle.digests, self.end)
            await self._verifier.update(self._digests, data)
            self._cursor.close()
            if (error := await self._verifier.conclude(self._handle, self._digests, self._copy)) is None:
                return data
            self._copy = self._handle.copy
            self._cursor = self._verifier.plain_cursor(self._handle, self._reader, 0, self.end)
        assert error is not None
        raise error

    async def _conclude(self, digests: Digests) -> None:
        self._cursor.close()
        if error := await self._verifier.conclude(self._handle, digests, self._copy, sent=self.position):
            raise error

    def close(self) -> None:
        self._cursor.close()
