"""Listing an S3 prefix, through the same gates and retries as data."""

import contextlib
import time
from dataclasses import dataclass, field
from urllib.parse import quote, unquote_plus
from xml.etree import ElementTree

from rangefetch.origin.faults import Fault, Trace
from rangefetch.origin.links import Links
from rangefetch.origin.network import receive_all
from rangefetch.origin.pursuit import Attempt, Pursuit
from rangefetch.origin.targets import Place, Target

_MAX_REPLY = 16 * 1024 * 1024


@dataclass(frozen=True)
class Item:
    key: str
    size: int
    modified: str
    etag: str


@dataclass(frozen=True)
class Page:
    items: list[Item] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    token: str | None = None
    """Where the next page begins, if there is one."""


def parse(body: bytes) -> Page:
    try:
        if b"<!DOCTYPE" in body or b"<!ENTITY" in body:
            raise ValueError
        root = ElementTree.fromstring(body)
        if root.tag.rpartition("}")[2] != "ListBucketResult":
            raise ValueError
        decode = unquote_plus if root.findtext("{*}EncodingType") == "url" else str
        items = [
            Item(
                decode(item.findtext("{*}Key", "")),
                int(item.findtext("{*}Size", "")),
                item.findtext("{*}LastModified", ""),
                item.findtext("{*}ETag", "").strip('"'),
            )
            for item in root.iterfind("{*}Contents")
        ]
        folders = [decode(prefix.text or "") for prefix in root.iterfind("{*}CommonPrefixes/{*}Prefix")]
        token = root.findtext("{*}NextContinuationToken") if root.findtext("{*}IsTruncated") == "true" else None
        if root.findtext("{*}IsTruncated") == "true" and not token:
            raise ValueError
    except (ElementTree.ParseError, ValueError, LookupError):
        raise Fault("malformed", f"200 with {len(body)} bytes that are not a whole S3 listing", limit=12) from None
    return Page(items, folders, token)


class Listing(Pursuit):
    """One page of ListObjectsV2. `place` is the bucket, and `parameters` are S3's own."""

    def __init__(self, links: Links, place: Place, trace: Trace, parameters: dict[str, str]) -> None:
        super().__init__(links, Target("", (place,)), trace)
        parameters = parameters | {"list-type": "2", "encoding-type": "url"}
        self._query = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(parameters.items()))
        self.page = Page()

    async def attempt(self, attempt: Attempt) -> bool:
        reply = await self.links.requests.open(attempt.place, "", self.trace, fresh=attempt.hedge, query=self._query)
        with contextlib.closing(reply.response) as response:
            self.page = parse(await receive_all(response, _MAX_REPLY))
        self.links.gate(attempt.place).answered(time.monotonic() - attempt.started)
        return True
