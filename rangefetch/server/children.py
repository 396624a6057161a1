"""Answering another daemon that has this one as its parent. `origin/stores/parent.py` is the other side."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import replace

from aiohttp import web

from rangefetch import protocol, urls
from rangefetch.engine.engine import Engine
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import GaveUp, Reader
from rangefetch.engine.verifier import Verifier
from rangefetch.engine.versions import Versions
from rangefetch.errors import Invalid, ObjectChanged
from rangefetch.forbidden import Forbidden
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.version import Version
from rangefetch.protocol import header, routes
from rangefetch.ranges import page_floor, parse_range
from rangefetch.server import data
from rangefetch.server.access import Access
from rangefetch.server.call import Call

_AT_ONCE = 32  # A reply is whole in memory, for its checksum.
_VERSIONS = 3


class ChildRoutes:
    def __init__(
        self, engine: Engine, verifier: Verifier, versions: Versions, resolver: TargetResolver, access: Access
    ) -> None:
        self._engine = engine
        self._verifier = verifier
        self._versions = versions
        self._resolver = resolver
        self._access = access
        self._sending = asyncio.Semaphore(_AT_ONCE)

    @contextlib.asynccontextmanager
    async def _turn(self, patience: float) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._sending.acquire(), patience)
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
            options = json.loads(request.headers[header.CHILD])
            known = Version.from_json(options["known"]) if options["known"] else None
            endpoint = str(options["endpoint"]) if options["endpoint"] else None
            trusted, urgent = bool(options["privileged"]), not options["background"]
            of_source, doubting = bool(options["source"]), bool(options["doubting"])
            wants_digests, refetches = bool(options["digests"]), bool(options["refetch"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Invalid(f"the {header.CHILD} header is malformed") from None
        if wanted is None or wanted.end is None or wanted.end - wanted.start > routes.MAX_HOP:
            raise Invalid(f"a child daemon must ask for one range of at most {routes.MAX_HOP} bytes")
        # The child has applied its own sources, except for one that has no other URL than its name.
        by_name = of_source or (endpoint is None and call.path.startswith("/s3/"))
        url = urls.from_route(call.path)
        target = self._resolver.resolve(url, endpoint, by_name=by_name)
        reader = call.reader(self._access.privilege(call.listener, target) and trusted, urgent).of(target)
        if not trusted and target.replicas[0].site.has_credentials:
            raise Forbidden(f"{target} needs credentials. List it with --allow on the node to read it over TCP there.")
        reader = replace(reader, via=reader.via or frozenset({"child"}))
        start, end = wanted.start, wanted.end
        handle = await self._versions.open(target, reader, start, end)
        if doubting or (known is not None and not known.admits(handle.version)):
            handle = await self._versions.await_verdict(handle, reader)  # Either of the two may be out of date.
            if known is not None and not known.admits(handle.version):
                raise ObjectChanged(f"{target}: it is now {handle.version}, where it was {known}.")
        await self._verifier.require_sound(handle, reader, 0, 0)
        if wants_digests:
            await self._verifier.describe(handle, reader)
        if refetches:
            await self._verifier.distrust_for_child(handle, page_floor(start), end)
        # A child that knows no version yet wants the current one, and this very read may reveal a newer one.
        for _ in range(_VERSIONS - 1 if known is None else 0):
            with contextlib.suppress(ObjectChanged):
                return await self._reply(call, handle, reader, start, end)
            handle = await self._versions.open(target, reader, start, end)
        return await self._reply(call, handle, reader, start, end)

    async def _reply(
        self, call: Call, handle: ObjectHandle, reader: Reader, start: int, end: int
    ) -> web.StreamResponse:
        request, size = call.request, handle.record.size
        end = max(min(end, size), start)
        with contextlib.closing(self._engine.read(handle, reader, start, end)) as cursor:
            async with self._turn(reader.deadline / 2) if end - start > 256 * 1024 else contextlib.nullcontext():
                pieces = await data.gather(cursor)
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
