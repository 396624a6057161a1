"""Making connections to the outside: name look-up, TLS, proxies and the link-local guard."""

import asyncio
import base64
import contextlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import aiohappyeyeballs
from cachetools import TTLCache
from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy

from rangefetch.errors import Denied, Invalid, printable
from rangefetch.origin.faults import AT_ONCE, BRIEF, LINK_LOCAL, LONG, Fault
from rangefetch.origin.http import proxies
from rangefetch.origin.http.connection import PLAIN_SCRATCH, SCRATCH, Connection, why
from rangefetch.tasks import SingleFlight, on_thread, shared, unobserved

_METADATA = {ipaddress.ip_address("fd00:ec2::254"), ipaddress.ip_address("100.100.100.200")}
_CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_WEB_PORTS = {"http": 80, "https": 443}
_LOOKUP_WAIT = 4.0  # Of one try. The look-up goes on, and a later try gets its answer.
_LOOKUP_WAIT_IF_KNOWN = 1.0
_LOOKUP_TIMEOUT = 60.0  # The C library waits 5 s for each dead name server, twice over.
_MAX_LOOKUPS = 32
_LOOKUP_KEPT = 10.0
_WORKED_KEPT = 86400.0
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
            try:
                self._tls("")  # A bad file should stop the start, not the first read.
            except Fault as fault:
                raise Invalid(fault.detail) from None
        self._scratch = memoryview(bytearray(SCRATCH))
        self._found: TTLCache[Server, list[Any]] = TTLCache(1024, _LOOKUP_KEPT)
        self._worked: TTLCache[Server, list[Any]] = TTLCache(1024, _WORKED_KEPT)
        """The addresses with which the latest connection was made. They stand in while DNS does not answer."""
        self._lookups = SingleFlight[asyncio.Task[list[Any]]]()
        self._lookup_threads: set[asyncio.Future[list[Any]]] = set()
        self._turn = 0
        self.route = lru_cache(maxsize=1024)(self._route)

    def _new_context(self, ca_bundle: str) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # It refuses the CA that a plain `openssl req -x509` makes.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # A bundle may hold only an intermediate authority.
        bundles = {"the CA bundle": ca_bundle, "--ca-file": str(self._ca_file or "")}
        bundles |= {variable: os.environ.get(variable, "") for variable in _CA_VARIABLES}
        for path, name in {path: name for name, path in bundles.items()}.items():  # Each file is loaded once.
            try:
                if path:
                    context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
            except OSError as error:
                detail = f"{name} {printable(path)} cannot be loaded: {error.strerror}"
                raise Fault("certificate", detail, AT_ONCE) from None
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
                if route.tunnelled:
                    server = route.server
                    await self._tunnel(connection, route)
                return connection
        except ssl.SSLCertVerificationError as error:
            cause = f"the TLS certificate of {server.host} is not trusted: {error.verify_message}"
            raise Fault("certificate", f"{cause}. For your own CA, set --ca-file", BRIEF) from None
        except ssl.SSLError as error:
            cause = getattr(error, "reason", None) or "it was cut off"
            believed_after = BRIEF if cause in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") else None
            raise Fault("tls", f"the TLS handshake with {server.host} failed: {cause}", believed_after) from None
        except TimeoutError:
            raise Fault("timeout", "the connection timed out") from None
        except OSError as error:
            raise Fault("connect", f"cannot connect to {server.host}:{server.port}: {why(error)}") from None

    async def _open(self, route: Route) -> Connection:
        server = route.proxy or route.server
        tls: dict[str, Any] = (
            {"ssl": self._tls(route.ca_bundle), "server_hostname": server.host.rstrip(".")} if server.tls else {}
        )
        addresses = await self._addresses(server)
        for *_, address in () if route.proxy else addresses:  # The operator chose the proxy, and a reader the server.
            _refuse_link_local(address[0])
        # A store's name stands for many servers. Taking them in turn spreads the connections.
        usual = [address for address in addresses if address[0] == addresses[0][0]]
        self._turn += 1
        first = usual[self._turn % len(usual)]
        ordered = [first, *(address for address in addresses if address is not first)]
        if server.scheme.startswith("socks"):
            opened = await self._through_socks(server, ordered, route.server)
        else:
            opened = await aiohappyeyeballs.start_connection(ordered, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER)
        self._worked[server] = addresses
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

    async def _through_socks(self, proxy: Server, addresses: list[Any], server: Server) -> socket.socket:
        host, (user, _, password) = server.host, map(unquote, proxy.userinfo.partition(":"))
        if proxy.scheme in ("socks4", "socks5"):  # The others look names up themselves.
            found = sorted(await self._addresses(server), key=lambda address: address[0] != socket.AF_INET)
            _refuse_link_local(host := found[0][4][0])
        kind = ProxyType.SOCKS5 if proxy.scheme.startswith("socks5") else ProxyType.SOCKS4
        for *_entry, address in addresses:
            try:
                return await Proxy(kind, address[0], proxy.port, user, password, rdns=True).connect(host, server.port)
            except ValueError:  # Its text may quote the password.
                raise Fault("connect", "a SOCKS proxy takes only short ASCII names and logins", BRIEF) from None
            except ProxyError as error:
                if "authentication" in str(error) or "SOCKS version" in str(error):
                    raise Fault("connect", "the SOCKS proxy refused the login, or is no such proxy", BRIEF) from None
                raise Fault("connect", f"the SOCKS proxy could not connect: {printable(str(error), 80)}") from None
            except OSError as error:
                failure = error
        raise failure

    async def _tunnel(self, connection: Connection, route: Route) -> None:
        server, proxy, ca_bundle = route
        try:
            if proxy and proxy.scheme in _WEB_PORTS:
                await _ask_to_connect(connection, server, proxy.login)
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
        host = "localhost" if server.host.rstrip(".").endswith(".localhost") else server.host  # As RFC 6761 asks.
        find = partial(socket.getaddrinfo, host, server.port, socket.AF_UNSPEC, socket.SOCK_STREAM, 0)
        with contextlib.suppress(ValueError, OSError):
            ipaddress.ip_address(server.host)
            return find(socket.AI_NUMERICHOST)
        if found := self._found.get(server):
            return found
        lookup = self._lookups.join(server, lambda: unobserved(asyncio.create_task(self._look_up(server, find))))
        worked = self._worked.get(server)
        await asyncio.wait([lookup], timeout=_LOOKUP_WAIT_IF_KNOWN if worked else _LOOKUP_WAIT)
        try:
            if not lookup.done():
                raise Fault("dns", f"cannot look up {printable(server.host)} in DNS: no answer")
            return lookup.result()
        except Fault as fault:
            if not worked or fault.believed_after is not None:  # A name that is gone may have left its address too.
                raise
            return worked

    async def _look_up(self, server: Server, find: Callable[[], list[Any]]) -> list[Any]:
        """On a thread of its own, so that a stuck look-up holds up neither disk I/O nor the exit."""
        try:
            if len(self._lookup_threads) >= _MAX_LOOKUPS:
                raise socket.gaierror(socket.EAI_AGAIN, "too many look-ups are stuck")
            self._lookup_threads.add(thread := on_thread(find))
            thread.add_done_callback(self._lookup_threads.remove)
            async with asyncio.timeout(_LOOKUP_TIMEOUT):
                self._found[server] = addresses = await shared(thread)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not a valid name") or "no answer"
            lasting = isinstance(error, UnicodeError) or error.errno == socket.EAI_NONAME
            detail = f"cannot look up {printable(server.host)} in DNS: {cause}"
            raise Fault("dns", detail, LONG if lasting else None) from None
        return addresses


async def _ask_to_connect(connection: Connection, server: Server, login: str) -> None:
    """Of an HTTP proxy. `login` is the value of an authorization header, or ""."""
    target = f"[{server.host}]:{server.port}" if ":" in server.host else f"{server.host}:{server.port}"
    login = login and f"Proxy-Authorization: {login}\r\n"
    connection.transport.write(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
    status = (await connection.read_head())[0]
    if status // 100 != 2:
        raise Fault("connect", f"the proxy answered {status}", BRIEF if status < 500 else None)
