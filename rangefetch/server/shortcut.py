"""Answering small cache hits without parsing the request again.

A loader sends the same request over and over, but for its Range. Once the full path has checked and served such a
request, a byte-identical one on the same listener needs no second check. Anything unusual takes the full path.
"""

import re
from hashlib import blake2b
from typing import NamedTuple

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.engine.engine import Engine
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.versions import Versions
from rangefetch.protocol import header
from rangefetch.ranges import PAGE, SEGMENT
from rangefetch.server.data import describe
from rangefetch.stats import Stats

_RANGE = re.compile(rb"\r\n[Rr]ange: bytes=([0-9]{1,18})-([0-9]{1,18})\r\n")
_MOST = 128 * 1024
_MAX_APPROVED = 131072
_HEAD = b"HTTP/1.1 206 Partial Content\r\n%b%bContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n\r\n"
_FRESH = f"{header.FRESH}: %.2f\r\n".encode()


class _Approved(NamedTuple):
    handle: ObjectHandle
    privileged: bool


class Shortcut:
    """One for each listener."""

    def __init__(
        self, engine: Engine, versions: Versions, cache: Cache, clock: Clock, stats: Stats, for_clients: bool
    ) -> None:
        self._for_clients = for_clients
        self._engine = engine
        self._versions = versions
        self._cache = cache
        self._now = clock.now
        self._stats = stats
        self._approved: dict[bytes, _Approved] = {}

    def approve(self, head: bytes, handle: ObjectHandle, privileged: bool) -> None:
        """The full path answered this request with a 206 of this version."""
        if match := _RANGE.search(head):
            if len(self._approved) >= _MAX_APPROVED:
                self._approved.clear()
            if handle.headers is None:
                handle.headers = "".join(f"{name}: {value}\r\n" for name, value in describe(handle).items()).encode()
            name = blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest()
            self._approved[name] = _Approved(handle, privileged)

    def answer(self, head: bytes) -> bytes | None:
        """The whole reply, if the request is an approved one and its pages are in memory."""
        began = self._now()
        match = _RANGE.search(head)
        if match is None:
            return None
        approved = self._approved.get(blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest())
        if approved is None:
            return None
        handle, privileged = approved
        record, start, end = handle.record, int(match[1]), int(match[2]) + 1
        if not start < end <= record.size or end - start > _MOST or start // SEGMENT != (end - 1) // SEGMENT:
            return None
        if self._versions.current(handle.target, privileged) is not handle:
            return None
        first = start - start % PAGE
        pages = self._cache.read_now(record, first, min(end + -end % PAGE, record.size))
        if pages is None or len(pages) < end - first:
            return None
        self._engine.note_request(handle, start, end)
        self._cache.touch(record, start // SEGMENT, end - start)
        self._stats.from_cache += end - start
        fresh = _FRESH % self._versions.fresh_for(handle) if self._for_clients else b""
        reply = _HEAD % (handle.headers, fresh, start, end - 1, record.size, end - start)
        reply += pages[start - first : end - first]
        self._stats.hit_latency.observe(self._now() - began)
        return reply
