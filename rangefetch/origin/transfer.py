"""Moving one span of one version from an origin to a sink. This is the one place where bytes become trusted.

Concurrent attempts share `position`. Each passes on only the bytes beyond it, so the sink gets every byte once.
"""

import base64
import hashlib
from collections.abc import Callable

from rangefetch import buffers, sniff
from rangefetch.origin import judge
from rangefetch.origin.backend import Head, Reply, Request
from rangefetch.origin.faults import Fault, FetchState
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.retry import Attempt, RetryLoop
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Validator, Version
from rangefetch.ranges import page_floor
from rangefetch.units import format_size

Sink = Callable[[memoryview], None]

MAX_SKIP = 256 * 1024 * 1024
"""How far to read forward through a reply that ignored Range."""

_PROGRESS = 1024  # Less than this is a trickle, and does not renew a reader's deadline.
_READ = 1024 * 1024


class Transfer:
    known = True

    def __init__(
        self,
        registry: OriginRegistry,
        target: Target,
        state: FetchState,
        version: Version,
        start: int,
        end: int,
        sink: Sink,
    ) -> None:
        self.target = target
        self.version = version
        self.position = start
        self.end = end
        self._registry = registry
        self._now = registry.clock.now
        self._state = state
        self._sink = sink
        self._reached = self._held_to = start
        self._skipped = 0
        self._ignored = 0

    async def run(self) -> None:
        await RetryLoop(self._registry, self.target, self._state, self.attempt, known=self.known).run()
        self._state.faults.clear()

    def admit(self, replica: Replica, reply: Reply) -> None:
        """Raise unless the reply is of our version."""
        head = reply.head
        known = None if self.target.immutable else self.version.validators.get(replica.name)
        judge.same_version(head, self.version.size, known or Validator())
        if head.size is not None and not self.target.immutable:
            self.version.learn(replica.name, head.validator)

    def measured(self, size: int, head: Head) -> None:
        """A 200 of no declared length turned out to have this many bytes."""
        if size != self.version.size:
            raise Fault("truncated", f"200 with {size} bytes, where the object has {self.version.size}")

    async def attempt(self, attempt: Attempt) -> bool:
        replica, limiter, asked = attempt.replica, attempt.limiter, self.position
        if asked >= self.end:
            return True
        backend, counts = self._registry.backend(replica), self._registry.counts(limiter)
        rangeless = self._registry.rangeless.get(self.target.key)
        if kept := rangeless and rangeless.take(asked):
            reply, at = kept
        else:
            reply = await backend.read(Request(replica, self._state, (asked, self.end), fresh=attempt.hedge))
            at = reply.head.start
        attempt.heard = self._now()
        head, latency, keep_open = reply.head, attempt.heard - attempt.started, False
        try:
            first = b"" if kept else await self._first_bytes(reply, attempt)
            self._check_range(head, asked, at)
            self.admit(replica, reply)
            self._state.confirms = bool(head.validator) and not (kept or reply.redirected or replica.name)
            if not kept:
                limiter.answered(latency)
                counts.latency.observe(latency)
            if head.counted:
                at = await self._stream(reply, at, first, attempt)
                if rangeless and head.status == 200 and at != head.end:
                    rangeless.keep(reply, at)
                    keep_open = True
            else:
                await self._collect(reply, first, attempt)
            limiter.transferred(attempt.received, self._now() - attempt.started)
        except Fault as fault:
            if reply.redirected and fault.reason != "truncated":
                backend.forget(replica, self._state)
            raise
        finally:
            counts.received += attempt.received
            if not keep_open:
                reply.body.close()
        return self.position >= self.end

    async def _first_bytes(self, reply: Reply, attempt: Attempt) -> bytes | memoryview:
        """Where a web page could stand in for the data, read enough of the body to tell."""
        head, pieces, count = reply.head, list[memoryview](), 0
        if head.status == 416 or (head.start and not head.html):
            return b""
        try:
            while count < sniff.LENGTH and (data := await reply.body.receive(sniff.LENGTH - count)):
                pieces.append(memoryview(data))
                count += len(data)
                attempt.received += len(data)
        except Fault:
            if count < 64:
                raise
        first = buffers.join(pieces) if pieces else b""
        judge.first_bytes(head, bytes(first), attempt.replica.url)
        return first

    def _check_range(self, head: Head, asked: int, at: int) -> None:
        if head.status == 206:
            if rangeless := self._registry.rangeless.pop(self.target.key, None):
                rangeless.close()
        elif head.status == 200 and asked > 0:
            if asked - at > MAX_SKIP:
                detail = f"ranges unsupported: 200 to a request for byte {asked}, over {format_size(MAX_SKIP)} in"
                raise Fault("range_ignored", detail, limit=6)
            if self.target.key not in self._registry.rangeless:
                self._ignored += 1
                if self._ignored > 1:
                    self._registry.mark_rangeless(self.target)
                raise Fault("range_ignored", "200 with the whole object, where a range was asked for")

    async def _stream(self, reply: Reply, at: int, data: bytes | memoryview, attempt: Attempt) -> int:
        """Pass on a body of declared length as it comes. Returns how far it was read."""
        head = reply.head
        assert head.end is not None
        stop = min(head.end, self.end)
        while True:
            self._accept(attempt, at, data)
            at += len(data)
            if at >= stop:
                return at
            try:
                data = await reply.body.receive(-1 if head.end <= stop else min(stop - at, _READ))
            except Fault as fault:
                raise _cut(head, at, fault.reason) from None
            if not data:
                raise _cut(head, at)
            attempt.received += len(data)
            attempt.heard = self._now()

    async def _collect(self, reply: Reply, data: bytes | memoryview, attempt: Attempt) -> None:
        """A body with a digest, or of no declared length, can be checked only at its end, so hold it until then."""
        head = reply.head
        start, at, held = max(self.position, head.start), head.start, bytearray()
        digest = hashlib.new(head.digest[0]) if head.digest else None
        try:
            while data or (data := await reply.body.receive()):
                held += data[max(start - at, 0) : max(self.end - at, 0)]
                if digest is not None:
                    digest.update(data)
                at += len(data)
                attempt.received, attempt.heard, data = at - head.start, self._now(), b""
                if self._held_to + _PROGRESS <= at <= self.end:  # Only passing every earlier try is progress.
                    self._held_to, self._state.progress_at = at, attempt.heard
                if head.end is not None and at > head.end:
                    raise Fault("bad_range", f"{head.status} with more bytes than its Content-Range promises")
                if at - head.start > MAX_SKIP:
                    raise Fault("range_ignored", "ranges unsupported: a large reply with no length", limit=3)
        except Fault as fault:
            if fault.reason not in ("truncated", "disconnected") or head.end is None:
                raise
            self._accept(attempt, start, bytes(held))
            raise _cut(head, at) from None
        if head.end is None:
            self.measured(at, head)
        elif at < head.end:
            if not head.chunked:  # A short error text looks like a cut, so only whole pages are kept.
                self._accept(attempt, start, bytes(held[: page_floor(len(held))]))
            raise _cut(head, at)
        elif digest is not None and head.digest and base64.b64encode(digest.digest()).decode() != head.digest[1]:
            raise Fault("checksum", f"{head.status} with bytes that do not match its own Content-Digest")
        self._accept(attempt, start, bytes(held))

    def _accept(self, attempt: Attempt, at: int, data: bytes | memoryview) -> None:
        end = min(at + len(data), self.end)
        if end > self.position:
            self._sink(memoryview(data)[self.position - at : end - at])
            self.position = end
            if end >= min(self._reached + _PROGRESS, self.end):
                self._reached = end
                attempt.progressed()
        elif self._skipped + _PROGRESS <= end < self.position and data and self.target.key in self._registry.rangeless:
            self._skipped = end  # Reading forward to the wanted bytes is progress too.
            attempt.progressed()


def _cut(head: Head, at: int, reason: str = "truncated") -> Fault:
    assert head.end is not None
    return Fault(reason, f"{head.status} cut short after {at - head.start} of {head.end - head.start} bytes")
