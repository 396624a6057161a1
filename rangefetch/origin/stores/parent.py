"""One request to another daemon.

The parent does the retrying and hedging, so this side only asks. Each request lets the parent wait a few seconds;
if the origin needs longer, the parent says so and goes on, and the next request joins the same fetch. A silent
parent can thus be told from a silent origin.
"""

import asyncio
import contextlib
import io
import json
from collections.abc import Mapping
from urllib.parse import unquote

import xxhash

from rangefetch import protocol, urls
from rangefetch.errors import OutOfRange, Unavailable
from rangefetch.origin.backend import Backend, Head, Reply, Request
from rangefetch.origin.backends import Backends
from rangefetch.origin.faults import Fault
from rangefetch.origin.http import responses
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.network import Outgoing
from rangefetch.origin.version import Validator, Version
from rangefetch.protocol import codes, header, routes
from rangefetch.ranges import SEGMENT
from rangefetch.stats import Stats

_WAIT = 3.0
_SILENCE = _WAIT + 3.0


class StillWaiting(Fault):
    """The parent is well, and is still trying the origin."""


class _VerifiedBody(io.BytesIO):
    async def receive(self, most: int = -1) -> bytes:
        return self.read(most)


class ParentBackend(Backend):
    """It serves every scheme. A reply is whole, matches the parent's checksum, and has the version."""

    def __init__(self, setup: BackendSetup, backends: Backends, url: str, stats: Stats) -> None:
        _, authority, path = urls.split(url)
        self.label = urls.origin_of(url)
        self._backends = backends
        self._base = self.label + path
        self.token: str | None = None
        self._password = unquote(authority.rpartition("@")[0].partition(":")[2])
        self._network, _, _, self._identity = setup
        self._counts = stats.origin(self.label)

    async def read(self, request: Request) -> Reply:
        """Raises an Error where the parent has one."""
        assert request.span is not None
        url, site, state, (start, end) = request.replica.public_url, request.replica.site, request.state, request.span
        route = urls.to_route(url)
        shard = url.partition("?")[0] if site.ignore_query else url
        options = {
            "endpoint": self._backends.of(request.replica.url).required_endpoint(request.replica) or None,
            "source": bool(site.alias),
            "background": not state.urgent,
            "doubting": state.suspects_change,
            "digests": state.wants_digests,
            "refetch": state.refetches,
            "privileged": state.privileged,
            "known": request.known and request.known.to_json(),
        }
        headers = {
            "Range": f"bytes={start}-{end - 1}",
            header.SHARD: f"{xxhash.xxh3_64_hexdigest(shard.encode())}-{start // SEGMENT}",
            header.PROTOCOL: str(protocol.NUMBER),
            header.CHILD: json.dumps(options),
            header.DEADLINE: str(_WAIT),
            header.VIA: ",".join({self._identity, *state.via}),
        }
        if state.pays:
            headers[header.REQUEST_PAYER] = "requester"
        if token := self._password or self.token:
            headers["Authorization"] = f"Bearer {token}"
        pieces: list[bytes | memoryview] = []
        count = 0
        try:
            async with asyncio.timeout(_SILENCE) as silence:
                response = await self._network.get(Outgoing(self._base + route, headers, proxied=False))
                with contextlib.closing(response):
                    while count <= routes.MAX_HOP and (data := await response.receive()):
                        pieces.append(data)
                        count += len(data)
                        if len(data) >= 1024:
                            silence.reschedule(asyncio.get_running_loop().time() + _SILENCE)
        except TimeoutError:
            raise Fault("timeout", f"nothing for {_SILENCE:.0f}s") from None
        finally:
            self._counts.received += count
        if header.ERROR in response.headers:
            raise self._refusal(response.headers)
        return _verify(response.status, response.headers, start, end, b"".join(pieces))

    def _refusal(self, headers: Mapping[str, str]) -> Exception:
        message, reason = codes.decode_text(headers.get(header.MESSAGE, "")), headers.get(header.REASON, "")
        if headers.get(header.BLAME) == "loop":
            return Fault("loop", message)
        if reason == "protocol":
            return Fault(reason, message.rstrip("."))
        if headers.get(header.BLAME) == "wait":
            last_reply = codes.decode_text(headers.get(header.LAST_REPLY, ""))
            detail = f"{last_reply or message.rstrip('.')}, at the parent {self.label}"
            return StillWaiting(reason, detail, error=codes.CLASSES.get(headers[header.ERROR], Unavailable))
        error = codes.rebuild(headers[header.ERROR], f"{message} (from the parent {self.label})", reason)
        return Unavailable(str(error)) if isinstance(error, OutOfRange) else error


def _verify(status: int, headers: Mapping[str, str], start: int, end: int, body: bytes) -> Reply:
    claim = headers.get(header.VERSION)
    if status not in (206, 416) or claim is None:
        raise Fault("server_error", f"{responses.describe(status, headers)}, which is not from a daemon")
    if why := protocol.mismatch(headers.get(header.PROTOCOL), "the parent", "the node"):
        raise Fault("protocol", why.rstrip("."))
    if headers.get(header.CHECKSUM) != header.checksum(claim, start, [body]):
        raise Fault("checksum", f"{len(body)} bytes that do not match the parent's checksum")
    version = Version.from_json(json.loads(claim))
    if len(body) != max(min(end, version.size) - start, 0):
        raise Fault("truncated", f"{len(body)} bytes for {start}-{end - 1} of {version.size}")
    head = Head(status, start, start + len(body), version.size, Validator())
    return Reply(head, _VerifiedBody(body), version.private, version=version)
