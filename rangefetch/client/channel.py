"""A minimal HTTP/1.1 client for the daemon's Unix socket, which waits out the daemon's restarts.

A connection serves one exchange at a time and goes back to the pool only when its reply has been read to the end, so
an interrupted read can never leave bytes for the next one. A forked child starts with no connections.
"""

import contextlib
import json
import os
import socket
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

from rangefetch import schemes, urls
from rangefetch.errors import Denied, Error, Unavailable, printable
from rangefetch.protocol import codes, header, routes, sockets
from rangefetch.protocol.messages import Hello

_FIRST_CONTACT = 3.0
_LEAST_PATIENCE = 15.0
_MAX_IDLE = 16
_CLOSED = "it closed the connection"


class BadReply(ConnectionError):
    """The reply is cut short or malformed. The request may be sent again."""


class DaemonConnection:
    def __init__(self, path: str, timeout: float) -> None:
        sockets.check_default_folder(path)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(timeout)
        self.socket.connect(path)
        self._file = self.socket.makefile("rb", 32768)
        self.status = 0
        self.headers: dict[str, str] = {}
        self.left: int | None = 0
        """The bytes of the body that are still to come. None until a chunked body has ended."""

    def send(self, method: str, target: str, headers: str = "", body: bytes = b"") -> Self:
        """Send a request, and read its reply's headers. Their names are lower-cased."""
        if method not in ("GET", "HEAD") or body:
            headers += f"Content-Length: {len(body)}\r\n"
        self.left = None
        request = f"{method} {target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode()
        self.socket.sendall(request + body, getattr(socket, "MSG_NOSIGNAL", 0))
        try:
            self.status, self.headers = int(self._file.readline(256)[9:12]), {}
            while (line := self._file.readline(65536)) != b"\r\n":
                name, value = line.decode("latin-1").split(":", 1)
                self.headers[name.lower()] = value.strip()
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


class Channel:
    """A pool of connections to one daemon."""

    def __init__(self, socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> None:
        """With a `timeout`, a request fails at once if the daemon is away, and after so long if it is silent."""
        self.path = sockets.socket_path(socket)
        self.hello: Hello | None = None
        """What the daemon last said of itself, if one was ever reached."""
        self.idle: list[DaemonConnection] = []
        self._timeout = timeout
        self._all: weakref.WeakSet[DaemonConnection] = weakref.WeakSet()
        _channels.add(self)

    @property
    def deadline(self) -> float:
        return self.hello["deadline"] if self.hello else 0.0

    def tries(self) -> Iterator["ChannelAttempt"]:
        """For a loop of `with attempt:` blocks. It raises Unavailable once the daemon has been away for too long."""
        attempt = ChannelAttempt(self)
        while True:
            yield attempt
            waited = time.monotonic() - attempt.failing_since
            patience = max(self.deadline, _LEAST_PATIENCE) if self.hello else _FIRST_CONTACT
            if (waited > patience or self._timeout) and not attempt.stale:
                break
            began = time.monotonic()
            time.sleep(pause := min(waited / 4, 0.25))
            if (overslept := time.monotonic() - began - pause) > 1:  # This process was paused, perhaps with the daemon.
                attempt.failing_since += overslept
        if self.hello:
            raise Unavailable(f"the rangefetch daemon on {self.path} has been away for {waited:.0f}s: {attempt.why}")
        raise Unavailable(
            f"no rangefetch daemon is running on {self.path} ({attempt.why}). Start one with "
            "`rangefetch serve`, or set RANGEFETCH_SOCKET to the socket of one that is."
        )

    def connect(self) -> DaemonConnection:
        try:  # A daemon at its limit of connections leaves new ones waiting, for up to its deadline.
            connection = DaemonConnection(self.path, self._timeout or _LEAST_PATIENCE + self.deadline)
        except PermissionError:
            raise Denied(f"{self.path} is another user's socket. Its daemon can let a --group in.") from None
        self._all.add(connection)
        if connection.send("GET", routes.HELLO).status != 200:
            raise BadReply(f"it answered {connection.status}")
        self.hello = json.loads(connection.body())
        # The daemon may wait one deadline for a version and another for its bytes.
        connection.socket.settimeout(self._timeout or 2 * self.deadline + 2 * _LEAST_PATIENCE)
        return connection

    def exchange(self, method: str, path: str, body: bytes = b"", *, check: bool = False) -> tuple[int, bytes]:
        """The status and body of one request's reply. With `check`, an error reply is raised."""
        for attempt in self.tries():
            with attempt:
                reply = attempt.send(method, path, body=body)
                return reply.status, (reply.expect(200) if check else reply).body()
        raise AssertionError

    def call(self, method: str, path: str, body: object = None) -> Any:
        """One request, with JSON both ways. An error reply is raised."""
        sent = b"" if body is None else json.dumps(body).encode()
        return json.loads(self.exchange(method, path, sent, check=True)[1])

    def greeting(self) -> Hello:
        """`hello`, from a daemon that is asked for it if need be."""
        if not self.hello:
            self.hello = self.call("GET", routes.HELLO)
        assert self.hello is not None
        return self.hello

    def route(self, url: str) -> str:
        """It depends on the daemon's sources, unless its scheme is reserved."""
        if schemes.of(url := urls.normalize(url)).reserved:
            return urls.to_route(url)
        hello = self.greeting()
        return urls.to_route(url, hello["sources"], hello.get("literal", ()))

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop().close()

    def after_fork(self) -> None:
        self.idle = []
        for connection in list(self._all):
            connection.close()


class ChannelAttempt:
    """One request. Its block swallows the failure of its connection, so that the loop around it goes on."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._connection: DaemonConnection | None = None
        self.failing_since = 0.0
        self.stale = False
        """Whether the request failed on a pooled connection, which the daemon may merely have closed."""
        self.why = ""

    def __enter__(self) -> None:
        self.stale = False

    def send(self, method: str, target: str, headers: str = "", body: bytes = b"") -> DaemonConnection:
        try:
            self._connection, self.stale = self._channel.idle.pop(), True
        except IndexError:
            self._connection = self._channel.connect()
        self._connection.send(method, target, headers, body)
        self.stale = False
        return self._connection

    def progressed(self) -> None:
        self.failing_since = 0.0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        connection, self._connection, idle = self._connection, None, self._channel.idle
        if connection is not None:
            finished = connection.left == 0 and (error is None or isinstance(error, Error))
            if finished and connection.headers.get("connection") != "close" and len(idle) < _MAX_IDLE:
                idle.append(connection)
            else:
                connection.close()
        if isinstance(error, TimeoutError) and error.args == ("timed out",):
            self.why = "it is not answering"
        elif isinstance(error, OSError) and (error.errno or isinstance(error, BadReply)):
            self.why = error.strerror or str(error)
        else:  # Any other OSError with no number is the daemon's answer, or comes from the caller's signal handler.
            return False
        if self.stale:  # If the daemon hangs, each of the other pooled connections would cost a timeout too.
            self._channel.close()
            self.stale = not isinstance(error, TimeoutError)
        self.failing_since = self.failing_since or time.monotonic()
        return True


_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def _after_fork() -> None:
    for channel in list(_channels):
        channel.after_fork()


os.register_at_fork(after_in_child=_after_fork)
