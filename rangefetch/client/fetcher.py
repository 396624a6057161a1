"""What a client reads from the daemon, and the version of each object that it keeps to."""

import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from rangefetch import urls
from rangefetch.client.channel import Channel
from rangefetch.client.connection import BadReply, DaemonConnection
from rangefetch.client.control import ControlClient
from rangefetch.client.direct import DirectReader
from rangefetch.client.plans import Read
from rangefetch.errors import Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable
from rangefetch.protocol import codes, header, routes
from rangefetch.ranges import MAX_OFFSET

Piece = TypeVar("Piece", bytes, memoryview)

MAX_BATCH = 32 * 1024 * 1024
FRESH, _UNVERIFIED = header.FRESH.lower(), header.UNVERIFIED.lower()


class IsBucket(Invalid, NotFound):
    """A URL names a bucket where an object is due."""


@dataclass(slots=True)
class SeenVersion:
    route: str
    version_id: str
    size: int
    fresh_until: float = 0.0
    most_direct: int = 0
    """The longest span that may be read from the cache's files. A whole object may have a digest to compare."""


_Seen = dict[str, SeenVersion]


def checked_span(url: str, offset: int, length: int) -> tuple[int, int]:
    """The offset and length as Python's integers, because NumPy's would overflow in later arithmetic."""
    if not isinstance(url, str):
        raise TypeError(f"a URL must be a str, not {type(url).__name__}")
    offset, length = operator.index(offset), operator.index(length)
    if offset < 0 or length < 0:
        raise Invalid(f"{urls.redact(url)}: offset {offset} and length {length} must not be negative")
    if offset + length > MAX_OFFSET // 16:
        raise OutOfRange(f"{urls.redact(url)}: no object reaches byte {offset + length}")
    return offset, length


class Fetcher:
    def __init__(self, channel: Channel, control: ControlClient, direct: DirectReader) -> None:
        self._channel, self._control, self._direct = channel, control, direct
        self.seen: _Seen = {}

    def seen_or_ask(self, url: str) -> SeenVersion:
        if (seen := self.seen.get(url)) is not None:
            return seen
        headers = self.head(url)
        return self._remember(
            url, headers["etag"], int(headers["content-length"]), headers[FRESH], headers[_UNVERIFIED]
        )

    def head(self, url: str, asking: str = "", about: str = "") -> dict[str, str]:
        checked_span(url, 0, 0)
        for attempt in self._channel.tries():
            with attempt:
                headers = attempt.send("HEAD", self._channel.route(url), asking, about=about).expect(200).headers
                if "etag" not in headers:  # The S3 routes answer a HEAD of a bucket with 200.
                    raise IsBucket(f"{urls.redact(url)} is a bucket. Name an object in it.")
                return headers
        raise AssertionError

    def _remember(
        self,
        url: str,
        version_id: str,
        size: int,
        fresh_for: float | str,
        unverified: int | str,
        known: _Seen | None = None,
    ) -> SeenVersion:
        version_id, known = version_id.strip('"'), self.seen if known is None else known
        seen = known.get(url) or known.setdefault(url, SeenVersion(self._channel.route(url), version_id, size))
        if seen.version_id != version_id:
            raise ObjectChanged(f"{urls.redact(url)}: it has changed since this client first saw it.")
        seen.fresh_until, seen.most_direct = monotonic() + float(fresh_for), size - int(unverified)
        return seen

    def check_inside(self, url: str, offset: int, length: int) -> None:
        if offset + length > (size := (self.seen.get(url) or self.seen_or_ask(url)).size):
            asked = f"{length} bytes from offset {offset} were asked for"
            raise OutOfRange(f"{urls.redact(url)}: {asked}, but the object has {size} bytes")

    def span(
        self,
        url: str,
        offset: int,
        length: int,
        take: Callable[[DaemonConnection], Piece],
        done: int = 0,
        verify: bool = True,
    ) -> Iterator[Piece]:
        """A span, resumed wherever the connection breaks. `take` receives the next piece of a reply.

        The caller has `done` bytes before the span.
        """
        if url in self.seen or not length:
            self.check_inside(url, offset, length)
        self._direct.catch_up()
        start, end, cut_after = offset - done, offset + length, 0.0
        for attempt in self._channel.tries() if length else ():
            with attempt:
                seen = self.seen.get(url)
                headers = f"Range: bytes={offset}-{end - 1}\r\n" + (
                    f'If-Match: "{seen.version_id}"\r\n' if seen else ""
                )
                if not verify:
                    headers += f"{header.COMPARES}: 1\r\n"
                if cut_after >= self._channel.deadline * 0.9 > 0:
                    # The daemon broke the body off because it gave up. Ask again only to learn why.
                    headers += f"{header.DEADLINE}: 1\r\n"
                route, about = (seen.route, seen.version_id) if seen else (self._channel.route(url), "")
                reply = attempt.send("GET", route, headers, about=about).expect(206)
                said = reply.headers
                span, _, total = said.get("content-range", "").partition("/")
                if not total.isdecimal():
                    raise BadReply("its reply has no usable Content-Range")
                seen = self._remember(url, said["etag"], int(total), said[FRESH], said[_UNVERIFIED])
                in_parts = verify and offset > start and end - start > seen.most_direct
                self.check_inside(url, offset, end - offset)
                if span != f"bytes {offset}-{end - 1}" or reply.left != end - offset:
                    raise BadReply("it answered with another range")
                while offset < end:
                    began = monotonic()
                    try:
                        data = take(reply)
                    finally:
                        cut_after = max(cut_after, monotonic() - began) if reply.left else 0.0
                    offset += len(data)
                    attempt.progressed()
                    if in_parts and offset == end and self._control.require_digests(url, seen.version_id, again=True):
                        raise Unavailable(f"{urls.redact(url)}: it failed its digest. Read it again.").because(
                            "checksum"
                        )
                    yield data
                return

    def spans(self, ranges: list[Read], known: _Seen) -> Iterator[bytes]:
        done, retried = 0, set()
        while done < len(ranges):
            self._direct.catch_up()
            for attempt in self._channel.tries():
                with attempt:
                    batch = self._batch(ranges[done : done + routes.MAX_BATCH_RANGES], known)
                    # The daemon writes each range as one chunk: a line of JSON, and then the bytes.
                    for chunk in attempt.send("POST", routes.READ, body=batch).expect(200).chunks():
                        line, _, data = chunk.partition(b"\n")
                        facts, (url, _, length) = json.loads(line), ranges[done]
                        if "error" in facts:
                            error = codes.rebuild(facts["error"], facts["message"], facts["reason"])
                            if not isinstance(error, ObjectChanged) or url in known or url in retried:
                                raise error
                            retried.add(url)  # This client never saw the old version, so it may have the new one.
                            break
                        if len(data) != length:
                            raise BadReply("it answered with another range")
                        self._remember(url, facts["etag"], facts["size"], facts["fresh"], facts["unverified"], known)
                        done += 1
                        attempt.progressed()
                        yield data
                    break

    def _batch(self, ranges: list[Read], known: _Seen) -> bytes:
        """The body of a request for as many of these ranges as fit in one."""
        rows, weight = [], 0
        for url, offset, length in ranges:
            if (weight := weight + length + len(url)) > MAX_BATCH // 2:
                break
            seen = known.get(url)
            rows.append(
                (seen.route, offset, length, seen.version_id)
                if seen
                else (self._channel.route(url), offset, length, None)
            )
        return json.dumps({"ranges": rows}).encode()
