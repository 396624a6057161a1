"""Comparing a replica with all that is known of a version, before its bytes are mixed in.

A validator vouches for a replica only after the replica has been compared once: by its size, its digests, its first
page and pages that we have. A replica with no validator is compared again before each request, by two pages.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

from rangefetch.errors import ObjectChanged
from rangefetch.origin.attempt import Attempt
from rangefetch.origin.backend import Request
from rangefetch.origin.faults import OTHER_BYTES, Fault
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.transfer import Sink, Transfer
from rangefetch.origin.version import Validator, Version
from rangefetch.ranges import PAGE


class KnownSpan(NamedTuple):
    start: int
    end: int
    digest: str
    """XXH3-64, as `Version.sample` is."""


KnownSpans = Callable[[bool], Awaitable[list[KnownSpan]]]
"""Gives many spans of the version if its argument is true, and else one page."""


@dataclass
class _Comparison:
    found: Version
    """With the validator of the replies that are being compared."""
    left: list[KnownSpan]
    reading: tuple[Transfer, xxhash.xxh3_64] | None = None


class ComparingTransfer(Transfer):
    def __init__(
        self,
        registry: OriginRegistry,
        target: Target,
        version: Version,
        start: int,
        end: int,
        sink: Sink,
        known_spans: KnownSpans,
    ) -> None:
        super().__init__(registry, target, version, start, end, sink)
        self._known_spans = known_spans
        self._comparisons: dict[Replica, _Comparison] = {}
        """Those that a fault has interrupted, or that several attempts share."""

    async def attempt(self, attempt: Attempt) -> bool:
        replica, version = attempt.way.replica, self.version
        if not attempt.way.is_parent and self.position < self.end:
            is_new = replica.name not in version.validators or replica.name in version.uncompared
            rangeless = self._registry.rangeless.get(self.target.key)
            same_reply = rangeless is not None and rangeless.has(replica, self.position, version)
            if is_new or not (version.validators[replica.name] or self.target.immutable or same_reply):
                try:
                    await self._compare(attempt, is_new)
                except Fault as fault:
                    if fault.error is ObjectChanged:
                        self._comparisons.pop(replica, None)
                    raise
        return await super().attempt(attempt)

    async def _compare(self, attempt: Attempt, is_new: bool) -> None:
        replica, version = attempt.way.replica, self.version
        if (comparison := self._comparisons.get(replica)) is None:
            if is_new:
                await self._compare_digests(attempt)
            # An origin that ignores Range would have to send all that lies before a later page.
            spans = [] if self.target.key in self._registry.rangeless else await self._known_spans(is_new)
            if version.sample and (replica.name in version.uncompared or all(span.start for span in spans)):
                spans.append(KnownSpan(0, min(PAGE, version.size), version.sample))
            known = version.validators.get(replica.name)
            found = Version(version.size, {replica.name: known} if known else {})
            comparison = self._comparisons.setdefault(replica, _Comparison(found, sorted(set(spans))))
        while comparison.left:
            await self._compare_next(comparison, attempt)
        self._comparisons.pop(replica, None)
        version.learn(replica.name, comparison.found.validators.get(replica.name, Validator()), compared=True)

    async def _compare_next(self, comparison: _Comparison, attempt: Attempt) -> None:
        span = comparison.left[0]
        if comparison.reading is None:
            digest = xxhash.xxh3_64()
            transfer = Transfer(self._registry, self.target, comparison.found, span.start, span.end, digest.update)
            comparison.reading = transfer, digest
        transfer, digest = reading = comparison.reading
        finished = await transfer.attempt(replace(attempt, progressed=lambda _: None))  # No reader gets these bytes.
        self._count_request(attempt)
        if finished and digest.hexdigest() != span.digest:
            where = f"the object has at bytes {span.start}-{span.end - 1}" if span.start else "the object begins with"
            raise _difference(attempt, f"other bytes than {where}", digest.hexdigest())
        if finished and reading is comparison.reading:
            comparison.left, comparison.reading = comparison.left[1:], None

    async def _compare_digests(self, attempt: Attempt) -> None:
        locked: Mapping[str, str] = self.target.locked.digests if self.target.locked else {}
        if known := {**(self.version.digests or {}), **locked}:
            head = await attempt.way.backend.describe(Request(attempt.way.replica, attempt.demand, fresh=attempt.hedge))
            self._count_request(attempt)
            for algorithm, value in (head.digests or {}).items():
                if known.get(algorithm, value) != value:
                    detail = f"its {algorithm} is {value}, where the object's is {known[algorithm]}"
                    raise _difference(attempt, detail, value)

    def _count_request(self, attempt: Attempt) -> None:
        """The attempt goes on with another request."""
        attempt.way.health.counts.requests += 1
        attempt.started = attempt.heard = attempt.moved = self._now()


def _difference(attempt: Attempt, detail: str, digest: str) -> Fault:
    """Only the origin's own bytes can show that there is a new version."""
    code = "" if attempt.way.replica.name else OTHER_BYTES + digest
    return Fault("changed", detail, error=ObjectChanged, store_code=code)
