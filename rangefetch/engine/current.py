"""The current version of each object: loading it from the cache, and acting on what a check has found.

A version that is replaced or removed keeps its pages until their room is needed, so a lock still finds it.
"""

import asyncio
import json
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cachetools import FIFOCache

from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.record import Record
from rangefetch.engine import locked
from rangefetch.engine.checks import FLAPPING, Finding
from rangefetch.engine.context import EngineContext
from rangefetch.engine.fetches import Fetches
from rangefetch.engine.handle import Damage, ObjectHandle
from rangefetch.engine.leases import Lease
from rangefetch.engine.pinned import Pinned
from rangefetch.engine.state import Hold, ObjectState, Verdict
from rangefetch.errors import NotFound, ObjectChanged, Unavailable
from rangefetch.origin.backend import Demand
from rangefetch.origin.target import Target
from rangefetch.origin.version import ProbeResult, Version, sample_of
from rangefetch.ranges import PAGE
from rangefetch.stats import ACCOUNT, charge

log = logging.getLogger(__name__)

_MAX_OPEN = 65_536
_FLAP_MEMORY = 600.0
_SHORTEST_LEASE = 1.0  # A run may read a version that is due for a check.


class CurrentVersions:
    def __init__(self, context: EngineContext, fetches: Fetches) -> None:
        self._context = context
        self._origins, self._cache, self._clock = context.origins, context.cache, context.clock
        self._siblings = context.siblings
        self.fetches = fetches
        self.pinned = Pinned(context.cache, self._pins_changed)
        self.handles: OrderedDict[str, ObjectHandle] = OrderedDict()
        """By key, the current versions that were used last."""
        self._left_at = FIFOCache[str, list[float]](10_000)
        """By name, the versions that are gone. One that keeps coming back means that the origin's nodes disagree."""
        self._replaced = FIFOCache[str, ObjectHandle](_MAX_OPEN)
        """By name, the versions that are gone and that runs still read."""

    @property
    def offline(self) -> bool:
        return self._origins.offline

    def holds(self, target: Target) -> Hold:
        found = {Hold.LOCK: target.locked, Hold.PIN: target.key in self.pinned}
        found |= {Hold.OFFLINE: self.offline, Hold.IMMUTABLE: target.immutable}
        return Hold(sum(hold.value for hold, applies in found.items() if applies))

    def is_fixed(self, target: Target) -> bool:
        return bool(self.holds(target))

    def may_be_pinned_elsewhere(self, target: Target) -> bool:
        """The handle from `stored` then tells."""
        return self.pinned.anywhere and not self._siblings.place.owns(target.key)

    def _pins_changed(self, key: str) -> None:
        if handle := self.handles.get(key):
            handle.state.hold(self.holds(handle.target))
            handle.recall()

    def known(self, key: str) -> ObjectHandle | None:
        return self.handles.get(key)

    async def stored(self, target: Target) -> ObjectHandle | None:
        """The version on record, however old. Under a lock, the locked version."""
        if not self._siblings.place.owns(target.key):
            return await self._borrowed(target)
        if target.key not in self.handles:
            records = await self._cache.records.lookup(
                target.key, with_older=bool(target.locked), mirrored=target.has_mirrors
            )
            if records and target.key not in self.handles:
                return await self._load(target, records)
        handle = self.handles.get(target.key)
        if handle is not None and handle.target.generation < target.generation:  # Its source has been reloaded.
            if handle.target.source != target.source:
                handle.state.expire()
            handle.target = target
            handle.state.hold(self.holds(target))
        return handle

    async def _load(self, target: Target, records: list[Record]) -> ObjectHandle | None:
        for record in records:
            facts = json.loads(record.facts)
            if facts.get("endpoint", target.endpoint_digest) != target.endpoint_digest:  # The profile leads elsewhere.
                self._cache.records.forget(record)
                await self._cache.remove(record)
                break
            handle = ObjectHandle(target, record, version := Version.from_json(facts), self._new_state(target))
            handle.matched = frozenset((algorithm, value) for algorithm, value in facts.get("matched", ()))
            if (age := self._clock.wall() - record.checked) >= 0:
                handle.state.confirm(self._clock.elapsed() - age)
            if (file := target.locked) is None:
                return self._admit(handle)
            if not version.sample and (first := await self._cache.read(record, 0, min(PAGE, record.size))):
                version.sample = sample_of(first)
            if locked.is_locked_version(file, target, version):
                if file.first_page and not version.sample:  # The first fetch compares it.
                    version.sample, version.uncompared = file.first_page, frozenset(version.validators)
                if target.key not in self.handles:
                    self._admit(handle).save(self._cache)
                break
            if target.key in self.pinned:
                unlocked = replace(handle, target=replace(target, locked=None))
                raise self.pinned.explain(unlocked, locked.difference(file, target, version))
        return self.handles.get(target.key)

    async def _borrowed(self, target: Target) -> ObjectHandle | None:
        """See `leases.py`."""
        handle, place = self.handles.get(target.key), self._siblings.place
        if handle is None or handle.lent_until <= self._clock.elapsed() or handle.target.generation < target.generation:
            self.forget(target.key)
            await self._siblings.call(place.owner(target.key), CurrentVersions.lend, target, place.number)
        return self.handles.get(target.key)

    async def lend(self, target: Target, shard: int) -> None:
        """The lease is a message of its own, so that a recall cannot overtake it."""
        if handle := await self.stored(target := self._origins.registry.resolver.latest(target)):
            state, tell = handle.state, self._siblings.tell
            handle.borrowers = (handle.borrowers or {}) | {
                shard: partial(tell, shard, CurrentVersions.forget, target.key)
            }
            is_doubted = handle.damage is not None or state.written_at is not None
            fresh_for = state.fresh_for(self._clock.elapsed())
            lease = Lease(handle.record, handle.version, state.holds, fresh_for, handle.matched, is_doubted)
            tell(shard, CurrentVersions.take_lease, target, lease)

    def take_lease(self, target: Target, lease: Lease) -> None:
        target, now = self._origins.registry.resolver.latest(target), self._clock.elapsed()
        handle = ObjectHandle(target, lease.record, lease.version, ObjectState(self._context.timing))
        handle.state.hold(lease.holds)
        handle.state.borrow(now + lease.fresh_for)
        handle.matched, handle.damage = lease.matched, Damage(failures=1) if lease.is_doubted else None
        handle.lent_until = now + max(lease.fresh_for, _SHORTEST_LEASE)
        self._admit(handle)

    def forget_lent_by(self, shard: int) -> None:
        """That shard has died, so it will recall nothing."""
        for key in [key for key in self.handles if self._siblings.place.owner(key) == shard]:
            self.forget(key)

    async def replaced(self, target: Target, version_id: str) -> ObjectHandle | None:
        """A version that is gone, if it still has pages in the cache."""
        if version_id not in self._replaced:
            for record in await self._cache.records.lookup(target.key, with_older=True):
                if record.version_id == version_id and self._cache.records.is_superseded(record):
                    version = Version.from_json(json.loads(record.facts))
                    self._replaced[version_id] = ObjectHandle(target, record, version, self._new_state(target))
                    self._replaced[version_id].state.retire()
        return self._replaced.get(version_id)

    async def overwritten(self, target: Target) -> None:
        """A run has written the object through this daemon."""
        if handle := await self.stored(self._origins.registry.resolver.latest(target)):
            handle.state.note_write(self._clock.now())
            handle.recall()

    def _new_state(self, target: Target) -> ObjectState:
        (state := ObjectState(self._context.timing)).hold(self.holds(target))
        return state

    async def _conclude(self, handle: ObjectHandle | None, name: str, finding: Finding, demand: Demand) -> ObjectHandle:
        """`handle` is the version that was checked, or else `name` may be a reader's name for one."""
        target, answer, verdict = finding
        if handle is not None and verdict is Verdict.SUCCEED and target.key in self.pinned:
            verdict = Verdict.REFUSE  # A forgotten handle has not heard of the pin.
        if name and verdict is Verdict.SUCCEED:
            self._left_at.setdefault(name, [])
        if isinstance(answer, NotFound):
            if handle is not None and verdict is Verdict.SUCCEED:
                self._retire(handle)
            if handle is None and target.locked is not None:
                raise NotFound(f"{answer} The lock has {locked.version_of(target.locked)}.").because(answer.reason)
            raise answer
        if handle is None:
            if verdict is Verdict.REFUSE and target.locked is not None:
                raise locked.difference(target.locked, target, answer.version)
            return await self._conclude_learning(target, answer, demand)
        if verdict is Verdict.CONFIRM:
            handle.target = target if target.replicas[0].revision else handle.target
            now_gated = demand.privileged and answer.version.private and not handle.version.private
            handle.version.private |= now_gated
            self._confirm(handle, answer)
            if now_gated:  # Private pages must not be added under a header that calls them public.
                await _briefly(self._cache.records.rewrite_headers(handle.record))
            return handle
        change = f"{target}: it was {handle.version}, and is now {answer.version}."
        if verdict is Verdict.REFUSE:
            raise ObjectChanged(change).because("changed")
        returns = self._left_at.get(target.key + answer.version.fingerprint, [])
        if handle.state.written_at is None and sum(self._clock.now() - left < _FLAP_MEMORY for left in returns) >= 2:
            raise Unavailable(f"{change} {FLAPPING}")
        return await self._adopt(target, answer, demand)

    async def _conclude_learning(self, target: Target, answer: ProbeResult, demand: Demand) -> ObjectHandle:
        if (old := self.handles.get(target.key)) is None:
            return await self._adopt(target, answer, demand)
        if demand.privileged or not old.version.private:
            return old  # Another check was quicker.
        if old.version.admits(answer.version):  # A reader with no privilege has shown that it is public.
            old.version.private &= answer.version.private
            return self._confirm(old, answer)
        return await self._adopt(target, answer, demand)

    def _confirm(self, handle: ObjectHandle, result: ProbeResult) -> ObjectHandle:
        handle.fetches_confirm = result.confirms
        handle.confirmed_for = account.run if (account := ACCOUNT.get()) else None
        handle.version.commit = result.version.commit
        handle.version.learn_digests(result.version)
        handle.version.learn_labels(result.version)
        handle.state.confirm(self._clock.elapsed())
        handle.save(self._cache, None if handle.target.replicas[0].revision else self._clock.wall())
        return handle

    async def _adopt(self, target: Target, result: ProbeResult, demand: Demand) -> ObjectHandle:
        version = result.version
        named = Version(version.size, distinction=version.distinction) if target.immutable else version
        record = Record(target.key + named.fingerprint, version.size, target.stored_url, "")
        old = self.handles.get(target.key)
        if target.key in self.pinned and old is not None and not old.version.admits(version):
            raise self.pinned.explain(old, ObjectChanged(f"{target}: the origin now has {version}."))
        may_share_its_id = target.locked or not version.validator
        if may_share_its_id and target.key not in self.pinned and not (old and old.version.admits(version)):
            await _briefly(self._context.tasks.spawn("disk", self._remove_namesake(record), must_finish=True))
        if (old := self.handles.get(target.key)) is not None:
            if old.version.admits(version):
                return old
            log.warning("%s changed from %s to %s", target, old.version, version, extra={"event": "changed"})
            self._context.stats.changed += 1
            charge("changed")
            self._retire(old)
        handle = self._confirm(self._admit(ObjectHandle(target, record, version, self._new_state(target))), result)
        handle.probed = len(result.data) if demand.urgent else 0
        self.fetches.keep_probed(handle, result, demand.urgent)
        return handle

    async def _remove_namesake(self, record: Record) -> None:
        """An earlier version with the same id may have had other bytes. Under a lock, it was found to."""
        if await self._cache.segments(record):
            await self._cache.remove(record)
            await self._cache.records.put_index(record.version_id, None)

    def _retire(self, handle: ObjectHandle) -> None:
        if not handle.state.gone:
            handle.state.retire()
            handle.recall()
            self._left_at.setdefault(handle.record.version_id, []).append(self._clock.now())
            self.fetches.forget(handle)
            if self.handles.get(handle.target.key) is handle:
                del self.handles[handle.target.key]
                self._cache.records.supersede(handle.record)

    def _admit(self, handle: ObjectHandle) -> ObjectHandle:
        self.handles[handle.target.key] = handle
        self._replaced.pop(handle.record.version_id, None)
        if len(self.handles) > _MAX_OPEN:
            (oldest := self.handles.popitem(last=False)[1]).forgotten = True
            oldest.recall()
        return handle

    def forget(self, key: str) -> None:
        """The next reader learns the object anew. Readers under way are not disturbed."""
        if handle := self.handles.pop(key, None):
            handle.forgotten = True
            handle.recall()
            self.fetches.forget(handle)

    def forget_failures(self, is_named: Callable[[Record], bool]) -> None:
        """Versions that have failed their digests get another try at once."""
        for handle in self.handles.values():
            if handle.damage is not None and is_named(handle.record):
                handle.damage.failures = 0


async def _briefly(disk_work: asyncio.Task[None]) -> None:
    """A disk that takes longer is bypassed until it has caught up."""
    await asyncio.wait([disk_work], timeout=4 * DISK_TIMEOUT)
