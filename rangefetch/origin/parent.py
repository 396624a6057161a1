"""Fetching through another daemon.

The parent does the retrying and hedging, so this side only asks. Each request lets the parent wait a few seconds;
if the origin needs longer, the parent says so and keeps at it, and the next request joins the same fetch. A silent
parent can thus be told from a silent origin.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Mapping
from urllib.parse import unquote

import xxhash

from rangefetch import errors, urls
from rangefetch.errors import Denied, ObjectChanged, Unavailable
from rangefetch.origin import judge
from rangefetch.origin.faults import Fault, Trace
from rangefetch.origin.network import Network, receive
from rangefetch.origin.probe import Sighting
from rangefetch.origin.targets import Target
from rangefetch.origin.version import Version
from rangefetch.protocol import codes, header, routes
from rangefetch.ranges import SEGMENT
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

_ROUTING_KEY = "Rangefetch-Shard"  # What a router in front of several parents hashes on.
_WAIT = 3.0
_SILENCE = _WAIT + 3.0
_TRIES = 3
_REST = 5.0


class ParentDown(Exception):
    """Go to the origin instead."""


class Parent:
    def __init__(self, network: Network, url: str, token: str | None, identity: str, stats: Stats) -> None:
        _, authority, path = urls.split(url)
        self.label = urls.origin_of(url)
        self._base = self.label + path
        self._token = unquote(authority.rpartition("@")[0].partition(":")[2]) or token
        self._network = network
        self._identity = identity
        self._stats = stats
        self._counts = stats.origin(self.label)
        self._resting_until = 0.0
        self.down = False

    async def fetch(
        self, target: Target, endpoint: str, trace: Trace, start: int, end: int, known: Version | None
    ) -> Sighting:
        """Pages within one segment, of the version `known` if that is given."""
        if self.down:
            if time.monotonic() < self._resting_until:
                raise ParentDown
            self._resting_until = time.monotonic() + _REST  # This one read finds out whether it is back.
        failures = 0
        while True:
            trace.tries += 1
            self._counts.requests += 1
            try:
                sighting = await self._ask(target, endpoint, trace, start, end, known)
            except Fault as fault:
                self._stats.fail(self.label, str(target), fault.reason, fault.detail)
                if fault.reason == "certificate":
                    raise Denied(f"{target}: the parent cannot be used: {fault.detail}.") from None
                failures += _TRIES if self.down or fault.reason == "loop" else 2 if fault.reason == "timeout" else 1
                if failures >= _TRIES:
                    log.warning(
                        "the parent %s failed (%s), so reads go to the origin",
                        self.label,
                        fault.detail,
                        extra={"event": "parent_down"},
                    )
                    self.down, self._resting_until = True, time.monotonic() + _REST
                    raise ParentDown from None
                self._counts.retries += 1
                await asyncio.sleep(0.1 * (failures - 1))
            else:
                self.down = False
                if sighting is not None:
                    trace.progress_at = time.monotonic()
                    trace.faults.clear()
                    return sighting
                await asyncio.sleep(0.05)

    async def _ask(
        self, target: Target, endpoint: str, trace: Trace, start: int, end: int, known: Version | None
    ) -> Sighting | None:
        """None if the parent is still waiting for the origin."""
        wishes = {
            "endpoint": endpoint or None,
            "background": not trace.urgent,
            "doubting": trace.doubting,
            "privileged": trace.privileged,
            "known": known and known.to_json(),
        }
        headers = {
            "Range": f"bytes={start}-{end - 1}",
            _ROUTING_KEY: f"{xxhash.xxh3_64_hexdigest(target.url.encode())}-{start // SEGMENT}",
            header.CHILD: json.dumps(wishes),
            header.DEADLINE: str(_WAIT),
            header.VIA: ",".join({self._identity, *trace.via}),
        }
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        began = time.monotonic()
        loop = asyncio.get_running_loop()
        pieces: list[bytes] = []
        count = 0
        try:
            async with asyncio.timeout(_SILENCE) as silence:
                response = await self._network.get(self._base + urls.to_route(target.url), headers, proxied=False)
                with contextlib.closing(response):
                    while count <= routes.MAX_HOP and (data := await receive(response)):
                        pieces.append(data)
                        count += len(data)
                        if len(data) >= 1024:
                            silence.reschedule(loop.time() + _SILENCE)
        except TimeoutError:
            raise Fault("timeout", f"nothing for {_SILENCE:.0f}s") from None
        finally:
            self._counts.received += count
        if header.ERROR in response.headers:
            self._refusal(response.headers, trace)
            return None
        sighting = _judge(response.status, response.headers, start, end, b"".join(pieces))
        self._counts.latency.observe(time.monotonic() - began)
        if known is not None and not known.admits(sighting.version):
            raise ObjectChanged(f"{target}: the parent has {sighting.version}, where the object had {known}.")
        return sighting

    def _refusal(self, headers: Mapping[str, str], trace: Trace) -> None:
        message = codes.decode_text(headers.get(header.MESSAGE, ""))
        blame = headers.get(header.BLAME)
        if blame == "loop":
            raise Fault("loop", message)
        if blame == "wait":
            last = message.partition("Last reply: ")[2].partition(". Check the origin")[0]
            trace.faults[""] = Fault("parent", f"{last or message}, at the parent {self.label}")
            return
        self.down = False
        error = codes.rebuild(headers[header.ERROR], f"{message} (from the parent {self.label})")
        raise Unavailable(str(error)) if isinstance(error, errors.OutOfRange) else error


def _judge(status: int, headers: Mapping[str, str], start: int, end: int, body: bytes) -> Sighting:
    claim = headers.get(header.VERSION)
    if status not in (206, 416) or claim is None:
        raise Fault("server_error", f"{judge.describe(status, headers)}, which is not from a daemon")
    if headers.get(header.CHECKSUM) != header.checksum(claim, start, [body]):
        raise Fault("checksum", f"{len(body)} bytes that do not match the parent's checksum")
    version = Version.from_json(json.loads(claim))
    if len(body) != max(min(end, version.size) - start, 0):
        raise Fault("truncated", f"{len(body)} bytes for {start}-{end - 1} of {version.size}")
    return Sighting(version, start, body)
