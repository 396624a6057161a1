"""The network that backends are given. Every failure is a Fault."""

from collections.abc import Mapping
from typing import Protocol

from rangefetch.origin.backend import Body


class Response(Body, Protocol):
    status: int
    headers: Mapping[str, str]


class Network(Protocol):
    async def get(
        self, url: str, headers: Mapping[str, str], *, fresh: bool = False, proxied: bool = True, expected: int = 0
    ) -> Response:
        """Send one GET, once and byte for byte. The caller must close the response.

        `fresh` asks for a connection of its own. `expected` is the length of the body, if all goes well.
        """
