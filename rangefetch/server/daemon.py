"""The daemon's life: start, serve, and stop without losing a read."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import ssl
import sys
from dataclasses import replace

import uvloop

from rangefetch import release, urls
from rangefetch.cache.disk import Disk
from rangefetch.clock import Clock, without_pauses
from rangefetch.config import Address, Settings
from rangefetch.errors import Invalid
from rangefetch.server import listeners as sockets
from rangefetch.server import logs
from rangefetch.server.access import ListenerInfo, ListenerKind, is_local_name
from rangefetch.server.app import App
from rangefetch.server.connections import Listener
from rangefetch.server.core import Core
from rangefetch.server.shortcut import Shortcut
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks
from rangefetch.units import format_size
from rangefetch.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_GRACE = 5.0
_HANDOVER = 60.0  # With inherited sockets a successor is waiting, and no reader should notice the change.
_SWITCH_INTERVAL = 0.0001  # How long a busy loop may keep the disk's threads from the GIL. Python's 5 ms starves them.
_REDIRECTIONS = (
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "aws_endpoint_url",
    "aws_endpoint_url_s3",
    "hf_endpoint",
    "storage_emulator_host",
)


def run(settings: Settings, *, temporary: bool = False) -> None:
    """Serve until SIGTERM. A temporary daemon also ends with its standard input, and does without a cache in use."""
    logs.configure(settings.log_format)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for most in (131072, 10240):  # macOS refuses more than the second, whatever its hard limit says.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if hard < 0 else min(most, hard), hard))
            break
    sys.setswitchinterval(_SWITCH_INTERVAL)
    group = sockets.group_id(settings.group)
    wanted = replace(settings, listen=None, tls_listen=None, metrics_listen=None) if temporary else settings
    with contextlib.closing(sockets.bind(wanted, group, sockets.inherit())) as listeners:
        uvloop.run(_serve(settings, group, listeners, temporary))


def _points_here(value: str, addresses: list[Address]) -> bool:
    with contextlib.suppress(Invalid):
        host = urls.split(urls.origin_of(urls.normalize(value if "://" in value else f"http://{value}")))[1]
        return any(host == str(own) or (host.endswith(f":{own.port}") and is_local_name(host)) for own in addresses)
    return False


def _tls_context(settings: Settings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert or "", settings.tls_key, password=lambda: b"")
    except OSError as error:
        why = (
            "they are not a PEM certificate and its unencrypted key"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise Invalid(f"cannot load --tls-cert {settings.tls_cert} and --tls-key {settings.tls_key}: {why}") from None
    return context


async def _serve(settings: Settings, group: int | None, listeners: sockets.Listeners, temporary: bool) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if temporary:
        loop.add_reader(0, stop.set)
    data = {
        scheme: sockets.address_of(one) for scheme, one in (("http", listeners.tcp), ("https", listeners.tls)) if one
    }
    # A temporary daemon stands in for the usual one, whose address may be in variables and lists.
    own = data or ({"http": settings.listen} if settings.listen else {})
    addresses = list(own.values())
    for name, value in list(os.environ.items()):  # Variables that send loaders here must not send the daemon here.
        if name.lower() in _REDIRECTIONS and _points_here(value, addresses):
            del os.environ[name]
    if settings.parent and _points_here(settings.parent, addresses):
        raise Invalid("--parent names this daemon itself, which would be a loop")
    tls = _tls_context(settings) if listeners.tls else None
    prefixes = tuple(
        f"{scheme}://{Address(host, address.port)}/"
        for scheme, address in own.items()
        for host in (address.host, "127.0.0.1", "localhost")
    )
    async with contextlib.AsyncExitStack() as cleanup:
        clock, stats = without_pauses(Clock(), loop), Stats()
        tasks = Tasks(stats)
        pool = WorkerPool(settings.workers, settings.ca_file, clock, stats, tasks)
        cleanup.callback(pool.close)
        core = Core(settings, pool, pool, Disk(clock), clock, stats, tasks, os.environ, group, prefixes)
        cleanup.push_async_callback(core.stop)
        await core.start(share=temporary)
        listen = [f"{scheme}://{address}" for scheme, address in data.items()]
        connections = App(core, addresses, listen).connections
        kinds: tuple[ListenerKind, ...] = ("socket", "tcp", "tcp", "metrics")
        for bound, kind in zip((listeners.unix, listeners.tcp, listeners.tls, listeners.metrics), kinds, strict=True):
            if bound is not None:
                info = ListenerInfo(kind, kind == "socket" or sockets.address_of(bound).is_loopback)
                shortcut = Shortcut(core, kind == "socket")
                connections.serve(Listener(bound, info, shortcut, tls if bound is listeners.tls else None))
        if not temporary:
            _announce(settings, listen, listeners)
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)  # A full collection over a large cache's ledger would stall every reader.
        await stop.wait()
        if temporary:
            loop.remove_reader(0)
        await connections.drain(0.0 if temporary else _HANDOVER if listeners.inherited else _GRACE)


def _announce(settings: Settings, listen: list[str], listeners: sockets.Listeners) -> None:
    lines = [
        f"rangefetch {release.VERSION} is listening on {' and '.join([settings.socket, *listen])}",
        f"Cache: {settings.cache_dir}, up to {format_size(settings.max_size)}",
    ]
    if listeners.metrics is not None:
        lines.append(f"Metrics: http://{sockets.address_of(listeners.metrics)}/metrics")
    example = "https://example.org/"
    if settings.sources:
        example = f"{settings.sources[0].name}://{'bucket/' * settings.sources[0].sites[0].prefix.endswith('://')}"
    elif settings.allow and not settings.allow[0].endswith("://"):
        example = settings.allow[0].rstrip("/") + "/"
    route = urls.to_route(f"{example}part-0.npy")
    if listen:
        lines.append(
            f"Give a loader {listen[0].replace('0.0.0.0', '127.0.0.1')}{route} in place of {example}part-0.npy"
        )
    else:
        lines.append(f"Read with: curl --unix-socket {settings.socket} http://localhost{route}")
    for line in lines:
        if settings.log_format == "json":
            log.info("%s", line, extra={"event": "start"})
        else:
            print(line, file=sys.stdout, flush=True)
