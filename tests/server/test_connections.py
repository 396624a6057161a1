import asyncio
import contextlib
import socket

import uvloop

from rangefetch.clock import Clock
from rangefetch.server.access import ListenerInfo
from rangefetch.server.connections import Connections, Listener
from rangefetch.shards.siblings import Siblings
from rangefetch.shared_table import SharedTable


def test_a_crowd_of_new_connections_does_not_wait_a_turn_of_the_loop_for_each():
    async def turns_to_accept(listener, count):
        connections, turns = Connections(asyncio.Protocol, Siblings(SharedTable(), None), Clock()), 0
        connections.serve(Listener("tcp", listener, ListenerInfo("tcp"), {"stranger": None}))
        while len(connections.open) < count and turns < 10 * count:
            turns += 1
            await asyncio.sleep(0)
        await connections.drain(0)
        return turns

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener, contextlib.ExitStack() as crowd:
        for _ in range(100):
            crowd.enter_context(socket.create_connection(listener.getsockname()))
        assert uvloop.run(turns_to_accept(listener, 100)) < 20
