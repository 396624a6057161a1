"""One connection to the daemon's Unix socket: a minimal HTTP/1.1 client."""

from __future__ import annotations

import io
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from rangefetch import protocol
from rangefetch.errors import Unavailable, printable
from rangefetch.protocol import codes, header, sockets

if TYPE_CHECKING:
    from typing import Self

NOTICE_AFTER = 3.0
"""How long a wait may go unexplained."""

OnWait = Callable[[float, float], None]
"""Told for how long nothing has arrived, and how long is left until the timeout."""

_CLOSED = "it closed the connection"
_BUFFER = 144 * 1024  # One call receives all of a sample's reply.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class _Receiver(io.RawIOBase):
    def __init__(self, source: socket.socket, on_wait: OnWait | None) -> None:
        self.timeout = 0.0
        self._source = source
        self._on_wait = on_wait

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        waited = 0.0
        while True:
            try:
                return self._source.recv_into(buffer)
            except TimeoutError as error:
                waited += NOTICE_AFTER
                if waited >= self.timeout or not is_socket_timeout(error):
                    raise
            if self._on_wait is not None:
                self._on_wait(waited, self.timeout - waited)


@lru_cache(maxsize=1024)  # Most lines come again.
def _field(line: bytes) -> tuple[str, str]:
    name, value = line.decode("latin-1").split(":", 1)
    return name.lower(), value.strip()


def is_socket_timeout(error: BaseException | None) -> bool:
    """A caller's signal handler may raise a TimeoutError too."""
    return isinstance(error, TimeoutError) and error.args == ("timed out",)


class BadReply(ConnectionError):
    """The reply is cut short or malformed. The request may be sent again."""


class OtherProtocol(Unavailable):
    """The daemon is running, but one of the two has to be upgraded."""


def require_our_protocol(said: Mapping[str, object], path: str) -> None:
    """`said` is a daemon's greeting or status."""
    if why := protocol.mismatch(said.get("protocol"), f"the daemon on {printable(path)}", "this program"):
        raise OtherProtocol(why)


class DaemonConnection:
    def __init__(self, path: str, timeout: float, on_wait: OnWait | None = None) -> None:
        sockets.check_default_folder(path)
        self.socket = socket.socket(socket.AF_UNIX)
        self._receiver = _Receiver(self.socket, on_wait)
        self.set_timeout(timeout)
        self.socket.connect(path)
        self._file = io.BufferedReader(self._receiver, _BUFFER)
        self.place = -1
        """Which of the daemon's processes has it, as far as its pool knows."""
        self.status = 0
        self.headers: dict[str, str] = {}
        self.left: int | None = 0
        """The bytes of the body that are still to come. None until a chunked body has ended."""

    def set_timeout(self, seconds: float) -> None:
        self._receiver.timeout = seconds
        self.socket.settimeout(min(seconds, NOTICE_AFTER))

    def send(self, method: str, target: str, headers: str = "", body: bytes = b"") -> Self:
        """Send a request, and read its reply's headers. Their names are lower-cased."""
        if method not in ("GET", "HEAD") or body:
            headers += f"Content-Length: {len(body)}\r\n"
        self.left = None
        request = f"{method} {target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode()
        if body:  # It may not fit the socket's buffer, and a busy daemon is slow to take it.
            self.socket.settimeout(self._receiver.timeout)
        self.socket.sendall(request + body, _NO_SIGNAL)
        if body:
            self.set_timeout(self._receiver.timeout)
        try:
            self.status = int(self._file.readline(256)[9:12])
            self.headers = dict(map(_field, iter(partial(self._file.readline, 65536), b"\r\n")))
        except ValueError:
            raise BadReply(_CLOSED) from None
        if method == "HEAD" or self.status in (204, 304):
            self.left = 0
        elif "content-length" in self.headers:
            self.left = int(self.headers["content-length"])
        return self

    def expect(self, status: int) -> Self:
        """Raise the error that the reply describes, unless it has this status."""
        if self.status == status:
            return self
        fallback = f"the daemon answered {self.status}: {printable(self.body().decode(errors='replace'))}"
        code, message, reason = (self.headers.get(n.lower(), "") for n in (header.ERROR, header.MESSAGE, header.REASON))
        raise codes.rebuild(code, codes.decode_text(message) or fallback, reason)

    def read(self, count: int) -> bytes:
        """Up to `count` more bytes of a body of known length. Fewer only at its end, or if the connection broke."""
        assert self.left
        if not (data := self._file.read(min(count, self.left))):
            raise BadReply(_CLOSED)
        self.left -= len(data)
        return data

    def read_into(self, view: memoryview) -> memoryview:
        """As `read`, for a body that belongs at the end of `view`. Gives the part that it has filled."""
        assert self.left
        if not (count := self._file.readinto(rest := view[-self.left :])):
            raise BadReply(_CLOSED)
        self.left -= count
        return rest[:count]

    def chunks(self) -> Iterator[bytes]:
        while self.left:
            yield self.read(self.left)
        while self.left is None:
            try:
                count = int(self._file.readline(64), 16)
            except ValueError:
                raise BadReply(_CLOSED) from None
            data = self._file.read(count)
            if len(data) != count or self._file.read(2) != b"\r\n":
                raise BadReply(_CLOSED)
            if count:
                yield data
            else:
                self.left = 0

    def body(self) -> bytes:
        return b"".join(self.chunks())

    def close(self) -> None:
        # The file is bypassed, because a thread of the parent may have held its lock when this process was forked.
        if hasattr(self, "socket") and (descriptor := self.socket.detach()) >= 0:
            os.close(descriptor)

    __del__ = close
