"""One worker, as the daemon sees it."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from multidict import CIMultiDict

from rangefetch import buffers, descriptors
from rangefetch.cache.disk import PageWrite
from rangefetch.origin.faults import WORKER_LOST, Fault
from rangefetch.origin.http.network import Outgoing
from rangefetch.protocol import codes
from rangefetch.workers.link import ARENA, Link


class RemoteResponse:
    """A reply that a worker receives. Its bytes are as untrusted as those of any other."""

    status: int
    headers: Mapping[str, str]

    def __init__(self, link: Link, call: int, memory: memoryview) -> None:
        self.size = len(memory)
        self._link = link
        self._call = call
        self._memory = memory
        self._in_place: bool | None = None
        self._taken = self._filled = 0
        self._data = deque[bytes]()
        self._ended = False
        self._fault: tuple[Any, ...] = ()
        self._news: asyncio.Future[None] | None = None

    def update(self, kind: str, *fields: Any) -> None:
        if kind == "filled":
            self._filled = fields[0]
        elif kind == "head":
            self.status, self.headers, self._in_place = fields[0], CIMultiDict(fields[1]), fields[2]
        elif kind == "data":
            self._data.append(fields[0])
        else:
            self._ended, self._fault = True, fields
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    async def _wait(self) -> bool:
        """False if nothing more will come."""
        if self._fault:
            reason, detail, believed_after, code = self._fault
            raise Fault(reason, detail, believed_after, codes.CLASSES[code])
        if self._ended:
            return False
        self._news = asyncio.get_running_loop().create_future()
        await self._news
        return True

    async def wait_for_head(self) -> None:
        while self._in_place is None and await self._wait():
            pass

    async def receive(self, most: int = -1) -> bytes | memoryview:
        if not self._in_place:
            self._link.send("receive", self._call, most)
        while self._filled == self._taken and not self._data and await self._wait():
            pass
        if self._data:
            return self._data.popleft()
        start, self._taken = self._taken, self._filled if most < 0 else min(self._filled, self._taken + most)
        return self._memory[start : self._taken]

    def close(self) -> None:
        if not self._ended and self._filled < self.size:
            self._link.send("cancel", self._call)
        self._memory = memoryview(b"")


class WorkerProcess:
    def __init__(
        self, ca_file: Path | None, readied: Callable[[], None], ended: Callable[["WorkerProcess"], None]
    ) -> None:
        """Raises an OSError if it cannot be started."""
        self.ready = False
        self.load = 0
        """The bytes that it has been asked for and has not finished with."""
        self.silent = 0
        """The pings that it has not answered."""
        self.alive = True
        self._readied = readied
        self._ended = ended
        self._link = Link(self._received, self.kill)
        self._numbers = itertools.count(1)
        # A call keeps its memory until the worker has let go of it, whatever has become of the caller.
        self._gets: dict[int, tuple[RemoteResponse, memoryview]] = {}
        self._writes: dict[int, tuple[asyncio.Future[int], bytes | memoryview]] = {}
        with open(descriptors.unnamed_file("rangefetch-arena"), "r+b") as shared:
            shared.truncate(ARENA)
            self.arena = buffers.Arena(ARENA, shared.fileno())
            self._socket, theirs = socket.socketpair()
            with theirs:
                passed = (theirs.fileno(), shared.fileno())
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "rangefetch.workers", *map(str, filter(None, (*passed, ca_file)))],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # So that it runs this same code.
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=passed,
                    start_new_session=True,  # A terminal's Ctrl-C is for the daemon, which may still need it.
                )

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self._link, sock=self._socket)

    async def get(self, request: Outgoing, memory: memoryview) -> RemoteResponse:
        """`memory` is a part of its arena."""
        response = RemoteResponse(self._link, call := next(self._numbers), memory)
        self._gets[call] = response, memory
        self.load += len(memory)
        self._link.send("get", call, tuple(request), self.arena.offset(memory), len(memory))
        try:
            await response.wait_for_head()
        except BaseException:
            response.close()
            raise
        return response

    def write(self, order: PageWrite, data: memoryview) -> asyncio.Future[int]:
        written: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._writes[call := next(self._numbers)] = written, data
        self.load += len(data)
        self._link.send("write", call, tuple(order), self.arena.offset(data), len(data))
        return written

    def trust(self, ca_file: Path | None) -> None:
        self._link.send("trust", 0, ca_file and str(ca_file))

    def ping(self) -> None:
        self.silent += 1
        self._link.send("ping", 0)

    def _received(self, kind: str, call: int, *fields: Any) -> None:
        if self.alive:
            self.silent = 0
        if kind == "ready" and not self.ready:
            self.ready = True
            self._readied()
        elif call in self._writes:
            written, data = self._writes.pop(call)
            self.load -= len(data)
            written.set_result(*fields)
        elif call in self._gets:
            self._gets[call][0].update(kind, *fields)
            if kind == "ended":
                self.load -= len(self._gets.pop(call)[1])

    def kill(self) -> None:
        """Its calls fail. Its arena is lent no more, so it cannot spoil anything while it dies."""
        if not self.alive:
            return
        self.alive = False
        self.process.kill()
        threading.Thread(target=self.process.wait, daemon=True).start()
        self._link.close()
        for call in list(self._gets):
            self._received("ended", call, WORKER_LOST, "its worker process was lost", None, "Unavailable")
        for call in list(self._writes):
            self._received("written", call, 0)
        self._ended(self)
        del self.arena  # It is unmapped with its last lent part, without waiting for a collection of this object.
