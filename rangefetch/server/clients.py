"""The control routes that the Python client reads with."""

import asyncio
import contextlib
import json
from typing import Any

from aiohttp import web

from rangefetch import release, urls
from rangefetch.cache.record import KEY_LENGTH
from rangefetch.engine.objects import Opened
from rangefetch.errors import Error, Invalid, OutOfRange
from rangefetch.protocol import routes
from rangefetch.protocol.segment import FORMAT
from rangefetch.ranges import MAX_OFFSET, SEGMENT, merge, page_ceil, page_floor
from rangefetch.server import data, replies, s3
from rangefetch.server.call import Call


async def hello(call: Call) -> dict[str, Any]:
    return {
        "version": release.VERSION,
        "deadline": call.engine.settings.deadline,
        "format": FORMAT,
        "objects": call.engine.cache.store.objects,
        "sources": [source.name for source in call.engine.settings.sources],
    }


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


async def hits(call: Call) -> dict[str, Any]:
    """What a client has read from the cache's files itself, so that metrics, eviction and plans stay true."""
    body, engine = await call.json(), call.engine
    for etag, number, count in _rows(body, "segments", str, int, int):
        engine.stats.direct += count
        if part := engine.cache.ledger.find(etag, number):
            engine.cache.ledger.touch(part.owner.record, number, min(count, SEGMENT))
    for etag, start, end in _rows(body, "latest", str, int, int):
        engine.tell(etag[:KEY_LENGTH], start, end)
    return {}


async def listing(call: Call) -> dict[str, Any]:
    body = await call.json()
    url = urls.normalize(str(body.get("prefix")))
    scheme, _, rest = url.partition("://")
    if scheme in (*urls.WEB, "hf") or (
        scheme != "s3" and not call.engine.origins.targets.resolve(url).url.startswith("s3://")
    ):
        raise Invalid(
            f"{urls.redact(url)} cannot be listed: only S3 has listings. Name the files, or use a brace range."
        )
    if scheme == "s3":
        bucket, _, prefix = rest.partition("/")
        base, spell = f"s3://{bucket}/", str
    else:
        bucket, prefix, base, spell = scheme, urls.decode(rest), f"{scheme}://", urls.encode  # type: ignore[assignment]
    parameters = {
        "prefix": prefix,
        "delimiter": "" if body.get("recursive") else "/",
        "continuation-token": str(body.get("token") or ""),
    }
    page = await s3.listing(call, bucket, parameters)
    entries = [(item.key, item.size) for item in page.items] + [(folder, None) for folder in page.folders]
    return {
        "entries": [(base + spell(key), size) for key, size in sorted(entries, key=lambda entry: entry[0])],
        "token": page.token,
    }


async def read(call: Call) -> web.StreamResponse:
    """Many ranges, fetched together and sent in order: for each, a line of JSON and then its bytes.

    A line that describes an error ends the reply.
    """
    ranges = _rows(await call.json(), "ranges", str, int, int, (str, type(None)))
    if len(ranges) > routes.MAX_BATCH_RANGES or any(length > routes.MAX_BATCH_RANGE for _, _, length, _ in ranges):
        raise replies.Refusal(
            f"a batch has at most {routes.MAX_BATCH_RANGES} ranges, of {routes.MAX_BATCH_RANGE} bytes each", 413
        )
    engine, reader = call.engine, call.reader()
    wishes: dict[tuple[str, str | None], list[tuple[int, int]]] = {}
    for route, offset, length, etag in ranges:
        wishes.setdefault((route, etag), []).append((page_floor(offset), page_ceil(offset + length)))
    reply = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    with contextlib.ExitStack() as cleanup:

        async def prepare(route: str, etag: str | None, spans: list[tuple[int, int]]) -> Opened | Error:
            try:
                target = engine.origins.targets.resolve(urls.from_route(route))
                call.access.privilege(call.door, target)
                opened = await data.open_matching(call, target, reader, *(spans[0] if spans else (0, 0)), etag)
            except Error as error:
                return error
            for start, end in spans:
                if start < opened.record.size:
                    cursor = engine.read(opened, reader, start, min(end, opened.record.size))
                    await cleanup.enter_context(contextlib.closing(cursor)).plan(optional=True)
            return opened

        tasks = {wish: asyncio.create_task(prepare(*wish, merge(spans))) for wish, spans in wishes.items()}
        for task in tasks.values():
            cleanup.callback(task.cancel)
        await reply.prepare(call.request)
        for route, offset, length, etag in ranges:
            try:
                line, pieces = await _item(call, await tasks[route, etag], offset, length)
            except Error as error:
                engine.stats.failed_reads[replies.kind_of(error)] += 1
                line, pieces = {"error": replies.kind_of(error), "message": str(error)}, []
            await reply.write(b"".join([json.dumps(line).encode(), b"\n", *pieces]))
            if "error" in line:
                break
    return reply


async def _item(
    call: Call, opened: Opened | Error, offset: int, length: int
) -> tuple[dict[str, Any], list[bytes | memoryview]]:
    if isinstance(opened, Error):
        raise opened
    engine, record = call.engine, opened.record
    if offset + length > record.size:
        raise OutOfRange(f"{opened} bytes {offset}-{offset + length - 1}: the object has only {record.size} bytes")
    engine.tell(record.key, offset, offset + length)
    with contextlib.closing(engine.read(opened, call.reader(), offset, offset + length)) as cursor:
        pieces = await data.gather(cursor)
    return {"etag": record.etag, "size": record.size, "fresh": engine.objects.fresh_for(opened)}, pieces
