"""The runs that share a mount. Each holds a connection to it, which the run's command inherits.

The first run to bind the folder's address starts the mount, and gives it the listener. A run sends its `Request`, and
is answered with the mount's pid, or with 0 if it asks for something else. It leaves by closing its side. The mount then
says STAYS, or else ends, which the run sees as the end of the connection.
"""

import contextlib
import json
import os
import socket
import struct
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

STAYS = b"stays"
LONGEST = 8192

_PEER = struct.Struct("=3i")
_ASKS_WITHIN = 2.0


class Request(NamedTuple):
    terms: str
    """A digest of what must be equal for runs to share."""
    socket: str
    """The run's own, through which the mount may read."""


def digest(*facts: object) -> str:
    return xxh3_128_hexdigest(json.dumps(facts).encode())


def is_our_user(connection: socket.socket) -> bool:
    """Anybody can reach an address that has no file."""
    return bool(
        _PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[1] == os.geteuid()
    )


class Members:
    def __init__(self, listener: int, terms: str) -> None:
        self._listener, self._terms = socket.socket(fileno=listener), terms
        self._listener.setblocking(False)
        self._sockets: dict[socket.socket, str] = {}
        self._leaving: list[socket.socket] = []
        os.register_at_fork(after_in_child=self._close)

    def _close(self) -> None:
        for one in (self._listener, *self._sockets, *self._leaving):
            one.close()

    @property
    def descriptors(self) -> list[int]:
        """One of them becomes readable when there is news."""
        return [one.fileno() for one in (self._listener, *self._sockets)]

    def follow(self) -> str | None:
        """Take in the news. Returns the socket of the earliest run that is left, if any is."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self._admit(self._listener.accept()[0])
        for connection in list(self._sockets):
            with contextlib.suppress(BlockingIOError):
                with contextlib.suppress(ConnectionError):
                    connection.recv(1)
                del self._sockets[connection]
                self._leaving.append(connection)
        return next(iter(self._sockets.values()), None)

    def _admit(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            connection.settimeout(_ASKS_WITHIN)
            if is_our_user(connection):
                request = Request(*json.loads(connection.recv(LONGEST)))
                connection.send(b"%d" % (os.getpid() if request.terms == self._terms else 0))
                if request.terms == self._terms:
                    connection.setblocking(False)
                    self._sockets[connection] = request.socket
                    return
        connection.close()

    def dismiss(self) -> None:
        """The mount no longer reads through the runs that are leaving."""
        while self._leaving:
            with self._leaving.pop() as connection, contextlib.suppress(OSError):
                connection.send(STAYS)
