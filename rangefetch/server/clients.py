"""The control routes that the Python client reads with."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from rangefetch import protocol, release, urls
from rangefetch.cache.cache import Cache
from rangefetch.cache.record import KEY_LENGTH
from rangefetch.config import Settings
from rangefetch.engine.engine import Engine
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.verifier import Verifier
from rangefetch.engine.versions import Versions
from rangefetch.errors import Error, Invalid, OutOfRange
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.resolver import TargetResolver
from rangefetch.protocol import codes, routes
from rangefetch.protocol.messages import Hello
from rangefetch.protocol.segment import FORMAT
from rangefetch.ranges import MAX_OFFSET, PAGE, SEGMENT, Span, merge, page_ceil, page_floor
from rangefetch.server import data, replies
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.callers import note_refusal
from rangefetch.server.listings import MAX_KEYS, Listings
from rangefetch.stats import Stats

_HITS_AT_ONCE = 512


@dataclass
class ClientRoutes:
    _settings: Settings
    _engine: Engine
    _verifier: Verifier
    _versions: Versions
    _cache: Cache
    _resolver: TargetResolver
    _access: Access
    _stats: Stats
    _objects: data.ObjectRoutes
    _listings: Listings
    _key: str

    async def hello(self, call: Call) -> Hello:
        return {
            "version": release.VERSION,
            "protocol": protocol.NUMBER,
            "key": self._key,
            "deadline": self._settings.deadline,
            "offline": self._settings.offline,
            "format": FORMAT,
            "objects": self._cache.objects_path,
            "sources": list(sources := self._resolver.sources),
            "literal": list(filter(self._resolver.is_literal, sources)),
            "listable": [name for name, one in sources.items() if self._resolver.can_list(one.sites[0].prefix)],
        }

    async def hits(self, call: Call) -> dict[str, Any]:
        """What a client has read from the cache's files itself, for metrics, eviction and plans."""
        body = await call.json()
        for done, (etag, number, count) in enumerate(_rows(body, "segments", str, int, int), 1):
            if not done % _HITS_AT_ONCE:
                await asyncio.sleep(0)
            self._stats.direct += count
            self._cache.touch_by_etag(etag, number, min(count, SEGMENT))
        for etag, start, end in _rows(body, "latest", str, int, int):
            self._engine.report_read(etag[:KEY_LENGTH], start, end)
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
        entries = [(item.key, item.size) for item in page.objects] + [(folder, None) for folder in page.folders]
        entries.sort(key=lambda entry: entry[0])
        return {
            "entries": [(self._listings.url_of(root, key), size) for key, size in entries],
            "left_out": [(root + key, why) for key, why in page.left_out],
            "token": page.token,
        }

    async def verify(self, call: Call) -> dict[str, bool]:
        """Compare the version `etag` of a `route` with its own digests and the `listed` ones.

        With `again`, a match at an earlier time does not count. With `if_cached`, an object that is mostly not
        cached is left alone.
        """
        body = await call.json()
        target = self._resolver.from_route(str(body.get("route")))
        reader = call.reader(self._access.privilege(call.listener, target)).of(target)
        handle = await self._objects.open_matching(target, reader, 0, PAGE, str(body.get("etag")), reads=False)
        listed = [(algorithm, value) for algorithm, value in _rows(body, "listed", str, str)]
        if body.get("if_cached") and 2 * self._cache.size_of(target.key) < handle.record.size:
            return {"refetched": False}
        await self._verifier.describe(handle, reader)
        verify = self._verifier.verify if body.get("again") else self._verifier.verify_once
        return {"refetched": await verify(handle, reader, listed)}

    async def read(self, call: Call) -> web.StreamResponse:
        """Many ranges, fetched together and sent in order: for each, a line of JSON and then its bytes.

        A line that describes an error ends the reply.
        """
        ranges = _rows(await call.json(), "ranges", str, int, int, (str, type(None)))
        if len(ranges) > routes.MAX_BATCH_RANGES or any(length > routes.MAX_BATCH_RANGE for _, _, length, _ in ranges):
            raise replies.Refusal(
                f"a batch has at most {routes.MAX_BATCH_RANGES} ranges, of {routes.MAX_BATCH_RANGE} bytes each", 413
            )
        wanted: dict[tuple[str, str | None], list[Span]] = {}
        for route, offset, length, etag in ranges:
            wanted.setdefault((route, etag), []).append((page_floor(offset), page_ceil(offset + length)))
        reply = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        with contextlib.ExitStack() as cleanup:

            async def prepare(route: str, etag: str | None, spans: list[Span]) -> tuple[ObjectHandle, Reader] | Error:
                try:
                    target = self._resolver.from_route(route)
                    reader = call.reader().of(target)
                    self._access.privilege(call.listener, target)
                    first, lone = spans[0] if spans else (0, 0), len(wanted[route, etag]) == 1
                    handle = await self._objects.open_matching(target, reader, *first, etag, reads=lone)
                    if handle.damage is not None:
                        return handle, reader  # Each range is judged before anything is fetched for it.
                except Error as error:
                    return error
                for start, end in spans:
                    if start < handle.record.size:
                        cursor = self._engine.read(handle, reader, start, min(end, handle.record.size))
                        await cleanup.enter_context(contextlib.closing(cursor)).plan(optional=True)
                return handle, reader

            tasks = {name: asyncio.create_task(prepare(*name, merge(spans))) for name, spans in wanted.items()}
            for task in tasks.values():
                cleanup.callback(task.cancel)
            await reply.prepare(call.request)
            for route, offset, length, etag in ranges:
                try:
                    line, pieces = await self._item(await tasks[route, etag], etag, offset, length)
                except Error as error:
                    await note_refusal(self._stats, call.caller, "GET", route, error)
                    self._stats.failed_reads[codes.code_of(error)] += 1
                    line, pieces = {"error": codes.code_of(error), "reason": error.reason, "message": str(error)}, []
                await reply.write(b"".join([json.dumps(line).encode(), b"\n", *pieces]))
                if "error" in line:
                    break
        return reply

    async def _item(
        self, opened: tuple[ObjectHandle, Reader] | Error, etag: str | None, offset: int, length: int
    ) -> tuple[dict[str, Any], list[bytes | memoryview]]:
        if isinstance(opened, Error):
            raise opened
        handle, reader = opened
        record = handle.record
        if offset + length > record.size:
            raise OutOfRange(f"{handle} bytes {offset}-{offset + length - 1}: the object has only {record.size} bytes")
        self._engine.report_read(record.key, offset, offset + length)
        with contextlib.closing(await self._verifier.read(handle, reader, offset, offset + length)) as cursor:
            pieces = await data.gather(cursor)
        name = etag if etag and handle.is_called(etag) else record.etag
        fresh = self._versions.fresh_for(handle)
        return {"etag": name, "size": record.size, "fresh": fresh, "unverified": handle.unverified}, pieces


def _rows(body: dict[str, Any], name: str, *kinds: type | tuple[type, ...]) -> list[Any]:
    rows = body.get(name, [])
    if not isinstance(rows, list) or not all(
        isinstance(row, list)
        and len(row) == len(kinds)
        and all(map(isinstance, row, kinds))
        and all(0 <= value <= MAX_OFFSET for value in row if isinstance(value, int))
        for row in rows
    ):
        raise Invalid(f"'{name}' in the request's body is malformed")
    return rows
