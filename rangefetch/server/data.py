"""GET and HEAD of an object: conditions, ranges, and a body that is either whole or visibly broken."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator, Mapping

from aiohttp import web

from rangefetch.engine.cursor import Cursor
from rangefetch.engine.flights import LARGE
from rangefetch.engine.objects import Opened
from rangefetch.engine.reader import Reader
from rangefetch.errors import ObjectChanged, OutOfRange
from rangefetch.origin.judge import http_time
from rangefetch.origin.targets import Target
from rangefetch.protocol import header
from rangefetch.ranges import MAX_OFFSET, PAGE, Wanted, parse_range
from rangefetch.server.call import Call
from rangefetch.server.replies import Unsatisfiable

_PIECE = 1024 * 1024
_SMALL_PIECE = 32 * 1024
_BUDGET = 48 * 1024 * 1024
_TAGS = re.compile(r'(W/)?"([^"]*)"|([^\s,]+)')
_VERSIONS = 3
_NO_DATE = "Thu, 01 Jan 1970 00:00:00 GMT"


class Begun(Exception):
    """A reply failed after its headers had gone out. Its cause is the error."""


class Outbox:
    """The memory in replies on their way out. Readers that never read can use it up; the rest then get small pieces."""

    def __init__(self) -> None:
        self.bytes = 0

    @contextlib.contextmanager
    def room(self, wanted: int) -> Iterator[int]:
        count = min(wanted, _PIECE if self.bytes + _PIECE <= _BUDGET else _SMALL_PIECE)
        self.bytes += count
        try:
            yield count
        finally:
            self.bytes -= count


def matches(header: str, etag: str, *, weak: bool = False) -> bool:
    return any(bare in ("*", etag) or (tag == etag and (weak or not mark)) for mark, tag, bare in _TAGS.findall(header))


def describe(opened: Opened) -> dict[str, str]:
    """The headers that are the same in every reply with this version's bytes."""
    modified = next((validator.modified for validator in opened.version.validators.values()), "")
    return {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Accept-Ranges": "bytes",
        "ETag": f'"{opened.record.etag}"',
        "Last-Modified": modified if modified.endswith(" GMT") and http_time(modified) else _NO_DATE,
    }


async def open_matching(
    call: Call, target: Target, reader: Reader, start: int, end: int, condition: str | None
) -> Opened:
    """The current version, which must fit an If-Match condition."""
    opened = await call.engine.open(target, reader, start, end)
    if condition is None or matches(condition, opened.record.etag):
        return opened
    if time.time() - opened.record.checked > 1:  # The reader may know of a newer version than we do.
        opened.fresh_until = 0.0
        opened = await call.engine.open(target, reader, start, end)
        if matches(condition, opened.record.etag):
            return opened
    raise ObjectChanged(f"{target}: it has changed since this reader first saw it, and is now {opened.version}.")


async def serve(call: Call, target: Target, reader: Reader, outbox: Outbox) -> web.StreamResponse:
    headers = call.request.headers
    wanted = parse_range(headers["Range"]) if "Range" in headers else None
    start, end = 0, PAGE
    if call.request.method == "GET" and (wanted is None or 0 <= wanted.start < MAX_OFFSET // 2):
        start, end = (wanted.start, wanted.end or MAX_OFFSET) if wanted else (0, MAX_OFFSET)
    condition = ", ".join(headers.getall("If-Match", ())) or None
    for tries_left in reversed(range(_VERSIONS)):
        opened = await open_matching(call, target, reader, start, end, condition)
        if condition is None and (since := http_time(headers.get("If-Unmodified-Since", ""))):
            modified = describe(opened)["Last-Modified"]
            if (http_time(modified) or 0) > since:
                raise ObjectChanged(f"{target}: it was changed on {modified}, which is after If-Unmodified-Since.")
        try:
            return await _reply(call, opened, reader, wanted, outbox)
        except ObjectChanged:
            if not tries_left or condition:
                raise
    raise AssertionError


def _span(opened: Opened, wanted: Wanted | None, headers: Mapping[str, str]) -> tuple[int, int] | None:
    if wanted is None or headers.get("If-Range", f'"{opened.record.etag}"').strip() != f'"{opened.record.etag}"':
        return None
    try:
        return wanted.clip(opened.record.size)
    except OutOfRange as error:
        raise Unsatisfiable(f"{opened}: {error}", opened.record.size) from None


async def _reply(
    call: Call, opened: Opened, reader: Reader, wanted: Wanted | None, outbox: Outbox
) -> web.StreamResponse:
    request, engine, size, began = call.request, call.engine, opened.record.size, time.perf_counter()
    headers = describe(opened) | {header.FRESH: f"{engine.objects.fresh_for(opened):.2f}"}
    if matches(request.headers.get("If-None-Match", ""), opened.record.etag, weak=True):
        return web.Response(status=304, headers=headers)
    span = _span(opened, wanted, request.headers)
    start, end = span or (0, size)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    headers["Content-Length"] = str(end - start)
    reply = web.StreamResponse(status=206 if span else 200, headers=headers)
    if request.method == "HEAD" and "Boto" in request.headers.get("User-Agent", ""):
        # OLMo sizes its files with one boto3 client and then forks. Its workers would all inherit this connection,
        # and read each other's replies.
        reply.force_close()
    if request.method == "HEAD" or start == end:
        return reply
    engine.noticed(opened, start, end)
    with contextlib.closing(engine.read(opened, reader, start, end)) as cursor:
        with outbox.room(end - start) as room:
            # A small reply is complete before it begins, so that its failure can have a status and a cause.
            pieces = await gather(cursor) if end - start <= room else [await _piece(cursor, room)]
            if not cursor.waited:
                engine.stats.hit_latency.observe(time.perf_counter() - began)
            await reply.prepare(request)
            while pieces:
                await reply.write(pieces.pop(0))
        try:
            while cursor.position < end:
                before = cursor.position
                with outbox.room(end - before) as room:
                    await reply.write(await _piece(cursor, room))
                    await request.writer.drain()
                if before - start >= LARGE:  # A plan takes only the start of a long read as consumed.
                    engine.tell(opened.target.key, before, cursor.position)
                await asyncio.sleep(0)  # A fast reader of cached pages would otherwise never let others in.
        except ConnectionError:
            raise
        except OSError as error:
            raise Begun from error
    return reply


async def _piece(cursor: Cursor, most: int) -> bytes | memoryview:
    data = await cursor.next(most)
    return data if most > _SMALL_PIECE else bytes(data)  # A view would keep all that it is a view of.


async def gather(cursor: Cursor) -> list[bytes | memoryview]:
    """All that is left of a cursor's span."""
    pieces = []
    while cursor.position < cursor.end:
        pieces.append(await _piece(cursor, min(cursor.end - cursor.position, _PIECE)))
    return pieces
