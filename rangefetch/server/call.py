"""One request, as a route gets it."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from rangefetch.engine.reader import Reader
from rangefetch.errors import Invalid, printable
from rangefetch.protocol import header, routes
from rangefetch.server.access import ListenerInfo
from rangefetch.server.replies import Refusal
from rangefetch.stats import Caller
from rangefetch.units import format_size

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Call:
    request: web.BaseRequest
    listener: ListenerInfo
    caller: Caller
    longest_deadline: float
    began: float
    path: str
    """The request target, undecoded. For a control route, only what follows the route's own prefix."""
    secret_step: str = ""
    """The /~SECRET that came before the path, if any. Addresses in the reply need it too."""
    as_part: bool = False
    """Whether it asks for part 1 of an S3 object, which is all of it."""
    as_the_store: bool = False
    """Whether the reply has the store's own ETags and metadata, because the client takes this address for the store."""

    received: bytearray = field(default_factory=bytearray)
    """As much of its body as has been read."""

    @property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.path.partition("?")[2], keep_blank_values=True))

    @property
    def length(self) -> float:
        """The request's bytes, if each header is written as `Name: value`. Infinite until its body has been read."""
        request = self.request
        if request.body_exists and (request.content_length is None or not request.content.at_eof()):
            return math.inf
        fields = sum(len(name) + len(value) + len(": \r\n") for name, value in request.raw_headers)
        line = len(f"{request.method} {request.raw_path} HTTP/1.1\r\n")
        return line + fields + len("\r\n") + (request.content_length or 0)

    def reader(self, privileged: bool = True, urgent: bool = True) -> Reader:
        headers, deadline = self.request.headers, self.longest_deadline
        with contextlib.suppress(KeyError, ValueError):
            if 0 < (asked := float(headers[header.DEADLINE])) < deadline:
                deadline = asked
        via = headers.get(header.VIA, "").split(",")[:16]
        names = frozenset(name for name in via if name.isalnum() and name.isascii() and len(name) <= 32)
        pays = privileged and header.REQUEST_PAYER in headers
        return Reader(
            deadline,
            privileged,
            urgent,
            names,
            caller=self.caller,
            pays=pays,
            wants_verified=header.COMPARES not in headers,
            began=self.began,
            run=self.listener.run.versions if self.listener.run else None,
        )

    async def body(self, most: int = routes.MAX_CONTROL_BODY) -> bytes:
        data = self.received
        while (self.request.content_length or 0) <= most and len(data) <= most:
            if not (chunk := await self.request.content.readany()):
                return bytes(data)
            data += chunk
        raise Refusal(f"the request's body is over the limit of {format_size(most)}", 413)

    async def as_sent(self, most: int, is_last: bool) -> bytes:
        """The whole request, for another process. With `is_last`, that process closes the connection after it."""
        request, body = self.request, await self.body(most)
        left_out = {b"content-length", b"transfer-encoding", b"expect", *([b"connection"] if is_last else [])}
        lines = [
            f"{request.method} {request.raw_path} HTTP/{request.version[0]}.{request.version[1]}".encode(
                errors="surrogateescape"
            )
        ]
        lines += [b"%b: %b" % pair for pair in request.raw_headers if pair[0].lower() not in left_out]
        lines += [b"Content-Length: %d" % len(body)] if body else []
        lines += [b"Connection: close"] if is_last else []
        return b"\r\n".join([*lines, b"", body])

    async def parse(self, kind: type[T], most: int = routes.MAX_CONTROL_BODY) -> T:
        """The body, which is JSON of this shape."""
        try:
            return msgspec.convert(await self.json(most), kind)
        except msgspec.ValidationError as error:
            raise Invalid(f"the request's body is malformed: {printable(str(error))}") from None

    async def json(self, most: int = routes.MAX_CONTROL_BODY) -> dict[str, Any]:
        body = await self.body(most)
        try:
            found = json.loads(body or b"{}")
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise Invalid("the request's body is not a JSON object")
        return found
