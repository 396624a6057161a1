"""One HTTP/1.1 connection to an origin: the head of a reply, and the framing of its body.

A large body is received straight into the caller's memory. aiohttp's client cannot do that, and its copies and
fresh buffers cost more than TLS does. The bytes that came before a break are always handed over first.
"""

import asyncio
import errno
import os
import re
from collections.abc import Callable, Mapping
from typing import cast

from multidict import CIMultiDict

from rangefetch.origin.faults import Fault

SCRATCH = 512 * 1024
"""uvloop drops what it has not decrypted when a connection ends, so one call must take all that it can have read."""
PLAIN_SCRATCH = 64 * 1024

_NOWHERE = memoryview(b"")
_MAX_HEAD = 256 * 1024
_MAX_LINE = 4096
_STEP_SECONDS = 0.05  # A slow body is handed over this often, so that its progress is seen.
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_STATUS = re.compile(r"HTTP/(1\.[01]|[23]) +([1-9][0-9]{2})(?![0-9]).*", re.IGNORECASE)
# Any name will do, since stores send their users' metadata keys as names.
_FIELD = re.compile(r"^([^:\n\0]*+):[ \t]*+([^\r\n\0]*+)\r?$", re.MULTILINE)
_ODD = re.compile(r"\n[ \t]|\r[^\n]|[ \t](?::|\r?$)", re.MULTILINE)
_BLANK = re.compile(r"\r?\n[ \t]+|\r(?!$)", re.MULTILINE)  # A folded line, or a stray carriage return.
_LENGTH = re.compile(r"[ \t]*\+?0*([0-9]{1,18})[ \t]*")
_CHUNK = re.compile(rb"0*([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?")


def why(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno in errno.errorcode and error.errno else "no connection"


def _malformed() -> Fault:
    return Fault("malformed", "a reply that is not valid HTTP")


def _cut() -> Fault:
    return Fault("truncated", "the body was cut short")


def parse_head(head: bytes | bytearray) -> tuple[int, CIMultiDict[str], bool]:
    """The status, the headers, and whether the connection may be used again. `head` lacks its last line ends."""
    line, _, rest = head.decode(errors="surrogateescape").partition("\n")
    is_odd = _ODD.search(rest) is not None
    if is_odd:
        rest = _BLANK.sub(" ", rest)
    status, fields = _STATUS.fullmatch(line), _FIELD.findall(rest)
    if status is None or len(fields) != rest.count("\n") + bool(rest) or rest.startswith((" ", "\t")):
        raise _malformed()
    if is_odd:
        fields = [(name.rstrip(" \t"), value.rstrip(" \t")) for name, value in fields]
    headers = CIMultiDict(fields)
    connection = headers.get("Connection", "").lower()
    return int(status[2]), headers, "close" not in connection if status[1] == "1.1" else "keep-alive" in connection


def _one_length(headers: CIMultiDict[str]) -> int:
    """Proxies repeat and pad a length. The header is left with its plain value."""
    found = [_LENGTH.fullmatch(part) for part in ",".join(headers.getall("Content-Length")).split(",")]
    lengths = {match[1] if match else "" for match in found}
    if len(lengths) > 1 or not (length := lengths.pop()):
        raise _malformed()
    headers["Content-Length"] = length
    return int(length)


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, scratch: memoryview) -> None:
        """`scratch` may be shared by the connections of one loop."""
        self.buffered = bytearray()
        self.ended = False
        self.error: Exception | None = None
        self.idle_since = 0.0
        self.filled = 0
        self.expects_bulk = False
        """Whether the reply's body will get a target. What is read before that would be copied twice."""
        self._scratch = scratch
        self._target: memoryview | None = None
        self._enough = 0
        self._paused = False
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._writable: asyncio.Event | None = None
        """It exists while too much is waiting to be sent."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if limit_undecrypted := getattr(transport, "set_read_buffer_limits", None):
            limit_undecrypted(1, 0)  # So that TLS does not read on to the connection's end while we are paused.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch if self._target is None else self._target[self.filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._target is None:
            self.buffered += self._scratch[:nbytes]
            if (self.expects_bulk or len(self.buffered) >= 4 * len(self._scratch)) and not self._paused:
                self._paused = True
                self.transport.pause_reading()
        else:
            self.filled += nbytes
            if self.filled == len(self._target):
                self._target = None
            elif self.filled < self._enough:
                return
        self._wake()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended, self.error, self._target = True, self.error or exc, None
        self._wake()
        self.resume_writing()

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set()
            self._writable = None

    async def send_when_ready(self, data: bytes) -> None:
        if self._writable is not None:
            await self._writable.wait()
        self.send(data)

    def send(self, request: bytes) -> None:
        if not self.ended:
            self.transport.write(request)

    def abort(self) -> None:
        self.connection_lost(None)
        self.transport.abort()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def resume(self) -> None:
        if self._paused and not self.ended:
            self._paused = False
            self.transport.resume_reading()

    def more(self) -> asyncio.Future[None]:
        """Done when bytes arrive, or the connection ends."""
        self._waiter = self._loop.create_future()
        self.resume()
        return self._waiter

    def take(self, most: int) -> bytearray:
        if most >= len(self.buffered):
            data, self.buffered = self.buffered, bytearray()
        else:
            data = self.buffered[:most]
            del self.buffered[:most]
        return data

    def fill(self, target: memoryview) -> None:
        """Put the next bytes there, whether or not anybody waits for them."""
        self.filled = min(len(self.buffered), len(target))
        target[: self.filled] = self.take(self.filled)
        if self.filled < len(target) and not self.ended:
            self._target = target
            self.resume()

    async def wait_filled(self, least: int, enough: int) -> None:
        """Wait for `enough` bytes of the target, or for a short while and `least`."""
        if self.filled < enough and not self.ended:
            pause = _STEP_SECONDS - self._loop.time() % _STEP_SECONDS  # All connections report in the same turn.
            self._enough, timer = enough, self._loop.call_later(pause, self._wake)
            try:
                await self.more()
            finally:
                timer.cancel()
        while self.filled < least and not self.ended:
            self._enough = least
            await self.more()

    def broken(self) -> Fault:
        cause = why(self.error) if isinstance(self.error, OSError) else "closed by the origin"
        return Fault("disconnected", f"the connection broke: {cause}")

    async def read_head(self, go_on: Callable[[], object] = bool) -> tuple[int, CIMultiDict[str], bool]:
        """As `parse_head`, of the first reply that is not an interim one. `go_on` is called at a 100."""
        searched = 0
        if not (self.buffered or self.ended):
            await self.more()
        while True:
            if end := _END_OF_HEAD.search(self.buffered, searched):
                head, searched = parse_head(self.take(end.end())[: end.start()]), 0
                if head[0] >= 200 or head[0] == 101:
                    return head
                if head[0] == 100:
                    go_on()
            elif len(self.buffered) > _MAX_HEAD or not b"HTTP/".startswith(self.buffered[:5].upper()):
                raise _malformed()
            elif self.ended:
                raise self.broken()
            else:
                searched = max(len(self.buffered) - 2, 0)
                await self.more()

    async def read_line(self) -> bytes:
        while (end := self.buffered.find(b"\n")) < 0:
            if self.ended or len(self.buffered) > _MAX_LINE:
                raise _cut()
            await self.more()
        return bytes(self.take(end + 1)).rstrip(b"\r\n")


class HttpResponse:
    def __init__(
        self,
        connection: Connection,
        head: tuple[int, CIMultiDict[str], bool],
        into: memoryview | None,
        release: Callable[[Connection], None] | None,
        head_only: bool = False,
    ) -> None:
        """`release` takes the connection back once the body has been read, if it can be used again."""
        self.status, headers, keep_alive = head
        self.headers: Mapping[str, str] = headers
        self.in_place = False
        """Whether the body goes to `into`, so that `receive` returns views of that, from its start on."""
        self._connection: Connection | None = connection
        self._release = release if keep_alive else None
        framing = headers.getall("Transfer-Encoding", None)
        self._chunked = framing is not None and "chunked" in ",".join(framing).lower()
        self._in_chunks = False
        has_length = "Content-Length" in headers
        if has_length and self._chunked:  # The chunks count, but something on the way is confused.
            self._release = None
        self._left = 0 if self._chunked else _one_length(headers) if has_length else -1
        """Of the body, or of the chunk. -1 if the body ends with the connection."""
        if head_only or self.status in (204, 304):
            self._left, self._chunked = 0, False
        self._into = _NOWHERE
        if into is not None and 0 < self._left <= len(into):
            self.in_place, self._into = True, into[: self._left]
            connection.fill(self._into)
        elif not self._left and not self._chunked:
            self._finish()

    async def receive(self, most: int = -1) -> bytes | memoryview:
        if (connection := self._connection) is None:
            return b""
        if self._chunked and not self._left and not await self._next_chunk(connection):
            self._finish()
            return b""
        if self._left >= 0:
            most = self._left if most < 0 else min(most, self._left)
        data: bytes | memoryview
        if self.in_place:
            at = len(self._into) - self._left
            await connection.wait_filled(at + 1, at + most)
            data = self._into[at : min(connection.filled, at + most)]
        else:
            while not connection.buffered and not connection.ended:
                await connection.more()
            data = memoryview(connection.take(len(connection.buffered) if most < 0 else most))
        if self._left < 0:
            if not data and connection.error is not None:
                raise connection.broken()
            return data
        if not data:
            raise _cut()
        self._left -= len(data)
        if not self._left and not self._chunked:
            self._finish()
        return data

    async def _next_chunk(self, connection: Connection) -> bool:
        """False after the last."""
        if self._in_chunks and await connection.read_line():
            raise _cut()
        self._in_chunks = True
        if (size := _CHUNK.fullmatch(await connection.read_line())) is None:
            raise _cut()
        self._left = int(size[1], 16)
        while not self._left and await connection.read_line():  # Trailers.
            pass
        return bool(self._left)

    def _finish(self) -> None:
        if self._connection is not None and self._release is not None:
            self._release(self._connection)
            self._connection = None
        self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.abort()
        self._connection, self._into = None, _NOWHERE
