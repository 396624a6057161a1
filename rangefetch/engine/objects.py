"""Which version of each object is current: learning it, confirming it, and replacing it."""

import asyncio
import json
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from rangefetch import urls
from rangefetch.cache.cache import Cache
from rangefetch.cache.record import Record
from rangefetch.engine.readahead import Stream
from rangefetch.engine.reader import Errand, Reader
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged, Unavailable
from rangefetch.origin.faults import Trace
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import Sighting
from rangefetch.origin.pursuit import FLAPPING
from rangefetch.origin.targets import Target
from rangefetch.origin.version import Version
from rangefetch.ranges import PAGE, page_ceil, page_floor, segment_end
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

_MAX_OPEN = 120_000
_MAX_PROBE = 256 * 1024
_PROMPT = 2.0  # How long a revalidation may keep a reader from cached bytes.
_RECHECK_AFTER = 15.0
_AGREEING = 3
_LOCAL = {"server_error", "truncated", "bad_range", "disconnected", "checksum", "html", "malformed"}
_FLAP_MEMORY = 600.0

_Work = Callable[[Trace], Coroutine[Any, Any, "Opened"]]


@dataclass(eq=False, slots=True)
class Opened:
    """One version of an object."""

    target: Target
    record: Record
    version: Version
    fresh_until: float = 0.0
    gone: bool = False
    streams: list[Stream] | None = None
    headers: bytes | None = None
    """The server's rendering of it, kept for hits."""

    def __str__(self) -> str:
        return str(self.target)


class Objects:
    def __init__(self, origins: Origins, cache: Cache, stats: Stats, revalidate: float) -> None:
        self.frozen: Counter[str] = Counter()
        """Keys whose versions are neither revalidated nor replaced."""
        self.on_sighting: Callable[[Opened, Sighting, Trace], None] = lambda opened, sighting, trace: None
        self._origins = origins
        self._cache = cache
        self._stats = stats
        self._revalidate = revalidate
        self._open: OrderedDict[str, Opened] = OrderedDict()
        self._errands: dict[tuple[str, bool, int | None], Errand] = {}
        self._former: OrderedDict[str, list[float]] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()

    def current(self, target: Target, privileged: bool) -> Opened | None:
        """The version to serve, if that takes no asking."""
        opened = self._open.get(target.key)
        if opened is None or (opened.version.private and not privileged):
            return None
        if time.monotonic() >= opened.fresh_until and not self._is_frozen(target):
            return None
        self._open.move_to_end(target.key)
        return opened

    def fresh_for(self, opened: Opened) -> float:
        if self._is_frozen(opened.target):
            return max(self._revalidate, 60.0)
        return min(max(opened.fresh_until - time.monotonic(), 0.0), 86400.0)

    def _is_frozen(self, target: Target) -> bool:
        return self.frozen.get(target.key, 0) > 0

    def known(self, key: str) -> Opened | None:
        return self._open.get(key)

    async def stored(self, target: Target) -> Opened | None:
        """The version on record, however old."""
        if (opened := self._open.get(target.key)) is not None:
            return opened
        record = await self._cache.lookup(target.key)
        if target.key in self._open or record is None:
            return self._open.get(target.key)
        opened = self._admit(Opened(target, record, Version.from_json(json.loads(record.facts))))
        age = time.time() - record.checked
        self._refresh(opened, self._revalidate - age if age >= 0 else 0.0)
        return opened

    async def open(self, target: Target, reader: Reader, start: int, end: int) -> Opened:
        """The current version. If the origin must be asked, it is asked for the start of this span."""
        opened = await self.stored(target)
        if opened is None or (opened.version.private and not reader.privileged):
            first = page_floor(start)
            last = min(max(page_ceil(end), first + PAGE), first + _MAX_PROBE, segment_end(first))
            return await self._await(
                target, reader, lambda trace: self._learn(target, trace, reader, first, last), first
            )
        if self.current(target, reader.privileged) is not None:
            return opened
        errand = self._errand(target, reader, lambda trace: self._recheck(opened, trace))
        down = self._origins.links.gate(target.places[0]).down
        since = time.monotonic()
        while not (errand.task.done() or down) and time.monotonic() - since < _PROMPT:
            await errand.wait(errand.task, replace(reader, deadline=_PROMPT), self._stats, since, 0.25)
            down = bool(errand.trace.faults) and errand.trace.tries >= 4
        if errand.task.done() and not errand.task.cancelled():
            if (error := errand.task.exception()) is None:
                return errand.task.result()  # type: ignore[no-any-return]
            if isinstance(error, NotFound) or not isinstance(error, Error):
                raise error
        # No definite answer, so the cached version stands, for longer than the asking took.
        waited = time.monotonic() - since
        self._refresh(opened, max(min(self._revalidate, _RECHECK_AFTER), 3 * waited))
        return self._open.get(target.key, opened)

    async def doubt(self, opened: Opened, reader: Reader, error: Error) -> bool:
        """Whether a fetch that ended in this error may be tried again, because the origin has the version after all."""
        has_token = self._origins.links.requests.has_token_for(opened.target.places[0])
        if isinstance(error, Denied) and has_token and reader.privileged and not opened.version.private:
            opened.version.private = True  # The repository has been gated since it was first read.
            self.save(opened, opened.record.checked)
            return True
        if not isinstance(error, ObjectChanged | NotFound) or opened.gone or self._is_frozen(opened.target):
            return False
        await self._await(opened.target, reader, lambda trace: self._recheck(opened, trace, doubting=True))
        return not opened.gone

    def _errand(self, target: Target, reader: Reader, work: _Work, page: int | None = None) -> Errand:
        name = (target.key, reader.privileged, page)
        errand = self._errands.get(name)
        if errand is None or errand.task.done() or errand.task.cancelling():
            errand = self._errands[name] = Errand(reader)
            errand.work = work
            errand.supervise(asyncio.create_task(work(errand.trace)))
            errand.task.add_done_callback(lambda _: self._errands.get(name) is errand and self._errands.pop(name))
        return errand

    async def _await(self, target: Target, reader: Reader, work: _Work, page: int | None = None) -> Opened:
        """`page` is where this reader's own probe would begin."""
        errand, since = self._errand(target, reader, work), time.monotonic()
        shared = page is not None and errand.work is not work
        while not errand.task.done():
            if await errand.wait(errand.task, reader, self._stats, since, 0.5) <= 0 and not errand.task.done():
                raise errand.give_up(str(target), reader)
            faults = errand.trace.faults.values()
            if shared and errand.trace.tries >= 4 and all(fault.reason in _LOCAL for fault in faults) and faults:
                errand, shared = self._errand(target, reader, work, page), False  # The other's range may be to blame.
        if reader.urgent:
            self._stats.wait.observe(time.monotonic() - since)
        if errand.task.cancelled():
            raise Unavailable(f"{target}: the daemon is stopping")
        return errand.task.result()  # type: ignore[no-any-return]

    async def _learn(self, target: Target, trace: Trace, reader: Reader, start: int, end: int) -> Opened:
        sighting = await self._origins.probe(target, trace, start, end, reader.privileged)
        old = self._open.get(target.key)
        if old is not None and (reader.privileged or not old.version.private):
            return old  # Another probe was quicker.
        if old is not None and (old.version.admits(sighting.version) or self._is_frozen(target)):
            if not old.version.admits(sighting.version):
                raise ObjectChanged(f"{target}: it is pinned, and the origin now has {sighting.version}.")
            old.version.private &= sighting.version.private
            return self._confirm(old, sighting, trace)
        return self._adopt(target, sighting, trace)

    async def _recheck(self, opened: Opened, trace: Trace, *, doubting: bool = False) -> Opened:
        trace.doubting = doubting
        target, seen = opened.target, list[Version]()
        for _ in range(4 * _AGREEING):
            try:
                sighting = await self._origins.probe(target, trace, 0, PAGE, opened.version.private)
            except NotFound:
                if self._is_frozen(target):
                    return opened
                seen.append(Version(-1))
                if [version.size for version in seen[-_AGREEING:]] == [-1] * _AGREEING:
                    self.drop(opened)
                    raise
                continue
            if self._is_frozen(target):  # It was pinned while the origin was being asked.
                return opened
            if opened.version.admits(sighting.version) or (
                target.immutable and opened.version.size == sighting.version.size
            ):
                return self._confirm(opened, sighting, trace)
            known, place = opened.version.validators, next(iter(sighting.version.validators))
            if place and ("" in known or place not in known):
                raise Unavailable(f"{target}: a mirror has {sighting.version}, where the object has {opened.version}.")
            if known.get(place) and not sighting.version.validators[place] and 0 < sighting.version.size < PAGE:
                # A new version would have a validator too. This is something answering in the origin's place.
                raise Unavailable(f"{target}: it was {opened.version}, and now the reply is {sighting.version}.")
            seen.append(sighting.version)
            if len(seen) >= _AGREEING and all(version.admits(sighting.version) for version in seen[-_AGREEING:]):
                returns = self._former.get(target.key + sighting.version.fingerprint, [])
                if sum(time.monotonic() - left < _FLAP_MEMORY for left in returns) < 2:
                    return self._adopt(target, sighting, trace)
                break
        raise Unavailable(f"{target}: it was {opened.version}, then {seen[-1]}. {FLAPPING}")

    def _confirm(self, opened: Opened, sighting: Sighting, trace: Trace) -> Opened:
        for place, validator in sighting.version.validators.items():
            opened.version.learn(place, validator)
        if not opened.gone:
            self.save(opened, time.time())
        self._refresh(opened, self._revalidate)
        return opened

    def _adopt(self, target: Target, sighting: Sighting, trace: Trace) -> Opened:
        version = sighting.version
        if any(version.validators.values()):
            version.sample = ""
        if (old := self._open.get(target.key)) is not None:
            if old.version.admits(version):
                return old
            log.warning("%s changed from %s to %s", target, old.version, version, extra={"event": "changed"})
            self._stats.changed += 1
            self._former.setdefault(old.record.etag, []).append(time.monotonic())
            if len(self._former) > 10_000:
                self._former.popitem(last=False)
            self.drop(old)
        url = urls.redact(target.url) if urls.has_secrets(target.url) else target.url
        opened = self._admit(Opened(target, Record(target.key + version.fingerprint, version.size, url, ""), version))
        self.save(opened, time.time())
        self._refresh(opened, self._revalidate)
        self.on_sighting(opened, sighting, trace)
        return opened

    def save(self, opened: Opened, checked: float) -> None:
        opened.record = replace(opened.record, facts=json.dumps(opened.version.to_json()), checked=checked)
        self._cache.remember(opened.record)

    def drop(self, opened: Opened) -> None:
        """Forget a version and delete its pages."""
        if opened.gone:
            return
        opened.gone = True
        if self._open.get(opened.target.key) is opened:
            del self._open[opened.target.key]
            self._cache.forget(opened.record)
        task = asyncio.create_task(self._cache.remove(opened.record))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close_key(self, key: str) -> None:
        """The next reader learns the object anew. Readers under way are not disturbed."""
        self._open.pop(key, None)

    def _admit(self, opened: Opened) -> Opened:
        self._open[opened.target.key] = opened
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)
        return opened

    def _refresh(self, opened: Opened, seconds: float) -> None:
        opened.fresh_until = float("inf") if opened.target.immutable else time.monotonic() + seconds

    def close(self) -> None:
        for errand in list(self._errands.values()):
            errand.task.cancel()
