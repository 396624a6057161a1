"""The way out. Every method retries until it is cancelled, and raises an Error only for a permanent fault."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rangefetch.config import Settings
from rangefetch.errors import Denied, NotFound
from rangefetch.origin import listing
from rangefetch.origin.faults import Trace
from rangefetch.origin.links import Links
from rangefetch.origin.network import Network
from rangefetch.origin.parent import Parent, ParentDown
from rangefetch.origin.probe import Sighting, probe
from rangefetch.origin.requests import Requests
from rangefetch.origin.targets import Target, Targets
from rangefetch.origin.transfer import Sink, Transfer
from rangefetch.origin.version import Version
from rangefetch.stats import Stats


class Origins:
    def __init__(self, settings: Settings, stats: Stats, concurrency: int) -> None:
        self.identity = secrets.token_hex(8)
        """How this daemon recognises a request that has come back to it."""
        self.targets = Targets(settings.sources, os.environ)
        self._network = Network(settings.ca_file)
        requests = Requests(self._network, self.identity, self.targets.hub, _hub_token(os.environ))
        self.links = Links(requests, stats, concurrency)
        self.parent: Parent | None = None
        if settings.parent:
            self.parent = Parent(self._network, settings.parent, settings.token, self.identity, stats)

    async def probe(self, target: Target, trace: Trace, start: int, end: int, privileged: bool) -> Sighting:
        """The current version, with some of its pages: usually `start` to `end`, which are page boundaries."""
        if self.parent is not None:
            trace.privileged = privileged
            with contextlib.suppress(ParentDown):
                sighting = await self.parent.fetch(target, self._endpoint(target), trace, start, end, None)
                return sighting
        # The hub token is used only where it is needed, so that what is public is cached for anonymous readers too.
        trace.privileged = False
        try:
            return await probe(self.links, target, trace, start, end)
        except (Denied, NotFound):
            if not (privileged and self.links.requests.has_token_for(target.places[0])):
                raise
        trace.privileged = True
        return await probe(self.links, target, trace, start, end)

    async def fetch(self, target: Target, trace: Trace, version: Version, start: int, end: int, sink: Sink) -> None:
        """Give the sink exactly these bytes of this version, in order. Raises ObjectChanged if it is gone."""
        trace.privileged = version.private
        if self.parent is not None:
            with contextlib.suppress(ParentDown):
                sighting = await self.parent.fetch(target, self._endpoint(target), trace, start, end, version)
                return sink(memoryview(sighting.data))
        await Transfer(self.links, target, trace, version, start, end, sink).run()

    async def list(self, target: Target, trace: Trace, parameters: dict[str, str]) -> listing.Page:
        """One page of the bucket that an s3 target lies in."""
        place = target.places[0]
        bucket = replace(place, url="/".join(place.url.split("/")[:3]) + "/")
        pursuit = listing.Listing(self.links, bucket, trace, parameters)
        await pursuit.run()
        return pursuit.page

    def _endpoint(self, target: Target) -> str:
        return target.places[0].site.endpoint or ""

    async def close(self) -> None:
        await self._network.close()


def _hub_token(environ: Mapping[str, str]) -> str | None:
    """The user's Hugging Face token, from where the hub's own tools keep it."""
    token = environ.get("HF_TOKEN") or environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not token:
        home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            token = Path(environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser().read_text("utf-8-sig")
    return token.strip() or None
