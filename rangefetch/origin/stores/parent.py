"""One request to another daemon.

The parent does the retrying and hedging, so this side only asks. Each request lets the parent wait a few seconds;
if the origin needs longer, the parent says so and goes on, and the next request joins the same fetch. A silent
parent can thus be told from a silent origin.
"""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from urllib.parse import unquote

import xxhash

from rangefetch import protocol, urls
from rangefetch.errors import ObjectChanged, OutOfRange, Unavailable
from rangefetch.origin.attempt import Again, Attempt
from rangefetch.origin.backend import Demand
from rangefetch.origin.backends import Backends
from rangefetch.origin.faults import Fault
from rangefetch.origin.http import responses
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.network import Outgoing
from rangefetch.origin.target import Replica
from rangefetch.origin.version import ProbeResult, Version
from rangefetch.protocol import codes, header, routes
from rangefetch.ranges import SEGMENT, Span

_WAIT = 3.0
_SILENCE = _WAIT + 3.0


class ParentBackend:
    """The parent serves every scheme. Its reply is whole, matches its checksum, and has the version."""

    def __init__(self, setup: BackendSetup, backends: Backends, url: str) -> None:
        _, authority, path = urls.split(url)
        self.label = urls.origin_of(url)
        self._backends = backends
        self._base = self.label + path
        self.token: str | None = None
        self._password = unquote(authority.rpartition("@")[0].partition(":")[2])
        self._network, self._now, self._identity = setup.network, setup.clock.now, setup.identity

    async def ask(self, attempt: Attempt, replica: Replica, span: Span, known: Version | None) -> ProbeResult:
        """Pages within one segment, of the `known` version if there is one. The parent's Errors are raised."""
        (start, end), health, pieces = span, attempt.way.health, list[bytes | memoryview]()
        url = self._base + urls.to_route(replica.public_url)
        outgoing = Outgoing(url, self._headers(replica, attempt.demand, span, known), proxied=False)
        try:
            async with asyncio.timeout(_SILENCE) as silence:
                with contextlib.closing(response := await self._network.get(outgoing)):
                    while attempt.received <= routes.MAX_HOP and (data := await response.receive()):
                        pieces.append(data)
                        attempt.received += len(data)
                        attempt.heard = health.received(len(data), attempt.heard)
                        if len(data) >= 1024:
                            silence.reschedule(asyncio.get_running_loop().time() + _SILENCE)
        except TimeoutError:
            raise Fault("timeout", f"nothing for {_SILENCE:.0f}s") from None
        if header.ERROR in response.headers:
            refusal = self._refusal(response.headers, known is not None)
            if not isinstance(refusal, Fault):
                health.answered(None, self._now())
            raise refusal
        version = _verified(response.status, response.headers, start, end, body := b"".join(pieces))
        health.answered(None, self._now())
        health.counts.answered(self._now() - attempt.started)
        if known is not None and not known.admits(version):
            raise ObjectChanged(f"{urls.redact(replica.public_url)}: the parent has {version}, where it had {known}.")
        attempt.progressed(True)
        return ProbeResult(version, start, body)

    def _headers(self, replica: Replica, demand: Demand, span: Span, known: Version | None) -> dict[str, str]:
        url, site, (start, end) = replica.public_url, replica.site, span
        shard = url.partition("?")[0] if site.ignore_query else url
        options = {
            "endpoint": self._backends.of(replica.url).required_endpoint(replica) or None,
            "source": bool(site.alias),
            "background": not demand.urgent,
            "doubting": demand.suspects_change,
            "digests": demand.wants_digests,
            "refetch": demand.refetches,
            "privileged": demand.privileged,
            "known": known and known.to_json(),
        }
        headers = {
            "Range": f"bytes={start}-{end - 1}",
            header.SHARD: f"{xxhash.xxh3_64_hexdigest(shard.encode())}-{start // SEGMENT}",
            header.PROTOCOL: str(protocol.NUMBER),
            header.CHILD: json.dumps(options),
            header.DEADLINE: str(_WAIT),
            header.VIA: ",".join({self._identity, *demand.via}),
        }
        if demand.pays:
            headers[header.REQUEST_PAYER] = "requester"
        if token := self._password or self.token:
            headers["Authorization"] = f"Bearer {token}"
        return headers

    def _refusal(self, headers: Mapping[str, str], is_known: bool) -> Exception:
        message, reason = codes.decode_text(headers.get(header.MESSAGE, "")), headers.get(header.REASON, "")
        if headers.get(header.BLAME) == "loop":
            return Fault("loop", message)
        if reason == "protocol":
            return Fault(reason, message.rstrip("."))
        if headers.get(header.BLAME) == "wait":
            last_reply = codes.decode_text(headers.get(header.LAST_REPLY, ""))
            detail = f"{last_reply or message.rstrip('.')}, at the parent {self.label}"
            kind = codes.CLASSES.get(headers[header.ERROR], Unavailable)
            return Again(Fault(reason, detail, error=kind), 0.05)  # The parent is well, and still trying the origin.
        error = codes.rebuild(headers[header.ERROR], f"{message} (from the parent {self.label})", reason)
        error = Unavailable(str(error)) if isinstance(error, OutOfRange) else error
        if is_known and isinstance(error, Unavailable) and error.reason != "range_ignored":
            return Again(Fault(error.reason, str(error)), 1.0)  # The object may be new to the parent, which is hasty.
        return error


def _verified(status: int, headers: Mapping[str, str], start: int, end: int, body: bytes) -> Version:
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
    return version
