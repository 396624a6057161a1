"""Answering another daemon that has this one as its parent. `origin/stores/parent.py` is the other side."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from rangefetch import protocol, urls
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import GaveUp, Reader
from rangefetch.engine.reads import Condition, Reads, gather
from rangefetch.engine.versions import Versions
from rangefetch.errors import Invalid
from rangefetch.forbidden import Forbidden
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.version import Version
from rangefetch.protocol import header, routes
from rangefetch.ranges import page_floor, parse_range
from rangefetch.server import data
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.shards.siblings import Siblings

_AT_ONCE = 32  # A reply is whole in memory, for its checksum.


class _Options(msgspec.Struct):
    endpoint: str | None
    source: bool
    background: bool
    doubting: bool
    digests: bool
    refetch: bool
    privileged: bool
    known: dict[str, Any] | None


class ChildRoutes:
    def __init__(
        self, reads: Reads, versions: Versions, resolver: TargetResolver, access: Access, siblings: Siblings
    ) -> None:
        self._siblings = siblings
        self._reads = reads
        self._versions = versions
        self._resolver = resolver
        self._access = access
        self._sending = asyncio.Semaphore(_AT_ONCE)

    @contextlib.asynccontextmanager
    async def _turn(self, seconds: float) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._sending.acquire(), seconds)
        except TimeoutError:
            raise GaveUp("the parent is busy with other large reads") from None  # The child will ask again.
        try:
            yield
        finally:
            self._sending.release()

    async def serve(self, call: Call) -> web.StreamResponse:
        request = call.request
        wanted = parse_range(request.headers.get("Range", ""))
        try:
            options = msgspec.json.decode(request.headers[header.CHILD], type=_Options)
            known = Version.from_json(options.known) if options.known else None
        except (msgspec.MsgspecError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Invalid(f"the {header.CHILD} header is malformed") from None
        if wanted is None or wanted.end is None or wanted.end - wanted.start > routes.MAX_HOP:
            raise Invalid(f"a child daemon must ask for one range of at most {routes.MAX_HOP} bytes")
        # The child has applied its own sources, except for one that has no other URL than its name.
        by_name = options.source or (options.endpoint is None and call.path.startswith("/s3/"))
        target = self._resolver.resolve(urls.from_route(call.path), options.endpoint, by_name=by_name)
        privileged = self._access.privilege(call.listener, target) and options.privileged
        if not options.privileged and target.replicas[0].site.has_credentials:
            raise Forbidden(f"{target} needs credentials. List it with --allow on the node to read it over TCP there.")
        reader = call.reader(privileged, not options.background).of(target)
        reader = reader._replace(via=reader.via or frozenset({"child"}), wants_verified=False)
        start, end, verifier = wanted.start, wanted.end, self._reads.verifier

        async def respond(handle: ObjectHandle) -> web.StreamResponse:
            await verifier.require_sound(handle, reader, 0, 0)
            if options.digests:
                await verifier.describe(handle, reader)
            if options.refetch:
                await verifier.distrust_for_child(handle, call.caller, page_floor(start), end)
            return await self._reply(call, handle, reader, start, end)

        if options.refetch:
            self._siblings.require(target.key)
        if options.doubting:
            await self._versions.await_verdict(await self._reads.open(target, reader, (start, end)), reader)
        condition = Condition(lambda handle: known.admits(handle.version), asks_origin=True) if known else None
        return await self._reads.serve(target, reader, (start, end), condition, respond)

    async def _reply(
        self, call: Call, handle: ObjectHandle, reader: Reader, start: int, end: int
    ) -> web.StreamResponse:
        request, size = call.request, handle.record.size
        end = max(min(end, size), start)
        with contextlib.closing(self._reads.verifier.plain_cursor(handle, reader, start, end)) as cursor:
            async with self._turn(reader.deadline / 2) if end - start > 256 * 1024 else contextlib.nullcontext():
                pieces = await gather(cursor)
                claim = json.dumps(handle.version.to_json())
                headers = data.describe(handle) | {
                    header.PROTOCOL: str(protocol.NUMBER),
                    header.VERSION: claim,
                    header.CHECKSUM: header.checksum(claim, start, pieces),
                    "Content-Range": f"bytes {start}-{end - 1}/{size}" if pieces else f"bytes */{size}",
                    "Content-Length": str(end - start),
                }
                reply = web.StreamResponse(status=206 if pieces else 416, headers=headers)
                await reply.prepare(request)
                for piece in pieces:
                    try:
                        async with asyncio.timeout(10):  # A live child reads its reply at once.
                            await reply.write(piece)
                    except TimeoutError:
                        raise ConnectionResetError from None
        return reply
