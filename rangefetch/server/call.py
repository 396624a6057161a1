"""One request, with all that a route needs to answer it."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from rangefetch.engine.engine import Engine
from rangefetch.engine.reader import Reader
from rangefetch.errors import Invalid
from rangefetch.protocol import header, routes
from rangefetch.server.access import Access, Door
from rangefetch.server.replies import Refusal
from rangefetch.units import format_size


@dataclass(frozen=True, slots=True)
class Call:
    request: web.BaseRequest
    engine: Engine
    access: Access
    door: Door
    path: str
    """The request target, undecoded. For a control route, only what follows the route's own prefix."""

    def reader(self, privileged: bool = True, urgent: bool = True) -> Reader:
        headers, deadline = self.request.headers, self.engine.settings.deadline
        with contextlib.suppress(KeyError, ValueError):
            if 0 < (asked := float(headers[header.DEADLINE])) < deadline:
                deadline = asked
        via = headers.get(header.VIA, "").split(",")[:16]
        return Reader(
            deadline,
            privileged,
            urgent,
            frozenset(name for name in via if name.isalnum() and name.isascii() and len(name) <= 32),
        )

    async def body(self, most: int = routes.MAX_CONTROL_BODY) -> bytes:
        data = bytearray()
        while (self.request.content_length or 0) <= most and len(data) <= most:
            if not (chunk := await self.request.content.readany()):
                return bytes(data)
            data += chunk
        raise Refusal(f"the request's body is over the limit of {format_size(most)}", 413)

    async def json(self, most: int = routes.MAX_CONTROL_BODY) -> dict[str, Any]:
        body = await self.body(most)
        try:
            found = json.loads(body or b"{}")
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise Invalid("the request's body is not a JSON object")
        return found
