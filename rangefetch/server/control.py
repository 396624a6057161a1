"""The control routes under `/-/`. They need the socket or the token, and are not a public interface.

A route is `(method, name): handler`, for `/-/NAME` and `/-/NAME/...`. Its handler gets a `Call` whose `path` is what
follows the name and its slash, and returns a reply or something to send as JSON. It may raise any Error.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from aiohttp import web

from rangefetch.engine.engine import Engine
from rangefetch.errors import printable
from rangefetch.server import clients, contents, jobs
from rangefetch.server.call import Call
from rangefetch.server.indexes import Indexes
from rangefetch.server.replies import Refusal

Handler = Callable[[Call], Awaitable[Any]]

ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", "hello"): clients.hello,
    ("POST", "hits"): clients.hits,
    ("POST", "list"): clients.listing,
    ("POST", "read"): clients.read,
    ("POST", "cache-ls"): contents.ls,
    ("POST", "cache-rm"): contents.rm,
    ("POST", "cache-verify"): contents.verify,
    **jobs.ROUTES,
}


class Control:
    def __init__(self, engine: Engine) -> None:
        indexes = Indexes(engine.cache.catalog)
        self._routes = ROUTES | {(method, "indexes"): indexes.serve for method in ("POST", "PATCH", "PUT", "DELETE")}

    async def serve(self, call: Call) -> web.StreamResponse:
        name, _, rest = call.path.partition("?")[0].removeprefix("/-/").partition("/")
        handler = self._routes.get((call.request.method, name))
        if handler is None:
            raise Refusal(f"there is no control call {call.request.method} /-/{printable(name, 40)}", 404)
        result = await handler(replace(call, path=rest))
        return result if isinstance(result, web.StreamResponse) else web.json_response(result)
