"""Making connections to the outside: name look-up, TLS, proxies and the link-local guard."""

import asyncio
import base64
import contextlib
import ipaddress
import os
import socket
import ssl
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import aiohappyeyeballs

from rangefetch.errors import Denied, Invalid, printable
from rangefetch.origin.faults import AT_ONCE, BRIEF, LINK_LOCAL, LONG, Fault
from rangefetch.origin.http import proxies, tunnels
from rangefetch.origin.http.connection import PLAIN_SCRATCH, SCRATCH, Connection, why
from rangefetch.tasks import shared

_METADATA = {ipaddress.ip_address("fd00:ec2::254"), ipaddress.ip_address("100.100.100.200")}
_CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_WEB_PORTS = {"http": 80, "https": 443}
_LOOKUP_TIMEOUT = 4.0
_MAX_LOOKUPS = 32
_LOOKUP_KEPT = 10.0
_CONNECT_TIMEOUT = 20.0
_NEXT_ADDRESS_AFTER = 0.25
_SETTLE = 1.0


def is_link_local(host: str) -> bool:
    """Whether a host is a link-local or cloud metadata address, in any of its spellings."""
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    try:
        address = ipaddress.ip_address(host.strip("[]").partition("%")[0])
    except ValueError:
        try:
            address = ipaddress.IPv4Address(socket.inet_aton(host.rstrip(".")))
        except (OSError, ValueError):
            return False
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address.is_link_local or address in _METADATA


def _refuse_link_local(address: str) -> None:
    if is_link_local(address):
        raise Fault(
            "denied",
            f"{address} is a link-local address, which the daemon never contacts",
            AT_ONCE,
            Denied,
            store_code=LINK_LOCAL,
        )


def basic_login(userinfo: str) -> str:
    """The value of an authorization header, or "" without userinfo."""
    pair = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:")
    return userinfo and f"Basic {base64.b64encode(pair).decode()}"


class Server(NamedTuple):
    scheme: str
    host: str
    port: int
    tls: bool
    authority: str
    userinfo: str
    login: str

    @classmethod
    def of(cls, url: str, default_ports: Mapping[str, int]) -> "Server":
        parts = urlsplit(url)
        (userinfo, _, authority), port = parts.netloc.rpartition("@"), default_ports[parts.scheme]
        host, tls = parts.hostname or "", parts.scheme == "https"
        return cls(parts.scheme, host, parts.port or port, tls, authority, userinfo, basic_login(userinfo))


class Route(NamedTuple):
    server: Server
    proxy: Server | None
    ca_bundle: str = ""

    @property
    def tunnelled(self) -> bool:
        """Whether a proxy passes the connection on, rather than each request."""
        return self.proxy is not None and (self.server.tls or self.proxy.scheme.startswith("socks"))


def _abort_if_made(making: asyncio.Task[tuple[asyncio.Transport, Connection]]) -> None:
    if not making.cancelled() and making.exception() is None:
        making.result()[1].abort()


class Dialer:
    def __init__(self, ca_file: Path | None) -> None:
        self._ca_file = ca_file
        self._tls = lru_cache(maxsize=64)(self._new_context)
        if ca_file is not None:
            self._tls("")  # A bad file should stop the start, not the first read.
        self._scratch = memoryview(bytearray(SCRATCH))
        self._lookups: dict[Server, asyncio.Future[list[Any]]] = {}
        self._lookup_slots = threading.BoundedSemaphore(_MAX_LOOKUPS)
        self._turn = 0
        self.route = lru_cache(maxsize=1024)(self._route)

    def _new_context(self, ca_bundle: str) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # It refuses the CA that a plain `openssl req -x509` makes.
        if ca_bundle:
            try:
                context.load_verify_locations(**{"capath" if os.path.isdir(ca_bundle) else "cafile": ca_bundle})
            except OSError as error:
                detail = f"the CA bundle {printable(ca_bundle)} cannot be loaded: {error.strerror}"
                raise Fault("certificate", detail, AT_ONCE) from None
        for bundle in {os.environ.get(name) for name in _CA_VARIABLES} - {None, ""}:
            with contextlib.suppress(OSError):
                context.load_verify_locations(bundle)
        if self._ca_file is not None:
            try:
                context.load_verify_locations(self._ca_file)
            except OSError as error:
                raise Invalid(f"--ca-file {self._ca_file} cannot be loaded: {error.strerror}") from None
        return context

    def _route(self, origin: str, proxied: bool, ca_bundle: str) -> Route:
        try:
            server = Server.of(origin, _WEB_PORTS)
            _refuse_link_local(server.host)
            proxy = proxies.proxy_for(server.scheme, server.host, server.port) if proxied else None
            return Route(server, Server.of(proxy, proxies.DEFAULT_PORTS) if proxy else None, ca_bundle)
        except (ValueError, KeyError):
            raise Fault("bad_status", "a URL, or a proxy variable, that cannot be used", BRIEF) from None

    async def connect(self, route: Route) -> Connection:
        """An exception's own text is not used where it could quote a URL."""
        server = route.proxy or route.server
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                connection = await self._open(route)
                if route.proxy is not None and route.tunnelled:
                    server = route.server
                    await self._tunnel(connection, route.proxy, server, route.ca_bundle)
                return connection
        except ssl.SSLCertVerificationError as error:
            cause = f"the TLS certificate of {server.host} is not trusted: {error.verify_message}"
            raise Fault("certificate", f"{cause}. For your own CA, set --ca-file", BRIEF) from None
        except ssl.SSLError as error:
            cause = getattr(error, "reason", None) or "it was cut off"
            patience = BRIEF if cause in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") else None
            raise Fault("tls", f"the TLS handshake with {server.host} failed: {cause}", patience) from None
        except TimeoutError:
            raise Fault("timeout", "the connection timed out") from None
        except OSError as error:
            raise Fault("connect", f"cannot connect to {server.host}:{server.port}: {why(error)}") from None

    async def _open(self, route: Route) -> Connection:
        server = route.proxy or route.server
        addresses = await self._addresses(server)
        for *_, address in () if route.proxy else addresses:  # The operator chose the proxy, and a reader the server.
            _refuse_link_local(address[0])
        # A store's name stands for many servers. Taking them in turn spreads the connections.
        usual = [address for address in addresses if address[0] == addresses[0][0]]
        self._turn += 1
        first = usual[self._turn % len(usual)]
        ordered = [first, *(address for address in addresses if address is not first)]
        opened = await aiohappyeyeballs.start_connection(ordered, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER)
        tls: dict[str, Any] = (
            {"ssl": self._tls(route.ca_bundle), "server_hostname": server.host.rstrip(".")} if server.tls else {}
        )
        scratch = self._scratch if server.tls or route.server.tls else self._scratch[:PLAIN_SCRATCH]
        loop = asyncio.get_running_loop()
        making = loop.create_task(loop.create_connection(partial(Connection, scratch), sock=opened, **tls))
        try:
            return (await shared(making))[1]
        except asyncio.CancelledError:
            # If it is cancelled in its first turns, uvloop goes on with the handshake and logs a fatal error.
            making.add_done_callback(_abort_if_made)
            loop.call_later(_SETTLE, making.cancel)
            raise

    async def _tunnel(self, connection: Connection, proxy: Server, server: Server, ca_bundle: str) -> None:
        host, (user, _, password) = server.host, proxy.userinfo.partition(":")
        try:
            if proxy.scheme in ("socks4", "socks5"):  # The others look names up themselves.
                found = sorted(await self._addresses(server), key=lambda address: address[0] != socket.AF_INET)
                _refuse_link_local(host := found[0][4][0])
            if proxy.scheme.startswith("socks5"):
                await tunnels.socks5(connection, host, server.port, unquote_to_bytes(user), unquote_to_bytes(password))
            elif proxy.scheme.startswith("socks4"):
                await tunnels.socks4(connection, host, server.port, unquote_to_bytes(user))
            else:
                await tunnels.http_connect(connection, host, server.port, proxy.login)
            connection.buffered.clear()  # Nothing that the proxy sent may pass for the origin's.
            if server.tls:
                secured = await asyncio.get_running_loop().start_tls(
                    connection.transport, connection, self._tls(ca_bundle), server_hostname=server.host.rstrip(".")
                )
                assert secured is not None
                connection.connection_made(secured)
        except BaseException:
            connection.abort()
            raise

    async def _addresses(self, server: Server) -> list[Any]:
        loop = asyncio.get_running_loop()
        if (lookup := self._lookups.get(server)) is None:
            lookup = self._lookups[server] = asyncio.wrap_future(self._look_up(server))
            lookup.add_done_callback(asyncio.Future.exception)  # It may fail when nobody waits any more.
            loop.call_later(_LOOKUP_KEPT, self._forget, server, lookup)
        await asyncio.wait([lookup], timeout=_LOOKUP_TIMEOUT)
        if not lookup.done() or lookup.exception():
            self._forget(server, lookup)
            error = lookup.exception() if lookup.done() else None
            cause = getattr(error, "strerror", "it is not a valid name") if error else "no answer"
            lasting = isinstance(error, UnicodeError) or getattr(error, "errno", 0) == socket.EAI_NONAME
            raise Fault("dns", f"cannot look up {printable(server.host)} in DNS: {cause}", LONG if lasting else None)
        return lookup.result()

    def _forget(self, server: Server, lookup: object) -> None:
        if self._lookups.get(server) is lookup:
            del self._lookups[server]

    def _look_up(self, server: Server) -> Future[list[Any]]:
        """On a thread of its own, so that a stuck look-up holds up neither disk I/O nor the exit."""
        answer: Future[list[Any]] = Future()

        def look_up(flags: int = 0) -> list[Any]:
            return socket.getaddrinfo(server.host, server.port, socket.AF_UNSPEC, socket.SOCK_STREAM, 0, flags)

        def on_thread() -> None:
            try:
                answer.set_result(look_up())
            except (OSError, UnicodeError) as error:
                answer.set_exception(error)
            finally:
                self._lookup_slots.release()

        with contextlib.suppress(ValueError, OSError):
            ipaddress.ip_address(server.host)
            answer.set_result(look_up(socket.AI_NUMERICHOST))
            return answer
        if self._lookup_slots.acquire(blocking=False):
            threading.Thread(target=on_thread, daemon=True).start()
        else:
            answer.set_exception(socket.gaierror(socket.EAI_AGAIN, "too many look-ups are stuck"))
        return answer
