"""Idle connections, kept by the process of the daemon that each is at. No I/O but closing.

The daemon moves a connection to the shard that owns the object asked for, or to its coordinator for a control call.
A move costs about as much as a cold read, so a request takes a connection that is in the right place already. A wrong
guess costs only that move. There is no lock: whoever removes a connection from the list has it.
"""

import contextlib

from rangefetch.client.connection import DaemonConnection
from rangefetch.protocol import routes, segment

ANY_SHARD, COORDINATOR = -1, -2
"""Places, besides the shards' numbers. A new connection is at any shard."""

_ANSWERED_BY_ANY = (routes.HELLO, routes.READ, routes.HITS, routes.LIST, routes.VERSIONS)
_FOR_EACH_SHARD, _MOST_IDLE = 32, 160  # All of a reader's threads may be waiting for one shard.


class Pool:
    def __init__(self) -> None:
        self.shards = 1
        self.idle: list[DaemonConnection] = []
        """The one that was used last is at the end."""

    @property
    def _full(self) -> bool:
        return len(self.idle) >= min(_FOR_EACH_SHARD * self.shards, _MOST_IDLE)

    def take(self, target: str, version_id: str) -> DaemonConnection | None:
        """The best connection for a request, or None if a new one is better. `version_id` is "" if it is unknown."""
        if self.shards == 1:
            try:
                return self.idle.pop()
            except IndexError:
                return None
        wanted = self._place(target, version_id)
        return (
            self._take_from(wanted)
            or self._take_from(ANY_SHARD)
            or (self._borrow() if wanted == ANY_SHARD or self._full else None)
        )

    def give_back(self, connection: DaemonConnection, target: str) -> None:
        """After its reply to a request for `target`."""
        if self.shards > 1 and target not in _ANSWERED_BY_ANY:
            connection.place = self._place(target, connection.headers.get("etag", "").strip('"'))
        if self._full:
            connection.close()
        else:
            self.idle.append(connection)

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop().close()

    def _place(self, target: str, version_id: str) -> int:
        if target.startswith(routes.CONTROL):
            return ANY_SHARD if target in _ANSWERED_BY_ANY else COORDINATOR
        return segment.owner(version_id, self.shards) if version_id else ANY_SHARD

    def _take_from(self, place: int) -> DaemonConnection | None:
        for connection in reversed(self.idle):
            if connection.place == place and self._remove(connection):
                return connection
        return None

    def _borrow(self) -> DaemonConnection | None:
        """The connection that has been idle longest. The coordinator's stay apart, unless they fill the pool."""
        for connection in self.idle.copy():
            if (connection.place != COORDINATOR or self._full) and self._remove(connection):
                return connection
        return None

    def _remove(self, connection: DaemonConnection) -> bool:
        try:
            self.idle.remove(connection)
        except ValueError:  # Another thread was quicker.
            return False
        return True
