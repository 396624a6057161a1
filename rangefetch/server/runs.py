"""The runs that this daemon serves, as its coordinator knows them: the link to each. See `protocol/runs.py`."""

import asyncio
import contextlib
import json
import os
import socket
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn

from rangefetch.errors import Invalid, printable
from rangefetch.forbidden import Forbidden
from rangefetch.protocol.runs import MAX_ORDER, RunOrder, RunUpdate
from rangefetch.server.call import Call
from rangefetch.server.connections import Connections
from rangefetch.server.core import Core
from rangefetch.server.run import RunData
from rangefetch.server.run_parts import RunParts
from rangefetch.shards.siblings import Descriptor, together
from rangefetch.stats import Caller

_UPDATE_EVERY = 0.5
_ANSWER_WITHIN = 3.0
_DESCRIPTORS_WITHIN = 30.0


@dataclass(eq=False)
class _Link:
    order: RunOrder
    given: dict[str, Descriptor]
    by: Caller
    writer: asyncio.StreamWriter
    totals: Counter[str]


class Runs:
    def __init__(self, core: Core, connections: Connections) -> None:
        self._core, self._siblings, self._connections = core, core.siblings, connections
        self._links: dict[float, _Link] = {}

    async def register(self, call: Call) -> NoReturn:
        if call.listener.kind != "socket" or (transport := call.request.transport) is None:
            raise Forbidden("a run needs the daemon's Unix socket", "control")
        order = await call.parse(RunOrder, MAX_ORDER)
        if not {"socket", "versions"} <= set(order["descriptors"]):
            raise Invalid("a run must bring its socket and its record of versions")
        try:
            RunData(order, self._core.resolver)
        except ValueError as error:
            raise Invalid(f"the run's data: {error}") from None
        link = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        transport.abort()
        self._core.tasks.spawn("run", self._serve(link, order, call.caller), expected=(OSError,))
        raise ConnectionAbortedError

    async def hand_over(self) -> None:
        """Tell each run that it needs the next daemon."""
        await together(map(self._update, list(self._links.values())))

    async def begin_in(self, shard: int) -> None:
        """For a shard that has just started."""
        for began, link in list(self._links.items()):
            await self._siblings.call(shard, RunParts.begin, link.order, link.given, link.by)
            self._siblings.tell(shard, RunParts.accept if began in self._links else RunParts.end, began)

    async def _serve(self, linked: socket.socket, order: RunOrder, caller: Caller) -> None:
        siblings, began, name = self._siblings, order["began"], printable(order["name"], 60)
        with contextlib.ExitStack() as cleanup:
            given = await _receive(cleanup.enter_context(linked), order["descriptors"])
            incoming, writer = await asyncio.open_unix_connection(sock=linked.dup())
            cleanup.callback(writer.close)
            link = self._links[began] = _Link(
                order, given, caller, writer, self._core.stats.runs.setdefault(name, Counter())
            )
            cleanup.callback(self._end, link, name)
            await together(siblings.call(one, RunParts.begin, order, given, caller) for one in siblings.everyone)
            for shard in siblings.shards:
                siblings.tell(shard, RunParts.accept, began)
            try:
                while not incoming.at_eof():
                    if not writer.transport.get_write_buffer_size():  # A run that is stopped reads nothing.
                        await self._update(link)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_UPDATE_EVERY):
                            await incoming.read(1)
            finally:
                await self._update(link)

    def _end(self, link: _Link, name: str) -> None:
        if self._links.get(began := link.order["began"]) is link:
            del self._links[began]
            self._core.stats.runs.pop(name, None)
            for number in self._siblings.everyone:
                self._siblings.tell(number, RunParts.end, began)

    async def _update(self, link: _Link) -> None:
        update = RunUpdate(readers=[], examples={}, waits=[], released=self._connections.handed_over)
        for part in (await self._siblings.those_in_time(_ANSWER_WITHIN, RunParts.update, link.order["began"])).values():
            update["readers"] += part["readers"]
            update["examples"] |= part["examples"]
            update["waits"] += part["waits"]
        for reader in update["readers"]:
            link.totals.update(reader["counts"])
        if not link.writer.is_closing():
            link.writer.write(json.dumps(update).encode() + b"\n")


async def _receive(link: socket.socket, names: list[str]) -> dict[str, Descriptor]:
    """Ask for the descriptors, and return them by name."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    link.setblocking(False)
    link.send(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
    loop.add_reader(link.fileno(), readable.set)
    try:
        await asyncio.wait_for(readable.wait(), _DESCRIPTORS_WITHIN)
    finally:
        loop.remove_reader(link.fileno())
    descriptors = socket.recv_fds(link, 1, len(names))[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if len(descriptors) != len(set(names)):
        for descriptor in descriptors:
            os.close(descriptor)
        raise ConnectionError
    return dict(zip(names, map(Descriptor, descriptors), strict=True))
