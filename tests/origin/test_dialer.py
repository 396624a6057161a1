import asyncio
import contextlib
import socket
import threading
import time

import pytest
import uvloop

from rangefetch.errors import Invalid
from rangefetch.origin.faults import Fault
from rangefetch.origin.http import dialer as dialing
from rangefetch.origin.http.dialer import Dialer
from tests.origin.test_http_client import get


def test_a_tls_connection_may_be_given_up_in_any_turn_of_the_loop(start_origin, tls):
    origin, errors = start_origin(tls=tls), []

    async def give_up():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["message"]))
        route = (dialer := Dialer(tls.ca_file)).route(origin.base, False, "")
        for turns in [*range(20)] * 3:
            connecting = asyncio.create_task(dialer.connect(route))
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.005)  # As in a busy loop, where the origin answers within one turn.
            connecting.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                (await connecting).abort()
        await asyncio.sleep(1.1)

    uvloop.run(give_up())
    assert not errors


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_ca_variable_that_cannot_be_loaded_is_named(monkeypatch, tmp_path, tls, start_origin, variable):
    url = start_origin(tls=tls).add("a", b"data")
    monkeypatch.setenv(variable, str(tls.ca_file))
    assert get(url) == b"data"
    monkeypatch.setenv(variable, str(tmp_path / "absent.pem"))
    with pytest.raises(Fault, match=f"{variable} .*absent.pem cannot be loaded: No such file"):
        get(url)
    with pytest.raises(Invalid, match=variable):
        Dialer(tls.ca_file)


@pytest.fixture
def name_server(monkeypatch):
    """Its `answer` is called for each look-up. No look-up is kept, and no try waits long."""

    def look_up(host, *rest):
        if host.endswith(".test"):
            look_up.count += 1
            look_up.answer()
        return real("127.0.0.1", *rest)

    real, look_up.count, look_up.answer = socket.getaddrinfo, 0, bool
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(dialing, "_LOOKUP_WAIT_IF_KNOWN", 0.05)
    return look_up


def test_a_late_answer_serves_a_later_try(monkeypatch, origin, name_server):
    monkeypatch.setattr(dialing, "_LOOKUP_WAIT", 0.01)
    name_server.answer = (answered := threading.Event()).wait

    async def tries():
        route = (dialer := Dialer(None)).route(f"http://slow.test:{origin.port}", False, "")
        for _ in range(3):
            with pytest.raises(Fault, match=r"slow\.test in DNS: no answer"):
                await dialer.connect(route)
        answered.set()
        await asyncio.wait(dialer._lookups.running.values())
        (await dialer.connect(route)).abort()

    asyncio.run(tries())
    assert name_server.count == 1


def test_addresses_that_worked_stand_in_unless_the_name_is_gone(monkeypatch, origin, name_server):
    monkeypatch.setattr(dialing, "_LOOKUP_KEPT", 0)

    def failing(number):
        def answer():
            raise socket.gaierror(number, "so it says")

        return answer

    async def tries():
        route, stuck = (dialer := Dialer(None)).route(f"http://a.test:{origin.port}", False, ""), threading.Event()
        for name_server.answer in bool, failing(socket.EAI_AGAIN), stuck.wait:
            (await dialer.connect(route)).abort()
        stuck.set()
        await asyncio.wait(dialer._lookups.running.values())
        name_server.answer = failing(socket.EAI_NONAME)
        monkeypatch.setattr(dialing, "_LOOKUP_WAIT_IF_KNOWN", 60)
        with pytest.raises(Fault, match="so it says"):
            await dialer.connect(route)

    asyncio.run(tries())
