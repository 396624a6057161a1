"""The network that backends are given. Every failure is a Fault."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol

from rangefetch.origin.backend import Body


class Response(Body, Protocol):
    status: int
    headers: Mapping[str, str]


class Outgoing(NamedTuple):
    url: str
    headers: dict[str, str]
    proxied: bool = True
    ca_bundle: str = ""
    """A file of further authorities to trust."""
    body: bytes | None = None
    """With one, it is a POST that changes nothing."""
    head_only: bool = False


class Passed(NamedTuple):
    """A client's request, on its way to a store."""

    method: str
    url: str
    headers: dict[str, str]
    """Their names are in lower case. Without content-length, the body is sent in chunks."""
    body: AsyncIterator[bytes] | None
    ca_bundle: str = ""


class Network(Protocol):
    def get(self, request: Outgoing, *, fresh: bool = False, expected: int = 0) -> Awaitable[Response]:
        """Send one request, once and byte for byte. The caller must close the response.

        `fresh` asks for a connection of its own. `expected` is the length of the body, if all goes well.
        """

    def pass_on(self, request: Passed, go_on: Callable[[], None]) -> Awaitable[Response]:
        """As `get`, with no header added. If the body raises, the connection is broken off before the body's end.

        `go_on` is called when the store answers 100.
        """
