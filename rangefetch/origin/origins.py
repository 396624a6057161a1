"""Verified bytes from the parent if there is one, and else from the origin.

Every method retries until it is cancelled, and raises an Error only for a permanent fault.
"""

from dataclasses import replace

from rangefetch import urls
from rangefetch.errors import Denied, NotFound
from rangefetch.origin.backend import ListPage, ListQuery, Request
from rangefetch.origin.faults import FetchState
from rangefetch.origin.parent import Parent
from rangefetch.origin.probe import ProbeResult, probe
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.retry import Attempt, RetryLoop
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.transfer import Sink, Transfer
from rangefetch.origin.version import Version, sample_of
from rangefetch.protocol import routes
from rangefetch.ranges import PAGE, SEGMENT


class Origins:
    def __init__(self, registry: OriginRegistry, parent: Parent | None) -> None:
        self._registry = registry
        self._parent = parent

    async def probe(self, target: Target, state: FetchState, start: int, end: int, privileged: bool) -> ProbeResult:
        """The current version, with some of its pages: usually `start` to `end`, which are page boundaries."""
        if self._parent is None:
            return await self._probe(target, state, start, end, privileged)
        state.privileged = privileged
        request = Request(target.replicas[0], state, (start, end))
        return await self._parent.fetch(request, lambda: self._probe(target, state, start, end, privileged))

    async def probe_replica(self, target: Target, replica: Replica, state: FetchState, privileged: bool) -> Version:
        """The version that one replica has. This node may have no way there, so a parent that knows is believed."""
        if self._parent is not None:
            front = await self.probe(target, state, 0, PAGE, privileged)
            if validator := front.version.validators.get(replica.name):
                return replace(front.version, validators={replica.name: validator}, sample=sample_of(front.data))
        return (await self._probe(replace(target, replicas=(replica,)), state, 0, PAGE, privileged)).version

    async def _probe(self, target: Target, state: FetchState, start: int, end: int, privileged: bool) -> ProbeResult:
        # A token is sent only after a refusal, so that what is public is cached for anonymous readers too.
        state.privileged = False
        try:
            return await probe(self._registry, target, state, start, end)
        except (Denied, NotFound):
            if not (privileged and self.has_token_for(target)):
                raise
        state.privileged = True
        return await probe(self._registry, target, state, start, end)

    async def fetch(
        self, target: Target, state: FetchState, version: Version, start: int, end: int, sink: Sink
    ) -> None:
        """Give the sink exactly these bytes of this version, in order. Raises ObjectChanged if it is gone."""
        state.privileged = version.private
        transfer = Transfer(self._registry, target, state, version, start, end, sink)
        if self._parent is None:
            return await transfer.run()
        if result := await self._parent.fetch(Request(target.replicas[0], state, (start, end), version), transfer.run):
            transfer.complete(start, result.data)

    async def list(self, target: Target, state: FetchState, query: ListQuery) -> ListPage:
        """One page of the bucket that the target lies in."""
        bucket, page = replace(target.replicas[0], url=urls.origin_of(target.url) + "/"), ListPage()

        async def attempt(attempt: Attempt) -> bool:
            nonlocal page
            page = await self._registry.backend(bucket).list(Request(bucket, state, fresh=attempt.hedge), query)
            attempt.limiter.answered(self._registry.clock.now() - attempt.started)
            return True

        await RetryLoop(self._registry, Target("", (bucket,)), state, attempt).run()
        return page

    @property
    def largest(self) -> int:
        """The most that one `fetch` may ask for."""
        return SEGMENT if self._parent is None else routes.MAX_HOP

    def has_token_for(self, target: Target) -> bool:
        return self._registry.backend(target.replicas[0]).has_token

    def renew_credentials(self, target: Target) -> None:
        for replica in target.replicas:
            self._registry.backend(replica).renew_credentials(replica.site)

    def round_trip(self, target: Target) -> float:
        return self._registry.limiter(target.replicas[0]).hedges.round_trip

    def is_down(self, target: Target) -> bool:
        return self._registry.limiter(target.replicas[0]).down

    def down(self) -> set[str]:
        """The labels of the origins, and of the parent, whose latest requests all failed or go unanswered."""
        return self._registry.down() | ({self._parent.label} if self._parent and self._parent.down else set())
