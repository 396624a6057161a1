"""Which version of each object is current: learning it, confirming it, and replacing it."""

import asyncio
import json
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rangefetch import urls
from rangefetch.cache.cache import Cache
from rangefetch.cache.record import Record
from rangefetch.clock import Clock
from rangefetch.engine import locked
from rangefetch.engine.checks import FLAPPING, Checks
from rangefetch.engine.doubt import change_patience
from rangefetch.engine.fetches import Fetches
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.names import learn_names
from rangefetch.engine.pinned import Pinned
from rangefetch.engine.probes import Probes
from rangefetch.engine.reader import GaveUp, Reader, gave_up
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged, Unavailable
from rangefetch.origin.faults import FetchState, backoff, fault_of
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import ProbeResult
from rangefetch.origin.target import Target
from rangefetch.origin.version import Version
from rangefetch.ranges import PAGE, page_ceil, page_floor, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

log = logging.getLogger(__name__)

_MAX_OPEN = 65_536
_MAX_PROBE = 256 * 1024
_RECHECK_AFTER = 5.0
_FLAP_MEMORY = 600.0


@dataclass
class FailureStreak:
    """Since when, and how often, one read's fetches have ended in errors."""

    since: float
    count: int = 0


@dataclass(eq=False)
class Versions:
    _origins: Origins
    _cache: Cache
    _fetches: Fetches
    _clock: Clock
    _stats: Stats
    _tasks: Tasks
    _revalidate: float
    _deadline: float

    def __post_init__(self) -> None:
        self._open: OrderedDict[str, ObjectHandle] = OrderedDict()
        self.pinned = Pinned(self._cache)
        self._probes = Probes(self._clock, self._stats, self._tasks)
        self._replaced_at: OrderedDict[str, list[float]] = OrderedDict()
        """By ETag, the versions that are gone. One that keeps coming back means that the origin's nodes disagree."""
        self._checks = Checks(self._origins, self._conclude, self._clock, self._stats, self._tasks, self._deadline)
        self.slow_origins = self._checks.slow

    def current(self, target: Target, privileged: bool) -> ObjectHandle | None:
        """The version to serve, if the origin need not be asked."""
        handle = self._opened(target)
        if handle is None or (handle.version.private and not privileged):
            return None
        if self._clock.elapsed() >= handle.fresh_until and target.key not in self.pinned:
            return None
        self._open.move_to_end(target.key)
        return handle

    def _opened(self, target: Target) -> ObjectHandle | None:
        """A handle from before a reload takes its source's new settings, and is checked with them."""
        handle = self._open.get(target.key)
        if handle is not None and handle.target.generation < target.generation:
            changed, handle.target = handle.target.source != target.source, target
            if changed:
                self._refresh(handle, 0.0)
        return handle

    def fresh_for(self, handle: ObjectHandle) -> float:
        """How long a Client may read it from the cache's files."""
        if handle.damage is not None and handle.damage.failures:
            return 0.0
        if handle.target.key in self.pinned:
            return max(self._revalidate, 60.0)
        return min(max(handle.fresh_until - self._clock.elapsed(), 0.0), 86400.0)

    @property
    def offline(self) -> bool:
        return self._origins.offline

    def is_fixed(self, target: Target) -> bool:
        """Whether its version stays as it is, whatever the origin has."""
        return self.offline or target.locked is not None or target.key in self.pinned

    def known(self, key: str) -> ObjectHandle | None:
        return self._open.get(key)

    async def stored(self, target: Target) -> ObjectHandle | None:
        """The version on record, however old."""
        if (handle := self._opened(target)) is not None:
            return handle
        record = await self._cache.lookup(target.key, beyond_pages=target.has_mirrors)
        if target.key in self._open or record is None:
            return self._open.get(target.key)
        facts = json.loads(record.facts)
        if facts.get("endpoint", target.endpoint_digest) != target.endpoint_digest:  # The profile leads elsewhere now.
            self._cache.forget(record)
            await self._cache.remove(record)
            return self._open.get(target.key)
        handle = ObjectHandle(target, record, Version.from_json(facts))
        handle.matched = frozenset((algorithm, value) for algorithm, value in facts.get("matched", ()))
        if target.locked is not None and not locked.is_locked_version(target.locked, target, handle.version):
            if target.key in self.pinned:
                raise self.pinned.explain(
                    replace(handle, target=replace(target, locked=None)),
                    locked.difference(target.locked, target, handle.version),
                )
            return None
        self._admit(handle)
        age = self._clock.wall() - record.checked
        self._refresh(handle, self._revalidate - age if age >= 0 else 0.0)
        return handle

    async def open(self, target: Target, reader: Reader, start: int, end: int, *, reads: bool = False) -> ObjectHandle:
        """The current version. For a new object, the request that learns it fetches the start of this span.

        A caller that `reads` from `start` before it uses anything else may get a version that is due for a check.
        That read then has to fetch, and fails with ObjectChanged if the version is not current.
        """
        if reader.own is not None and (handle := await self.stored(target)) is not None:
            handle.target = target  # What is fetched ahead of any reader uses the latest signature.
        if (handle := self.current(target, reader.privileged)) is not None:
            return handle
        handle = await self.stored(target)
        if handle is None or (handle.version.private and not reader.privileged):
            first = page_floor(start)
            last = min(max(page_ceil(end), first + PAGE), first + _MAX_PROBE, segment_end(first))
            return await self._probes.wait(target, reader, partial(self._learn, target, reader, first, last), first)
        if (fresh_for := self._revalidate - self._origins.confirmed_ago(target, handle.version)) > 0:
            self._refresh(handle, fresh_for)
            return handle
        may_fetch = reads and handle.fetches_confirm and start < min(end, handle.record.size)
        lacking = may_fetch and await self._cache.lacks(handle.record, start)
        if lacking and not self._fetches.at(handle, start) and not handle.gone:
            return handle
        return self.current(target, reader.privileged) or await self._revalidated(handle, reader)

    async def check_if_older(self, target: Target, reader: Reader, max_age: float) -> bool:
        """Have the origin confirm or replace an older record, if there is one. False if it does not answer."""
        handle = await self.stored(target)
        if handle is None or target.locked is not None or target.key in self.pinned or target.immutable:
            return True
        if (
            min(self._clock.wall() - handle.record.checked, self._origins.confirmed_ago(target, handle.version))
            <= max_age
        ):
            return True
        return not self.offline and await self._checks.verdict_unless_silent(handle, reader, max_age) is not None

    async def _revalidated(self, handle: ObjectHandle, reader: Reader) -> ObjectHandle:
        if self.is_fixed(handle.target):
            self._refresh(handle, self._revalidate)
            return handle
        if (checked := await self._checks.verdict_if_quick(handle, reader)) is not None:
            return checked
        # With no verdict, the cached version stays in use.
        handle.fresh_until = max(handle.fresh_until, self._clock.elapsed() + min(self._revalidate, _RECHECK_AFTER))
        return self._open.get(handle.target.key, handle)

    async def await_verdict(self, handle: ObjectHandle, reader: Reader) -> ObjectHandle:
        """The version that the origin says is current. The reader waits for that, up to its deadline."""
        if self.is_fixed(handle.target):
            return handle
        return await self._checks.verdict(handle.target, handle, reader, self._clock.now())

    async def open_named(
        self, target: Target, reader: Reader, start: int, end: int, etag: str, *, reads: bool
    ) -> ObjectHandle:
        """As `open`, for a reader that has read the version `etag`. Another is returned only once that is gone.

        The daemon may have no record of that version, so the origin gets the patience that a known object has.
        """
        try:
            handle = await self.open(target, reader, start, end, reads=reads)
        except Error as error:
            if isinstance(error, GaveUp) or etag in self._replaced_at or self.offline or target.locked:
                raise
            try:
                handle = await self._checks.verdict(target, None, reader, self._clock.now())
            except NotFound:
                self._note_gone(etag)
                raise
        if handle.is_called(etag) or etag in self._replaced_at or self.offline:
            return handle
        await learn_names(handle, etag, reader, self._origins, self._clock, self._stats, self._tasks)
        if not handle.gone:
            handle.save(self._cache)
        since = self._clock.now()
        while not handle.is_called(etag):
            began = self._clock.now()
            handle = await self.await_verdict(handle, reader)
            if began - since >= change_patience(self._deadline) or self.is_fixed(target):
                break
            await asyncio.sleep(0.25)
        if not handle.is_called(etag):
            self._note_gone(etag)
        return handle

    async def recover(self, handle: ObjectHandle, reader: Reader, error: Error, streak: FailureStreak) -> None:
        """Wait until a fetch that ended in this error may be tried again, or raise what the origin has settled on."""
        try:
            await self._recover(handle, reader, error, streak)
        except Error as final:
            raise self.pinned.explain(handle, final) from None

    async def _recover(self, handle: ObjectHandle, reader: Reader, error: Error, streak: FailureStreak) -> None:
        target, version = handle.target, handle.version
        if not isinstance(error, ObjectChanged | NotFound | Denied) or handle.gone:
            raise error
        if isinstance(error, Denied) and self._origins.has_token_for(target):
            if version.private and not reader.privileged:
                raise error
            if reader.privileged and not version.private:
                version.private = True  # The repository has been gated since it was first read.
                return handle.save(self._cache)
        if target.locked is not None and not isinstance(error, Denied):
            await self._probes.wait(target, reader, partial(self._use_locked_revision, handle))
            if handle.target is not target:
                return None
        if streak.count and self._clock.now() - streak.since > reader.deadline:
            raise gave_up(str(target), reader, {"": fault_of(error, target)}, streak.count)
        streak.count += 1
        await asyncio.sleep(backoff(streak.count))
        current = await self._checks.verdict(target, handle, reader, streak.since)
        if not version.admits(current.version):
            self._drop(handle)
        if handle.gone:
            raise ObjectChanged(f"{target}: it was {version}, and is now {current.version}.").because("changed")

    async def _use_locked_revision(self, handle: ObjectHandle, state: FetchState) -> ObjectHandle:
        if old := await locked.probe_old(self._origins, handle.target, state, handle.version.private):
            handle.target = old[0]
        return handle

    async def _learn(self, target: Target, reader: Reader, start: int, end: int, state: FetchState) -> ObjectHandle:
        if target.locked is None:
            result = await self._origins.probe(target, state, start, end, reader.privileged)
        else:
            target, result = await locked.probe_locked(
                self._origins, target, state, reader.privileged, self._deadline, self._clock
            )
        old = self._open.get(target.key)
        if old is not None and (reader.privileged or not old.version.private):
            return old  # Another probe was quicker.
        if old is not None and (old.version.admits(result.version) or target.key in self.pinned):
            if not old.version.admits(result.version):
                raise self.pinned.explain(old, ObjectChanged(f"{target}: the origin now has {result.version}."))
            old.version.private &= result.version.private
            return self._record_confirmation(old, result, state)
        return self._adopt(target, result, state)

    def _conclude(
        self, target: Target, handle: ObjectHandle | None, answer: ProbeResult | NotFound, state: FetchState
    ) -> ObjectHandle:
        pinned = self.is_fixed(target)
        if isinstance(answer, NotFound):
            if handle is not None and not pinned:
                self._drop(handle)
            raise answer
        if handle is None:
            return self._open.get(target.key) or self._adopt(target, answer, state)
        if handle.is_same(answer.version):
            return self._record_confirmation(handle, answer, state)
        change = f"{target}: it was {handle.version}, and is now {answer.version}."
        if pinned:
            raise ObjectChanged(change).because("changed")
        returns = self._replaced_at.get(target.key + answer.version.fingerprint, [])
        if sum(self._clock.now() - left < _FLAP_MEMORY for left in returns) >= 2:
            raise Unavailable(f"{change} {FLAPPING}")
        return self._adopt(target, answer, state)

    def _record_confirmation(self, handle: ObjectHandle, result: ProbeResult, state: FetchState) -> ObjectHandle:
        handle.fetches_confirm = state.confirms and bool(handle.version.validator)
        if handle.target.has_mirrors:  # Earlier releases recorded none.
            handle.version.sample = handle.version.sample or result.version.sample
        handle.version.commit = result.version.commit
        handle.version.learn_digests(result.version)
        for replica, validator in result.version.validators.items():
            handle.version.learn(replica, validator)
        if not handle.gone:
            handle.save(self._cache, self._clock.wall())
        self._refresh(handle, self._revalidate)
        return handle

    def _adopt(self, target: Target, result: ProbeResult, state: FetchState) -> ObjectHandle:
        version = result.version
        if (old := self._open.get(target.key)) is not None:
            if old.version.admits(version):
                return old
            log.warning("%s changed from %s to %s", target, old.version, version, extra={"event": "changed"})
            self._stats.changed += 1
            self._drop(old)
        if any(version.validators.values()) and not target.has_mirrors and target.locked is None:
            version.sample = ""  # Not sooner: an old version with no validator is told from this one by that alone.
        url = str(target) if urls.has_secrets(target.url) else target.public_url
        url = target.locked.url if target.locked and target.replicas[0].revision else url
        handle = self._admit(
            ObjectHandle(target, Record(target.key + version.fingerprint, version.size, url, ""), version)
        )
        handle.save(self._cache, self._clock.wall())
        self._refresh(handle, self._revalidate)
        handle.fetches_confirm = state.confirms and bool(version.validator)
        self._fetches.keep_probed(handle, result, state.urgent)
        return handle

    def _drop(self, handle: ObjectHandle) -> None:
        """Forget a version and delete its pages."""
        if handle.gone:
            return
        handle.gone = True
        self._note_gone(handle.record.etag).append(self._clock.now())
        self._fetches.forget(handle)
        if self._open.get(handle.target.key) is handle:
            del self._open[handle.target.key]
            self._cache.forget(handle.record)
        self._tasks.spawn("disk", self._cache.remove(handle.record))

    def _note_gone(self, etag: str) -> list[float]:
        if len(self._replaced_at) >= 10_000:
            self._replaced_at.popitem(last=False)
        return self._replaced_at.setdefault(etag, [])

    def forget(self, key: str) -> None:
        """The next reader learns the object anew. Readers under way are not disturbed."""
        if handle := self._open.pop(key, None):
            self._fetches.forget(handle)

    def forget_failures(self, is_named: Callable[[Record], bool]) -> None:
        """Versions that have failed their digests get another try at once."""
        for handle in self._open.values():
            if handle.damage is not None and is_named(handle.record):
                handle.damage.failures = 0

    def _admit(self, handle: ObjectHandle) -> ObjectHandle:
        self._open[handle.target.key] = handle
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)
        return handle

    def _refresh(self, handle: ObjectHandle, seconds: float) -> None:
        for_good = handle.target.immutable or handle.target.locked is not None or self.offline
        handle.fresh_until = float("inf") if for_good else self._clock.elapsed() + seconds
