"""Learning an object's size and version from a ranged GET, whose bytes are kept.

Nothing is known yet to hold the first reply against, and a wrong size would be wrong for every later read. So a
reply that leaves any doubt is checked with a second request.
"""

import asyncio
from dataclasses import dataclass, replace

import xxhash

from rangefetch.origin.faults import Fault, Trace, backoff
from rangefetch.origin.judge import Head
from rangefetch.origin.links import Links
from rangefetch.origin.pursuit import Attempt
from rangefetch.origin.requests import Reply
from rangefetch.origin.targets import Place, Target
from rangefetch.origin.transfer import Transfer
from rangefetch.origin.version import Validator, Version
from rangefetch.ranges import MAX_OFFSET, PAGE, page_floor

_SECOND_THOUGHT = 0.5


@dataclass(frozen=True)
class Sighting:
    """A version, and some whole pages of it."""

    version: Version
    start: int
    data: bytes

    def __post_init__(self) -> None:
        if (end := self.start + len(self.data)) != self.version.size:
            object.__setattr__(self, "data", self.data[: max(page_floor(min(end, self.version.size)) - self.start, 0)])


class _Disagreement(Exception):
    """Two replies cannot both be true, so the probe starts over."""


class _Look(Transfer):
    """A transfer that takes its version from its first reply. A start of -1 asks for the last byte's place."""

    known = False

    def __init__(self, links: Links, target: Target, trace: Trace, start: int, end: int) -> None:
        self.data = bytearray()
        super().__init__(links, target, trace, Version(MAX_OFFSET), start, end, self.data.extend)
        self.head: Head | None = None
        self.place = target.places[0]
        self._asked_end = end

    def byte_range(self) -> str:
        return "bytes=-1" if self.position < 0 else super().byte_range()

    def admit(self, place: Place, reply: Reply, head: Head) -> None:
        if head.status == 416 and head.size is not None and 0 <= head.start < head.size:
            raise Fault("bad_range", f"416 for byte {head.start} of an object that it says has {head.size}")
        if self.head is not None and self.data:
            ended = head.status == 416 and self.head.size is None  # The size was `*`, and this is its end.
            if not ended and not _agree(self.head, head, self.target.immutable or place != self.place):
                raise _Disagreement(f"{_claim(self.head)}, then {_claim(head)}")
        elif self.head is not None and head != self.head:
            raise _Disagreement(f"{_claim(self.head)}, then {_claim(head)}")
        elif self.data:
            raise _Disagreement("two requests at once got different replies")
        else:
            if self.position < 0:
                head = replace(head, size=head.end if head.status == 206 else head.size)
            self.head, self.place, self.version.private = head, place, reply.private
        if head.status == 416 or self.position < 0:
            self.end = self.position
        elif head.size is not None:
            self.end = min(self.end, head.size)

    def measured(self, size: int, head: Head) -> None:
        if not head.chunked:
            detail = "ranges unsupported: 200 with no length, where a cut cannot be told from the end"
            raise Fault("range_ignored", detail, limit=6)
        self.head = replace(head, size=size)
        self.end = min(self.end, size)

    async def attempt(self, attempt: Attempt) -> bool:
        try:
            return await super().attempt(attempt)
        except Fault:
            if not self.data and not attempt.hedge:
                self.head, self.end = None, self._asked_end  # A reply that brought nothing teaches nothing.
            raise


def _agree(first: Head, second: Head, by_size: bool) -> bool:
    sizes = None in (first.size, second.size) or first.size == second.size
    return sizes and (by_size or first.status == 416 or first.validator.admits(second.validator))


def _claim(head: Head) -> str:
    return f"{head.status} with {head.validator} and a size of {'*' if head.size is None else head.size}"


class _Probe:
    def __init__(self, links: Links, target: Target, trace: Trace) -> None:
        self._links = links
        self._target = target
        self._trace = trace

    async def _look(self, start: int, end: int) -> tuple[_Look, Head]:
        look = _Look(self._links, self._target, self._trace, start, end)
        before = self._trace.progress_at, dict(self._trace.faults)
        await look.run()
        if before[1]:  # Looks that keep contradicting each other are no progress.
            self._trace.progress_at, self._trace.faults = before
        if look.head is None:
            raise _Disagreement("two requests at once got different replies")
        return look, look.head

    async def sight(self, start: int, end: int) -> Sighting:
        look, head = await self._look(start, end)
        checkable = bool(head.validator) or self._target.immutable
        # A server that gives a slice's length as the total does so for every slice, so one more gives it away.
        doubt = head.status != 206 or head.size in (None, end)
        if start and (doubt or head.html or not checkable):
            if head.status == 206 and head.size is not None and not head.html and checkable:
                await self._confirm(look, head, head.size)
                return self._sighting(look, head, head.size, start)
            front = await self.sight(0, PAGE)
            if head.status != 416 and head.size not in (None, front.version.size):
                raise _Disagreement(f"{_claim(head)}, then {front.version}")
            usable = head.status == 206 and front.version.admits(
                self._sighting(look, head, front.version.size, start).version
            )
            return Sighting(front.version, start, bytes(look.data)) if usable and head.size else front
        size = head.size
        if head.status == 416:
            size = 0
        elif size is None:
            size = (await self._look(-1, 0))[1].size
            if size is None or len(look.data) != min(size, end):
                raise _Disagreement(f"{_claim(head)}, and no usable reply to a request for the last byte")
        if doubt:
            await self._confirm(look, head, size)
        if head.status == 200 and not head.validator and size < PAGE:
            # This is also what a gateway's "try again" looks like, and two requests in a row can meet the same one.
            await asyncio.sleep(_SECOND_THOUGHT)
            await self._confirm(look, head, size)
        return self._sighting(look, head, size, start)

    async def _confirm(self, look: _Look, head: Head, size: int) -> None:
        start = size - 1 if head.status == 206 else 0
        # Never the same span again: a server that sends each slice as a whole object would agree with itself.
        again, second = await self._look(start, start + PAGE if head.status != 200 else min(size, PAGE) // 2 + 1)
        found = start + len(again.data) if second.size is None else second.size
        if found != size or not _agree(head, second, self._target.immutable or again.place != look.place):
            raise _Disagreement(f"{_claim(head)}, then {_claim(second)}")
        if head.status == second.status == 200:
            if not look.data.startswith(again.data):
                raise _Disagreement("200 with different bytes each time")
            if size > PAGE:
                self._links.mark_rangeless(self._target)

    def _sighting(self, look: _Look, head: Head, size: int, start: int) -> Sighting:
        validator = Validator() if self._target.immutable or not size else head.validator
        sample = "" if start or self._target.immutable else xxhash.xxh3_64_hexdigest(look.data[:PAGE])
        version = Version(size, {look.place.name: validator}, sample, look.version.private)
        return Sighting(version, start, bytes(look.data))


async def probe(links: Links, target: Target, trace: Trace, start: int, end: int) -> Sighting:
    """`start` and `end` are page boundaries. The bytes that come back may be other pages than these."""
    for place in target.places:
        links.requests.forget(place, trace)
    failures = 0
    while True:
        try:
            sighting = await _Probe(links, target, trace).sight(start, end)
        except _Disagreement as disagreement:
            fault = trace.faults[""] = Fault("bad_range", f"replies that contradict each other: {disagreement}")
            links.report(target.places[0], fault)
            failures += 1
            await asyncio.sleep(backoff(failures))
        else:
            trace.faults.clear()
            return sighting
