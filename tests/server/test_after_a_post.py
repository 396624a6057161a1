"""A request with a body, such as `read_many`'s, leaves its connection on the shortcut."""

import asyncio
import contextlib
import json

import pytest

from rangefetch.origin.backend import receive_all
from rangefetch.origin.http.network import Outgoing
from rangefetch.protocol import routes
from rangefetch.ranges import PAGE
from rangefetch.urls import to_route
from tests.faults.shards import Shard


@pytest.mark.parametrize("ranges", [1, 1000], ids=["in one piece", "in many pieces"])
async def test_reads_after_a_batch_skip_aiohttp(world, ranges):
    shard, server = Shard(world.origin()), world.network.add_daemon()
    server.start((await world.node()).core)
    client, route = server.client(), to_route(shard.url)

    async def send(path, headers, body=None):
        with contextlib.closing(await client.get(Outgoing(server.base + path, headers, body=body))) as response:
            return await receive_all(response, 1 << 20), "Server" in response.headers

    async def is_routed(page):
        body, by_aiohttp = await send(route, {"Range": f"bytes={page * PAGE}-{page * PAGE + 99}"})
        assert body == shard.content[page * PAGE : page * PAGE + 100]
        return by_aiohttp

    assert [await is_routed(page) for page in (9, 7)] == [True, False]
    (connection,) = server.app.connections.open.values()
    whole = connection.data_received
    connection.data_received = lambda data: [whole(data[at : at + 4096]) for at in range(0, len(data), 4096)]
    await send(routes.READ, {}, json.dumps({"ranges": [[route, 0, 1, None]] * ranges}).encode())
    await asyncio.sleep(0.01)
    assert not await is_routed(5)
    assert list(server.app.connections.open.values()) == [connection]
    client.close()
