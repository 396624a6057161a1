import asyncio
import contextlib
import time

import uvloop

from rangefetch.origin.http.dialer import Dialer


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
