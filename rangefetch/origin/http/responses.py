"""What an HTTP response's status and headers mean. No I/O. No header value can raise anything but a Fault."""

import re
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime
from functools import lru_cache

from multidict import CIMultiDict

from rangefetch.errors import Denied, Error, NotFound, Unavailable, printable
from rangefetch.origin.backend import Head
from rangefetch.origin.faults import ARCHIVED, AT_ONCE, BRIEF, Fault
from rangefetch.origin.version import Validator
from rangefetch.ranges import parse_content_range

WITH_DATA = (200, 206, 416)
"""The statuses that say something of the object."""

_MISTAKEN_PAUSE = 7 * 86400.0
_PLAIN = {"identity", "chunked", "aws-chunked", "none", "utf-8", "binary"}  # Labels seen on bytes as stored.
_DIGEST = re.compile(r"\b(sha-512|sha-256|sha|md5)=:([A-Za-z0-9+/]+)=*:", re.IGNORECASE)
_ALGORITHMS = {("sha-512", 86): "sha512", ("sha-256", 43): "sha256", ("sha", 27): "sha1", ("md5", 22): "md5"}
_EMPTY_RANGE = re.compile(r"bytes [0-9]+--?[0-9]+/([0-9]{1,18})")  # Some stores send this where 416 is due.
_JSON_MESSAGE = re.compile(rb'\s*\{\s*"error"\s*:[^"]*(?:"code"[^"]*"message"\s*:\s*)?"((?:[^"\\]|\\.)*)"')
_XML_CODE = re.compile(rb"<Code>([A-Za-z0-9.]{1,64})</Code>")
_XML_MESSAGE = re.compile(rb"<Message>([^<]*)</Message>")

_STATUSES: dict[int, tuple[str, float | None, type[Error]]] = {
    401: ("denied", AT_ONCE, Denied),
    403: ("denied", AT_ONCE, Denied),
    404: ("not_found", AT_ONCE, NotFound),
    407: ("denied", AT_ONCE, Denied),
    408: ("timeout", None, Unavailable),
    410: ("not_found", AT_ONCE, NotFound),
    421: ("bad_status", None, Unavailable),
    425: ("throttled", None, Unavailable),
    429: ("throttled", None, Unavailable),
    451: ("denied", AT_ONCE, Denied),
    499: ("server_error", None, Unavailable),
    501: ("bad_status", BRIEF, Unavailable),
    503: ("throttled", None, Unavailable),
    505: ("bad_status", BRIEF, Unavailable),
    508: ("loop", AT_ONCE, Unavailable),
}
_IN_COLD_STORAGE = ("InvalidObjectState", "BlobArchived", "BlobBeingRehydrated")


def head(status: int, headers: Mapping[str, str], asked: int, identity: str = "", stored: bool = False) -> Head:
    """Judge the headers of a 200, 206 or 416. `asked` is the first byte requested, negative for a suffix.

    `identity` is the store's name for the version. The encoding of a `stored` body is a part of the object.
    """
    fields = CIMultiDict(headers)
    content_range = _joined(fields, "Content-Range")
    claimed = parse_content_range(content_range)
    etag, modified = fields.get("ETag", ""), fields.get("Last-Modified", "")
    is_short = len(etag) + len(modified) + len(identity) < 512
    validator = (_remembered_validator if is_short else _validator)(etag, modified, identity)
    if status == 416:
        return Head(status, asked, asked, claimed.total if claimed else None, validator)
    empty = None if claimed else _EMPTY_RANGE.fullmatch(content_range)
    if empty and _length(headers) == 0 and int(empty[1]) <= max(asked, 0):
        return Head(416, asked, asked, int(empty[1]), validator)
    kind = headers.get("Content-Type", "").lower()
    chunked = "Transfer-Encoding" in fields and "chunked" in _joined(fields, "Transfer-Encoding").lower()
    length = None if chunked else _length(headers)
    if "Transfer-Encoding" in fields or "Content-Encoding" in fields:
        _refuse_compression(status, fields, stored)
    html = "html" in kind and not stored
    if status == 200 and "Content-Range" not in headers:
        digest = _digest(fields, "Content-Digest") or _digest(fields, "Repr-Digest")
        counted = length is not None and not digest
        return Head(status, 0, length, length, validator, counted, chunked, html, digest, stored)
    if claimed is None or claimed.span is None:
        found = printable(content_range or "missing", 80)
        raise Fault("bad_range", f"{describe(status, headers)}, but its Content-Range is unusable: {found}")
    start, end = claimed.span
    if asked >= 0 and start != asked and (status, start) != (200, 0):
        came = describe(status, headers)
        raise Fault("bad_range", f"{came}, whose Content-Range starts at byte {start} instead of {asked}")
    if length is not None and length != end - start:
        raise Fault("truncated", f"{describe(status, headers)}, but its Content-Range promises {end - start}")
    whole = (start, end) == (0, claimed.total)
    digest = _digest(fields, "Content-Digest") or (_digest(fields, "Repr-Digest") if whole else None)
    counted = length is not None and digest is None
    return Head(status if whole else 206, start, end, claimed.total, validator, counted, chunked, html, digest, stored)


def _validator(etag: str, modified: str, identity: str) -> Validator:
    return Validator.of({"ETag": etag, "Last-Modified": modified}, identity)


_remembered_validator = lru_cache(maxsize=16_384)(_validator)
"""The replies of one version get the same object, which is then quick to compare."""


def _refuse_compression(status: int, fields: CIMultiDict[str], stored: bool) -> None:
    encodings = f"{'' if stored else _joined(fields, 'Content-Encoding')},{_joined(fields, 'Transfer-Encoding')}"
    if not _PLAIN.issuperset(re.findall(r"[^\s,]+", encodings.lower())):
        raise Fault(
            "encoding",
            f"{describe(status, fields)}, compressed with Content-Encoding {printable(encodings.strip(','), 40)} "
            "although identity was asked for, so its offsets are not the object's. If it is stored that way, make it "
            "a source with stored_bytes = true",
            BRIEF,
        )


def is_from_store(status: int, headers: Mapping[str, str]) -> bool:
    """False for what a portal, or a proxy that compresses, could have sent in a store's place."""
    return status == 206 or not headers.get("ETag", "W/").lstrip().upper().startswith("W/")


def _digest(fields: CIMultiDict[str], header: str) -> tuple[str, str] | None:
    for name, value in _DIGEST.findall(_joined(fields, header)) if header in fields else ():
        if algorithm := _ALGORITHMS.get((name.lower(), len(value))):
            return algorithm, value
    return None


def _joined(fields: CIMultiDict[str], name: str) -> str:
    """Every different value of a header that may have been repeated, so that the first cannot hide the others."""
    values = fields.getall(name, ())
    return values[0] if len(values) == 1 else ", ".join(dict.fromkeys(values))


def refusal(status: int, headers: Mapping[str, str], body: bytes, now: float, secrets: Iterable[str] = ()) -> Fault:
    """The fault for a reply that carries no data."""
    other = ("server_error", None, Unavailable) if status >= 500 else ("bad_status", BRIEF, Unavailable)
    code = error_code(body)
    reason, believed_after, error = _STATUSES.get(retried_as(code) or status, other)
    detail = describe(status, headers)
    if words := _explanation(headers, body, secrets):
        detail += f" ({words})"
    if code in _IN_COLD_STORAGE:
        detail = f"it is archived, and cannot be read until it has been restored: {detail}"
        return Fault(ARCHIVED, detail, AT_ONCE, Denied, store_code=code)
    if reason == "throttled":
        detail += ", throttled"
    wait = pause(status, headers, now) if believed_after is None else 0.0
    code = code or printable(headers.get("X-Error-Code", ""), 64)
    return Fault(reason, detail, believed_after, error, wait, store_code=code)


def retried_as(code: str) -> int | None:
    """503 if botocore takes an error's code for throttling, and 408 if it retries that code for another reason."""
    if not code:
        return None
    from botocore.retries import standard

    failure = standard.RetryContext(1, parsed_response={"Error": {"Code": code}})
    checkers = {503: standard.ThrottledRetryableChecker(), 408: standard.TransientRetryableChecker()}
    return next((status for status, checker in checkers.items() if checker.is_retryable(failure)), None)


def describe(status: int, headers: Mapping[str, str]) -> str:
    kind = printable(headers.get("Content-Type", "").partition(";")[0].strip(), 40)
    length = _length(headers)
    return f"{status} {kind}".strip() + ("" if length is None else f", {length} bytes")


def error_code(body: bytes) -> str:
    """The code in an S3 error document, or nothing."""
    match = _XML_CODE.search(body)
    return match[1].decode() if match else ""


def _explanation(headers: Mapping[str, str], body: bytes, secrets: Iterable[str]) -> str:
    """A few of the origin's own words. Servers echo requests, so whatever could be a secret is taken out."""
    if code := error_code(body):
        message = _XML_MESSAGE.search(body)
        text = message[1].decode(errors="replace") if message else ""
    elif body.lstrip().startswith(b"<"):
        return ""
    else:
        message = _JSON_MESSAGE.match(body)
        text = headers.get("X-Error-Message") or (message[1] if message else body).decode(errors="replace")
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "...")
    text = re.sub(r"\?\S+|\S+=\S+|[\w+/-]{32,}", "...", " ".join(text[:1000].split()))
    return ": ".join(filter(None, (code, "" if "\ufffd" in text else printable(text, 120))))


def _length(headers: Mapping[str, str]) -> int | None:
    value = headers.get("Content-Length", "").strip()
    return int(value) if value.isascii() and value.isdigit() and len(value) < 19 else None


def pause(status: int, headers: Mapping[str, str], now: float) -> float:
    """The seconds that RateLimit or Retry-After ask for, within reason. `now` is the wall clock."""
    value, quota = headers.get("Retry-After", "").strip(), headers.get("RateLimit", "")
    seconds = r"([0-9]{1,30}(?:\.[0-9]{1,9})?)"
    # RateLimit may come with every reply. Its time is a wait only once the quota is spent.
    spent = status == 429 and not re.search(r"\b(?:r|remaining)\s*=\s*0*[1-9]", quota)
    match = (spent and re.search(rf"\b(?:t|reset)\s*=\s*{seconds}", quota)) or re.fullmatch(seconds, value)
    if match:
        wait = float(match[1])
    elif (until := http_time(value)) is not None:
        wait = until - (http_time(headers.get("Date", "")) or now)
    else:
        return 0.0
    # A wait beyond any real window is a mistake, such as a timestamp, so it counts as one second.
    return max(wait, 0.0) if wait < _MISTAKEN_PAUSE else 1.0


def http_time(value: str) -> float | None:
    try:
        return parsedate_to_datetime(value).timestamp()
    except (ValueError, OverflowError, IndexError, TypeError):
        return None
