"""The S3 dialect's calls on a bucket: HeadBucket, GetBucketLocation and ListObjectsV2. Objects go to `data.py`."""

from urllib.parse import parse_qsl, quote
from xml.sax.saxutils import escape

from aiohttp import web

from rangefetch import schemes, urls
from rangefetch.engine.engine import Engine
from rangefetch.errors import Denied, Invalid, printable
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.target import Target
from rangefetch.origin.version import Validator, Version
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.replies import Refusal, xml

_NAMESPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
_MAX_KEYS = 1000
_UNSUPPORTED = {"versionId", "partNumber", "uploadId", "acl", "tagging", "attributes", "torrent"}

NOT_LISTABLE = "cannot be listed: only S3 has listings. Name the files, or use a brace range."
READ_ONLY = (
    "rangefetch is read-only. Checkpoints and other writes need an S3 endpoint of their own: give the writing "
    "client the real endpoint, rather than setting AWS_ENDPOINT_URL for the whole process."
)


def _parameters(path: str) -> dict[str, str]:
    return dict(parse_qsl(path.partition("?")[2], keep_blank_values=True))


def bucket_of(path: str) -> str | None:
    """The bucket, if a path under /s3 names no key. Raises for calls that would be misread as GetObject."""
    bucket, _, key = path.partition("?")[0].removeprefix("/s3").removeprefix("/").partition("/")
    if key and "?" in path and (unsupported := _UNSUPPORTED & set(_parameters(path))):
        raise Refusal(f"the S3 parameter {min(unsupported)} is not supported", 501)
    if not bucket:
        raise Refusal("buckets cannot be listed; name one", 501)
    return None if key else urls.split(urls.normalize(f"s3://{urls.decode(bucket)}"))[1]


def _document(body: str) -> web.Response:
    return web.Response(body=xml(body), content_type="application/xml", headers={"x-amz-bucket-region": "us-east-1"})


class BucketRoutes:
    def __init__(self, engine: Engine, resolver: TargetResolver, access: Access) -> None:
        self._engine = engine
        self._resolver = resolver
        self._access = access

    async def serve(self, call: Call, bucket: str) -> web.StreamResponse:
        parameters, resolver = _parameters(call.path), self._resolver
        if not (resolver.is_source(bucket) or self._access.sees_bucket(call.listener, bucket)):
            raise Denied(f"s3://{bucket} is not served over TCP. Start the daemon with --allow s3://{bucket}/.")
        if call.request.method == "HEAD" or "location" in parameters:
            return _document(f"<LocationConstraint {_NAMESPACE}/>")
        if parameters.get("list-type") != "2":
            raise Refusal(
                "of the calls on a bucket, only HeadBucket, GetBucketLocation and ListObjectsV2 are served", 501
            )
        count = parameters.get("max-keys", str(_MAX_KEYS))
        if not (count.isascii() and count.isdigit() and len(count) < 12):
            raise Invalid(f"max-keys '{printable(count)}' is not a number")
        most = min(int(count), _MAX_KEYS)
        page = await self.listing(call, bucket, parameters, most)
        return _document(_render(bucket, parameters, most, page))

    async def listing(self, call: Call, bucket: str, parameters: dict[str, str], most: int = _MAX_KEYS) -> ListPage:
        """One page, with keys relative to `bucket`, which may be a source's name."""
        resolver, prefix = self._resolver, parameters.get("prefix", "")
        target = resolver.resolve(urls.normalize(f"s3://{bucket}/{prefix}"))
        if target.source is None and resolver.resolve(f"{target.url}/").source is not None:
            target = Target(
                target.key, resolver.resolve(f"{target.url}/").replicas
            )  # A source's prefix, less its slash.
            real = f"s3://{bucket}/{prefix}"
        else:
            real = target.url
            self._access.privilege(
                call.listener, target if target.source or prefix.endswith("/") else resolver.resolve(f"{real}/")
            )
        if not schemes.of(real).listable:
            if most <= 1:
                return ListPage()  # S3 clients ask this way whether a key that they did not find is a folder.
            raise Refusal(f"{target} {NOT_LISTABLE}", 501)
        real_prefix = urls.split(real)[2][1:]
        root, after = real_prefix.removesuffix(prefix), parameters.get("start-after", "")
        delimiter, token = parameters.get("delimiter", ""), parameters.get("continuation-token", "")
        query = ListQuery(real_prefix, most, delimiter, token, after and root + after)
        page = await self._engine.listing(target, call.reader(), query)
        endpoint = target.replicas[0].site.endpoint

        def visible(key: str) -> Target | None:
            try:
                found = resolver.resolve(f"{urls.origin_of(real)}/{key}", endpoint)
                return found if key.startswith(root) and self._access.privilege(call.listener, found) else None
            except Denied:
                return None

        items = [_as_served(item, found, root) for item in page.objects if (found := visible(item.key))]
        return ListPage(items, [folder[len(root) :] for folder in page.folders if visible(folder)], page.token)


def _as_served(item: ListedObject, target: Target, root: str) -> ListedObject:
    """With the ETag that a GET will have, since s3fs sends a listing's ETag back in If-Match."""
    validator = Validator() if target.immutable else Validator.of({"ETag": item.etag})
    etag = target.key + Version(item.size, {"": validator}).fingerprint
    return ListedObject(item.key[len(root) :], item.size, item.modified, etag)


def _render(bucket: str, parameters: dict[str, str], most: int, page: ListPage) -> str:
    encoded = parameters.get("encoding-type") == "url"

    def element(name: str, text: object, *, key: bool = False) -> str:
        value = quote(str(text), errors="replace") if key and encoded else escape(printable(str(text), 4096))
        return f"<{name}>{value}</{name}>"

    parts = [
        element("Name", bucket),
        element("Prefix", parameters.get("prefix", ""), key=True),
        element("MaxKeys", most),
        element("KeyCount", len(page.objects) + len(page.folders)),
        element("IsTruncated", "true" if page.token else "false"),
    ]
    optional = (
        ("Delimiter", parameters.get("delimiter"), True),
        ("StartAfter", parameters.get("start-after"), True),
        ("ContinuationToken", parameters.get("continuation-token"), False),
        ("NextContinuationToken", page.token, False),
        ("EncodingType", "url" if encoded else None, False),
    )
    parts += [element(name, text, key=key) for name, text, key in optional if text]
    for item in page.objects:
        modified = element("LastModified", item.modified or "1970-01-01T00:00:00.000Z")
        parts.append(
            f"<Contents>{element('Key', item.key, key=True)}{modified}<ETag>&quot;{item.etag}&quot;</ETag>"
            f"{element('Size', item.size)}<StorageClass>STANDARD</StorageClass></Contents>"
        )
    parts += [f"<CommonPrefixes>{element('Prefix', folder, key=True)}</CommonPrefixes>" for folder in page.folders]
    return f"<ListBucketResult {_NAMESPACE}>{''.join(parts)}</ListBucketResult>"
