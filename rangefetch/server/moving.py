"""Handing a reader's connection to another of the daemon's processes, with the request that it is waiting on.

The socket itself is passed, so no byte of a reply is relayed, and the reader notices nothing. A connection moves to the
shard that has to fetch for it, to the coordinator for a control call, and away from a shard that has too many. TLS
cannot be passed, so its process stays in between, and passes one end of a pair of sockets instead.
"""

import asyncio
import itertools
import os
import socket
from collections.abc import Hashable
from typing import NamedTuple

from rangefetch.clock import Clock
from rangefetch.server.access import Peer
from rangefetch.shards.siblings import Descriptor
from rangefetch.shared_table import CONNECTIONS, HEARTBEAT, SharedTable
from rangefetch.stats import Caller

_ALIVE_WITHIN = 1.5


class History(NamedTuple):
    """What a process knows of a connection, as `Connection` has it."""

    peer: Peer
    caller: Caller
    request: bytes
    resumes: bool
    mismatch: str
    moves: int


class Arrival(NamedTuple):
    listener: Hashable
    socket: Descriptor
    history: History | None = None
    """None if it has only just been accepted."""


class Dealer:
    """Chooses shards for connections that any could serve."""

    def __init__(self, table: SharedTable, clock: Clock) -> None:
        self._table, self._elapsed, self._place = table, clock.elapsed, table.place
        self._turns = itertools.islice(itertools.cycle(range(table.place.shards)), table.place.number, None)

    def next(self, with_fewer_than: float = float("inf")) -> int | None:
        """In turn, but none that is frozen or gone."""
        beats, counts, alive = self._table.row(HEARTBEAT), self._table.row(CONNECTIONS), self._elapsed() - _ALIVE_WITHIN
        turns = itertools.islice(self._turns, self._place.shards)
        return next((shard for shard in turns if beats[shard] > alive and counts[shard] < with_fewer_than), None)

    def relief(self) -> int | None:
        """A shard with few connections, if this one has many."""
        counts = self._table.row(CONNECTIONS)[: self._place.shards]
        mean = sum(counts) / len(counts)
        return self.next(mean) if self._place.is_shard and counts[self._place.number] >= mean + 1 else None


class _Splice(asyncio.Protocol):
    """One side of the joint between a TLS connection and a plain socket."""

    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()


async def splice(secure: asyncio.Transport) -> tuple[Descriptor, asyncio.Protocol]:
    """The socket that stands for a TLS connection from now on, and what is to get that connection's events."""
    ours, theirs = socket.socketpair()
    passed = Descriptor(theirs.detach())
    plain, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: _Splice(secure), ours)
    return passed, _Splice(plain)


def take_socket(transport: asyncio.Transport) -> Descriptor:
    """The connection stays open. Nothing may be waiting to be sent."""
    passed = Descriptor(os.dup(transport.get_extra_info("socket").fileno()))
    transport.abort()
    return passed
