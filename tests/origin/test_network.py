import asyncio
import contextlib

import pytest

from rangefetch.origin.faults import Fault
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Dialer, is_link_local
from rangefetch.origin.http.network import Outgoing
from tests.support import faults


@pytest.mark.parametrize(
    "host",
    [
        "169.254.169.254",
        "169.254.0.1.",
        "2852039166",
        "0xa9.0xfe.0xa9.0xfe",
        "[fe80::1%eth0]",
        "::ffff:a9fe:a9fe",
        "fd00:ec2::254",
    ],
)
def test_link_local_addresses_are_known_in_every_spelling(host):
    assert is_link_local(host)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "10.0.0.1", "169.255.0.1", "169.254.example.org", "", "\0"])
def test_other_hosts_are_not(host):
    assert not is_link_local(host)


def with_network(use):
    async def run():
        network = HttpClient(Dialer(None))
        try:
            await use(network)
        finally:
            network.close()

    asyncio.run(run())


def test_the_bytes_before_a_break_are_still_received(origin):
    url, origin.fault = origin.add("a", content := bytes(range(256)) * 64), faults.cut(7170)

    async def use(network):
        with contextlib.closing(await network.get(Outgoing(url, {}))) as response:
            async with asyncio.timeout(60):
                while not response._connection.ended:
                    await asyncio.sleep(0.01)
            assert await response.receive() == content[:7170]
            with pytest.raises(Fault, match="cut short"):
                await response.receive()

    with_network(use)


def test_a_request_on_a_pooled_connection_that_breaks_is_not_sent_again(origin):
    url, origin.fault = origin.add("a", b"data"), faults.after(1, faults.hang_up())

    async def use(network):
        assert await (await network.get(Outgoing(url, {}))).receive() == b"data"
        with pytest.raises(Fault, match="the connection broke"):
            await network.get(Outgoing(url, {}))

    with_network(use)
    assert [request.connection for request in origin.requests] == [0, 0]
