import asyncio

import pytest

from rangefetch.origin.faults import Fault
from rangefetch.origin.stores.login import Login
from tests.simulation.loop import now


class Service:
    """Each token takes ten seconds to get, and lasts an hour."""

    def __init__(self):
        self.searches, self.up = 0, True

    async def find(self):
        self.searches += 1
        await asyncio.sleep(10)
        if not self.up:
            raise Fault("credentials", "down")
        return f"token {self.searches}", 3600


async def test_a_token_is_renewed_ahead_of_time_and_nobody_waits_for_that(world):
    login = Login(Service().find, world.clock)
    assert await asyncio.gather(login.get(), login.get()) == ["token 1"] * 2
    began, seen = now(), set()
    for _ in range(3600):
        seen.add(await login.get())
        await asyncio.sleep(1)
    assert seen == {"token 1", "token 2"} and now() - began < 3605


async def test_a_search_that_fails_costs_no_token_before_it_runs_out(world):
    login = Login((service := Service()).find, world.clock)
    await login.get()
    service.up = False
    await asyncio.sleep(5)
    assert await asyncio.gather(login.after_refusal(), login.after_refusal()) == ["token 1"] * 2
    assert service.searches == 2
    await asyncio.sleep(3400)
    assert await login.get() == "token 1"
    await asyncio.sleep(200)
    with pytest.raises(Fault):
        await login.get()
