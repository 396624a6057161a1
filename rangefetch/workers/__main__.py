"""A worker process: `python -m rangefetch.workers SOCKET ARENA [CA_FILE]`. It ends as soon as its socket does."""

import asyncio
import contextlib
import ctypes
import mmap
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from rangefetch.cache.disk import Disk, PageWrite
from rangefetch.cache.files import write_pages
from rangefetch.clock import Clock
from rangefetch.errors import Invalid
from rangefetch.origin.faults import Fault
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.connection import HttpResponse
from rangefetch.origin.http.dialer import Dialer
from rangefetch.origin.http.network import Outgoing
from rangefetch.protocol import codes, segment
from rangefetch.workers.link import ARENA, Link

_PR_SET_PDEATHSIG = 1
_LEAST_DIRECT = 512 * 1024
_DISK_IS_BEHIND = 48 * 1024 * 1024  # With more than this unwritten, the page cache takes what the disk cannot.


class Worker:
    def __init__(self, arena: memoryview, ca_file: Path | None) -> None:
        self.link = Link(self._received, partial(os._exit, 0))
        self._arena = arena
        self._http = HttpClient(Dialer(ca_file))
        self._writes = Disk(Clock()).queue(1)  # A slow disk must not hold up the replies that readers wait for.
        self._unwritten = 0
        self._gets: dict[int, tuple[asyncio.Task[None], asyncio.Queue[int]]] = {}

    def _received(self, kind: str, call: int, *fields: Any) -> None:
        if kind == "get":
            asked = asyncio.Queue[int]()
            task = asyncio.create_task(self._get(call, asked, *fields))
            task.add_done_callback(partial(self._ended, call))
            self._gets[call] = task, asked
        elif kind == "write":
            self._write(call, *fields)
        elif kind == "ping":
            self.link.send("ready", 0)
        elif kind == "trust":
            with contextlib.suppress(Invalid):  # It has changed again since the daemon checked it.
                self._http.use(Dialer(fields[0] and Path(fields[0])))
        elif kind == "receive" and call in self._gets:
            self._gets[call][1].put_nowait(*fields)
        elif kind == "cancel" and call in self._gets:
            self._gets[call][0].cancel()

    def _write(self, call: int, fields: tuple[Any, ...], offset: int, size: int) -> None:
        def written(write: asyncio.Future[int]) -> None:
            self._unwritten -= size
            self.link.send("written", call, 0 if write.exception() else write.result())

        def direct() -> bool:
            return size >= _LEAST_DIRECT and self._unwritten <= _DISK_IS_BEHIND

        order, data = PageWrite(*fields), self._arena[offset : offset + size]
        self._unwritten += size
        self._writes.run(write_pages, order, data, segment.sums(data, order.seed), direct).add_done_callback(written)

    async def _get(self, call: int, asked: asyncio.Queue[int], request: tuple[Any, ...], at: int, size: int) -> None:
        response = await self._http.get(Outgoing(*request), into=self._arena[at : at + size])
        with contextlib.closing(response):
            self.link.send("head", call, response.status, _fields(response), response.in_place)
            if response.in_place:
                filled = 0
                while data := await response.receive():
                    filled += len(data)
                    self.link.send("filled", call, filled)
            else:
                while data := await response.receive(await asked.get()):
                    self.link.send("data", call, data)
        self.link.send("ended", call)

    def _ended(self, call: int, task: asyncio.Task[None]) -> None:
        del self._gets[call]
        if task.cancelled():
            self.link.send("ended", call)
        elif (fault := task.exception()) is None:
            return
        elif isinstance(fault, Fault):
            self.link.send(
                "ended", call, fault.reason, fault.detail, fault.believed_after, codes.code_of(fault.error())
            )
        else:
            sys.excepthook(type(fault), fault, fault.__traceback__)
            os._exit(1)  # The daemon counts it, asks again, and starts another worker.


def _fields(response: HttpResponse) -> list[tuple[str, str]]:
    return [(str(name), value) for name, value in response.headers.items()]


async def _serve(link: int, arena: int, ca_file: Path | None) -> None:
    worker, loop = Worker(memoryview(mmap.mmap(arena, ARENA)), ca_file), asyncio.get_running_loop()
    await loop.create_unix_connection(lambda: worker.link, sock=socket.socket(fileno=link))
    worker.link.send("ready", 0)
    await loop.create_future()


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # `pkill -HUP` means the daemon.
    if sys.platform == "linux":  # A worker that is stopped or stuck would not notice that its socket has ended.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    uvloop.run(_serve(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3:] else None))
