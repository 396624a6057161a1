"""Moving one span of one version from an origin to a sink. This is the one place where bytes become trusted.

Concurrent attempts share `position`. Each passes on only the bytes beyond it, so the sink gets every byte once.
"""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import replace

from rangefetch import buffers, sniff
from rangefetch.errors import ObjectChanged
from rangefetch.origin import judge
from rangefetch.origin.backend import Head, Reply, Request
from rangefetch.origin.digests import BlockSums, CheckedBody
from rangefetch.origin.faults import LONG, Fault, FetchState
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.retry import Attempt, RetryLoop
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Validator, Version, sample_of
from rangefetch.ranges import PAGE, page_floor
from rangefetch.units import format_size

Sink = Callable[[memoryview], None]

MAX_SKIP = 256 * 1024 * 1024
"""How far to read forward through a reply that ignored Range."""

_PROGRESS = 1024  # Less than this is a trickle, and does not renew a reader's deadline.
_READ = 1024 * 1024


class Transfer:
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
        self._most = end - start
        """The most that one request asks for. A cut reply with a digest is lost whole, so the next is shorter."""
        self._first_pages: dict[Replica, tuple[Transfer, bytearray]] = {}
        self._matched: dict[Replica, bool] = {}
        """True for a replica whose first page has just matched, and False for one whose first page is due."""

    async def run(self, target: Target) -> None:
        """From where it has got to, with this spelling of its object."""
        self.target = target
        await RetryLoop(self._registry, self.target, self._state, self.attempt, known=True).run()
        self._state.faults.clear()

    def complete(self, start: int, data: bytes) -> None:
        """Finish with the whole span, which a parent has verified."""
        position, self.position = self.position, self.end
        if position < self.end:
            self._sink(memoryview(data)[position - start :])

    @property
    def known(self) -> Version | None:
        return self.version

    def request_end(self) -> int:
        return min(self.end, self.position + self._most)

    def admit(self, replica: Replica, reply: Reply, asked_end: int) -> None:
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
        matched = self._matched.get(replica)
        if matched is False or (not matched and self._is_unproven(replica)):
            await self._compare_first_page(attempt)
            return False
        self._matched.pop(replica, None)
        backend, counts = self._registry.backend(replica), self._registry.counts(limiter)
        rangeless, asked_end = self._registry.rangeless.get(self.target.key), self.request_end()
        attempt.wanted = asked_end - asked
        if kept := rangeless and rangeless.take(replica, asked):
            reply, at = kept
        else:
            reply = await backend.read(Request(replica, self._state, (asked, asked_end), self.known, attempt.hedge))
            if not reply.head.counted:
                reply = self._checked(
                    self._with_length(replica, reply, self.known or (rangeless.measured if rangeless else None))
                )
            at = reply.head.start
        head, latency, keep_open = reply.head, self._now() - attempt.started, False
        try:
            first = b"" if kept else await self._first_bytes(reply, attempt)
            self._check_range(head, asked, at)
            if head.validator and not matched and self._lacks_validator(replica):
                self._matched[replica] = False  # The validator may be that of a newer version of the same size.
                return False
            self.admit(replica, reply, asked_end)
            self._state.confirms = bool(head.validator) and not (kept or reply.redirected or replica.name)
            if not kept:
                attempt.latency = latency
                limiter.serves_ranges |= head.status == 206
                counts.answered(latency)
            if first:
                attempt.note_answer()
            if head.counted:
                at = await self._stream(reply, at, first, attempt)
                if rangeless and head.status == 200 and at != head.end:
                    rangeless.keep(replica, reply, at)
                    keep_open = True
            else:
                await self._collect(reply, first, attempt)
            attempt.note_answer()
        except Fault as fault:
            if reply.redirected and fault.reason != "truncated":
                backend.forget(replica, self._state)
            raise
        finally:
            counts.received += attempt.received
            if not keep_open:
                reply.body.close()
        return self.position >= self.end

    def _lacks_validator(self, replica: Replica) -> bool:
        return bool(self.version.sample) and not (self.target.immutable or self.version.validators.get(replica.name))

    def _is_unproven(self, replica: Replica) -> bool:
        """Whether it has not served this version yet, or has done so without a validator where the first had one."""
        unused = bool(self.version.sample) and replica.name not in self.version.validators
        return unused or (bool(self.version.validator) and self._lacks_validator(replica))

    async def _compare_first_page(self, attempt: Attempt) -> None:
        """A match holds for the next request, and for as long as the replica sends the validator that came with it."""
        replica, size = attempt.replica, self.version.size
        if replica not in self._first_pages:
            page, state = bytearray(), replace(self._state)  # These bytes are no progress for a reader.
            transfer = Transfer(self._registry, self.target, state, Version(size), 0, min(PAGE, size), page.extend)
            self._first_pages[replica] = transfer, page
        (transfer, page), attempt.progressed = self._first_pages[replica], lambda: None
        try:
            if not await transfer.attempt(attempt):
                return
            if sample_of(page) != self.version.sample:
                raise Fault("changed", "other bytes than the object begins with", error=ObjectChanged)
        except Fault as fault:
            if fault.error is ObjectChanged:
                self._first_pages.pop(replica, None)
            raise
        self._first_pages.pop(replica, None)
        self._matched[replica] = True
        self.version.learn(replica.name, transfer.version.validators.get(replica.name, Validator()))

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
        if head.status == 416 or head.stored or (head.start and not head.html):
            return b""
        try:
            while count < sniff.LENGTH and (data := await reply.body.receive(sniff.LENGTH - count)):
                pieces.append(memoryview(data))
                count += len(data)
                attempt.got(len(data))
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
                raise Fault("range_ignored", detail, LONG)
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
                raise fault if fault.reason == "checksum" else _cut(head, at, fault.reason) from None
            if not data:
                raise _cut(head, at)
            attempt.got(len(data))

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
                # Only passing every earlier try is progress.
                if self._held_to + _PROGRESS <= at <= (head.end or self.end):
                    self._held_to, self._state.progress_at = at, attempt.heard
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
                self._registry.remember_sums(head.digest, sums)
        if head.end is None:
            self.measured(at, head)
        self._accept(attempt, start, bytes(held))

    async def _next(self, reply: Reply, attempt: Attempt) -> bytes | memoryview:
        if data := await reply.body.receive():
            attempt.got(len(data))
        return data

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
