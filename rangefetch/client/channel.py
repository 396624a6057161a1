"""HTTP/1.1 to the daemon over its Unix socket, with as little as that takes.

A connection serves one exchange at a time and goes back to the pool only when its reply has been read to the end, so
an interrupted read can never leave bytes for the next one. A forked child starts with no connections.
"""

import contextlib
import errno
import json as jsonlib
import os
import socket
import time
import weakref
from collections.abc import Iterator
from typing import Any

from rangefetch import errors
from rangefetch.errors import Denied, Error, Unavailable
from rangefetch.protocol import codes, header, sockets

_FIRST_CONTACT = 3.0
_LEAST_PATIENCE = 15.0
_MAX_IDLE = 16


class Broken(Exception):
    """The connection failed. The request may be sent again."""


class Connection:
    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(_LEAST_PATIENCE)
            self._socket.connect(path)
        except BaseException:
            self._socket.close()
            raise
        self._file = self._socket.makefile("rb", 32768)
        self.status = 0
        self.headers: dict[str, str] = {}
        self.left: int | None = 0
        """The bytes of the body that are still to come, or None while a chunked one is."""

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def send(self, method: str, target: str, headers: str = "", body: bytes = b"") -> None:
        """Send a request, and read its reply's headers. Their names are lower-cased."""
        if method not in ("GET", "HEAD") or body:
            headers += f"Content-Length: {len(body)}\r\n"
        self.left = None
        try:
            self._socket.sendall(
                f"{method} {target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode() + body,
                getattr(socket, "MSG_NOSIGNAL", 0),
            )
            self.status, self.headers = int(self._file.readline(256)[9:12]), {}
            while (line := self._file.readline(65536)) != b"\r\n":
                name, value = line.decode("latin-1").split(":", 1)
                self.headers[name.lower()] = value.strip()
        except (OSError, ValueError) as error:
            raise _broken(error) from None
        if method == "HEAD" or self.status in (204, 304):
            self.left = 0
        elif "content-length" in self.headers:
            self.left = int(self.headers["content-length"])

    def read(self, count: int) -> bytes:
        """Up to `count` bytes of a body of known length. Fewer only if the connection then broke."""
        assert self.left is not None
        data = self._take(min(count, self.left))
        self.left -= len(data)
        return data

    def _take(self, count: int) -> bytes:
        try:
            data = self._file.read(count)
        except OSError as error:
            raise _broken(error) from None
        if count and not data:
            raise Broken("it closed the connection")
        return data

    def chunks(self) -> Iterator[bytes]:
        while self.left:
            yield self.read(self.left)
        while self.left is None:
            try:
                count = int(self._file.readline(64), 16)
            except (OSError, ValueError) as error:
                raise _broken(error) from None
            data = self._take(count)
            if len(data) != count or self._take(2) != b"\r\n":
                raise Broken("it closed the connection")
            if count:
                yield data
            else:
                self.left = 0

    def error(self) -> Error:
        """The error that the current reply describes."""
        body = b"".join(self.chunks())
        message = codes.decode_text(self.headers.get(header.MESSAGE.lower(), ""))
        code, reason = (self.headers.get(name.lower(), "") for name in (header.ERROR, header.REASON))
        fallback = f"the daemon answered {self.status}: {errors.printable(body.decode(errors='replace'))}"
        return codes.rebuild(code, message or fallback, reason)

    def close(self) -> None:
        # Not through the file, whose lock a thread of the parent may have held when this process was forked.
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)

    def __del__(self) -> None:
        if hasattr(self, "_socket"):  # There is none if the process had run out of descriptors.
            self.close()


def _broken(error: Exception) -> Exception:
    if isinstance(error, TimeoutError) and error.args == ("timed out",):
        return Broken("it is not answering")
    if isinstance(error, ValueError):
        return Broken("it closed the connection")
    # An OSError with no number was raised by a signal handler, such as an alarm's, and is the caller's own.
    return Broken(str(error.strerror)) if isinstance(error, OSError) and error.errno else error


class Channel:
    def __init__(self, socket: str | os.PathLike[str] | None = None, patience: float | None = None) -> None:
        """`patience` is how long to wait for a daemon, in place of a time that depends on having met one."""
        self.path = sockets.socket_path(socket)
        self.hello: dict[str, Any] = {}
        """What the daemon last said of itself; empty if none was ever reached."""
        self._patience = patience
        self._idle: list[Connection] = []
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()
        _channels.add(self)

    @property
    def deadline(self) -> float:
        return float(self.hello.get("deadline", 0))

    def tries(self) -> Iterator["Try"]:
        """A loop of `with attempt:` blocks, which ends by raising once the daemon stays away."""
        attempt = Try(self)
        while True:
            yield attempt
            waited = time.monotonic() - attempt.failing_since
            usual = max(self.deadline, _LEAST_PATIENCE) if self.hello else _FIRST_CONTACT
            if waited > (usual if self._patience is None else self._patience) and not attempt.reused:
                if self.hello:
                    raise Unavailable(
                        f"the rangefetch daemon on {self.path} has been away for {waited:.0f}s: {attempt.why}"
                    )
                raise Unavailable(
                    f"no rangefetch daemon is running on {self.path} ({attempt.why}). Start one with "
                    "`rangefetch serve`, or set RANGEFETCH_SOCKET to the socket of one that is."
                )
            time.sleep(min(waited / 4, 0.25))

    def _connect(self) -> Connection:
        try:
            sockets.check_default_folder(self.path)
            connection = Connection(self.path)
        except Error:
            raise
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM):
                raise Denied(f"{self.path} is another user's socket. Its daemon can let a --group in.") from None
            raise _broken(error) from None
        self._all.add(connection)
        if self.hello and self._patience is None:  # A daemon that is full leaves new connections waiting.
            connection.set_timeout(self.deadline + _LEAST_PATIENCE)
        connection.send("GET", "/-/hello")
        if connection.status != 200:
            raise Broken(f"it answered {connection.status}")
        self.hello = jsonlib.loads(b"".join(connection.chunks()))
        # The daemon may wait one deadline for a version and another for its bytes.
        connection.set_timeout(2 * self.deadline + 2 * _LEAST_PATIENCE)
        return connection

    def exchange(self, method: str, path: str, body: bytes = b"") -> tuple[int, bytes]:
        """One control call, repeated if the daemon restarts."""
        for attempt in self.tries():
            with attempt:
                connection = attempt.send(method, path, body=body)
                return connection.status, b"".join(connection.chunks())
        raise AssertionError

    def call(self, method: str, path: str, json: Any = None) -> Any:
        """The same with JSON both ways. An error reply is raised."""
        for attempt in self.tries():
            with attempt:
                connection = attempt.send(method, path, body=b"" if json is None else jsonlib.dumps(json).encode())
                if connection.status >= 400:
                    raise connection.error()
                return jsonlib.loads(b"".join(connection.chunks()) or b"null")

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _forked(self) -> None:
        self._idle = []
        for connection in list(self._all):
            connection.close()


class Try:
    """One request. Its block swallows a broken connection, so that the loop around it goes on."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._connection: Connection | None = None
        self.failing_since = 0.0
        self.reused = False
        self.why = ""

    def __enter__(self) -> None:
        self.reused = False

    def send(self, method: str, target: str, headers: str = "", body: bytes = b"") -> Connection:
        try:
            self._connection, self.reused = self._channel._idle.pop(), True
        except IndexError:
            self._connection = self._channel._connect()
        self._connection.send(method, target, headers, body)
        self.reused = False
        return self._connection

    def progressed(self) -> None:
        self.failing_since = 0.0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        connection, self._connection, idle = self._connection, None, self._channel._idle
        if connection is not None:
            sound = error is None or isinstance(error, Error)
            if (
                sound
                and connection.left == 0
                and connection.headers.get("connection") != "close"
                and len(idle) < _MAX_IDLE
            ):
                idle.append(connection)
            else:
                connection.close()
        if not isinstance(error, Broken):
            return False
        if self.reused:  # The others lead to the same daemon. If it hangs, each would cost a timeout of its own.
            self._channel.close()
        self.why, self.failing_since = str(error), self.failing_since or time.monotonic()
        return True


_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def _after_fork() -> None:
    for channel in list(_channels):
        channel._forked()


os.register_at_fork(after_in_child=_after_fork)
