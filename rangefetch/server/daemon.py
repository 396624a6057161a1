"""The daemon's life: start, serve, and stop without losing a read."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import sys
from collections.abc import Callable
from dataclasses import replace

import uvloop

from rangefetch import release, store_settings, urls
from rangefetch.cache import default_folder
from rangefetch.cache.cache import DiskReport
from rangefetch.child import Parent
from rangefetch.config import Address, Settings
from rangefetch.config_files import load_lock
from rangefetch.errors import Error, Invalid
from rangefetch.protocol import messages
from rangefetch.server import listeners as sockets
from rangefetch.server import logs
from rangefetch.server.coordinator import Coordinator
from rangefetch.server.peers import Peers, address_key
from rangefetch.server.process import Setup, tune, unidentified
from rangefetch.server.reload import Reloader
from rangefetch.shards import count
from rangefetch.tcp_owners import TcpOwners
from rangefetch.units import format_size

log = logging.getLogger(__name__)

_GRACE = 5.0
_REDIRECTIONS = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", *store_settings.ENDPOINTS)


def run(
    settings: Settings,
    read_again: Callable[[], Settings],
    inherited: sockets.Listeners,
    parent: Parent | None,
    *,
    temporary: bool = False,
    shares_node: bool = False,
) -> None:
    """Serve until SIGTERM, or until the parent has gone. Under a parent, make way for a successor before stopping.

    A daemon that `shares_node` takes a cache folder beside the usual one if another daemon has that.
    """
    lines = logs.configure(settings.log_format)
    tune()
    group = sockets.group_id(settings.group)
    wanted = replace(settings, listen=None, tls_listen=None, metrics_listen=None) if temporary else settings
    with contextlib.closing(sockets.bind(wanted, group, inherited)) as listeners:
        uvloop.run(_serve(settings, read_again, group, listeners, parent, lines, temporary, shares_node))


class _Stop:
    """The ways in which the daemon is told to stop."""

    def __init__(self, parent: Parent | None) -> None:
        self.asked, self.soon = asyncio.Event(), asyncio.Event()
        self._loop = loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.asked.set)
        loop.add_signal_handler(signal.SIGINT, self._hurry)
        if parent:
            loop.add_reader(parent.fileno(), self._read, parent)

    def _hurry(self) -> None:
        self.asked.set()
        self.soon.set()

    def _read(self, parent: Parent) -> None:
        self._loop.remove_reader(parent.fileno())
        self.asked.set()
        if parent.receive().kind == "stop":
            self._hurry()


async def _serve(
    settings: Settings,
    read_again: Callable[[], Settings],
    group: int | None,
    listeners: sockets.Listeners,
    parent: Parent | None,
    lines: logs.Lines,
    temporary: bool,
    shares_node: bool,
) -> None:
    loop, stop, hung_up = asyncio.get_running_loop(), _Stop(parent), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, hung_up.set)
    data = {
        scheme: sockets.address_of(one) for scheme, one in (("http", listeners.tcp), ("https", listeners.tls)) if one
    }
    # A temporary daemon stands in for the usual one, whose address may be in variables and lists.
    own = data or ({"http": settings.listen} if settings.listen else {})
    addresses = list(own.values())
    for name, value in list(os.environ.items()):  # Variables that send loaders here must not send the daemon here.
        if name.upper() in _REDIRECTIONS and any(address.is_named_in(value) for address in addresses):
            del os.environ[name]
    if settings.parent and any(address.is_named_in(settings.parent) for address in addresses):
        raise Invalid("--parent names this daemon itself, which would be a loop")
    prefixes = tuple(
        f"{scheme}://{Address(host, address.port)}/"
        for scheme, address in own.items()
        for host in (address.host, "127.0.0.1", "localhost")
    )
    asked_for, claims = settings.cache_dirs, default_folder.claim_all(settings, group, shares_node)
    settings = replace(settings, cache_dirs=tuple(claim.folder for claim in claims))

    def reread() -> Settings:
        fresh = read_again()
        return replace(fresh, cache_dirs=settings.cache_dirs) if fresh.cache_dirs == asked_for else fresh

    async with contextlib.AsyncExitStack() as cleanup:
        listen = [f"{scheme}://{address}" for scheme, address in data.items()]
        peers = Peers(cleanup.enter_context(contextlib.closing(TcpOwners())), group)
        key = address_key(settings.socket) if unidentified(listeners, peers) else ""
        setup = Setup(settings, group, addresses, listen, prefixes, key, secrets.token_hex(8), load_lock(settings))
        coordinator = Coordinator(
            cleanup, setup, 1 if temporary else count.of(settings), listeners, peers, reread, lines
        )
        await coordinator.start(temporary, [claim.lock for claim in claims])
        coordinator.tasks.spawn("upkeep", _reload_on(hung_up, coordinator.reloader))
        cache = _cache_in_words(settings, coordinator.disks())
        if not temporary:
            _announce(settings, listen, listeners, cache)
        if parent:
            parent.report_ready(" ".join(cache))
        await stop.asked.wait()
        if parent and not temporary and not stop.soon.is_set():
            connections = await coordinator.hand_over()
            listeners.close()
            message = "the next daemon may start. This one, pid %d, finishes the replies on %d connections"
            log.info(message, os.getpid(), connections, extra={"event": "handover"})
            parent.send("released")
            loop.add_signal_handler(signal.SIGTERM, stop.soon.set)
            await coordinator.finish(unless=stop.soon)
        await coordinator.drain(0.0 if temporary else _GRACE)


async def _reload_on(hung_up: asyncio.Event, reloader: Reloader) -> None:
    while await hung_up.wait():
        hung_up.clear()
        with contextlib.suppress(Error):  # It has been logged.
            await reloader.reload("SIGHUP")


def _cache_in_words(settings: Settings, disks: list[DiskReport]) -> list[str]:
    usable = ", ".join(disk.folder for disk in disks if disk.state == "ok")
    lines = [f"Cache: {usable}, up to {format_size(settings.max_size)}"] if usable else []
    lines += [messages.not_caching(disk.folder, disk.reason) for disk in disks if disk.state != "ok"]
    if "NOTIFY_SOCKET" in os.environ and any(disk.state == "off" for disk in disks):
        lines.append("Under systemd, a cache folder must belong to the service's user and be in its ReadWritePaths=.")
    return lines


def _announce(settings: Settings, listen: list[str], listeners: sockets.Listeners, cache: list[str]) -> None:
    lines = [f"rangefetch {release.VERSION} is listening on {' and '.join([settings.socket, *listen])}", *cache]
    lines += [f"Locked: {settings.locked}"] if settings.locked else []
    lines += ["Offline: only what is cached is served"] if settings.offline else []
    if listeners.metrics is not None:
        lines.append(f"Metrics: http://{sockets.address_of(listeners.metrics)}/metrics")
    example = "https://example.org/"
    if settings.sources:
        source = settings.sources[0]
        example = f"{source.name}://{'bucket/' if source.sites[0].prefix.endswith('://') else ''}"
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
