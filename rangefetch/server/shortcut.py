"""Answering small reads without parsing the request again.

A loader sends the same request over and over, but for its Range. Once the full path has checked and served such a
request, a byte-identical one from the same kind of peer needs no second check. Anything unusual takes the full path.
"""

import asyncio
import re
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.errors import Error, ObjectChanged
from rangefetch.protocol import header
from rangefetch.ranges import PAGE, SEGMENT
from rangefetch.server.core import Core
from rangefetch.server.data import describe
from rangefetch.waits import Caller

_RANGE = re.compile(rb"\r\n[Rr]ange: bytes=([0-9]{1,18})-([0-9]{1,18})\r\n")
_MOST = 128 * 1024
_MAX_APPROVED = 65536
_HEAD = b"HTTP/1.1 206 Partial Content\r\n%b%bContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n\r\n"
_FOR_CLIENTS = f"{header.FRESH}: %.2f\r\n{header.UNVERIFIED}: %d\r\n".encode()


class _Approved(NamedTuple):
    key: str
    etag: str
    reader: Reader


Read = tuple[ObjectHandle, Reader, int, int]


class Shortcut:
    """One for each listener and kind of peer."""

    def __init__(self, core: Core, for_clients: bool) -> None:
        self._for_clients = for_clients
        self._engine, self._versions, self._cache = core.engine, core.versions, core.cache
        self._now, self._stats, self._tasks = core.clock.now, core.stats, core.tasks
        self._approved: dict[bytes, _Approved] = {}

    def approve(self, head: bytes, handle: ObjectHandle, reader: Reader) -> None:
        """The full path answered this request with a 206 of this version."""
        if match := _RANGE.search(head):
            if len(self._approved) >= _MAX_APPROVED:
                self._approved.clear()
            name = blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest()
            self._approved[name] = _Approved(handle.target.key, handle.record.etag, reader)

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
        key, etag, reader = approved
        handle, start, end = self._versions.known(key), int(match[1]), int(match[2]) + 1
        if handle is None or handle.record.etag != etag or not start < end <= handle.record.size:
            return None
        if handle.damage is not None or (end - start == handle.record.size and handle.unverified):
            return None
        return (handle, reader, start, end) if end - start <= _MOST else None

    def answer(self, read: Read) -> bytes | None:
        """The whole reply, if its pages are in memory."""
        handle, reader, start, end = read
        record, first, began = handle.record, start - start % PAGE, self._now()
        if start // SEGMENT != (end - 1) // SEGMENT or not self._versions.current(handle.target, reader.privileged):
            return None
        pages = self._cache.read_now(record, first, min(end + -end % PAGE, record.size))
        if pages is None or len(pages) < end - first:
            return None
        self._engine.note_request(handle, start, end, reader.pays)
        self._cache.touch(record, start // SEGMENT, end - start)
        self._stats.from_cache += end - start
        reply = self._head(handle, start, end) + pages[start - first : end - first]
        self._stats.hit_latency.observe(self._now() - began)
        return reply

    def answer_later(self, read: Read, caller: Caller) -> asyncio.Task[bytes | None]:
        """Its result is the whole reply, or None if the object has changed or is unverified. It fails as a read."""
        handle, reader, start, end = read
        reader = reader if reader.caller is caller else replace(reader, caller=caller)
        return self._tasks.spawn("fetch", self._read(handle, reader, start, end), expected=(Error,))

    async def _read(self, handle: ObjectHandle, reader: Reader, start: int, end: int) -> bytes | None:
        began, pieces = self._now(), []
        if await self._versions.open(handle.target, reader, start, end, reads=True) is not handle:
            return None
        self._engine.note_request(handle, start, end, reader.pays)
        cursor = self._engine.read(handle, reader, start, end)
        try:
            while cursor.position < end:
                pieces.append(await cursor.next(_MOST))
        except ObjectChanged:
            if handle.gone:
                return None
            raise
        finally:
            cursor.close()
        if end - start == handle.record.size and handle.unverified:
            return None
        if not cursor.waited:
            self._stats.hit_latency.observe(self._now() - began)
        return b"".join([self._head(handle, start, end), *pieces])

    def _head(self, handle: ObjectHandle, start: int, end: int) -> bytes:
        if handle.headers is None:
            handle.headers = "".join(f"{name}: {value}\r\n" for name, value in describe(handle).items()).encode()
        fresh = _FOR_CLIENTS % (self._versions.fresh_for(handle), handle.unverified) if self._for_clients else b""
        return _HEAD % (handle.headers, fresh, start, end - 1, handle.record.size, end - start)
