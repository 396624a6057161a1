import asyncio
import math

import pytest

from rangefetch.errors import Denied
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.login import Login
from rangefetch.origin.stores import buckets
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


def refused():
    raise Fault("credentials", "cannot log in: the service is down", AT_ONCE, Denied)


@pytest.mark.parametrize("failure", [lambda: (buckets.anonymous("the service is down"), math.inf), refused])
async def test_a_cloud_s_login_that_has_worked_is_neither_given_up_nor_believed_to_be_gone(world, monkeypatch, failure):
    async def at_once(function):
        return function()

    monkeypatch.setattr(buckets, "on_thread", at_once)
    token = buckets.Grant({"Authorization": "Bearer good"})
    answers = [lambda: (token, 3600)]
    login = buckets.grant_login(lambda: answers[-1](), world.clock)
    assert await login.get() == token
    answers.append(failure)
    for _ in range(35):
        await asyncio.sleep(100)
        assert await login.after_refusal() == await login.get() == token
    await asyncio.sleep(100)
    with pytest.raises(Fault, match="the service is down") as caught:
        await login.get()
    assert caught.value.believed_after is None
    answers.pop()
    assert await login.get() == token
