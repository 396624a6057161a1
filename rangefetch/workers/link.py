"""The messages between the daemon and one of its workers. Each is a tuple: its kind, a call's number, and fields.

    To the worker                                   From the worker
                                                    ready
    get      an Outgoing, offset, size              head     status, headers, whether the body goes to the arena
                                                    filled   how much of the body is in the arena
    receive  most                                   data     bytes of a body that does not go there
    cancel                                          ended    a Fault's fields, if the call failed
    write    a PageWrite, offset, size              written  what the file takes on disk, or 0
    ping                                            ready
    trust    the CA file, or None

Offsets are into the arena that both have mapped. Every `get` is answered by `ended` and every `write` by `written`,
after which the worker does not touch that part of the arena again.
"""

import asyncio
import marshal
import struct
from collections.abc import Callable
from typing import Any, cast

ARENA = 160 * 1024 * 1024

_LENGTH = struct.Struct("<I")


class Link(asyncio.Protocol):
    def __init__(self, received: Callable[..., None], lost: Callable[[], None]) -> None:
        self._received = received
        self._lost = lost
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._unsent: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def send(self, *message: Any) -> None:
        """The messages of one turn of the loop leave together, so that the other process wakes once."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        data = marshal.dumps(message)
        self._unsent += _LENGTH.pack(len(data)), data

    def _flush(self) -> None:
        if self._transport is not None:
            unsent, self._unsent = self._unsent, []
            if not self._transport.is_closing():
                self._transport.write(b"".join(unsent))

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            message = marshal.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._received(*message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()
