"""Proxy variables, as the SDKs read them, and the proxies that they name."""

import contextlib
import os
import socket
import subprocess
import threading

import pytest
from botocore.utils import get_environ_proxies

from rangefetch.origin.faults import Fault
from rangefetch.origin.http import proxies
from tests.origin.test_http_client import get
from tests.support.programs import require

_PROXY = "http://127.0.0.1:1"
_HOSTS = ("127.0.0.1", "data.example.test", "notexample.test")
_EXEMPT = (
    *("*", "*,other", "example.test", ".example.test", "EXAMPLE.test", "*.example.test", "ample.test"),
    *("other, example.test", "example.test:81", "example.test:82", "127.0.0.1", "127.0.0.1:81", "localhost"),
)


def curl(url, variables):
    return subprocess.run([require("curl"), "-qsm10", url], env=variables, capture_output=True).stdout


@pytest.mark.parametrize(
    "variables",
    [
        *({name: _PROXY} for name in ("http_proxy", "HTTP_PROXY", "https_proxy")),
        {"HTTP_PROXY": _PROXY, "REQUEST_METHOD": "GET"},
        {"HTTP_PROXY": _PROXY, "http_proxy": ""},
        {"http_proxy": _PROXY, "NO_PROXY": "*", "no_proxy": "other"},
        {"http_proxy": _PROXY, "NO_PROXY": "*", "no_proxy": ""},
        *({"http_proxy": _PROXY, "no_proxy": entry} for entry in _EXEMPT),
    ],
    ids=str,
)
def test_a_request_goes_where_botocore_s_goes(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for host in _HOSTS:
        assert proxies.proxy_for("http", host, 81) == get_environ_proxies(f"http://{host}:81/a").get("http"), host


@pytest.mark.parametrize(
    ("host", "exempt", "expected"),
    [
        ("10.1.2.3", "other, 10.0.0.0/8", None),
        ("10.1.2.3", "10.0.0.0/16", _PROXY),
        ("fd12::1", "fd00::/8", None),
        ("::1", "::1", None),
        ("::1", "[::1]:81", None),
    ],
)
def test_all_proxy_counts_and_no_proxy_may_have_cidr_blocks(monkeypatch, host, exempt, expected):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("no_proxy", exempt)
    assert proxies.proxy_for("https", host, 81) == expected


def test_a_daemon_uses_a_proxy_that_is_set_in_upper_case(start_daemon, start_origin):
    origin, proxy = start_origin({"a": b"direct"}), start_origin({"a": b"proxy!"})
    assert start_daemon(env={"HTTP_PROXY": proxy.base}).client().read(origin.url("a"), 0, 6) == b"proxy!"


@contextlib.contextmanager
def socks_proxy():
    """It answers each request itself, with where it was asked to connect and for whom."""

    def converse(file):
        def counted():
            return file.read(file.read(1)[0])

        def until_zero():
            return b"".join(iter(lambda: file.read(1), b"\0"))

        if file.read(1) == b"\4":
            _, address, user = file.read(3), file.read(4), until_zero()
            host = until_zero() if address[:3] == bytes(3) else socket.inet_ntoa(address).encode()
            file.write(b"\0Z" + bytes(6))
        else:
            file.write(b"\5\2" if (login := 2 in counted()) else b"\5\0")
            user = file.read(1) and counted() + b":" + counted() if login else b""
            if login:
                file.write(b"\1\1" if user.endswith(b"wrong") else b"\1\0")
            host = counted() if file.read(4)[3] == 3 else socket.inet_ntoa(file.read(4)).encode()
            file.read(2)
            file.write(b"\5\0\0\1" + bytes(6))
        while file.readline().strip():
            pass
        file.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b %b" % (len(host + user) + 1, host, user))

    def serve():
        for _ in range(2):
            with (
                contextlib.suppress(OSError, IndexError),
                listener.accept()[0] as peer,
                peer.makefile("rwb", 0) as file,
            ):
                converse(file)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("proxy", "host", "asked"),
    [
        ("socks5h://{}", "data.example.test", b"data.example.test "),
        ("socks5://me:p%40ss@{}", "127.0.0.1", b"127.0.0.1 me:p@ss"),
        ("socks4a://me@{}", "data.example.test", b"data.example.test me"),
        ("socks4://{}", "localhost", b"127.0.0.1 "),
    ],
)
def test_a_socks_proxy_is_asked_as_curl_asks_it(monkeypatch, proxy, host, asked):
    with socks_proxy() as address:
        monkeypatch.setattr(os, "environ", variables := {"all_proxy": proxy.format(address)})
        assert get(f"http://{host}:81/a") == curl(f"http://{host}:81/a", variables) == asked


def test_a_refused_socks_login_is_named_without_its_password(monkeypatch):
    with socks_proxy() as address, pytest.raises(Fault, match="refused the login") as caught:
        monkeypatch.setattr(os, "environ", {"all_proxy": f"socks5://me:wrong@{address}"})
        get("http://127.0.0.1:81/a")
    assert "wrong" not in str(caught.value)
