"""One request that is passed on, as a dialect describes it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass

from aiohttp import web

from rangefetch.origin.http.network import Passed, Response

READS = ("GET", "HEAD")
MOST_KEPT = 16 * 1024 * 1024
"""The most bytes kept of a body that the daemon must parse. It never parses a file's contents."""

_OF_THE_CONNECTION = {
    *("connection", "keep-alive", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "host"),
}


@dataclass
class Passage:
    request: Passed
    what: str
    """For messages."""
    written: Callable[[bytes, bytes], Iterable[str]] | None = None
    """The routes of what the request may have changed, given what is kept of its body and of the reply's."""
    keeps_request: bool = False
    keeps_reply: bool = False
    """Whether the reply is a short document, which is received whole."""
    addresses: tuple[str, str] | None = None
    """The store's address and the run's. The client is to follow a redirect to the first at the second."""
    edits_reply: bool = False
    """Whether those are also exchanged in a reply that is kept."""
    learn: Callable[[Response, bytes], Awaitable[object]] | None = None
    """Is shown each refusal, so that the client's next try has the right region, time and credentials."""


def of_the_message(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _OF_THE_CONNECTION]


def as_sent(request: web.BaseRequest, url: str) -> Passed:
    """The request as the client made it, for another address."""
    headers: dict[str, str] = {}
    for name, value in of_the_message(request.headers.items()):
        name = name.lower()
        headers[name] = f"{headers[name]}{'; ' if name == 'cookie' else ','}{value}" if name in headers else value
    return Passed(request.method, url, headers, _body(request) if request.body_exists else None)


async def _body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """It raises if the client has gone before the body's end."""
    while data := await request.content.readany():
        yield data
