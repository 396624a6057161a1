"""The calls of Google Cloud Storage's JSON API that read, for loaders that take STORAGE_EMULATOR_HOST.

Google's clients stay on one version of an object by its generation. Where the store gives none, as an emulator or a
mirror may not, the daemon makes one up from its own name for the version.
"""

import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web

from rangefetch import urls
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import Reads
from rangefetch.engine.versions import Versions
from rangefetch.errors import Error, Invalid, NotFound, Unavailable, printable
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.http.checksums import as_base64
from rangefetch.origin.http.responses import http_time
from rangefetch.origin.resolver import TargetResolver, key_of
from rangefetch.origin.target import Target
from rangefetch.protocol import routes
from rangefetch.ranges import PAGE
from rangefetch.server import data
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.listings import Entry, Listings
from rangefetch.server.replies import ConditionFailed, Refusal
from rangefetch.server.s3 import page_size, timestamp
from rangefetch.shards.siblings import Siblings

_PATH = re.compile(rf"{routes.GCS}(?:/download)?/storage/v1/b/([^/?]+)(?:/(o)(?:/([^?]*))?)?(?:\?.*)?")
_GLOB = re.compile(r"([^*?\[{]*)(\*\*?)([^*?\[{]*)")
_UNSUPPORTED = {
    *("ifGenerationNotMatch", "ifMetagenerationMatch", "ifMetagenerationNotMatch"),
    *("versions", "startOffset", "endOffset"),
}
_MADE_UP = 1 << 62  # Google's own are times in microseconds, far below this.
_HASHES = {"crc32c": "crc32c", "md5": "md5Hash"}
_PIECE = 256 * 1024


class _OtherGeneration(Exception):
    def __init__(self, handle: ObjectHandle) -> None:
        self.handle = handle


def _parts(call: Call) -> tuple[str, bool, str]:
    """The bucket, whether the call is about objects, and the key."""
    if (match := _PATH.fullmatch(call.path)) is None:
        raise Refusal("of Google Cloud Storage's calls, only those that read and list objects are served", 501)
    if unsupported := _UNSUPPORTED & set(call.parameters):
        raise Refusal(f"the parameter {min(unsupported)} is not supported", 501)
    return urls.decode(match[1]), bool(match[2]), urls.decode(match[3] or "")


def is_download(call: Call) -> bool:
    return call.parameters.get("alt") == "media"


@dataclass
class GcsRoutes:
    _reads: Reads
    _versions: Versions
    _objects: data.ObjectRoutes
    _listings: Listings
    _resolver: TargetResolver
    _access: Access
    _siblings: Siblings

    async def serve(self, call: Call) -> web.StreamResponse:
        bucket, of_objects, key = _parts(call)
        target, parameters = self._resolver.from_route(f"/gs/{urls.encode(f'{bucket}/{key}')}"), call.parameters
        if key:
            reader = call.reader(self._access.privilege(call.listener, target))
            answer = partial(self._download, call, reader) if is_download(call) else partial(_metadata, bucket, key)
            return await self._serve_object(call, target, reader, answer)
        self._access.require_some_of(call.listener, target)
        if not of_objects:
            return web.json_response({"kind": "storage#bucket", "name": bucket})
        fits = _matcher(parameters.get("matchGlob", "**"))
        prefix, delimiter, token = (parameters.get(name, "") for name in ("prefix", "delimiter", "pageToken"))
        query = ListQuery(prefix, page_size(parameters.get("maxResults")), delimiter, token)
        page = await self._listings.page(call, f"gs://{bucket}/", query)
        items = [_resource(bucket, item) for item in page.objects if fits(item.key)]
        listing = {"kind": "storage#objects", "items": items, "prefixes": list(filter(fits, page.folders))}
        return web.json_response(listing | ({"nextPageToken": page.token} if page.token else {}))

    async def _serve_object(
        self, call: Call, target: Target, reader: Reader, answer: data.Respond
    ) -> web.StreamResponse:
        """With the generation that the call names, or else with the current one."""
        chosen, required = _number(call, "generation") or None, _number(call, "ifGenerationMatch")
        wanted = required if chosen is None else chosen

        async def respond(handle: ObjectHandle) -> web.StreamResponse:
            if wanted is not None and wanted not in _generations(handle):
                raise _OtherGeneration(handle)
            if required not in (None, wanted):
                raise _not_met(handle, required)
            await self._reads.verifier.describe(handle, reader)
            return await answer(handle)

        async def serve(target: Target) -> web.StreamResponse:
            if is_download(call):
                return await self._objects.serve(call, target, reader, respond)
            return await respond(await self._versions.open(target, reader, 0, PAGE))

        kept_by_the_store = chosen is not None and chosen < _MADE_UP and not self._versions.is_fixed(target)
        try:
            if kept_by_the_store and (current := await self._current_elsewhere(target, reader, wanted)):
                raise _OtherGeneration(current)
            return await serve(target)
        except NotFound:
            if not kept_by_the_store:
                raise
        except _OtherGeneration as other:
            if not kept_by_the_store:  # The reader may know of a newer one than the daemon does.
                await self._versions.await_verdict(other.handle, reader)
        try:
            return await serve(_at_generation(target, str(chosen)) if kept_by_the_store else target)
        except _OtherGeneration as other:
            raise self._versions.pinned.explain(other.handle, _not_met(other.handle, wanted)) from None

    async def _current_elsewhere(self, target: Target, reader: Reader, wanted: int | None) -> ObjectHandle | None:
        """Another shard's object, if it has another generation. Its owner would only hand the request back."""
        if self._siblings.place.owns(target.key):
            return None
        if (handle := await self._versions.stored(target)) is None or wanted not in _generations(handle):
            await self._versions.version_of(target, reader)
            handle = await self._versions.stored(target)
        return handle if handle and wanted not in _generations(handle) else None

    async def _download(self, call: Call, reader: Reader, handle: ObjectHandle) -> web.StreamResponse:
        version = handle.version
        hashes = [f"{name}={as_base64(value)}" for name, value in (version.digests or {}).items() if name in _HASHES]
        label = {
            "X-Goog-Generation": str(_generations(handle)[0]),
            "X-Goog-Stored-Content-Encoding": version.encoding or "identity",
            "X-Goog-Stored-Content-Length": str(version.size),
        } | ({"X-Goog-Hash": ",".join(hashes)} if hashes else {})
        if version.encoding == "gzip" and "gzip" not in call.request.headers.get("Accept-Encoding", "").lower():
            return await self._unpacked(call, reader, handle, label)
        encoding = {"Content-Encoding": version.encoding} if version.encoding else {}
        return await self._objects.reply(call, handle, reader, label | encoding)

    async def _unpacked(
        self, call: Call, reader: Reader, handle: ObjectHandle, label: dict[str, str]
    ) -> web.StreamResponse:
        """As Google does for a client that does not accept gzip: the whole object, whatever the range."""
        reply = web.StreamResponse(headers=label | {"Content-Type": "application/octet-stream"})
        if call.request.method == "HEAD":
            return reply
        unpacker = zlib.decompressobj(wbits=31)
        try:
            with contextlib.closing(await self._reads.cursor(handle, reader, 0, handle.record.size)) as cursor:
                while cursor.position < cursor.end:
                    packed = bytes(await cursor.next(_PIECE))
                    text = b"?"
                    while packed or (text and not unpacker.eof):
                        unpacker = zlib.decompressobj(wbits=31) if unpacker.eof else unpacker  # Another member follows.
                        text = unpacker.decompress(packed, _PIECE)
                        packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
                        await reply.prepare(call.request)
                        await reply.write(text)
            if not unpacker.eof:
                raise zlib.error("it is cut short")
        except (Error, zlib.error) as error:
            cause = error if isinstance(error, Error) else Unavailable(f"{handle}: it is not valid gzip: {error}")
            if reply.prepared:
                raise data.FailedAfterHeaders from cause
            raise cause from None
        return reply


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20


def _number(call: Call, name: str) -> int | None:
    if (text := call.parameters.get(name)) is not None and not _is_number(text):
        raise Invalid(f"{name} '{printable(text, 40)}' is not a number")
    return None if text is None else int(text)


def _named(etag: str, label: str) -> list[int]:
    """The generations that stand for a version. The first is the one to give out."""
    own = [int(label)] if _is_number(label) else []
    return [*own, _MADE_UP + (int(etag[-16:], 16) >> 2)]


def _generations(handle: ObjectHandle) -> list[int]:
    """A store that does not say which generation it has sent is trusted to have sent the one that was asked for."""
    return _named(handle.record.version_id, handle.version.identity or handle.target.replicas[0].revision)


def _at_generation(target: Target, generation: str) -> Target:
    """An old generation is cached as an object of its own, beside the current one."""
    return replace(
        target, key=key_of(generation, target.key), replicas=(replace(target.replicas[0], revision=generation),)
    )


def _not_met(handle: ObjectHandle, wanted: int | None) -> Error:
    return ConditionFailed(f"{handle}: generation {wanted} was asked for, and it has {_generations(handle)[0]}.")


async def _metadata(bucket: str, key: str, handle: ObjectHandle) -> web.StreamResponse:
    version, modified = handle.version, http_time(data.describe(handle)["Last-Modified"]) or 0.0
    entry = Entry(key, version.size, modified, handle.record.version_id, str(_generations(handle)[0]), version.encoding)
    hashes = {_HASHES[name]: as_base64(value) for name, value in (version.digests or {}).items() if name in _HASHES}
    return web.json_response(_resource(bucket, entry) | hashes)


def _resource(bucket: str, item: Entry) -> dict[str, str]:
    facts = {"size": str(item.size), "etag": item.etag, "updated": timestamp(item.modified)}
    facts |= {"generation": str(_named(item.etag, item.identity)[0])}
    facts |= {"contentEncoding": item.encoding} if item.encoding else {}
    return {"kind": "storage#object", "bucket": bucket, "name": item.key, **facts}


def _matcher(glob: str) -> Callable[[str], object]:
    if (match := _GLOB.fullmatch(glob)) is None:
        raise Refusal("matchGlob is supported only with a single * or **", 501)
    start, stars, end = match.groups()
    return re.compile(re.escape(start) + (".*" if stars == "**" else "[^/]*") + re.escape(end), re.DOTALL).fullmatch
