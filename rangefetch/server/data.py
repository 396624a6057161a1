"""GET and HEAD of an object: conditions, ranges, and a body that is either whole or visibly broken.

Hits are copied, because a page that is evicted or overwritten after `sendfile` has returned can still reach the reader
altered. Without TLS, a long hit goes through one block of memory straight to the socket. That block stays in the core's
cache, and a connection holds only what its socket did not take.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping

from aiohttp import web
from multidict import CIMultiDict

from rangefetch.clock import Clock
from rangefetch.engine.cursor import Send
from rangefetch.engine.fetches import LARGE
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import PIECE, SMALL_PIECE, Condition, Reads, gather, next_piece
from rangefetch.errors import Invalid, ObjectChanged, OutOfRange
from rangefetch.origin.http.responses import http_time
from rangefetch.origin.target import Target
from rangefetch.origin.version import Validator
from rangefetch.protocol import header, routes
from rangefetch.ranges import MAX_OFFSET, PAGE, parse_range
from rangefetch.server.call import Call
from rangefetch.server.replies import Unsatisfiable
from rangefetch.shards.siblings import Elsewhere
from rangefetch.stats import Stats

_BUDGET = 48 * 1024 * 1024
_TAGS = re.compile(r'(W/)?"([^"]*)"|([^\s,]+)')
_NO_DATE = "Thu, 01 Jan 1970 00:00:00 GMT"

Respond = Callable[[ObjectHandle], Awaitable[web.StreamResponse]]


class FailedAfterHeaders(Exception):
    """A reply failed after its headers had gone out. Its cause is the error."""


class ObjectRoutes:
    def __init__(self, reads: Reads, clock: Clock, stats: Stats) -> None:
        self.sending = 0
        """The memory in replies on their way out."""
        self._reads = reads
        self._clock = clock
        self._stats = stats

    async def serve(
        self, call: Call, target: Target, reader: Reader, respond: Respond | None = None
    ) -> web.StreamResponse:
        """`respond` takes the place of `reply`, for a front end that has more to say of the version."""
        headers = call.request.headers
        wanted = parse_range(headers["Range"]) if "Range" in headers else None
        start, end, will_read = 0, PAGE, False
        if call.request.method == "GET" and (wanted is None or 0 <= wanted.start < MAX_OFFSET // 2):
            start, end = (wanted.start, wanted.end or MAX_OFFSET) if wanted else (0, MAX_OFFSET)
            will_read = "If-None-Match" not in headers and "If-Range" not in headers
        condition = if_match(target, ", ".join(headers.getall("If-Match", ())), call.as_the_store)
        if call.request.method == "HEAD" and (header.WANTED in headers or header.AHEAD in headers):
            return await self._fetch_first(call, target, reader, condition)

        async def answer(handle: ObjectHandle) -> web.StreamResponse:
            if condition is None and (since := http_time(headers.get("If-Unmodified-Since", ""))):
                modified = describe(handle)["Last-Modified"]
                if (http_time(modified) or 0) > since:
                    raise ObjectChanged(f"{target}: it was changed on {modified}, which is after If-Unmodified-Since.")
            return await (respond(handle) if respond else self.reply(call, handle, reader, {}))

        return await self._reads.serve(target, reader, (start, end), condition, answer, will_read=will_read)

    async def _fetch_first(
        self, call: Call, target: Target, reader: Reader, condition: Condition | None
    ) -> web.StreamResponse:
        """`header.WANTED` explains it."""
        name = header.WANTED if header.WANTED in call.request.headers else header.AHEAD
        wanted = parse_range(call.request.headers[name])
        if wanted is None or wanted.end is None or wanted.end - wanted.start > routes.MAX_AHEAD:
            raise Invalid(f"{name} must be one range of at most {routes.MAX_AHEAD} bytes")
        reader, span = reader._replace(urgent=name == header.WANTED), (wanted.start, wanted.end)

        async def answer(handle: ObjectHandle) -> web.StreamResponse:
            is_cached = await self._reads.fetch_for(handle, reader, *span)
            return await self.reply(call, handle, reader, {name: f"{is_cached:d}"})

        return await self._reads.serve(target, reader, span, condition, answer)

    async def reply(
        self, call: Call, handle: ObjectHandle, reader: Reader, label: dict[str, str]
    ) -> web.StreamResponse:
        """With this version. Raises ObjectChanged if it turns out to be gone before anything is sent."""
        request, reads, size, began = call.request, self._reads, handle.record.size, self._clock.now()
        headers = CIMultiDict(describe(handle) | label | self._for_clients(handle, reader))
        if call.as_the_store:
            headers.update(handle.version.metadata)
        etag = etag_of(handle, call.as_the_store)
        named = request.headers.get("If-Match", "").strip('"')
        headers["ETag"] = f'"{named if handle.is_called(named) else etag}"'
        if matches(request.headers.get("If-None-Match", ""), etag, weak=True):
            return web.Response(status=304, headers=headers)
        span = _span(handle, etag, request.headers) or ((0, size) if call.as_part and size else None)
        start, end = span or (0, size)
        if span:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content-Length"] = str(end - start)
        reply = web.StreamResponse(status=206 if span else 200, headers=headers)
        if request.method == "HEAD" or start == end:
            return reply
        with _unless_moved(reply), contextlib.closing(await reads.cursor(handle, reader, start, end)) as cursor:
            reads.note_request(handle, start, end, reader.pays)
            with self._room(end - start) as room:
                # A small reply is complete before it begins, so that its failure can have a status and a cause.
                pieces = await gather(cursor) if end - start <= room else [await next_piece(cursor, room)]
                if not cursor.waited:
                    self._stats.hit_latency.observe(self._clock.now() - began)
                # Reading may have confirmed or verified the version.
                reply.headers.update(self._for_clients(handle, reader))
                await reply.prepare(request)
                while pieces:
                    await reply.write(pieces.pop(0))
            try:
                while cursor.position < end:
                    before = cursor.position
                    with self._room(end - before) as room:
                        if room > SMALL_PIECE and (send := _direct_sender(request.transport)):
                            cursor.pour(send)
                        if cursor.position == before:
                            await reply.write(await next_piece(cursor, room))
                        await request.writer.drain()
                    if before - start >= LARGE:  # A plan takes only the start of a long read as consumed.
                        reads.report_read(handle.target.key, before, cursor.position)
                    await asyncio.sleep(0)  # A fast reader of cached pages would otherwise never let others in.
            except ConnectionError:
                raise
            except OSError as error:
                raise FailedAfterHeaders from error
        return reply

    def _for_clients(self, handle: ObjectHandle, reader: Reader) -> dict[str, str]:
        fresh_for = handle.fresh_for(self._clock.elapsed(), reader)
        return {header.FRESH: f"{fresh_for:.2f}", header.UNVERIFIED: f"{handle.unverified:d}"}

    @contextlib.contextmanager
    def _room(self, wanted: int) -> Iterator[int]:
        """Readers that stop reading can use the budget up. The others then get small pieces."""
        count = min(wanted, PIECE if self.sending + PIECE <= _BUDGET else SMALL_PIECE)
        self.sending += count
        try:
            yield count
        finally:
            self.sending -= count


def _direct_sender(transport: asyncio.Transport | None) -> Send | None:
    """Writes to the socket itself, since a transport keeps what it is given. It is good until the next `await`."""
    if transport is None or transport.is_closing() or transport.get_write_buffer_size():
        return None
    if transport.get_extra_info("sslcontext") or (socket := transport.get_extra_info("socket")) is None:
        return None
    descriptor = socket.fileno()

    def send(data: memoryview) -> bool:
        try:
            sent = os.write(descriptor, data)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            transport.write(bytes(data[sent:]))
        return sent == len(data)

    return send


@contextlib.contextmanager
def _unless_moved(reply: web.StreamResponse) -> Iterator[None]:
    try:
        yield
    except Elsewhere as owner:
        owner.reply = reply
        raise


def if_match(target: Target, header: str | None, as_the_store: bool = False) -> Condition | None:
    if not header:
        return None
    name = header.strip('"')
    is_ours = name.startswith(target.key) and name.isalnum()
    return Condition(
        lambda handle: handle.is_called(name) or matches(header, etag_of(handle, as_the_store)), name if is_ours else ""
    )


def etag_of(handle: ObjectHandle, as_the_store: bool) -> str:
    """The store's own is unknown if only a mirror has answered."""
    if not as_the_store:
        return handle.record.version_id
    version = handle.version
    own = version.validators.get("", Validator()).etag or dict(version.metadata).get("etag", "").strip('"')
    return own or handle.record.version_id


def matches(header: str, etag: str, *, weak: bool = False) -> bool:
    return any(bare in ("*", etag) or (tag == etag and (weak or not mark)) for mark, tag, bare in _TAGS.findall(header))


def describe(handle: ObjectHandle) -> dict[str, str]:
    """The headers that are the same in every reply with this version's bytes."""
    modified = next((validator.modified for validator in handle.version.validators.values()), "")
    return {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Accept-Ranges": "bytes",
        "ETag": f'"{handle.record.version_id}"',
        "Last-Modified": modified if modified.endswith(" GMT") and http_time(modified) else _NO_DATE,
    }


def _span(handle: ObjectHandle, etag: str, headers: Mapping[str, str]) -> tuple[int, int] | None:
    wanted = parse_range(headers["Range"]) if "Range" in headers else None
    if wanted is None or headers.get("If-Range", f'"{etag}"').strip() != f'"{etag}"':
        return None
    try:
        return wanted.clip(handle.record.size)
    except OutOfRange as error:
        raise Unsatisfiable(f"{handle}: {error}", handle.record.size) from None
