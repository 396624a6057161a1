"""Connections to the outside: name look-up, TLS, proxies and the link-local guard.

aiohttp is set up to send each request once and unchanged: no redirects, decompression, cookies or resending.
"""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.http import HttpProcessingError
from yarl import URL

from rangefetch import release
from rangefetch.errors import Denied, Invalid, printable
from rangefetch.origin.faults import Fault

_METADATA = {ipaddress.ip_address("fd00:ec2::254"), ipaddress.ip_address("100.100.100.200")}
_CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_LOOKUP_TIMEOUT = 4.0
_MAX_LOOKUPS = 32
_MAX_HEADER = 64 * 1024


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
        raise Fault("denied", f"{address} is a link-local address, which the daemon never contacts", 1, Denied)


class _NameResolver(AbstractResolver):
    """Looks names up on threads of their own, so that a stuck look-up holds up neither disk I/O nor the exit."""

    def __init__(self) -> None:
        self._slots = threading.BoundedSemaphore(_MAX_LOOKUPS)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        answer: Future[Any] = Future()

        def look_up() -> None:
            try:
                if answer.set_running_or_notify_cancel():
                    answer.set_result(socket.getaddrinfo(host, port, family, socket.SOCK_STREAM))
            except (OSError, UnicodeError) as error:
                answer.set_exception(error)
            finally:
                self._slots.release()

        if not self._slots.acquire(blocking=False):
            raise socket.gaierror(socket.EAI_AGAIN, "too many look-ups are stuck")
        threading.Thread(target=look_up, daemon=True).start()
        try:
            found = await asyncio.wait_for(asyncio.wrap_future(answer), _LOOKUP_TIMEOUT)
        except TimeoutError:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer") from None
        for *_, address in found:
            _refuse_link_local(address[0])
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(hostname=host, host=address[0], port=address[1], family=kind, proto=proto, flags=flags)
            for kind, _, proto, _, address in found
        ]

    async def close(self) -> None:
        pass


class Response:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self._response = response

    async def receive(self, most: int = -1) -> bytes:
        content = self._response.content
        try:
            if most >= 0:
                return await content.read(most)
            while True:  # `readany` would join the waiting chunks, which is one more copy of every byte.
                data, more = await content.readchunk()
                if data or not more or content.at_eof():
                    return data
        except Exception as error:
            with _translated():
                # The one use of aiohttp's private parts. After a break, every public read raises ahead of the bytes
                # that came before it. Without those, an origin that always breaks early gives no progress at all.
                if isinstance(error, aiohttp.ClientError | OSError) and (arrived := content._read_nowait(most)):
                    return arrived
                raise

    def close(self) -> None:
        """A connection whose response was read to its end is back in the pool already."""
        self._response.close()


class Network:
    def __init__(self, ca_file: Path | None) -> None:
        self._ca_file = ca_file
        if ca_file is not None:
            _ = self._tls  # A bad file should stop the start, not the first read.
        self._proxies = urllib.request.getproxies_environment()
        resolver = _NameResolver()
        self._pooled = self._session(aiohttp.TCPConnector(limit=0, resolver=resolver))
        self._fresh = self._session(aiohttp.TCPConnector(limit=0, resolver=resolver, force_close=True))

    @staticmethod
    def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=20),
            headers={"User-Agent": f"rangefetch/{release.VERSION}", "Accept-Encoding": "identity"},
            read_bufsize=1 << 20,
            max_headers=1024,
            max_line_size=_MAX_HEADER,
            max_field_size=_MAX_HEADER,
            middlewares=[_send_once],
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        for bundle in {os.environ.get(name) for name in _CA_VARIABLES} - {None, ""}:
            with contextlib.suppress(OSError):
                context.load_verify_locations(bundle)
        if self._ca_file is not None:
            try:
                context.load_verify_locations(self._ca_file)
            except OSError as error:
                raise Invalid(f"--ca-file {self._ca_file} cannot be loaded: {error.strerror}") from None
        return context

    def _proxy(self, url: URL) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all", "")
        if not proxy or proxy.startswith("socks"):
            return None
        bypass: bool = urllib.request.proxy_bypass_environment(  # type: ignore[attr-defined]
            f"{url.raw_host}:{url.port}", self._proxies
        )
        return None if bypass else proxy if "://" in proxy else f"http://{proxy}"

    async def get(self, url: str, headers: Mapping[str, str], *, fresh: bool = False, proxied: bool = True) -> Response:
        """Send one GET, byte for byte. `fresh` asks for a new connection. The caller must close the response."""
        with _translated():
            target = URL(url, encoded=True)
            _refuse_link_local(target.raw_host or "")
            response = await (self._fresh if fresh else self._pooled).get(
                target,
                headers=headers,
                allow_redirects=False,
                proxy=self._proxy(target) if proxied and self._proxies else None,
                ssl=self._tls if target.scheme == "https" else True,
            )
        return Response(response)

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp resends a request whose connection breaks, unless its exception has become a Fault by then."""
    with _translated():
        return await send(request)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Turn the network's exceptions into faults. Their own text is not used where it could quote the URL."""
    try:
        yield
    except aiohttp.ClientConnectorCertificateError as error:
        why = getattr(error.certificate_error, "verify_message", "it is not valid")
        detail = f"the TLS certificate of {error.host} is not trusted: {why}. For your own CA, set --ca-file"
        raise Fault("certificate", detail, limit=3) from None
    except aiohttp.ClientConnectorDNSError as error:
        unknown = error.os_error.errno == socket.EAI_NONAME
        detail = f"cannot look up {printable(error.host)} in DNS: {error.os_error.strerror}"
        raise Fault("dns", detail, limit=25 if unknown else None) from None
    except aiohttp.ClientSSLError as error:
        why = getattr(error.os_error, "reason", None) or "it was cut off"
        limit = 6 if why in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") else None
        raise Fault("tls", f"the TLS handshake with {error.host} failed: {why}", limit) from None
    except aiohttp.ClientConnectorError as error:
        raise Fault("connect", f"cannot connect to {error.host}:{error.port}: {_why(error.os_error)}") from None
    except TimeoutError:
        raise Fault("timeout", "the connection timed out") from None
    except aiohttp.ClientPayloadError:
        raise Fault("truncated", "the body was cut short") from None
    except aiohttp.ClientHttpProxyError as error:
        raise Fault("connect", f"the proxy answered {error.status}", 3 if error.status < 500 else None) from None
    except (aiohttp.ClientResponseError, HttpProcessingError):
        raise Fault("malformed", "a reply that is not valid HTTP") from None
    except Invalid:
        raise
    except ValueError:
        raise Fault("bad_status", "a URL or header that cannot be sent", limit=3) from None
    except (aiohttp.ClientError, OSError) as error:
        why = _why(error) if isinstance(error, OSError) else "closed by the origin"
        raise Fault("disconnected", f"the connection broke: {why}") from None


def _why(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno in errno.errorcode and error.errno else "no connection"
