"""The S3 dialect's calls on a bucket: HeadBucket, GetBucketLocation and both ListObjects. Objects go to `data.py`.

It is spoken under every route whose next step is a bucket: /s3, /gs, /az, and a source that names no bucket.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import quote

from aiohttp import web
from cachetools import LRUCache

from rangefetch import urls
from rangefetch.errors import Invalid, printable
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.http import checksums
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.target import Target
from rangefetch.origin.version import Version
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.listings import MAX_KEYS, Listings, NotListable, Page
from rangefetch.server.replies import Refusal, xml

_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
_UNSUPPORTED = {"versionId", "uploadId", "acl", "tagging", "attributes", "torrent"}
_OF_VERSION_1 = {"prefix", "delimiter", "marker", "max-keys", "encoding-type"}
_OF_SIGNATURES = re.compile("x-.*|AWSAccessKeyId|Signature|Expires", re.IGNORECASE)
_NOT_XML_TEXT = re.compile('[&<>"\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]')
_MOST_MARKERS = 256

READ_ONLY = (
    "this address is read-only. To save checkpoints, start the command with `rangefetch run --data PREFIX --`, which "
    "passes them on to the store, or give the writing client the store's own endpoint."
)


def bucket_of(call: Call) -> str | None:
    """The bucket's URL, if the path names no key. Raises for calls that would be misread as GetObject."""
    name, bucket, key = [*call.path.partition("?")[0][1:].split("/", 2), "", ""][:3]
    if key and "?" in call.path and (unsupported := _UNSUPPORTED & set(call.parameters)):
        raise Refusal(f"the S3 parameter {min(unsupported)} is not supported", 501)
    if key and "partNumber=" in call.path and call.parameters.get("partNumber", "1") != "1":
        raise Refusal("every object has only one part", 416)
    if not bucket:
        raise Refusal("buckets cannot be listed; name one", 501)
    return None if key else urls.normalize(f"{name}://{urls.decode(bucket)}/")


def wants_checksum(call: Call, target: Target) -> bool:
    """Whether S3 would send the object's checksum with its reply to this request."""
    headers = call.request.headers
    asked = headers.get(checksums.S3_MODE, "").upper() == "ENABLED"
    return asked and "Range" not in headers and not call.as_part and target.url.startswith("s3://")


def checksum_headers(version: Version) -> dict[str, str]:
    headers = {}
    for algorithm, value in (version.digests or {}).items():
        name, _, part_size = algorithm.partition("/")
        parts = f"-{-(-version.size // int(part_size))}" if part_size else ""
        headers[checksums.S3_PREFIX + name] = checksums.as_base64(value) + parts
        headers[f"{checksums.S3_PREFIX}type"] = "COMPOSITE" if part_size else "FULL_OBJECT"
    return headers


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(int(min(max(seconds, 0), 1e10)), UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")


def page_size(text: str | None) -> int:
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 12):
        raise Invalid(f"the page size '{printable(text)}' is not a number")
    return min(int(text or MAX_KEYS), MAX_KEYS)


def _document(body: str) -> web.Response:
    return web.Response(body=xml(body), content_type="application/xml", headers={"x-amz-bucket-region": "us-east-1"})


class BucketRoutes:
    def __init__(self, listings: Listings, resolver: TargetResolver, access: Access) -> None:
        self._listings = listings
        self._resolver = resolver
        self._access = access
        self._tokens: LRUCache[tuple[str, ...], str] = LRUCache(_MOST_MARKERS)
        """By marker. Otherwise a store that cannot skip would be listed from its start for each page."""

    async def serve(self, call: Call, bucket: str) -> web.StreamResponse:
        parameters = call.parameters
        self._access.require_some_of(call.listener, self._resolver.resolve(bucket))
        if call.request.method == "HEAD" or "location" in parameters:
            return _document(f"<LocationConstraint {_NAMESPACE}/>")
        second = parameters.get("list-type") == "2"
        if not second and not all(name in _OF_VERSION_1 or _OF_SIGNATURES.fullmatch(name) for name in parameters):
            raise Refusal(
                "of the calls on a bucket, only HeadBucket, GetBucketLocation and ListObjects are served", 501
            )
        prefix, delimiter, after = (
            parameters.get(name, "") for name in ("prefix", "delimiter", "start-after" if second else "marker")
        )
        token = parameters.get("continuation-token") if second else self._tokens.get((bucket, prefix, delimiter, after))
        query = ListQuery(prefix, page_size(parameters.get("max-keys")), delimiter, token or "", after)
        try:
            page = await self._listings.page(call, bucket, query)
        except NotListable:
            if query.most > 1:
                raise
            page = Page()  # S3 clients ask this way whether a key that they did not find is a folder.
        if second:
            keys, count = {"StartAfter": after or None}, len(page.objects) + len(page.folders)
            fields = {"KeyCount": count, "ContinuationToken": token, "NextContinuationToken": page.token}
        else:
            last = max([*page.folders, *(item.key for item in page.objects)]) if page.token else None
            keys, fields = {"Marker": after, "NextMarker": last}, {}
            if page.token and last:
                self._tokens[bucket, prefix, delimiter, last] = page.token
        fields = {"Name": urls.split(bucket)[1], "MaxKeys": query.most, **fields}
        keys = {"Prefix": prefix, "Delimiter": delimiter or None, **keys}
        return _document(_render(page, fields, keys, parameters.get("encoding-type") == "url"))


def _text(text: object) -> str:
    return _NOT_XML_TEXT.sub(lambda found: f"&#{ord(found[0])};", str(text))


def _render(page: Page, fields: Mapping[str, object], keys: Mapping[str, str | None], encoded: bool) -> str:
    """A field or key that is None is left out."""

    def element(name: str, text: object) -> str:
        return f"<{name}>{_text(text)}</{name}>"

    def key(name: str, text: str) -> str:
        return element(name, quote(text, errors="replace") if encoded else text)

    fields = {**fields, "IsTruncated": "true" if page.token else "false", "EncodingType": "url" if encoded else None}
    parts = [element(name, value) for name, value in fields.items() if value is not None]
    parts += [key(name, text) for name, text in keys.items() if text is not None]
    parts += [
        f"<Contents>{key('Key', item.key)}{element('LastModified', timestamp(item.modified))}"
        f"<ETag>&quot;{_text(item.etag)}&quot;</ETag>{element('Size', item.size)}"
        "<StorageClass>STANDARD</StorageClass></Contents>"
        for item in page.objects
    ]
    parts += [f"<CommonPrefixes>{key('Prefix', folder)}</CommonPrefixes>" for folder in page.folders]
    return f"<ListBucketResult {_NAMESPACE}>{''.join(parts)}</ListBucketResult>"
