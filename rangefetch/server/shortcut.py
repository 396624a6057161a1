"""Answering small reads without parsing the request again, which costs more than serving it.

A loader sends the same request over and over, but for its Range. Once the full path has checked and served such a
request, a byte-identical one from the same kind of peer needs no second check. Anything unusual takes the full path.
"""

import re
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

from rangefetch.engine.fetch import Fetch
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import SMALL_READ
from rangefetch.errors import ObjectChanged
from rangefetch.protocol import header
from rangefetch.server.core import Core
from rangefetch.server.data import describe
from rangefetch.stats import Caller

_RANGE = re.compile(rb"\r\n[Rr]ange: bytes=([0-9]{1,18})-([0-9]{1,18})\r\n")
_MAX_APPROVED = 65536
_HEAD = b"HTTP/1.1 206 Partial Content\r\n%b%bContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n\r\n"
_FOR_CLIENTS = f"{header.FRESH}: %.2f\r\n{header.UNVERIFIED}: %d\r\n".encode()


class _Approved(NamedTuple):
    key: str
    version_id: str
    reader: Reader


Read = tuple[ObjectHandle, Reader, int, int]
Reply = tuple[bytes, memoryview]
"""A head and its body, which are not copied together."""


class Shortcut:
    """One for each listener and kind of peer."""

    def __init__(self, core: Core, for_clients: bool) -> None:
        self._for_clients = for_clients
        self.tasks = core.tasks
        self._reads, self._handles = core.reads, core.versions.handles
        self._clock, self._stats = core.clock, core.stats
        self._approved: dict[bytes, _Approved] = {}

    def approve(self, head: bytes, handle: ObjectHandle, reader: Reader) -> None:
        """The full path answered this request with a 206 of this version."""
        if match := _RANGE.search(head):
            if len(self._approved) >= _MAX_APPROVED:
                self._approved.clear()
            name = blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest()
            self._approved[name] = _Approved(handle.target.key, handle.record.version_id, reader)

    def forget(self) -> None:
        """The rules have changed."""
        self._approved.clear()

    def recognise(self, head: bytes) -> Read | None:
        """What an approved request asks for."""
        if (match := _RANGE.search(head)) is None:
            return None
        approved = self._approved.get(blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest())
        if approved is None:
            return None
        key, version_id, reader = approved
        handle, start, end = self._handles.get(key), int(match[1]), int(match[2]) + 1
        if handle is None or handle.record.version_id != version_id or not start < end <= handle.record.size:
            return None
        if handle.damage is not None or (end - start == handle.record.size and handle.unverified):
            return None
        self._handles.move_to_end(key)
        return (handle, reader, start, end) if end - start <= SMALL_READ else None

    def answer(self, read: Read) -> bytes | None:
        """The whole reply, if its pages are in memory."""
        handle, reader, start, end = read
        reads, began = self._reads, self._clock.now()
        if not reads.is_ready(handle, reader) or (data := reads.read_now(handle, start, end)) is None:
            return None
        reads.note_request(handle, start, end, reader.pays)
        reply = self._head(handle, reader, start, end) + data
        self._stats.hit_latency.observe(self._clock.now() - began)
        return reply

    def answer_soon(self, read: Read, caller: Caller, done: Callable[[Reply | None], None]) -> Fetch | None:
        """As `Reads.read_soon`, with the reply."""
        handle, reader, start, end = read

        def reply(data: memoryview | None) -> None:
            done(None if data is None else (self._head(handle, reader, start, end), data))

        reads = self._reads
        if reads.is_ready(handle, reader) and (fetch := reads.read_soon(handle, reader, caller, start, end, reply)):
            reads.note_request(handle, start, end, reader.pays)
            return fetch
        return None

    async def answer_later(self, read: Read, caller: Caller, waiting_since: float) -> bytes | None:
        """The whole reply, or None if the object has changed. It fails as a read does."""
        handle, reader, start, end = read
        reads, reader = self._reads, reader._replace(caller=caller)
        is_ready = reads.is_ready(handle, reader)
        if not is_ready and await reads.open(handle.target, reader, (start, end), will_read=True) is not handle:
            return None
        if not waiting_since:
            reads.note_request(handle, start, end, reader.pays)
        try:
            pieces = await reads.read(handle, reader, start, end, waiting_since)
        except ObjectChanged:
            if handle.state.gone:
                return None
            raise
        return b"".join([self._head(handle, reader, start, end), *pieces])

    def _head(self, handle: ObjectHandle, reader: Reader, start: int, end: int) -> bytes:
        if handle.headers is None:
            handle.headers = "".join(f"{name}: {value}\r\n" for name, value in describe(handle).items()).encode()
        fresh = (
            _FOR_CLIENTS % (handle.fresh_for(self._clock.elapsed(), reader), handle.unverified)
            if self._for_clients
            else b""
        )
        return _HEAD % (handle.headers, fresh, start, end - 1, handle.record.size, end - start)
