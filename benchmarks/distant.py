"""A distant origin: latency, a rate limit on each connection, late and failing replies.

It runs on asyncio in a process of its own, so that its timers do not wait for the benchmark's threads.
"""

import asyncio
import contextlib
import gc
import mmap
import random
import re
import time
from dataclasses import dataclass

import uvloop

from benchmarks.processes import CONTEXT
from benchmarks.shards import PRIMER, KiB
from tests.support.ports import bind

_PIECE = 256 * KiB
_FAILURES = ("500", "503", "no reply", "cut")
_RANGE = re.compile(r"^range: *bytes=(\d+)-(\d*)", re.IGNORECASE | re.MULTILINE)
MODIFIED = "Wed, 01 Jan 2025 00:00:00 GMT"


class Gauges:
    """What the benchmark shares with a running origin."""

    def __init__(self):
        self.sent = CONTEXT.RawValue("q")
        self.silent = CONTEXT.RawValue("b")
        """While it is set, requests get no answer."""


@dataclass(frozen=True)
class Link:
    latency: float
    """The wait before each reply, and once more for a new connection's handshake."""
    rate: float = float("inf")
    """Bytes a second on one connection."""
    late: float = 0.0
    """The share of replies that come `late_by` seconds late."""
    late_by: float = 2.0
    failing: float = 0.0
    total_rate: float = float("inf")
    """Bytes a second on all connections together. They take turns."""
    gauges: Gauges | None = None


def index_page(names):
    """rclone finds objects through a listing."""
    return "".join(f'<a href="{name}">{name}</a>\n' for name in names).encode()


def _head(status, length, *lines):
    return "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {length}", *lines, "", ""]).encode()


class _Server:
    def __init__(self, shards, link, seed):
        self.link, self.chance, self.objects = link, random.Random(seed), {}
        self.gauges, self.free_at = link.gauges or Gauges(), 0.0
        for name, path in zip(shards.names, shards.paths, strict=True):
            with open(path, "rb") as file:
                self.objects[name] = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))

    async def converse(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            await asyncio.sleep(self.link.latency)
            while await self.answer((await reader.readuntil(b"\r\n\r\n")).decode("latin-1"), writer):
                pass

    async def answer(self, request, writer):
        """Returns whether the connection can take another request."""
        method, target, _ = request.split(" ", 2)
        steps = target.partition("?")[0].split("/")  # Any folder serves as an S3 bucket.
        name = nested if (nested := "/".join(steps[-2:])) in self.objects else steps[-1]
        while self.gauges.silent.value:
            await asyncio.sleep(0.1)
        exposed = method == "GET" and name not in ("", PRIMER)
        late = exposed and self.chance.random() < self.link.late
        fails = exposed and self.chance.random() < self.link.failing
        failure = self.chance.choice(_FAILURES) if fails else None
        await asyncio.sleep(self.link.latency + late * self.link.late_by)
        if failure == "no reply":
            return False
        if failure in ("500", "503"):
            head, body = _head(f"{failure} Failed", 0), b""
        else:
            head, body = self.reply(name, _RANGE.search(request))
        if writer.is_closing():
            return False
        writer.write(head)
        if method == "GET":
            await self.pace(writer, body[: len(body) // 2] if failure == "cut" else body)
        return failure != "cut"

    def reply(self, name, wanted):
        if not name:
            page = index_page(self.objects)
            return _head("200 OK", len(page), "Content-Type: text/html"), page
        if (content := self.objects.get(name)) is None:
            return _head("404 Not Found", 0), b""
        size = len(content)
        facts = [f'ETag: "{name}-{size}"', f"Last-Modified: {MODIFIED}", "Accept-Ranges: bytes"]
        if name.endswith("index.json"):  # MosaicML's forked workers would share this connection, and mix its replies.
            facts.append("Connection: close")
        if wanted is None:
            return _head("200 OK", size, *facts), content
        start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        if start >= end:
            return _head("416 Range Not Satisfiable", 0, f"Content-Range: bytes */{size}"), b""
        span = f"Content-Range: bytes {start}-{end - 1}/{size}"
        return _head("206 Partial Content", end - start, span, *facts), content[start:end]

    async def pace(self, writer, body):
        """A piece leaves when it would have finished crossing the link. Pauses earn little credit."""
        due, step = time.monotonic(), int(min(_PIECE, self.link.total_rate / 256))
        for at in range(0, len(body), step):
            piece, least = body[at : at + step], time.monotonic() - 0.02
            self.free_at = max(self.free_at, least) + len(piece) / self.link.total_rate
            due = max(max(due, least) + len(piece) / self.link.rate, self.free_at)
            self.gauges.sent.value += len(piece)
            if (wait := due - time.monotonic()) > 0.001:
                await asyncio.sleep(wait)
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(piece)
            await writer.drain()


def _serve(listener, shards, link, seed):
    async def serve():
        server = await asyncio.start_server(_Server(shards, link, seed).converse, sock=listener, backlog=1024)
        await server.serve_forever()

    gc.freeze()  # A full collection of what the fork inherited would hold every reply up for 30 ms.
    uvloop.run(serve())


@contextlib.contextmanager
def distant_origin(shards, link, seed=0):
    """Yields its base URL."""
    with bind() as listener:
        listener.listen(1024)
        process = CONTEXT.Process(target=_serve, args=(listener, shards, link, seed), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()
