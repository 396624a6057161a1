"""The daemon's life: start, serve, and stop without losing a read."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from dataclasses import replace
from functools import partial

import uvloop
from aiohttp import web

from rangefetch import release, urls
from rangefetch.config import Address, Settings
from rangefetch.engine import heap
from rangefetch.engine.engine import Engine
from rangefetch.errors import Invalid
from rangefetch.server import listeners as sockets
from rangefetch.server import logs
from rangefetch.server.access import Door, Kind, is_local_name
from rangefetch.server.app import App
from rangefetch.server.connections import Connections, Entrance
from rangefetch.server.shortcut import Shortcut
from rangefetch.units import format_size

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
)


def run(settings: Settings, *, temporary: bool = False) -> None:
    """Serve until SIGTERM. A temporary daemon also ends with its standard input, and does without a cache in use."""
    logs.configure(settings.log_format)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for most in (65536, 10240):  # macOS refuses more than the second, whatever its hard limit says.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if hard < 0 else min(most, hard), hard))
            break
    heap.keep_freed_memory()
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
    for name, value in list(os.environ.items()):  # What points loaders at this daemon must not point it at itself.
        if name.lower() in _REDIRECTIONS and _points_here(value, addresses):
            del os.environ[name]
    if settings.parent and _points_here(settings.parent, addresses):
        raise Invalid("--parent names this daemon itself, which would be a loop")
    tls = _tls_context(settings) if listeners.tls else None
    engine = Engine(settings, group)
    engine.origins.targets.own = tuple(
        f"{scheme}://{Address(host, address.port)}/"
        for scheme, address in own.items()
        for host in (address.host, "127.0.0.1", "localhost")
    )
    try:
        await engine.start(share=temporary)
        listen = [f"{scheme}://{address}" for scheme, address in data.items()]
        app = App(engine, addresses, listen, lambda: len(asyncio.all_tasks()))
        server = web.Server(
            app.handle,
            request_factory=lambda *arguments: app.request(*arguments, loop),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=1e9,  # aiohttp does not see the shortcut's requests, so it cannot tell what is idle.
            max_line_size=2 * urls.MAX_URL,
            max_field_size=2 * urls.MAX_URL,
            auto_decompress=False,
        )
        connections = app.connections = Connections(server)
        enter = partial(_enter, connections, engine)
        enter(listeners.unix, "socket")
        enter(listeners.tcp, "tcp")
        enter(listeners.tls, "tcp", tls)
        enter(listeners.metrics, "metrics")
        if not temporary:
            _greet(engine, listen, listeners)
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)  # A full collection over a large cache's ledger would stall every reader.
        await stop.wait()
        if temporary:
            loop.remove_reader(0)
        await connections.drain(0.0 if temporary else _HANDOVER if listeners.inherited else _GRACE)
    finally:
        await engine.close()


def _enter(
    connections: Connections,
    engine: Engine,
    listener: socket.socket | None,
    kind: Kind,
    tls: ssl.SSLContext | None = None,
) -> None:
    if listener is not None:
        door = Door(kind, kind == "socket" or sockets.address_of(listener).is_loopback)
        connections.serve(Entrance(listener, door, Shortcut(engine, for_clients=kind == "socket"), tls))


def _greet(engine: Engine, listen: list[str], listeners: sockets.Listeners) -> None:
    settings = engine.settings
    lines = [
        f"rangefetch {release.VERSION} is listening on {' and '.join([settings.socket, *listen])}",
        f"Cache: {settings.cache_dir}, up to {format_size(settings.max_size)}",
    ]
    if listeners.metrics is not None:
        lines.append(f"Metrics: http://{sockets.address_of(listeners.metrics)}/metrics")
    example = "https://example.org/"
    if settings.sources:
        example = f"{settings.sources[0].name}://"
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
