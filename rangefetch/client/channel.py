"""A pool of connections to the daemon, which waits out the daemon's restarts.

A connection serves one exchange at a time and goes back to the pool only when its reply has been read to the end, so
an interrupted read can never leave bytes for the next one. A forked child starts with no connections.
"""

import json
import os
import time
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from rangefetch import protocol, schemes, urls
from rangefetch.client import notices
from rangefetch.client.connection import (
    NOTICE_AFTER,
    BadReply,
    DaemonConnection,
    is_socket_timeout,
    require_our_protocol,
)
from rangefetch.client.pool import Pool
from rangefetch.errors import Denied, Error, Unavailable
from rangefetch.protocol import header, routes, sockets
from rangefetch.protocol.messages import Hello

_FIRST_CONTACT = 3.0
_LEAST_TIMEOUT = 15.0
_GREETING = f"{header.PROTOCOL}: {protocol.NUMBER}\r\n"


class Channel:
    """A pool of connections to one daemon."""

    def __init__(self, socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> None:
        """With a `timeout`, a request fails at once if the daemon is away, and after so long if it is silent."""
        self.path = sockets.socket_path(socket)
        self.hello: Hello | None = None
        """What the daemon last said of itself, if one was ever reached."""
        self.pool = Pool()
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
            timeout = max(self.deadline, _LEAST_TIMEOUT) if self.hello else _FIRST_CONTACT
            if (waited > timeout or self._timeout) and not attempt.stale:
                break
            if waited > NOTICE_AFTER and not attempt.stale:
                notices.daemon_is_away(self.path, attempt.why, waited, timeout - waited)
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
            timeout = self._timeout or _LEAST_TIMEOUT + self.deadline
            connection = DaemonConnection(self.path, timeout, partial(notices.explain_silence, self.path))
        except PermissionError:
            raise Denied(f"{self.path} is another user's socket. Its daemon can let a --group in.") from None
        self._all.add(connection)
        if connection.send("GET", routes.HELLO, _GREETING).status != 200:
            raise BadReply(f"it answered {connection.status}")
        require_our_protocol(hello := json.loads(connection.body()), self.path)
        self.hello, self.pool.shards = hello, hello["shards"]
        # The daemon may wait one deadline for a version and another for its bytes.
        connection.set_timeout(self._timeout or 2 * self.deadline + 2 * _LEAST_TIMEOUT)
        return connection

    def exchange(
        self, method: str, path: str, body: bytes = b"", *, check: bool = False, headers: str = ""
    ) -> tuple[int, bytes]:
        """The status and body of one request's reply. With `check`, an error reply is raised."""
        for attempt in self.tries():
            with attempt:
                reply = attempt.send(method, path, headers, body)
                return reply.status, (reply.expect(200) if check else reply).body()
        raise AssertionError

    def call(self, method: str, path: str, body: object = None, *, within: float | None = None) -> Any:
        """One request, with JSON both ways. An error reply is raised. `within` shortens the daemon's deadline."""
        sent = b"" if body is None else json.dumps(body).encode()
        headers = "" if within is None else f"{header.DEADLINE}: {within}\r\n"
        return json.loads(self.exchange(method, path, sent, check=True, headers=headers)[1])

    def greeting(self, source: str = "") -> Hello:
        """`hello`, from a daemon that is asked for it if need be. A reload may have added the `source` since."""
        if not self.hello or (source and source not in self.hello["sources"]):
            for attempt in self.tries():
                with attempt:
                    self.hello = json.loads(attempt.send("GET", routes.HELLO, _GREETING).expect(200).body())
                    break
        assert self.hello is not None
        return self.hello

    def route(self, url: str) -> str:
        """That of a source's URL depends on the kind of source."""
        name = (url := urls.normalize(url)).partition("://")[0]
        return urls.to_route(url, () if name in schemes.SCHEMES else self.greeting(name)["literal"])

    def close(self) -> None:
        self.pool.close()

    def after_fork(self) -> None:
        self.pool.idle = []
        for connection in list(self._all):
            connection.close()


class ChannelAttempt:
    """One request. Its block swallows the failure of its connection, so that the loop around it goes on."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._connection: DaemonConnection | None = None
        self._target = ""
        self.failing_since = 0.0
        self.stale = False
        """Whether the request failed on a connection that the daemon may merely have closed, or lost with a shard."""
        self.why = ""

    def __enter__(self) -> None:
        self.stale = False

    def send(
        self, method: str, target: str, headers: str = "", body: bytes = b"", *, about: str = ""
    ) -> DaemonConnection:
        """`about` is the id of the version that is asked for, if that is known."""
        pooled = self._channel.pool.take(target, about)
        self._target, self.stale = target, pooled is not None
        self._connection = pooled or self._channel.connect()
        self._connection.send(method, target, headers, body)
        self.stale = False
        return self._connection

    def progressed(self) -> None:
        self.failing_since = 0.0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        connection, self._connection = self._connection, None
        if connection is not None:
            finished = connection.left == 0 and (error is None or isinstance(error, Error))
            if finished and connection.headers.get("connection") != "close":
                self._channel.pool.give_back(connection, self._target)
            else:
                connection.close()
        if is_socket_timeout(error):
            self.why = "it is not answering"
        elif isinstance(error, OSError) and (error.errno or isinstance(error, BadReply)):
            self.why = error.strerror or str(error)
        else:  # Any other OSError with no number is the daemon's answer, or comes from the caller's signal handler.
            return False
        if self.stale:  # If the daemon hangs, each of the other pooled connections would cost a timeout too.
            self._channel.close()
            self.stale = not isinstance(error, TimeoutError)
        elif not self.failing_since:  # Even a channel with a timeout outlasts the end of one shard.
            self.stale = isinstance(error, BadReply | ConnectionResetError | BrokenPipeError)
        self.failing_since = self.failing_since or time.monotonic()
        return True


_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def _after_fork() -> None:
    for channel in list(_channels):
        channel.after_fork()


os.register_at_fork(after_in_child=_after_fork)
