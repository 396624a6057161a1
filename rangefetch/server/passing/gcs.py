"""Google Cloud Storage's requests. Its clients send an emulator no token, so the daemon adds its own."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from rangefetch import urls
from rangefetch.origin.stores.gcs import GcsBackend
from rangefetch.protocol import routes
from rangefetch.server.call import Call
from rangefetch.server.passing.passage import MOST_KEPT, READS, Passage, as_sent

_READ = re.compile(rf"{routes.GCS}(?:/download)?/storage/v1/b/([^/?]+)/o(?:/([^/?]*))?(?:\?.*)?")
_OBJECT = re.compile(r"/b/([^/?\s]+)/o/([^/?\s]+)(?:/compose)?(?=[?\s]|$)")
_SERVED = {
    *("alt", "generation", "ifGenerationMatch", "projection", "prettyPrint", "fields", "userProject"),
    *("prefix", "delimiter", "pageToken", "maxResults", "matchGlob"),
}


def plain_read(call: Call) -> tuple[str, str | None] | None:
    """The route of the object or folder, and a listing's prefix, if the daemon could answer the request itself."""
    match, parameters = _READ.fullmatch(call.path), call.parameters
    if match is None or call.request.method not in READS or not parameters.keys() <= _SERVED:
        return None
    if match[2]:
        return f"/gs/{match[1]}/{match[2]}", None
    folder, slash, rest = parameters.get("prefix", "").rpartition("/")
    return f"/gs/{match[1]}/{urls.encode(folder + slash)}", rest


async def passage(call: Call, backend: GcsBackend, run_address: str) -> Passage:
    path, store = call.path.removeprefix(routes.GCS), backend.address
    sent, writes = as_sent(call.request, store + path), call.request.method not in READS
    if "authorization" not in sent.headers:
        sent.headers.update(await backend.headers_to_write())
    if is_batch := path.startswith("/batch/"):  # Its body has the address of each request.
        body = (await call.body(MOST_KEPT)).replace(run_address.encode(), store.encode())
        sent = sent._replace(headers=sent.headers | {"content-length": str(len(body))}, body=_once(body))

    def written(request: bytes, reply: bytes) -> Iterator[str]:
        for bucket, key in _OBJECT.findall(request.decode(errors="replace") if is_batch else path):
            yield f"/gs/{bucket}/{key}"
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # Only the reply names what was uploaded.
            resource = json.loads(reply)
            yield "/gs/" + urls.encode("{bucket}/{name}".format_map(resource.get("resource", resource)))

    what = urls.redact(store + path)
    return Passage(
        sent,
        what,
        written if writes else None,
        keeps_request=is_batch,
        keeps_reply=writes,
        addresses=(store, run_address),
    )


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
