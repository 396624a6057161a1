"""Learning an object's size and version from a ranged GET, whose bytes are kept.

There is nothing yet to compare the first reply with, and a wrong size would be wrong for every later read. So a
reply that leaves any doubt is checked with a second request.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar

from rangefetch.digests import Digests, cheapest
from rangefetch.origin.attempt import Again, Attempt
from rangefetch.origin.backend import Head, Reply
from rangefetch.origin.faults import BRIEF, Fault
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.transfer import Transfer
from rangefetch.origin.version import ProbeResult, Validator, Version, sample_of
from rangefetch.ranges import MAX_OFFSET, PAGE, Span

T = TypeVar("T")
_Steps = Generator[Span | None, tuple["ProbeTransfer", Head], T]
"""Yields each span that it needs, and is sent the transfer of it. None asks for a pause."""

_CONFIRM_AFTER = 0.5


class _Disagreement(Exception):
    """Two replies cannot both be true, so the probe starts over."""


class _AskAgain(Exception):
    """The reply has shown how to ask better."""


class ProbeTransfer(Transfer):
    """A transfer from one replica, which takes its version from its first reply.

    A start of -1 asks only where the last byte is.
    """

    def __init__(self, registry: OriginRegistry, target: Target, start: int, end: int) -> None:
        self.data = bytearray()
        super().__init__(registry, target, Version(MAX_OFFSET), start, end, self.data.extend)
        self.known = None
        self.head: Head | None = None
        self.replica = target.replicas[0]
        self.asked_end = end
        """Where the request ended that `head` answers."""
        self._wanted_end = end
        self._sizing = self._sized = False

    def request_end(self) -> int:
        return self.position + 1 if self._sizing else super().request_end()

    def _fit_request(self, head: Head, asked_end: int) -> None:
        """Some servers refuse or mislabel a range that ends past the object. One byte's reply tells them its size."""
        sizing, self._sizing = self._sizing, False
        inside = head.size is not None and 0 <= head.start < head.size
        if sizing and head.status == 206:
            self.end = min(self._wanted_end, head.size or MAX_OFFSET)
            raise _AskAgain
        if head.status == 416 and head.size is not None and inside:
            if head.size >= asked_end:
                raise Fault("bad_range", f"416 for byte {head.start} of an object that it says has {head.size}")
            self.end = head.size
            raise _AskAgain
        if head.status == 416 and head.size is None and asked_end > head.start + 1 and not self.data:
            self._sizing = True
            if self._sized:
                raise Fault("bad_range", "416 for bytes that the object has")
            self._sized = True
            raise _AskAgain

    def admit(self, replica: Replica, reply: Reply, asked_end: int) -> None:
        head = reply.head
        self._fit_request(head, asked_end)
        if self.head is not None and self.data:
            ended = head.status == 416 and self.head.size is None  # The size was `*`, and this is its end.
            if not ended and not _agree(self.head, head, self.target.immutable):
                raise _Disagreement(f"{_claim(self.head)}, then {_claim(head)}")
        elif self.head is not None and head != self.head:
            raise _Disagreement(f"{_claim(self.head)}, then {_claim(head)}")
        elif self.data:
            raise _Disagreement("two requests at once got different replies")
        else:
            if self.position < 0:
                head = replace(head, size=head.end if head.status == 206 else head.size)
            self.head, self.replica, self.asked_end, self.version.private = head, replica, asked_end, reply.private
        if head.status == 416 or self.position < 0:
            self.end = self.position
        elif head.size is not None:
            self.end = min(self.end, head.size)

    def measured(self, size: int, head: Head) -> None:
        if not head.chunked:
            detail = "ranges unsupported: 200 with no length, where a cut cannot be told from the end"
            raise Fault("range_ignored", detail, BRIEF)
        self.head = replace(head, size=size)
        self.end = min(self.end, size)

    async def attempt(self, attempt: Attempt) -> bool:
        try:
            return await super().attempt(attempt)
        except _AskAgain:
            return False
        except Fault as fault:
            if not self.data and not attempt.hedge:  # No body arrived, so discard the size and ETag of its headers.
                self.head, self.end = None, self._wanted_end
                self._sizing = self.position >= 0 and (self._sizing or fault.reason == "bad_range")
            raise


def _agree(first: Head, second: Head, by_size: bool) -> bool:
    sizes = None in (first.size, second.size) or first.size == second.size
    return sizes and (by_size or first.status == 416 or first.validator.admits(second.validator))


def _is_all_of_it(data: bytearray, head: Head) -> bool:
    """Whether the object's checksum, or an ETag that turns out to be the MD5, shows that no proxy has cut the body."""
    (digests := Digests(cheapest(head.digests or {}) or [("md5", head.validator.etag)])).update(memoryview(data))
    return digests.mismatch() is None


def _claim(head: Head) -> str:
    return f"{head.status} with {head.validator} and a size of {'*' if head.size is None else head.size}"


class Probe:
    result: ProbeResult

    def __init__(self, registry: OriginRegistry, target: Target, start: int, end: int) -> None:
        """`start` and `end` are page boundaries. The bytes that come back may be other pages than these."""
        self._registry = registry
        self._target = target
        self._wanted = start, end
        self.start_over()

    def start_over(self) -> None:
        self._steps = self._learn(*self._wanted)
        self._span = next(self._steps)
        self._transfers: dict[Replica, ProbeTransfer] = {}
        """Of the present span. Replicas may hold different versions, so their bytes never mix."""
        self._asked: set[Replica] = set()

    async def attempt(self, attempt: Attempt) -> bool:
        way, transfers = attempt.way, self._transfers
        if way.is_parent:
            self.result = await self._registry.ask_parent(attempt, self._target, self._wanted, None)
            return True
        if way.replica not in self._asked:  # A remembered redirect may lead to an old version.
            self._asked.add(way.replica)
            way.backend.forget(way.replica, attempt.demand)
        assert self._span is not None
        if (transfer := transfers.get(way.replica)) is None:
            transfer = transfers[way.replica] = ProbeTransfer(self._registry, self._target, *self._span)
        try:
            if not await transfer.attempt(attempt) or transfers is not self._transfers:
                return False
            if transfer.head is None:
                raise _Disagreement("two requests at once got different replies")
            self._transfers = {}
            self._span = self._steps.send((transfer, transfer.head))
        except StopIteration as learnt:
            self.result = replace(learnt.value, confirms=transfer.confirms)
            self.start_over()
            return True
        except _Disagreement as disagreement:
            fault = Fault("bad_range", f"replies that contradict each other: {disagreement}")
            self._registry.report(way, self._target, fault)
            self.start_over()
            raise Again(fault) from None
        if self._span is None:
            self._span = next(self._steps)
            raise Again(pause=_CONFIRM_AFTER)
        return False

    def _learn(self, start: int, end: int) -> _Steps[ProbeResult]:
        first, head = yield start, end
        # Without a validator, or with mirrors that have others, a version is recognised by its first page.
        checkable = (bool(head.validator) and not self._target.has_mirrors) or self._target.immutable
        # A server that gives a slice's length as the total does so for every slice, so a second slice reveals it.
        doubt = head.status != 206 or head.size in (None, first.asked_end)
        doubt = doubt or (head.unranged and not _is_all_of_it(first.data, head))
        if start and (doubt or head.html or not checkable):
            if head.status == 206 and head.size is not None and not head.html and checkable:
                yield from self._confirm(first, head, head.size)
                return self._result(first, head, head.size, start)
            front = yield from self._learn(0, PAGE)
            if head.status != 416 and head.size not in (None, front.version.size):
                raise _Disagreement(f"{_claim(head)}, then {front.version}")
            version = self._result(first, head, front.version.size, start).version
            same_replica = version.validators.keys() == front.version.validators.keys()
            usable = head.status == 206 and same_replica and front.version.admits(version)
            return ProbeResult(front.version, start, bytes(first.data)) if usable and head.size else front
        size = head.size
        if head.status == 416:
            size = 0
        elif size is None:
            size = (yield -1, 0)[1].size
            if size is None or len(first.data) != min(size, end):
                raise _Disagreement(f"{_claim(head)}, and no usable reply to a request for the last byte")
        if doubt:
            yield from self._confirm(first, head, size)
        if head.status == 200 and not head.validator and size < PAGE:
            # A gateway's "try again" page looks like this too, and it may outlast two requests in a row.
            yield None
            yield from self._confirm(first, head, size)
        return self._result(first, head, size, start)

    def _confirm(self, first: ProbeTransfer, head: Head, size: int) -> _Steps[None]:
        start = size - 1 if head.status == 206 else 0
        # Ask for another span: a server that sends each slice as a whole object would agree with itself.
        again, second = yield start, start + PAGE if head.status != 200 else min(size, PAGE) // 2 + 1
        found = start + len(again.data) if second.size is None else second.size
        if found != size or not _agree(head, second, self._target.immutable or again.replica != first.replica):
            raise _Disagreement(f"{_claim(head)}, then {_claim(second)}")
        if head.status == second.status == 200:
            if not first.data.startswith(again.data):
                raise _Disagreement("200 with different bytes each time")
            if size > PAGE:
                self._registry.mark_rangeless(self._target).measured = Version(
                    size, {again.replica.name: head.validator}
                )

    def _result(self, first: ProbeTransfer, head: Head, size: int, start: int) -> ProbeResult:
        validator = Validator() if self._target.immutable or not size else head.validator
        sample = "" if start or self._target.immutable else sample_of(first.data)
        version = Version(size, {first.replica.name: validator}, sample, first.version.private, head.commit)
        if not first.replica.name:  # A mirror's digests would vouch only for the mirror.
            version.digests, version.encoding = head.digests if size else {}, head.encoding
            version.metadata = head.metadata
        if sample and len(first.data) < min(size, PAGE):
            raise _Disagreement(f"{_claim(head)}, after a smaller size")
        return ProbeResult(version, start, bytes(first.data))
