"""Verified bytes from the parent if there is one, and else from the origin.

Every method retries until it is cancelled, and raises an Error only for a permanent fault.
"""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rangefetch import schemes, urls
from rangefetch.errors import Unavailable
from rangefetch.origin.backend import Request
from rangefetch.origin.faults import FetchState
from rangefetch.origin.parent import Parent
from rangefetch.origin.probe import ProbeResult, probe
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.retry import Attempt, Outdated, RetryLoop
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.transfer import Sink, Transfer
from rangefetch.origin.version import Version, sample_of
from rangefetch.protocol import routes
from rangefetch.ranges import PAGE, SEGMENT

T = TypeVar("T")


class Origins:
    def __init__(
        self, registry: OriginRegistry, parent: Parent | None, latest: Callable[[Target], Target], offline: bool
    ) -> None:
        self.offline = offline
        self._latest = latest
        self._registry = registry
        self._parent = parent

    async def probe(self, target: Target, state: FetchState, start: int, end: int, privileged: bool) -> ProbeResult:
        """The current version, with some of its pages: usually `start` to `end`, which are page boundaries."""
        self._require_online(target)
        state.privileged, target = privileged, self._latest(target)
        if (parent := self._parent_for(target)) is None:
            return await self._probe(target, state, start, end)
        request = Request(target.replicas[0], state, (start, end))
        return await parent.fetch(request, lambda: self._probe(target, state, start, end))

    async def probe_replica(self, target: Target, replica: Replica, state: FetchState, privileged: bool) -> Version:
        """The version that one replica has. This node may have no way there, so a parent that knows is believed."""
        self._require_online(target)
        if self._parent_for(target) is not None:
            front = await self.probe(target, state, 0, PAGE, privileged)
            if validator := front.version.validators.get(replica.name):
                return replace(front.version, validators={replica.name: validator}, sample=sample_of(front.data))
        state.privileged = privileged
        return (await probe(self._registry, replace(target, replicas=(replica,)), state, 0, PAGE)).version

    async def _probe(self, target: Target, state: FetchState, start: int, end: int) -> ProbeResult:
        return await self._with_latest(target, state, lambda now: probe(self._registry, now, state, start, end))

    async def _with_latest(self, target: Target, state: FetchState, work: Callable[[Target], Awaitable[T]]) -> T:
        """Work that is failing takes up the mirrors and credentials of a reload."""
        state.is_outdated = lambda: self._latest(target).replicas != target.replicas
        try:
            while True:
                with contextlib.suppress(Outdated):
                    return await work(target := self._latest(target))
        finally:
            state.is_outdated = None

    def _require_online(self, what: object, why: str = "it is not cached") -> None:
        if self.offline:
            raise Unavailable(f"{what}: {why}, and the daemon is offline.").because("offline")

    def _parent_for(self, target: Target) -> Parent | None:
        """A path means another thing on another machine, and a parent has only one version of each object."""
        if self._parent is None or schemes.of(target.url).source_only or target.replicas[0].revision:
            return None
        return self._parent

    def at_revision(self, target: Target, revision: str) -> Target:
        own = target.replicas[0]
        return replace(target, replicas=(self._registry.backend(own).at_revision(own, revision),))

    async def fetch(
        self, target: Target, state: FetchState, version: Version, start: int, end: int, sink: Sink
    ) -> None:
        """Give the sink exactly these bytes of this version, in order. Raises ObjectChanged if it is gone."""
        if self.offline:
            self._require_online(f"{target} bytes {start}-{end - 1}")
        state.privileged, target = version.private, self._latest(target)
        transfer = Transfer(self._registry, target, state, version, start, end, sink)
        direct = partial(self._with_latest, target, state, transfer.run)
        if (parent := self._parent_for(target)) is None:
            return await direct()
        if result := await parent.fetch(Request(target.replicas[0], state, (start, end), version), direct):
            transfer.complete(start, result.data)

    async def call(self, replica: Replica, state: FetchState, once: Callable[[Request], Awaitable[T | None]]) -> T:
        """Anything but a read, such as a listing. `once` is one try, and gives None if it needs to go on."""
        self._require_online(urls.redact(replica.public_url), "a listing needs its origin")
        results: list[T] = []

        async def attempt(attempt: Attempt) -> bool:
            result = await once(Request(replica, state, fresh=attempt.hedge))
            attempt.limiter.answered(self._registry.clock.now() - attempt.started)
            attempt.progressed()
            results.extend([] if result is None else [result])
            return bool(results)

        await RetryLoop(self._registry, Target("", (replica,)), state, attempt).run()
        return results[0]

    async def describe(self, target: Target, state: FetchState, version: Version) -> Version:
        """What the store says of the version, with its digests. Those are None if it has another version by now."""
        self._require_online(target)
        state.privileged, state.wants_digests, target = version.private, True, self._latest(target)
        replica = target.replicas[0]

        async def direct() -> ProbeResult:
            head = await self.call(replica, state, self._registry.backend(replica).describe)
            known = version.validators.get("")
            same = head.size == version.size and (target.immutable or bool(known and known.admits(head.validator)))
            return ProbeResult(replace(version, digests=head.digests if same else None, encoding=head.encoding), 0, b"")

        if (parent := self._parent_for(target)) is None:
            return (await direct()).version
        return (await parent.fetch(Request(replica, state, (0, 1), version), direct)).version

    @property
    def largest(self) -> int:
        """The most that one `fetch` may ask for."""
        return SEGMENT if self._parent is None else routes.MAX_HOP

    def has_token_for(self, target: Target) -> bool:
        return self._registry.backend(target.replicas[0]).has_token

    def confirmed_ago(self, target: Target, version: Version) -> float:
        return self._registry.backend(target.replicas[0]).confirmed_ago(target.replicas[0], version)

    def round_trip(self, target: Target) -> float:
        return self._registry.limiter(target.replicas[0]).hedges.round_trip

    def is_down(self, target: Target) -> bool:
        return self._registry.limiter(target.replicas[0]).down

    def down(self) -> set[str]:
        """The labels of the origins, and of the parent, whose latest requests all failed or go unanswered."""
        return self._registry.down() | ({self._parent.label} if self._parent and self._parent.down else set())
