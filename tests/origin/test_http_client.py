"""The HTTP client on real sockets: TLS servers that close, logins, and proxies."""

import asyncio
import base64
import contextlib
import gc
import random
import re
import socket
import ssl
import threading
import weakref

import pytest
import trustme
import uvloop

from rangefetch.origin.faults import Fault
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Dialer
from rangefetch.origin.http.network import Outgoing
from tests.faults.shards import MIB, Shard


@pytest.fixture
def authority(tmp_path):
    """A server's TLS context, and the file that makes it trusted."""
    issuer, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issuer.issue_cert("127.0.0.1").configure_cert(context)
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, tmp_path / "ca.pem"


@contextlib.contextmanager
def one_reply(body, context=None):
    """A server that answers once and closes. It is also a proxy to itself. Yields its address and the heads it got."""
    heads = []

    def read_head(connection):
        with connection.makefile("rb", buffering=0) as file:
            heads.append(b"".join(iter(file.readline, b"\r\n")).decode())

    def serve():
        connection = listener.accept()[0]
        if connection.recv(1, socket.MSG_PEEK) == b"C":
            read_head(connection)
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with context.wrap_socket(connection, server_side=True) if context else connection as connection:
            read_head(connection)
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heads


def get(url, ca_file=None, expected=0, pause=0):
    async def run():
        response, body = await HttpClient(Dialer(ca_file)).get(Outgoing(url, {}), expected=expected), b""
        while data := await response.receive(MIB // 4):
            body += data
            await asyncio.sleep(pause)
        return body

    return uvloop.run(run())


def login_in(head, name):
    return base64.b64decode(re.search(f"^{name}: Basic (\\S+)", head, re.MULTILINE)[1])


@pytest.mark.parametrize("size", [100_000, 200_000, 600_000, 1_500_000])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_tls_reply_is_whole_although_the_server_closes_at_once(authority, size, in_place):
    body = random.Random(0).randbytes(size)
    for _ in range(5):
        with one_reply(body, authority[0]) as (address, _):
            got = get(f"https://{address}/", authority[1], size if in_place else 0)
        assert len(got) == size and got == body


@pytest.mark.parametrize("size", range(2 * MIB, 3 * MIB, 150_000))
def test_so_is_one_that_is_read_slowly(authority, size):
    body = random.Random(0).randbytes(size)
    with one_reply(body, authority[0]) as (address, _):
        got = get(f"https://{address}/", authority[1], pause=0.01)
    assert len(got) == size and got == body


def test_the_login_in_a_redirects_target_is_sent():
    with one_reply(b"hello") as (address, heads):
        assert get(f"http://me:p%40ss@{address}/a") == b"hello"
    assert login_in(heads[0], "Authorization") == b"me:p@ss" and f"Host: {address}\r\n" in heads[0]


def test_https_is_tunnelled_and_only_the_proxy_gets_its_login(authority, monkeypatch):
    with one_reply(b"hello", authority[0]) as (address, heads):
        monkeypatch.setenv("https_proxy", f"http://token@{address}")
        monkeypatch.setenv("no_proxy", "")
        assert get(f"https://{address}/a", authority[1]) == b"hello"
    assert heads[0].startswith(f"CONNECT {address} ") and login_in(heads[0], "Proxy-Authorization") == b"token:"
    assert heads[1].startswith("GET /a ") and "Authorization" not in heads[1]


async def test_a_failed_request_keeps_none_of_its_memory(world, monkeypatch):
    node, shard, real, lent = await world.node(), Shard(world.origin(), MIB), world.network.get, []

    async def fails_once(*arguments, **options):
        if not lent:
            memory = memoryview(bytes(8))
            lent.append(weakref.ref(memory))
            raise Fault("disconnected", "the connection broke")
        return await real(*arguments, **options)

    monkeypatch.setattr(world.network, "get", fails_once)
    gc.disable()
    try:
        await node.read(shard)
        assert lent[0]() is None
    finally:
        gc.enable()
