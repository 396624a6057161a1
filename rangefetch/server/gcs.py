"""The calls of Google Cloud Storage's JSON API that read, for loaders that take STORAGE_EMULATOR_HOST."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from rangefetch import urls
from rangefetch.engine.versions import Versions
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.http.responses import http_time
from rangefetch.origin.resolver import TargetResolver
from rangefetch.protocol import routes
from rangefetch.ranges import PAGE
from rangefetch.server import data
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.listings import Entry, Listings
from rangefetch.server.replies import Refusal
from rangefetch.server.s3 import page_size, timestamp

_PATH = re.compile(rf"{routes.GCS}(?:/download)?/storage/v1/b/([^/?]+)(?:/(o)(?:/([^?]*))?)?(?:\?.*)?")
_GLOB = re.compile(r"([^*?\[{]*)(\*\*?)([^*?\[{]*)")
_UNSUPPORTED = {"generation", "ifGenerationMatch", "ifMetagenerationMatch", "versions", "startOffset", "endOffset"}


def _parts(call: Call) -> tuple[str, bool, str]:
    """The bucket, whether the call is about objects, and the key."""
    if (match := _PATH.fullmatch(call.path)) is None:
        raise Refusal("of Google Cloud Storage's calls, only those that read and list objects are served", 501)
    if unsupported := _UNSUPPORTED & set(call.parameters):
        raise Refusal(f"the parameter {min(unsupported)} is not supported", 501)
    return urls.decode(match[1]), bool(match[2]), urls.decode(match[3] or "")


def download_route(call: Call) -> str | None:
    """The daemon's own route for the object, if the call asks for its bytes."""
    bucket, _, key = _parts(call)
    return f"/gs/{urls.encode(f'{bucket}/{key}')}" if key and call.parameters.get("alt") == "media" else None


@dataclass
class GcsRoutes:
    _versions: Versions
    _listings: Listings
    _resolver: TargetResolver
    _access: Access

    async def serve(self, call: Call) -> web.StreamResponse:
        """The metadata of a bucket or of an object, or a listing."""
        bucket, of_objects, key = _parts(call)
        target, parameters = self._resolver.from_route(f"/gs/{urls.encode(f'{bucket}/{key}')}"), call.parameters
        if key:
            handle = await self._versions.open(
                target, call.reader(self._access.privilege(call.listener, target)), 0, PAGE
            )
            modified = http_time(data.describe(handle)["Last-Modified"]) or 0.0
            return web.json_response(_resource(bucket, Entry(key, handle.record.size, modified, handle.record.etag)))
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


def _resource(bucket: str, item: Entry) -> dict[str, str]:
    facts = {"size": str(item.size), "etag": item.etag, "updated": timestamp(item.modified)}
    return {"kind": "storage#object", "bucket": bucket, "name": item.key, **facts}


def _matcher(glob: str) -> Callable[[str], object]:
    if (match := _GLOB.fullmatch(glob)) is None:
        raise Refusal("matchGlob is supported only with a single * or **", 501)
    start, stars, end = match.groups()
    return re.compile(re.escape(start) + (".*" if stars == "**" else "[^/]*") + re.escape(end), re.DOTALL).fullmatch
