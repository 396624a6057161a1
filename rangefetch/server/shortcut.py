"""Answering small cache hits without parsing the request again.

A loader sends the same request over and over, but for its Range. Once the full path has judged such a request and
served it, a byte-identical one by the same door needs no second judging. Anything unusual takes the full path.
"""

import re
import time
from hashlib import blake2b
from typing import NamedTuple

from rangefetch.engine.engine import Engine
from rangefetch.engine.objects import Opened
from rangefetch.protocol import header
from rangefetch.ranges import PAGE, SEGMENT
from rangefetch.server.data import describe

_RANGE = re.compile(rb"\r\n[Rr]ange: bytes=([0-9]{1,18})-([0-9]{1,18})\r\n")
_MOST = 128 * 1024
_MAX_APPROVED = 131072
_HEAD = b"HTTP/1.1 206 Partial Content\r\n%b%bContent-Range: bytes %d-%d/%d\r\nContent-Length: %d\r\n\r\n"
_FRESH = f"{header.FRESH}: %.2f\r\n".encode()


class _Approved(NamedTuple):
    opened: Opened
    privileged: bool


class Shortcut:
    """One for each listener."""

    def __init__(self, engine: Engine, for_clients: bool) -> None:
        self._for_clients = for_clients
        self._engine = engine
        self._approved: dict[bytes, _Approved] = {}

    def approve(self, head: bytes, opened: Opened, privileged: bool) -> None:
        """The full path answered this request with a 206 of this version."""
        if match := _RANGE.search(head):
            if len(self._approved) >= _MAX_APPROVED:
                self._approved.clear()
            if opened.headers is None:
                opened.headers = "".join(f"{name}: {value}\r\n" for name, value in describe(opened).items()).encode()
            self._approved[blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest()] = _Approved(
                opened, privileged
            )

    def answer(self, head: bytes) -> bytes | None:
        """The whole reply, if the request is an approved one and its pages are in memory."""
        began = time.perf_counter()
        match = _RANGE.search(head)
        if match is None:
            return None
        approved = self._approved.get(blake2b(head[: match.start()] + head[match.end(2) :], digest_size=16).digest())
        if approved is None:
            return None
        engine, (opened, privileged) = self._engine, approved
        record, start, end = opened.record, int(match[1]), int(match[2]) + 1
        if not start < end <= record.size or end - start > _MOST or start // SEGMENT != (end - 1) // SEGMENT:
            return None
        if engine.objects.current(opened.target, privileged) is not opened or engine.cache.health.state == "sick":
            return None
        first = start - start % PAGE
        pages = engine.cache.pages.read_now(record, first, min(end + -end % PAGE, record.size))
        if pages is None or len(pages) < end - first:
            return None
        engine.noticed(opened, start, end)
        engine.cache.ledger.touch(record, start // SEGMENT, end - start)
        engine.stats.from_cache += end - start
        fresh = _FRESH % engine.objects.fresh_for(opened) if self._for_clients else b""
        reply = _HEAD % (opened.headers, fresh, start, end - 1, record.size, end - start)
        reply += pages[start - first : end - first]
        engine.stats.hit_latency.observe(time.perf_counter() - began)
        return reply
