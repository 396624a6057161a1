"""The control routes that the Python client reads with."""

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rangefetch import protocol, release, urls
from rangefetch.cache.record import KEY_LENGTH
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.errors import Error, Invalid, OutOfRange
from rangefetch.origin.backend import ListQuery
from rangefetch.protocol import codes, routes
from rangefetch.protocol.messages import Hello
from rangefetch.protocol.segment import FORMAT
from rangefetch.ranges import MAX_OFFSET, PAGE, SEGMENT, Span, merge, page_ceil, page_floor
from rangefetch.server import data, replies
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.callers import note_refusal
from rangefetch.server.core import Core
from rangefetch.server.listings import MAX_KEYS, Listings
from rangefetch.tasks import unobserved

_HITS_AT_ONCE = 512


_VersionId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{2}")]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_OFFSET)]


class _Hits(msgspec.Struct):
    segments: tuple[tuple[_VersionId, _Count, _Count], ...] = ()
    latest: tuple[tuple[_VersionId, _Count, _Count], ...] = ()


class _Verification(msgspec.Struct):
    route: str
    etag: str
    listed: tuple[tuple[str, str], ...] = ()
    again: bool = False
    """Whether a match at an earlier time does not count."""
    if_cached: bool = False
    """Whether an object that is mostly not cached is left alone."""


class _Batch(msgspec.Struct):
    ranges: tuple[tuple[str, _Count, _Count, str | None], ...] = ()


_Range = tuple[str, int, int, str | None]
_Item = tuple[dict[str, Any], list[bytes | memoryview]]


class ClientRoutes:
    def __init__(self, core: Core, access: Access, listings: Listings, key: str) -> None:
        self._settings, self._reads, self._cache, self._resolver = core.settings, core.reads, core.cache, core.resolver
        self._fetches, self._siblings, self._clock, self._stats = core.fetches, core.siblings, core.clock, core.stats
        self._access, self._listings, self._key = access, listings, key

    async def hello(self, call: Call) -> Hello:
        run = call.listener.run
        return {
            "version": release.VERSION,
            "protocol": protocol.NUMBER,
            "key": self._key if run is None else run.secret if run.needs_secret else "",
            "deadline": self._settings.deadline,
            "offline": self._settings.offline,
            "format": FORMAT,
            "objects": self._cache.objects_paths,
            "shards": self._cache.place.shards,
            "sources": list(sources := self._resolver.sources),
            "literal": list(filter(self._resolver.is_literal, sources)),
            "listable": [name for name, one in sources.items() if self._resolver.can_list(one.sites[0].prefix)],
        }

    async def hits(self, call: Call) -> dict[str, Any]:
        """What a client has read from the cache's files itself, for metrics, eviction and plans."""
        body = await call.parse(_Hits)
        owns = self._siblings.place.owns
        for done, (etag, number, count) in enumerate(body.segments, 1):
            if not done % _HITS_AT_ONCE:
                await asyncio.sleep(0)
            self._reads.count_direct(etag, count)
            if owns(etag):
                self._cache.touch_by_id(etag, number, min(count, SEGMENT))
            else:
                self._fetches.hits.of(etag).segments[etag, number] += count
        for etag, start, end in body.latest:
            self._reads.report_read(etag[:KEY_LENGTH], start, end)
        return {}

    async def listing(self, call: Call) -> dict[str, Any]:
        body = await call.json()
        url = urls.normalize(str(body.get("prefix")))
        name, _, rest = url.partition("://")
        if name in self._resolver.sources:
            rest = urls.decode(urls.source_path(url, literal=True))
        elif name in urls.WEB:
            raise Invalid(f"{urls.redact(url)} cannot be listed: web servers have no listings. Name the files.")
        if rest and "/" not in rest and self._resolver.has_buckets(name):
            rest += "/"
        query = ListQuery(rest, MAX_KEYS, "" if body.get("recursive") else "/", str(body.get("token") or ""))
        page = await self._listings.page(call, root := f"{name}://", query)
        files = [(item.key, item.size, item.modified) for item in page.objects]
        entries = files + [(folder, None, 0.0) for folder in page.folders]
        entries.sort(key=lambda entry: entry[0])
        return {
            "entries": [(self._listings.url_of(root, key), *facts) for key, *facts in entries],
            "left_out": [(root + key, why) for key, why in page.left_out],
            "token": page.token,
        }

    async def verify(self, call: Call) -> dict[str, bool]:
        """Compare a version with its own digests and the listed ones."""
        body, verifier = await call.parse(_Verification), self._reads.verifier
        target = self._resolver.from_route(body.route)
        reader = call.reader(self._access.privilege(call.listener, target)).of(target)
        self._siblings.require(target.key)
        handle = await self._reads.open(target, reader, (0, PAGE), data.if_match(target, body.etag))
        if body.if_cached and 2 * self._cache.size_of(target.key) < handle.record.size:
            return {"refetched": False}
        await verifier.describe(handle, reader)
        return {
            "refetched": await (verifier.verify if body.again else verifier.verify_once)(handle, reader, body.listed)
        }

    async def read(self, call: Call) -> web.StreamResponse:
        """Many ranges, fetched together and sent in order: for each, a line of JSON and then its bytes.

        A line that describes an error ends the reply.
        """
        ranges = (await call.parse(_Batch)).ranges
        if len(ranges) > routes.MAX_BATCH_RANGES or any(length > routes.MAX_BATCH_RANGE for _, _, length, _ in ranges):
            raise replies.Refusal(
                f"a batch has at most {routes.MAX_BATCH_RANGES} ranges, of {routes.MAX_BATCH_RANGE} bytes each", 413
            )
        by_shard: defaultdict[int, list[_Range]] = defaultdict(list)
        owners = {route: await self._owner_of(call, route) for route in {route for route, *_ in ranges}}
        for one in ranges:
            by_shard[owners[one[0]]].append(one)
        reply = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        async with contextlib.AsyncExitStack() as cleanup:
            parts = {shard: self._begin(shard, some, call.reader(), cleanup) for shard, some in by_shard.items()}
            await reply.prepare(call.request)
            for route, *_ in ranges:
                line, pieces = await anext(parts[owners[route]])
                await reply.write(b"".join([json.dumps(line).encode(), b"\n", *pieces]))
                if "error" in line:
                    self._stats.fail_read(line["error"])
                    break
        return reply

    async def _owner_of(self, call: Call, route: str) -> int:
        try:
            self._access.privilege(call.listener, target := self._resolver.from_route(route))
        except Error as error:
            await note_refusal(self._stats, call.caller, "GET", route, error)
            raise
        return self._siblings.place.owner(target.key)

    def _begin(
        self, shard: int, ranges: list[_Range], reader: Reader, cleanup: contextlib.AsyncExitStack
    ) -> AsyncIterator[_Item]:
        """Start on some ranges at once, and give them in order."""
        if shard == self._siblings.place.number:
            return self._own(ranges, reader, cleanup)
        asked = unobserved(asyncio.ensure_future(self._siblings.call(shard, ClientRoutes.read_for, ranges, reader)))
        cleanup.callback(asked.cancel)

        async def items() -> AsyncIterator[_Item]:
            for item in await asked:
                yield item

        return items()

    async def read_for(self, ranges: list[_Range], reader: Reader) -> list[_Item]:
        """For another shard, which has the connection."""
        async with contextlib.AsyncExitStack() as cleanup:
            return [(line, list(map(bytes, pieces))) async for line, pieces in self._own(ranges, reader, cleanup)]

    def _own(self, ranges: list[_Range], reader: Reader, cleanup: contextlib.AsyncExitStack) -> AsyncIterator[_Item]:
        wanted: dict[tuple[str, str | None], list[Span]] = {}
        for route, offset, length, etag in ranges:
            wanted.setdefault((route, etag), []).append((page_floor(offset), page_ceil(offset + length)))

        async def prepare(route: str, etag: str | None, spans: list[Span]) -> tuple[ObjectHandle, Reader] | Error:
            try:
                own = reader.of(target := self._resolver.from_route(route))
                first, lone = spans[0] if spans else (0, 0), len(wanted[route, etag]) == 1
                handle = await self._reads.open(target, own, first, data.if_match(target, etag), will_read=lone)
                if handle.damage is not None:
                    return handle, own  # Each range is judged before anything is fetched for it.
            except Error as error:
                return error
            for start, end in spans:
                if start < handle.record.size:
                    cursor = self._reads.verifier.plain_cursor(handle, own, start, min(end, handle.record.size))
                    await cleanup.enter_context(contextlib.closing(cursor)).plan(optional=True)
            return handle, own

        async def items() -> AsyncGenerator[_Item]:
            for route, offset, length, etag in ranges:
                try:
                    yield await self._item(await tasks[route, etag], etag, offset, length)
                except Error as error:
                    await note_refusal(self._stats, reader.caller, "GET", route, error)
                    yield {"error": codes.code_of(error), "reason": error.reason, "message": str(error)}, []
                    return

        tasks = {name: asyncio.create_task(prepare(*name, merge(spans))) for name, spans in wanted.items()}
        for task in tasks.values():
            cleanup.callback(task.cancel)
        cleanup.push_async_callback((found := items()).aclose)
        return found

    async def _item(
        self, opened: tuple[ObjectHandle, Reader] | Error, etag: str | None, offset: int, length: int
    ) -> tuple[dict[str, Any], list[bytes | memoryview]]:
        if isinstance(opened, Error):
            raise opened
        handle, reader = opened
        record = handle.record
        if offset + length > record.size:
            raise OutOfRange(f"{handle} bytes {offset}-{offset + length - 1}: the object has only {record.size} bytes")
        self._reads.report_read(record.key, offset, offset + length)
        pieces = await self._reads.read(handle, reader, offset, offset + length)
        name = etag if etag and handle.is_called(etag) else record.version_id
        fresh = handle.fresh_for(self._clock.elapsed(), reader)
        return {"etag": name, "size": record.size, "fresh": fresh, "unverified": handle.unverified}, pieces
