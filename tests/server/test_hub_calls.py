"""The hub's calls, as the daemon passes them on or answers them."""

import asyncio
import contextlib
import json

from rangefetch.origin.backend import receive_all
from rangefetch.origin.http.network import Outgoing
from rangefetch.protocol import routes
from rangefetch.protocol.lock import LockedFile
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


async def test_the_tree_of_a_locked_folder_comes_from_the_lock(world):
    hub, server = world.origin(), world.network.add_daemon()
    lock = [LockedFile("hf://datasets/org/name/train/a.npy", 5, identity="x")]
    server.start((await world.node(lock=lock, environ={"HF_ENDPOINT": hub.base, "HF_TOKEN": "dummy"})).core)
    outgoing = Outgoing(f"{server.base}{routes.HUB}/api/datasets/org/name/tree/main/train", {})
    with contextlib.closing(client := server.client()), contextlib.closing(await client.get(outgoing)) as response:
        entries = json.loads(await receive_all(response, 1 << 20))
    assert entries == [{"type": "file", "oid": "x", "size": 5, "path": "train/a.npy"}] and not hub.requests
