"""Moving one span of one version from an origin to a sink. This is the one place where bytes become trusted.

Rival attempts share `position`: each hands on only the bytes beyond it, so the sink gets every byte once, in order.
"""

import base64
import hashlib
import time
from collections.abc import Callable

from rangefetch.origin import judge
from rangefetch.origin.faults import Fault, Trace
from rangefetch.origin.judge import Head
from rangefetch.origin.links import Links
from rangefetch.origin.network import receive
from rangefetch.origin.pursuit import Attempt, Pursuit
from rangefetch.origin.requests import Reply
from rangefetch.origin.targets import Place, Target
from rangefetch.origin.version import Validator, Version
from rangefetch.ranges import page_floor
from rangefetch.units import format_size

Sink = Callable[[memoryview], None]

MAX_SKIP = 256 * 1024 * 1024
"""How far to read forward through a reply that ignored Range."""

_PROGRESS = 1024  # Less than this is a trickle, and does not renew a reader's deadline.
_READ = 1024 * 1024


class Transfer(Pursuit):
    known = True

    def __init__(
        self, links: Links, target: Target, trace: Trace, version: Version, start: int, end: int, sink: Sink
    ) -> None:
        super().__init__(links, target, trace)
        self.version = version
        self.position = start
        self.end = end
        self._sink = sink
        self._reached = self._held_to = start
        self._skipped = 0
        self._ignored = 0

    async def run(self) -> None:
        await super().run()
        self.trace.faults.clear()

    async def _round(self) -> bool:
        if rangeless := self.links.rangeless.get(self.target.key):
            async with rangeless.turn:
                return await super()._round()
        return await super()._round()

    def byte_range(self) -> str:
        return f"bytes={self.position}-{self.end - 1}"

    def admit(self, place: Place, reply: Reply, head: Head) -> None:
        """Raise unless the reply is of our version."""
        pinned = None if self.target.immutable else self.version.validators.get(place.name)
        judge.same_version(head, self.version.size, pinned or Validator())
        if head.size is not None and not self.target.immutable:
            self.version.learn(place.name, head.validator)

    def measured(self, size: int, head: Head) -> None:
        """A 200 of no declared length turned out to have this many bytes."""
        if size != self.version.size:
            raise Fault("truncated", f"200 with {size} bytes, where the object has {self.version.size}")

    async def attempt(self, attempt: Attempt) -> bool:
        place, gate = attempt.place, self.links.gate(attempt.place)
        if self.position >= self.end:
            return True
        asked = self.position
        rangeless = self.links.rangeless.get(self.target.key)
        parked = rangeless.take(asked) if rangeless else None
        reply = (
            parked[0]
            if parked
            else await self.links.requests.open(place, self.byte_range(), self.trace, fresh=attempt.hedge)
        )
        attempt.heard = time.monotonic()
        latency, keep = attempt.heard - attempt.started, False
        try:
            head = parked[1] if parked else judge.head(reply.response.status, reply.response.headers, asked)
            at = parked[2] if parked else head.start
            first = b"" if parked else await self._first_bytes(reply, head, attempt)
            self._check_range(head, asked, at)
            self.admit(place, reply, head)
            if not parked:
                gate.answered(latency)
                self.links.stats.origin(gate.label).latency.observe(latency)
            if head.counted:
                at = await self._stream(reply, head, at, first, attempt)
                if rangeless and head.status == 200 and at != head.end:
                    rangeless.park(reply, head, at)
                    keep = True
            else:
                await self._collect(reply, head, first, attempt)
            gate.transferred(attempt.received, time.monotonic() - attempt.started)
        except Fault as fault:
            if reply.url and fault.reason != "truncated":
                self.links.requests.forget(place, self.trace)
            raise
        finally:
            self.links.stats.origin(gate.label).received += attempt.received
            if not keep:
                reply.response.close()  # A connection whose reply was read to its end is back in the pool already.
        return self.position >= self.end

    async def _first_bytes(self, reply: Reply, head: Head, attempt: Attempt) -> bytes:
        """Where a web page could stand in for the data, read enough of the body to tell."""
        first = b""
        if head.status == 416 or (head.start and not head.html):
            return first
        try:
            while len(first) < judge.SNIFF and (data := await receive(reply.response, judge.SNIFF - len(first))):
                first += data
                attempt.received += len(data)
        except Fault:
            if len(first) < 64:
                raise
        judge.sniff(head, first, attempt.place.url)
        return first

    def _check_range(self, head: Head, asked: int, at: int) -> None:
        if head.status == 206:
            if rangeless := self.links.rangeless.pop(self.target.key, None):
                rangeless.close()
        elif head.status == 200 and asked > 0:
            if asked - at > MAX_SKIP:
                detail = f"ranges unsupported: 200 to a request for byte {asked}, over {format_size(MAX_SKIP)} in"
                raise Fault("range_ignored", detail, limit=6)
            if self.target.key not in self.links.rangeless:
                self._ignored += 1
                if self._ignored > 1:
                    self.links.mark_rangeless(self.target)
                raise Fault("range_ignored", "200 with the whole object, where a range was asked for")

    async def _stream(self, reply: Reply, head: Head, at: int, data: bytes, attempt: Attempt) -> int:
        """Hand on a body of declared length as it comes. Returns how far it was read."""
        assert head.end is not None
        stop = min(head.end, self.end)
        while True:
            self._accept(at, data)
            at += len(data)
            if at >= stop:
                return at
            try:
                data = await receive(reply.response, -1 if head.end <= stop else min(stop - at, _READ))
            except Fault as fault:
                raise _cut(head, at, fault.reason) from None
            if not data:
                raise _cut(head, at)
            attempt.received += len(data)
            attempt.heard = time.monotonic()

    async def _collect(self, reply: Reply, head: Head, data: bytes, attempt: Attempt) -> None:
        """A body with a digest, or of no declared length, proves itself only at its end, so hold it until then."""
        start, at, held = max(self.position, head.start), head.start, bytearray()
        digest = hashlib.new(head.digest[0]) if head.digest else None
        try:
            while data or (data := await receive(reply.response)):
                held += data[max(start - at, 0) : max(self.end - at, 0)]
                if digest is not None:
                    digest.update(data)
                at += len(data)
                attempt.received, attempt.heard, data = at - head.start, time.monotonic(), b""
                if self._held_to + _PROGRESS <= at <= self.end:  # Progress is getting further than any try before.
                    self._held_to, self.trace.progress_at = at, attempt.heard
                if head.end is not None and at > head.end:
                    raise Fault("bad_range", f"{head.status} with more bytes than its Content-Range promises")
                if at - head.start > MAX_SKIP:
                    raise Fault("range_ignored", "ranges unsupported: a large reply with no length", limit=3)
        except Fault as fault:
            if fault.reason not in ("truncated", "disconnected") or head.end is None:
                raise
            self._accept(start, bytes(held))
            raise _cut(head, at) from None
        if head.end is None:
            self.measured(at, head)
        elif at < head.end:
            if not head.chunked:  # Perhaps a cut, perhaps a short error text: keep whole pages only.
                self._accept(start, bytes(held[: page_floor(len(held))]))
            raise _cut(head, at)
        elif digest is not None and head.digest and base64.b64encode(digest.digest()).decode() != head.digest[1]:
            raise Fault("checksum", f"{head.status} with bytes that do not match its own Content-Digest")
        self._accept(start, bytes(held))

    def _accept(self, at: int, data: bytes) -> None:
        end = min(at + len(data), self.end)
        if end > self.position:
            self._sink(memoryview(data)[self.position - at : end - at])
            self.position = end
            if end >= min(self._reached + _PROGRESS, self.end):
                self._reached = end
                self.progressed()
        elif self._skipped + _PROGRESS <= end < self.position and data and self.target.key in self.links.rangeless:
            self._skipped = end
            self.progressed()


def _cut(head: Head, at: int, reason: str = "truncated") -> Fault:
    assert head.end is not None
    return Fault(reason, f"{head.status} cut short after {at - head.start} of {head.end - head.start} bytes")
