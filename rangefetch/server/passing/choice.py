"""Which of a run's requests the daemon answers itself, and which go to their store."""

import contextlib
import hmac
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from rangefetch import urls
from rangefetch.engine.versions import Versions
from rangefetch.errors import SHOWN_PATH, Denied, Error, Unavailable, printable
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.faults import Fault
from rangefetch.origin.stores.gcs import GcsBackend
from rangefetch.origin.stores.s3 import S3Backend
from rangefetch.origin.stores.trees import page_of
from rangefetch.origin.target import Target
from rangefetch.protocol import header, routes
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.core import Core
from rangefetch.server.hub import HubRoutes
from rangefetch.server.listings import MAX_KEYS, locked_listing
from rangefetch.server.passing import gcs, hub, s3
from rangefetch.server.passing.passage import READS, Passage, as_sent
from rangefetch.server.passing.relay import relay
from rangefetch.server.run import Run
from rangefetch.sources import Site
from rangefetch.stats import charge

log = logging.getLogger(__name__)


@dataclass
class Passing:
    _core: Core
    _access: Access

    async def take(self, call: Call, run: Run, proxied: bool) -> web.StreamResponse | Call:
        """The store's reply, or else the call as the daemon is to answer it."""
        if call.listener.kind != "tcp" or call.listener.peer != "owner" or not run.is_ours:
            return call
        if proxied:  # No credentials of the daemon's are lent, so the secret is not needed.
            return call if self._is_web_data(call, run) else await self._pass(call, run, partial(_proxied, call))
        if not hmac.compare_digest(unquote(call.secret_step).encode(errors="replace"), f"/~{run.secret}".encode()):
            return call
        resolver, name = self._core.resolver, call.path[1:].partition("/")[0].partition("?")[0]
        address = f"http://{call.request.host}{call.secret_step}"
        if call.path.startswith(f"{routes.HUB}/"):
            web_prefix, file = resolver.expand("hf://"), hub.file_read(call)
            if file and self._is_data(call, run, "hf", resolver.resolve(urls.normalize(web_prefix + str(file)))):
                return call
            return await self._pass(call, run, partial(hub.passage, call, web_prefix, address + routes.HUB))
        if call.path.startswith(f"{routes.GCS}/"):
            backend = self._core.backends.of("gs://")
            assert isinstance(backend, GcsBackend)
            passage = partial(gcs.passage, call, backend, address + routes.GCS)
            return self._own_read(call, run, "gs", gcs.plain_read(call)) or await self._pass(call, run, passage)
        site = resolver.sources[name].sites[0] if name in resolver.sources else Site("s3://" if name == "s3" else "")
        if site.prefix != "s3://" or (name == "s3" and self._is_a_sources_name(s3.bucket_route(call))):
            return call
        store = self._core.backends.of("s3://")
        assert isinstance(store, S3Backend)
        own = self._own_read(replace(call, as_the_store=True), run, name, s3.plain_read(call))
        return own or await self._pass(call, run, partial(s3.passage, call, store, site))

    def _is_a_sources_name(self, bucket_route: str) -> bool:
        with contextlib.suppress(Error):
            return self._core.resolver.from_route(bucket_route).url != urls.from_route(bucket_route)
        return False

    def _own_read(self, call: Call, run: Run, kind: str, read: tuple[str, str | None] | None) -> Call | None:
        if any(name in call.request.headers for name in header.ENCRYPTION_KEYS):
            return None
        try:
            target = self._core.resolver.from_route(read[0]) if read else None
        except Error:  # The store may know what to make of it.
            return None
        if read is None or target is None:
            return None
        if target.locked or (read[1] is not None and self._lock_lists(run, target, read[1])):
            return replace(call, listener=replace(call.listener, kind="socket"))  # The run could ask there, too.
        return call if self._is_data(call, run, kind, target) else None

    def _lock_lists(self, run: Run, folder: Target, prefix: str) -> bool:
        """Only a folder that has locked files directly in it. One further up may hold the checkpoints too."""
        if run.listings is not None:
            return folder.unsigned_url + prefix in run.listings
        files = locked_listing(self._core.resolver, folder.replicas, prefix)
        return bool(page_of(files, ListQuery(prefix, MAX_KEYS, "/")).objects)

    def _is_data(self, call: Call, run: Run, kind: str, target: Target) -> bool:
        """Of a store for which the run names nothing, the data is what the daemon's settings serve."""
        if (is_named := target in run.data) or kind in run.data.kinds:
            return is_named
        try:
            self._access.privilege(call.listener, target)
        except Denied:
            return False
        return True

    def _is_web_data(self, call: Call, run: Run) -> bool:
        """The daemon sends no reader's login on, and takes a folder's page for an error."""
        request = call.request
        if request.method not in READS or "Authorization" in request.headers or "Cookie" in request.headers:
            return False
        target = self._core.resolver.from_route(call.path)
        return not target.url.endswith("/") and (bool(target.locked) or self._is_data(call, run, "http", target))

    async def _pass(self, call: Call, run: Run, prepare: Callable[[], Awaitable[Passage]]) -> web.StreamResponse:
        what = urls.redact(call.path.partition("?")[0])
        try:
            what = printable((passage := await prepare()).what, SHOWN_PATH)
            reply = await relay(self._core.network, call.request, passage, partial(self._release, run))
        except Fault as fault:
            kind = Denied if fault.error is Denied else Unavailable
            error = kind(f"{call.request.method} {what} has no reply from its store: {fault.detail.rstrip('.')}.")
            charge("not_passed_on")
            run.examples.setdefault("not_passed_on", str(error))
            log.warning("%s", error, extra={"event": "not_passed_on", "reason": fault.reason})
            raise error.because(fault.reason) from None
        charge("passed_on")
        if call.request.method == "GET" and reply.status in (200, 206) and not what.endswith("/"):
            run.examples.setdefault("outside", what)
        return reply

    async def _release(self, run: Run, written: Iterable[str]) -> None:
        for route in written:
            with contextlib.suppress(Error):
                target = self._core.resolver.from_route(route)
                siblings = self._core.siblings
                await siblings.call(siblings.place.owner(target.key), Versions.overwritten, target)
                run.versions.release(target.key, target.unsigned_url)
                if target.url.startswith(self._core.resolver.expand("hf://")):
                    for shard in siblings.shards:
                        siblings.tell(shard, HubRoutes.forget_answers)


async def _proxied(call: Call) -> Passage:
    sent = as_sent(call.request, call.request.raw_path)
    changes = call.request.method in ("PUT", "DELETE", "PATCH")
    return Passage(sent, urls.redact(sent.url), lambda *_: [call.path] if changes else [])
