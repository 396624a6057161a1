"""Asking a proxy for a connection to a server. Each function raises a Fault unless the proxy agrees."""

import contextlib
import ipaddress

from rangefetch.origin.faults import BRIEF, Fault
from rangefetch.origin.http.connection import Connection

_ADDRESS_LENGTHS = {1: 4, 4: 16}


async def http_connect(connection: Connection, host: str, port: int, login: str) -> None:
    """`login` is the value of an authorization header, or ""."""
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    login = login and f"Proxy-Authorization: {login}\r\n"
    connection.transport.write(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
    status = (await connection.read_head())[0]
    if status // 100 != 2:
        raise Fault("connect", f"the proxy answered {status}", BRIEF if status < 500 else None)


async def socks5(connection: Connection, host: str, port: int, user: bytes, password: bytes) -> None:
    version, method = await _exchange(connection, b"\5\2\0\2" if user else b"\5\1\0", 2)
    if method == 2 and user:
        method = (await _exchange(connection, b"\1" + _counted(user) + _counted(password), 2))[1]
    if version != 5 or method:
        raise Fault("connect", "the SOCKS proxy refused the login, or is not a SOCKS5 proxy", BRIEF)
    address = b"\3" + _counted(host.encode())
    with contextlib.suppress(ValueError):
        packed = ipaddress.ip_address(host).packed
        address = (b"\1" if len(packed) == 4 else b"\4") + packed
    _, status, _, kind, first = await _exchange(connection, b"\5\1\0" + address + port.to_bytes(2), 5)
    if status:
        raise Fault("connect", f"the SOCKS proxy could not connect: its code is {status}")
    await _exchange(connection, b"", _ADDRESS_LENGTHS.get(kind, first + 1) + 1)  # The rest of its own address.


async def socks4(connection: Connection, host: str, port: int, user: bytes) -> None:
    address, name = b"\0\0\0\1", host.encode() + b"\0"
    with contextlib.suppress(ValueError):
        address, name = ipaddress.IPv4Address(host).packed, b""
    status = (await _exchange(connection, b"\4\1" + port.to_bytes(2) + address + user + b"\0" + name, 8))[1]
    if status != 90:
        raise Fault("connect", f"the SOCKS proxy could not connect: its code is {status}")


def _counted(text: bytes) -> bytes:
    if len(text) > 255:
        raise Fault("connect", "a host's name or a login is too long for a SOCKS proxy", BRIEF)
    return bytes([len(text)]) + text


async def _exchange(connection: Connection, request: bytes, count: int) -> bytes:
    if not connection.ended:
        connection.transport.write(request)
    while len(connection.buffered) < count:
        if connection.ended:
            raise Fault("connect", "the SOCKS proxy closed the connection")
        await connection.more()
    return connection.take(count)
