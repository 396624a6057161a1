"""Moving one span of one version from an origin to a sink. This is the one place where bytes become trusted.

Concurrent attempts share `position`. Each passes on only the bytes beyond it, so the sink gets every byte once.

Each reply's validator is compared here, and no `If-Match` is sent. That is as safe, and an origin with weak ETags, or
with other ETags on each of its nodes, then has no cause for a 412.
"""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import replace

from rangefetch import buffers, sniff
from rangefetch.origin import judge
from rangefetch.origin.attempt import Attempt
from rangefetch.origin.backend import Head, Reply, Request
from rangefetch.origin.digests import BlockSums, CheckedBody
from rangefetch.origin.faults import LONG, Fault
from rangefetch.origin.registry import OriginRegistry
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
    _skipped = _ignored = 0

    def __init__(
        self, registry: OriginRegistry, target: Target, version: Version, start: int, end: int, sink: Sink
    ) -> None:
        self.target = target
        self.version = version
        self.known: Version | None = version
        """None while the version is being learnt."""
        self.position = self._reached = self._held_to = start
        self.end = end
        self.confirms = False
        """Whether the latest reply showed which version is current. A mirror, a parent or a redirect may lag."""
        self._registry = registry
        self._now = registry.clock.now
        self._sink = sink
        self._most = end - start
        """The most that one request asks for. A cut reply with a digest is lost whole, so the next is shorter."""

    def request_end(self) -> int:
        return min(self.end, self.position + self._most)

    def admit(self, replica: Replica, reply: Reply, asked_end: int) -> None:
        """Raise unless the reply is of our version."""
        head, version = reply.head, self.version
        known = None if self.target.immutable else version.validators.get(replica.name)
        if head.validator != known or head.size != version.size or head.status != 206:
            judge.same_version(head, version.size, known or Validator())
            if head.size is not None and not self.target.immutable:
                version.learn(replica.name, head.validator, compared=True)

    def measured(self, size: int, head: Head) -> None:
        """A 200 of no declared length turned out to have this many bytes."""
        if size != self.version.size:
            raise Fault("truncated", f"200 with {size} bytes, where the object has {self.version.size}")

    async def attempt(self, attempt: Attempt) -> bool:
        way, asked = attempt.way, self.position
        replica, backend, health = way.replica, way.backend, way.health
        if asked >= self.end:
            return True
        if way.is_parent:
            result = await self._registry.ask_parent(attempt, self.target, (asked, self.end), self.version)
            self.confirms = False
            self._accept(attempt, asked, result.data)
            return True
        rangeless, asked_end = self._registry.rangeless.get(self.target.key), self.request_end()
        attempt.wanted = asked_end - asked
        if kept := rangeless and rangeless.take(replica, asked):
            reply, at = kept
        else:
            reply = await backend.read(Request(replica, attempt.demand, (asked, asked_end), self.known, attempt.hedge))
            if not reply.head.counted:
                reply = self._checked(
                    self._with_length(replica, reply, self.known or (rangeless.measured if rangeless else None))
                )
            at = reply.head.start
        head, latency, keep_open = reply.head, self._now() - attempt.started, False
        try:
            could_be_a_page = not (kept or head.status == 416 or head.stored) and (head.html or not head.start)
            first = await self._first_bytes(reply, attempt) if could_be_a_page else b""
            if head.status != 206 or rangeless:
                self._check_range(head, asked, at)
            self.admit(replica, reply, asked_end)
            self.confirms = not (kept or reply.redirected or replica.name)
            if not kept:
                attempt.latency = latency
                health.serves_ranges |= head.status == 206
                health.counts.answered(latency)
            if first:
                _heard(attempt, 0)
            if head.counted:
                at = await self._stream(reply, at, first, attempt)
                if rangeless and head.status == 200 and at != head.end:
                    rangeless.keep(replica, self.version, reply, at)
                    keep_open = True
            else:
                await self._collect(reply, first, attempt)
            if attempt.latency is not None:
                _heard(attempt, 0)
        except Fault as fault:
            if reply.redirected and fault.reason != "truncated":
                backend.forget(replica, attempt.demand)
            raise
        finally:
            if not keep_open:
                reply.body.close()
        return self.position >= self.end

    def _with_length(self, replica: Replica, reply: Reply, version: Version | None) -> Reply:
        """A whole object in chunks can be used as it comes, if its validator is that of a version of known size."""
        head = reply.head
        known = version.validators.get(replica.name) if version else None
        if (
            not (version and known and known.admits(head.validator) and head.end is None and head.chunked)
            or head.digest
        ):
            return reply
        return reply._replace(head=replace(head, end=version.size, size=version.size, counted=True))

    def _checked(self, reply: Reply) -> Reply:
        """A whole object whose digest has matched before can be trusted as it comes."""
        head = reply.head
        sums = self._registry.block_sums.get(head.digest) if head.digest and head.status == 200 else None
        if sums is None or sums.size != head.end:
            return reply
        return reply._replace(head=replace(head, counted=True, digest=None), body=CheckedBody(reply.body, sums))

    async def _first_bytes(self, reply: Reply, attempt: Attempt) -> bytes | memoryview:
        """Where a web page could stand in for the data, read enough of the body to tell."""
        head, pieces, count = reply.head, list[memoryview](), 0
        try:
            while count < sniff.LENGTH and (data := await reply.body.receive(sniff.LENGTH - count)):
                pieces.append(memoryview(data))
                count += len(data)
                _heard(attempt, len(data))
        except Fault:
            if count < 64:
                raise
        first = buffers.join(pieces) if pieces else b""
        judge.first_bytes(head, bytes(first), attempt.way.replica.url)
        return first

    def _check_range(self, head: Head, asked: int, at: int) -> None:
        if head.status == 206:
            if rangeless := self._registry.rangeless.pop(self.target.key, None):
                rangeless.close()
        elif head.status == 200 and asked > 0:
            if asked - at > MAX_SKIP:
                detail = f"ranges unsupported: 200 to a request for byte {asked}, over {format_size(MAX_SKIP)} in"
                raise Fault("range_ignored", detail, LONG)
            if self.target.key not in self._registry.rangeless:
                self._ignored += 1
                if self._ignored > 1:
                    self._registry.mark_rangeless(self.target)
                if self._ignored <= 2:  # After that, a mirror's 206 has removed the mark, and would do so each time.
                    raise Fault("range_ignored", "200 with the whole object, where a range was asked for")

    async def _stream(self, reply: Reply, at: int, data: bytes | memoryview, attempt: Attempt) -> int:
        """Pass on a body of declared length as it comes. Returns how far it was read."""
        head = reply.head
        assert head.end is not None
        stop = min(head.end, self.end)
        while True:
            if data:
                self._accept(attempt, at, data)
                at += len(data)
            if at >= stop:
                return at
            try:
                data = await reply.body.receive(-1 if head.end <= stop else min(stop - at, _READ))
            except Fault as fault:
                raise fault if fault.reason == "checksum" else _cut(head, at, fault.reason) from None
            if not data:
                raise _cut(head, at)
            _heard(attempt, len(data))

    async def _collect(self, reply: Reply, data: bytes | memoryview, attempt: Attempt) -> None:
        """A body with a digest, or of no declared length, can be checked only at its end, so hold it until then."""
        head = reply.head
        start, at, held = max(self.position, head.start), head.start, bytearray()
        digest = hashlib.new(head.digest[0], usedforsecurity=False) if head.digest else None
        sums = BlockSums() if digest and head.status == 200 else None
        broken = False
        try:
            while data or (data := await self._next(reply, attempt)):
                held += data[max(start - at, 0) : max(self.end - at, 0)]
                if digest is not None:
                    digest.update(data)
                if sums is not None:
                    sums.update(data)
                at, data = at + len(data), b""
                # Renew the deadline only beyond the furthest byte so far.
                if self._held_to + _PROGRESS <= at <= (head.end or self.end):
                    self._held_to = at
                    attempt.progressed(False)
                if head.end is not None and at > head.end:
                    raise Fault("bad_range", f"{head.status} with more bytes than its Content-Range promises")
                if head.end is None and at > MAX_SKIP and not (head.chunked and head.validator):
                    raise Fault("range_ignored", "ranges unsupported: a large reply with no length", LONG)
        except Fault as fault:
            if fault.reason not in ("truncated", "disconnected") or head.end is None:
                raise
            broken = True
        if head.end is not None and (at < head.end or (broken and digest is None)):
            if digest is not None:
                self._most = max((head.end - head.start) // 2, _PROGRESS)
            elif broken or not head.chunked:  # A chunked body that ends early and cleanly was never the data.
                # Without chunks, a short error text looks like a cut, so only whole pages are kept.
                self._accept(attempt, start, bytes(held if head.chunked else held[: page_floor(len(held))]))
            raise _cut(head, at)
        if digest is not None and head.digest:
            if base64.b64encode(digest.digest()).decode().rstrip("=") != head.digest[1]:
                raise Fault("checksum", f"{head.status} with bytes that do not match its own digest")
            self._most *= 2
            if sums is not None:
                self._registry.block_sums[head.digest] = sums
        if head.end is None:
            self.measured(at, head)
        self._accept(attempt, start, bytes(held))

    async def _next(self, reply: Reply, attempt: Attempt) -> bytes | memoryview:
        if data := await reply.body.receive():
            _heard(attempt, len(data))
        return data

    def _accept(self, attempt: Attempt, at: int, data: bytes | memoryview) -> None:
        end = min(at + len(data), self.end)
        if end > self.position:
            self._sink(memoryview(data)[self.position - at : end - at])
            self.position = end
            if end >= min(self._reached + _PROGRESS, self.end):
                self._reached = end
                attempt.progressed(True)
        elif self._skipped + _PROGRESS <= end < self.position and data and self.target.key in self._registry.rangeless:
            self._skipped = end  # Reading forward to the wanted bytes is progress too.
            attempt.progressed(True)


def _heard(attempt: Attempt, count: int) -> None:
    """Bytes have come. The first bytes after sound headers show that the origin works."""
    health = attempt.way.health
    attempt.received += count
    attempt.heard = health.received(count, attempt.heard)
    if attempt.latency is not None:
        health.answered(attempt.latency, attempt.heard)
        attempt.latency = None


def _cut(head: Head, at: int, reason: str = "truncated") -> Fault:
    assert head.end is not None
    return Fault(reason, f"{head.status} cut short after {at - head.start} of {head.end - head.start} bytes")
