"""The sockets that carry messages between the daemon's processes, one inbox for each.

Every process can write to every inbox. The coordinator keeps them all open, so what a dead shard has not read, such as
a reader's connection, waits for its successor. A long message travels as a file in memory.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence

from rangefetch.descriptors import unnamed_file
from rangefetch.shards.siblings import Descriptor

_LONGEST = 48 * 1024
_MOST_ENCLOSED = 16
_AT_ONCE = 32
_PAUSE = 0.002
_IN_A_FILE = b"\0"  # No pickle is this.

Receive = Callable[[bytes, Sequence[Descriptor]], None]


def make() -> tuple[socket.socket, socket.socket]:
    """An inbox's reading and writing ends."""
    reading, writing = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    writing.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # The kernel gives what it may.
    return reading, writing


class Inboxes:
    def __init__(self, own: socket.socket, all: Sequence[socket.socket]) -> None:
        """The reading end of this process's inbox, and the writing ends of all."""
        self._own, self._all = own, all
        self._unsent = [deque[tuple[bytes, Sequence[Descriptor]]]() for _ in all]
        self._loop = asyncio.get_running_loop()
        self._is_paused = True
        for end in (own, *all):
            end.setblocking(False)
            end.set_inheritable(False)

    def read(self, receive: Receive) -> None:
        self._is_paused = False
        self._loop.add_reader(self._own.fileno(), self._read, receive)

    def pause(self) -> None:
        self._is_paused = True
        self._loop.remove_reader(self._own.fileno())

    def backlog(self, number: int) -> int:
        return len(self._unsent[number])

    def post(self, number: int, data: bytes, enclosed: Sequence[Descriptor]) -> None:
        self._unsent[number].append((data, enclosed))
        if len(self._unsent[number]) == 1:
            self._flush(number)

    def _flush(self, number: int) -> None:
        unsent = self._unsent[number]
        try:
            while unsent:
                data, enclosed = unsent[0]
                if len(data) > _LONGEST:
                    file = Descriptor(unnamed_file("rangefetch-message"))
                    with open(file.number, "wb", closefd=False) as writer:
                        writer.write(data)
                    unsent[0] = data, enclosed = _IN_A_FILE, [*enclosed, file]
                socket.send_fds(self._all[number], [data], [one.number for one in enclosed])
                unsent.popleft()
        except OSError:  # The inbox is full, or memory or descriptors are short.
            self._loop.call_later(_PAUSE, self._flush, number)

    def _read(self, receive: Receive) -> None:
        for _ in range(_AT_ONCE):
            try:
                data, numbers, _, _ = socket.recv_fds(self._own, _LONGEST, _MOST_ENCLOSED)
            except BlockingIOError:
                return
            enclosed = list(map(Descriptor, numbers))
            if is_long := data == _IN_A_FILE:
                with open(enclosed.pop().detach(), "rb") as file:
                    file.seek(0)
                    data = file.read()
            receive(data, enclosed)
            if is_long or self._is_paused:  # Readers get their turn.
                return
