import asyncio
import contextlib
import time

import pytest
import uvloop

from rangefetch.errors import Invalid
from rangefetch.origin.faults import Fault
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
