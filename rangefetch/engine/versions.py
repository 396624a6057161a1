"""Which version of each object is current: learning it, confirming it, and replacing it."""

import contextlib
import json
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rangefetch import urls
from rangefetch.cache.cache import Cache
from rangefetch.cache.record import Record
from rangefetch.clock import Clock
from rangefetch.engine.fetches import Fetches
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import GaveUp, Reader, SharedTask
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged, Unavailable
from rangefetch.origin.faults import FetchState
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import ProbeResult
from rangefetch.origin.retry import FLAPPING
from rangefetch.origin.target import Target
from rangefetch.origin.version import Version
from rangefetch.ranges import PAGE, page_ceil, page_floor, segment_end
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

log = logging.getLogger(__name__)

_MAX_OPEN = 65_536
_MAX_PROBE = 256 * 1024
_REVALIDATION_WAIT = 2.0  # How long a revalidation may keep a reader from cached bytes.
_RECHECK_AFTER = 15.0
_AGREEING = 3  # So many probes in a row must show a change before it is believed.
_RANGE_FAULTS = {"server_error", "truncated", "bad_range", "disconnected", "checksum", "html", "malformed"}
_FLAP_MEMORY = 600.0

_Work = Callable[[FetchState], Coroutine[Any, Any, ObjectHandle]]


@dataclass(eq=False)
class Versions:
    _origins: Origins
    _cache: Cache
    _fetches: Fetches
    _clock: Clock
    _stats: Stats
    _tasks: Tasks
    _revalidate: float

    def __post_init__(self) -> None:
        self._open: OrderedDict[str, ObjectHandle] = OrderedDict()
        self._pinned: Counter[str] = Counter()
        self._probes: dict[tuple[str, bool, int | None], SharedTask[ObjectHandle]] = {}
        self._replaced_at: OrderedDict[str, list[float]] = OrderedDict()
        """By ETag. A version that keeps coming back means that the origin's nodes disagree."""

    def current(self, target: Target, privileged: bool) -> ObjectHandle | None:
        """The version to serve, if the origin need not be asked."""
        handle = self._open.get(target.key)
        if handle is None or (handle.version.private and not privileged):
            return None
        if self._clock.now() >= handle.fresh_until and target.key not in self._pinned:
            return None
        self._open.move_to_end(target.key)
        return handle

    def fresh_for(self, handle: ObjectHandle) -> float:
        if handle.target.key in self._pinned:
            return max(self._revalidate, 60.0)
        return min(max(handle.fresh_until - self._clock.now(), 0.0), 86400.0)

    def pin(self, keys: Iterable[str], change: int) -> None:
        """Begin (+1) or end (-1) keeping objects from eviction, and their versions as they are."""
        for key in keys:
            self._cache.hold(key, change)
            self._pinned[key] += change
            if self._pinned[key] <= 0:
                del self._pinned[key]

    def is_pinned(self, key: str) -> bool:
        return key in self._pinned

    def known(self, key: str) -> ObjectHandle | None:
        return self._open.get(key)

    async def stored(self, target: Target) -> ObjectHandle | None:
        """The version on record, however old."""
        if (handle := self._open.get(target.key)) is not None:
            return handle
        record = await self._cache.lookup(target.key)
        if target.key in self._open or record is None:
            return self._open.get(target.key)
        handle = self._admit(ObjectHandle(target, record, Version.from_json(json.loads(record.facts))))
        age = self._clock.wall() - record.checked
        self._refresh(handle, self._revalidate - age if age >= 0 else 0.0)
        return handle

    async def open(self, target: Target, reader: Reader, start: int, end: int, *, reads: bool = False) -> ObjectHandle:
        """The current version. For a new object, the request that learns it fetches the start of this span.

        A caller that `reads` from `start` before it uses anything else may get a version that is due for a check.
        That read then has to fetch, and fails with ObjectChanged if the version is not current.
        """
        if (handle := self.current(target, reader.privileged)) is not None:
            return handle
        handle = await self.stored(target)
        if handle is None or (handle.version.private and not reader.privileged):
            first = page_floor(start)
            last = min(max(page_ceil(end), first + PAGE), first + _MAX_PROBE, segment_end(first))
            return await self._await(target, reader, partial(self._learn, target, reader, first, last), first)
        may_fetch = reads and handle.fetches_confirm and start < min(end, handle.record.size)
        lacking = may_fetch and await self._cache.lacks(handle.record, start)
        if lacking and not self._fetches.at(handle, start) and not handle.gone:
            return handle
        return self.current(target, reader.privileged) or await self._revalidated(handle, reader)

    async def _revalidated(self, handle: ObjectHandle, reader: Reader) -> ObjectHandle:
        target, since = handle.target, self._clock.now()
        shared = self._share(target, reader, partial(self._recheck, handle))

        def enough() -> bool:
            return (
                bool(shared.state.faults and shared.state.tries >= 4) or self._clock.now() - since >= _REVALIDATION_WAIT
            )

        if not self._origins.is_down(target):
            with contextlib.suppress(GaveUp):
                await shared.finish(replace(reader, deadline=_REVALIDATION_WAIT), since, "", unless=enough)
        if shared.task.done() and not shared.task.cancelled():
            if (error := shared.task.exception()) is None:
                return shared.task.result()
            if isinstance(error, NotFound) or not isinstance(error, Error):
                raise error
        # With no definite answer, the cached version stays in use, for longer than the check took.
        self._refresh(handle, max(min(self._revalidate, _RECHECK_AFTER), 3 * (self._clock.now() - since)))
        return self._open.get(target.key, handle)

    async def recheck_after_error(self, handle: ObjectHandle, reader: Reader, error: Error) -> bool:
        """Whether a fetch that ended in this error may be tried again, because the origin has the version after all."""
        target, version = handle.target, handle.version
        if (
            isinstance(error, Denied)
            and reader.privileged
            and not version.private
            and self._origins.has_token_for(target)
        ):
            version.private = True  # The repository has been gated since it was first read.
            handle.save(self._cache)
            return True
        if not isinstance(error, ObjectChanged | NotFound) or handle.gone or target.key in self._pinned:
            return False
        await self._await(target, reader, partial(self._recheck, handle, suspects_change=True))
        return not handle.gone

    def _running(self, target: Target, reader: Reader, page: int | None = None) -> SharedTask[ObjectHandle] | None:
        shared = self._probes.get((target.key, reader.privileged, page))
        return None if shared is None or shared.task.done() or shared.task.cancelling() else shared

    def _share(self, target: Target, reader: Reader, work: _Work, page: int | None = None) -> SharedTask[ObjectHandle]:
        """The probe of this object that is under way, or else a new one that does `work`."""
        if (shared := self._running(target, reader, page)) is None:
            name = (target.key, reader.privileged, page)
            shared = self._probes[name] = SharedTask(reader, self._clock, self._stats)
            shared.attach(self._tasks.spawn("probe", work(shared.state), expected=(Error,)))
            shared.task.add_done_callback(lambda _: self._probes.get(name) is shared and self._probes.pop(name))
        return shared

    async def _await(self, target: Target, reader: Reader, work: _Work, page: int | None = None) -> ObjectHandle:
        """`page` is where this reader's own probe would begin."""
        joined = page is not None and self._running(target, reader) is not None
        shared, since = self._share(target, reader, work), self._clock.now()

        def range_fails() -> bool:
            reasons = {fault.reason for fault in shared.state.faults.values()}
            return shared.state.tries >= 4 and bool(reasons) and reasons <= _RANGE_FAULTS

        if not await shared.finish(reader, since, str(target), unless=range_fails if joined else None):
            # The shared probe may be failing on another reader's range. Probe ours.
            shared = self._share(target, reader, work, page)
            await shared.finish(reader, since, str(target))
        if reader.urgent:
            self._stats.wait.observe(self._clock.now() - since)
        if shared.task.cancelled():
            raise Unavailable(f"{target}: the daemon is stopping")
        return shared.task.result()

    async def _learn(self, target: Target, reader: Reader, start: int, end: int, state: FetchState) -> ObjectHandle:
        result = await self._origins.probe(target, state, start, end, reader.privileged)
        old = self._open.get(target.key)
        if old is not None and (reader.privileged or not old.version.private):
            return old  # Another probe was quicker.
        if old is not None and (old.version.admits(result.version) or target.key in self._pinned):
            if not old.version.admits(result.version):
                raise ObjectChanged(f"{target}: it is pinned, and the origin now has {result.version}.")
            old.version.private &= result.version.private
            return self._confirm(old, result, state)
        return self._adopt(target, result, state)

    async def _recheck(self, handle: ObjectHandle, state: FetchState, *, suspects_change: bool = False) -> ObjectHandle:
        state.suspects_change = suspects_change
        target, seen = handle.target, list[Version]()
        for _ in range(4 * _AGREEING):
            try:
                result = await self._origins.probe(target, state, 0, PAGE, handle.version.private)
            except NotFound:
                if target.key in self._pinned:
                    return handle
                seen.append(Version(-1))
                if [version.size for version in seen[-_AGREEING:]] == [-1] * _AGREEING:
                    self._drop(handle)
                    raise
                continue
            if target.key in self._pinned:  # It was pinned while the origin was being asked.
                return handle
            if handle.version.admits(result.version) or (
                target.immutable and handle.version.size == result.version.size
            ):
                return self._confirm(handle, result, state)
            known, replica = handle.version.validators, next(iter(result.version.validators))
            if replica and ("" in known or replica not in known):
                raise Unavailable(f"{target}: a mirror has {result.version}, where the object has {handle.version}.")
            if known.get(replica) and not result.version.validators[replica] and 0 < result.version.size < PAGE:
                # A new version would have a validator too, so a proxy or a portal sent this.
                raise Unavailable(f"{target}: it was {handle.version}, and now the reply is {result.version}.")
            seen.append(result.version)
            if len(seen) >= _AGREEING and all(version.admits(result.version) for version in seen[-_AGREEING:]):
                returns = self._replaced_at.get(target.key + result.version.fingerprint, [])
                if sum(self._clock.now() - left < _FLAP_MEMORY for left in returns) < 2:
                    return self._adopt(target, result, state)
                break
        raise Unavailable(f"{target}: it was {handle.version}, then {seen[-1]}. {FLAPPING}")

    def _confirm(self, handle: ObjectHandle, result: ProbeResult, state: FetchState) -> ObjectHandle:
        handle.fetches_confirm = state.confirms and not handle.version.sample
        for replica, validator in result.version.validators.items():
            handle.version.learn(replica, validator)
        if not handle.gone:
            handle.save(self._cache, self._clock.wall())
        self._refresh(handle, self._revalidate)
        return handle

    def _adopt(self, target: Target, result: ProbeResult, state: FetchState) -> ObjectHandle:
        version = result.version
        if any(version.validators.values()):
            version.sample = ""
        if (old := self._open.get(target.key)) is not None:
            if old.version.admits(version):
                return old
            log.warning("%s changed from %s to %s", target, old.version, version, extra={"event": "changed"})
            self._stats.changed += 1
            self._replaced_at.setdefault(old.record.etag, []).append(self._clock.now())
            if len(self._replaced_at) > 10_000:
                self._replaced_at.popitem(last=False)
            self._drop(old)
        url = urls.redact(target.url) if urls.has_secrets(target.url) else target.url
        handle = self._admit(
            ObjectHandle(target, Record(target.key + version.fingerprint, version.size, url, ""), version)
        )
        handle.save(self._cache, self._clock.wall())
        self._refresh(handle, self._revalidate)
        handle.fetches_confirm = state.confirms and not version.sample
        self._fetches.keep_probed(handle, result, state.urgent)
        return handle

    def _drop(self, handle: ObjectHandle) -> None:
        """Forget a version and delete its pages."""
        if handle.gone:
            return
        handle.gone = True
        self._fetches.forget(handle)
        if self._open.get(handle.target.key) is handle:
            del self._open[handle.target.key]
            self._cache.forget(handle.record)
        self._tasks.spawn("disk", self._cache.remove(handle.record))

    def forget(self, key: str) -> None:
        """The next reader learns the object anew. Readers under way are not disturbed."""
        if handle := self._open.pop(key, None):
            self._fetches.forget(handle)

    def _admit(self, handle: ObjectHandle) -> ObjectHandle:
        self._open[handle.target.key] = handle
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)
        return handle

    def _refresh(self, handle: ObjectHandle, seconds: float) -> None:
        handle.fresh_until = float("inf") if handle.target.immutable else self._clock.now() + seconds
