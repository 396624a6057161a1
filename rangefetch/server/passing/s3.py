"""S3's requests. The client has signed for the run's address, so the daemon signs again for the store's."""

import html
import re
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes

from rangefetch import urls
from rangefetch.origin.stores.s3 import S3Backend
from rangefetch.origin.stores.s3_passing import Claim
from rangefetch.server.call import Call
from rangefetch.server.passing.passage import READS, Passage, as_sent
from rangefetch.sources import Site

_SIGNATURE_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token")
_SIGNATURE_PARAMETERS = {
    *("x-amz-algorithm", "x-amz-credential", "x-amz-date", "x-amz-expires", "x-amz-signedheaders", "x-amz-signature"),
    *("x-amz-security-token", "awsaccesskeyid", "signature", "expires"),
}
_OF_A_READ = {"x-id", "partnumber", "x-amz-checksum-mode", *_SIGNATURE_PARAMETERS}
_OF_A_LISTING = {
    *("list-type", "prefix", "delimiter", "marker", "max-keys", "encoding-type", "continuation-token", "start-after"),
    *("fetch-owner", "x-id", *_SIGNATURE_PARAMETERS),
}
_BESIDE_THE_BYTES = {"uploads", "tagging", "acl", "retention", "legal-hold", "restore", "select"}
_KEY = re.compile(rb"<Key>([^<]*)</Key>")


def _steps(call: Call) -> tuple[str, str, str]:
    """The route's name, the bucket and the key, undecoded."""
    name, bucket, key = [*call.path.partition("?")[0][1:].split("/", 2), "", ""][:3]
    return name, bucket, key


def plain_read(call: Call) -> tuple[str, str | None] | None:
    """The route of the object or folder, and a listing's prefix, if the daemon could answer the request itself."""
    (name, bucket, key), method, parameters = _steps(call), call.request.method, call.parameters
    names = set(map(str.lower, parameters))
    if method not in READS or not bucket:
        return None
    if key:
        return (f"/{name}/{bucket}/{key}", None) if names <= _OF_A_READ else None
    if method == "GET" and names <= _OF_A_LISTING:
        folder, slash, rest = parameters.get("prefix", "").rpartition("/")
        return f"/{name}/{bucket}/{urls.encode(folder + slash)}", rest
    return None


def bucket_route(call: Call) -> str:
    return "/{}/{}/".format(*_steps(call))


async def passage(call: Call, backend: S3Backend, site: Site) -> Passage:
    (name, bucket, key), method = _steps(call), call.request.method
    pairs = parse_qsl(call.path.partition("?")[2], keep_blank_values=True, errors="surrogateescape")
    parameters = {name.lower(): value for name, value in pairs}
    sent = as_sent(call.request, "")
    claim = _claim(sent.headers, parameters)
    query = "&".join(
        "=".join(quote(text, safe="", errors="surrogateescape") for text in ((name, value) if value else (name,)))
        for name, value in pairs
        if name.lower() not in _SIGNATURE_PARAMETERS
    )
    headers = {name: value for name, value in sent.headers.items() if name not in _SIGNATURE_HEADERS}
    target = quote(unquote_to_bytes(key)) + (f"?{query}" if query else "")
    signed, learn = await backend.passed_on(site, unquote(bucket), sent._replace(url=target, headers=headers), claim)
    keeps_the_bytes = parameters.keys() & _BESIDE_THE_BYTES or ("uploadid" in parameters and method != "POST")
    deletes_many = method == "POST" and "delete" in parameters

    def written(request: bytes, _: bytes) -> Iterator[str]:
        if deletes_many:
            keys = (html.unescape(found.decode(errors="replace")) for found in _KEY.findall(request))
            yield from (f"/{name}/{bucket}/{urls.encode(one)}" for one in keys)
        elif key and method not in READS and not keeps_the_bytes:
            yield f"/{name}/{bucket}/{key}"

    return Passage(
        signed, f"{name}://{unquote(bucket)}/{unquote(key)}", written, keeps_request=deletes_many, learn=learn
    )


def _claim(headers: dict[str, str], parameters: dict[str, str]) -> Claim | None:
    """Who the client says it is, in a header or in a presigned URL, by either version of the signature."""
    authorization = headers.get("authorization", "")
    fields = dict(re.findall(r"(Credential|SignedHeaders)=([^,\s]+)", authorization))
    credential = fields.get("Credential") or parameters.get("x-amz-credential") or parameters.get("awsaccesskeyid")
    if not (credential := credential or authorization.partition(" ")[2].partition(":")[0]):
        return None
    steps = credential.rsplit("/", 4)  # The key, the day, the region, the service and a fixed word.
    temporary = "x-amz-security-token" in headers or "x-amz-security-token" in parameters
    signed = frozenset(fields.get("SignedHeaders", "").split(";"))
    return Claim(steps[0], temporary, "".join(steps[2:3]), signed, headers.get("x-amz-date", ""), authorization[-64:])
