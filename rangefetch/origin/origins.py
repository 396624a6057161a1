"""The questions that are put to an object's parent, origin or mirrors. Its bytes come by a `Transfer`.

Every method retries until it is cancelled, and raises an Error only for a fault that is believed.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from rangefetch.errors import Error
from rangefetch.origin.attempt import Attempt
from rangefetch.origin.backend import Request
from rangefetch.origin.health import OriginHealth
from rangefetch.origin.probe import Probe
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.retry import Progress, RetryLoop
from rangefetch.origin.target import Target
from rangefetch.origin.version import ProbeResult, Version
from rangefetch.protocol import routes
from rangefetch.ranges import SEGMENT, Span

T = TypeVar("T")


class Origins:
    def __init__(self, registry: OriginRegistry) -> None:
        self.offline = registry.offline
        self.registry = registry
        self.largest = SEGMENT if registry.parent is None else routes.MAX_HOP
        """The most that one transfer may ask for."""

    async def probe(
        self,
        target: Target,
        progress: Progress,
        span: Span,
        review: Callable[[ProbeResult | Error], Awaitable[None]] | None = None,
    ) -> ProbeResult:
        """The current version, with some of its pages: usually those of `span`. A review may raise `Again`."""
        probe = Probe(self.registry, target, *span)

        async def review_answer(_: Target, error: Error | None) -> None:
            assert review is not None
            probe.start_over()
            await review(error or probe.result)

        await RetryLoop(self.registry, target, progress, probe.attempt, review and review_answer).run()
        return probe.result

    async def call(self, target: Target, progress: Progress, once: Callable[[Request], Awaitable[T | None]]) -> T:
        """Anything but a read, such as a listing. `once` is one try, and gives None if it needs to go on."""
        self.registry.require_online(target, "a listing needs its origin")
        return await self._first_result(target, progress, lambda _, request: once(request))

    async def describe(self, target: Target, progress: Progress, version: Version) -> Version:
        """What the store says of the version, with its digests. Those are None if it has another version by now."""

        async def once(attempt: Attempt, request: Request) -> Version:
            if attempt.way.is_parent:
                return (await self.registry.ask_parent(attempt, target, (0, 1), version)).version
            head, known = await attempt.way.backend.describe(request), version.validators.get("")
            same = head.size == version.size and (target.immutable or bool(known and known.admits(head.validator)))
            return replace(version, digests=head.digests if same else None, encoding=head.encoding)

        return await self._first_result(target.only(target.replicas[0], through_parent=True), progress, once)

    async def _first_result(
        self, target: Target, progress: Progress, once: Callable[[Attempt, Request], Awaitable[T | None]]
    ) -> T:
        results: list[T] = []

        async def step(attempt: Attempt) -> bool:
            result = await once(attempt, Request(attempt.way.replica, attempt.demand, fresh=attempt.hedge))
            if not attempt.way.is_parent:
                attempt.way.health.answered((now := self.registry.clock.now()) - attempt.started, now)
            attempt.progressed(True)
            results.extend([] if result is None else [result])
            return bool(results)

        await RetryLoop(self.registry, target, progress, step).run()
        return results[0]

    def health(self, target: Target) -> OriginHealth:
        """That of the object's own origin."""
        return self.registry.ways(target)[0].health

    def at_revision(self, target: Target, revision: str) -> Target:
        own = self.registry.ways(target)[0]
        return replace(target, replicas=(own.backend.at_revision(own.replica, revision),))

    def has_token_for(self, target: Target) -> bool:
        return self.registry.ways(target)[0].backend.has_token

    def confirmed_ago(self, target: Target, version: Version) -> float:
        return self.registry.ways(target)[0].backend.confirmed_ago(target.replicas[0], version)
