"""Callers of the hub's routes share a request, but not a deadline."""

import asyncio
import contextlib

from rangefetch.origin.http.network import Outgoing
from rangefetch.protocol import routes
from tests.simulation.loop import now
from tests.support import faults


async def test_a_caller_that_joins_late_has_its_whole_deadline(world):
    hub, server = world.origin(fault=faults.status(503)), world.network.add_daemon()
    server.start((await world.node(deadline="6s", environ={"HF_ENDPOINT": hub.base, "HF_TOKEN": "dummy"})).core)
    client = server.client()

    async def seconds_to_fail(after):
        await asyncio.sleep(after)
        began = now()
        outgoing = Outgoing(f"{server.base}{routes.HUB}/api/datasets/org/name", {})
        with contextlib.closing(await client.get(outgoing)) as response:
            assert response.status == 502
        return round(now() - began)

    assert await asyncio.gather(seconds_to_fail(0), seconds_to_fail(5)) == [6, 6]
    client.close()
