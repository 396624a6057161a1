"""Calls between the daemon's processes. No I/O.

A process provides its parts, and a call names a method of one. A call to the process itself is an ordinary one, so a
lone shard pays nothing. Messages from one process to another arrive in order. A call to a shard that dies is sent again
to its successor, so every method must bear being called twice.
"""

import asyncio
import contextvars
import copyreg
import io
import itertools
import os
import pickle
import secrets
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from rangefetch.errors import Error, Unavailable
from rangefetch.protocol import codes
from rangefetch.shared_table import SharedTable
from rangefetch.stats import ACCOUNT, Account
from rangefetch.tasks import Tasks

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class Elsewhere(Exception):
    """Only another process can answer the request, and nothing of a reply has been sent."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.reply: Any = None
        """The reply that was ready but for its bytes, if any."""


class Descriptor:
    """An open file or socket that may be part of a message. It closes with its last reference."""

    def __init__(self, number: int) -> None:
        self.number = number

    def detach(self) -> int:
        number, self.number = self.number, -1
        return number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


Post = Callable[[int, bytes, Sequence[Descriptor]], None]
_enclosed = contextvars.ContextVar[Sequence[Descriptor]]("enclosed")


def _enclosure(index: int) -> Descriptor:
    return _enclosed.get()[index]


class _Head(NamedTuple):
    kind: str
    sender: int
    id: int
    turn: int
    """Which of the processes that have had the receiver's number is meant. 0 is whichever has it."""
    account: tuple[float, int | None] | None


class Siblings:
    def __init__(self, table: SharedTable, tasks: Tasks, post: Post | None = None, turn: int = 0) -> None:
        """A shard with a `turn` hears only its coordinator until `open` is called."""
        self.table, self.place = table, table.place
        self.turns = [int(table.place.is_coordinator)] * table.place.shards + [0]
        self.account_of: Callable[[float, int | None], Account | None] = lambda *_: None
        """For a run's start and a reader's pid. What a call causes counts for whoever made it."""
        self._tasks, self._post, self._turn = tasks, post, turn
        self._parts: dict[str, object] = {}
        self._ids = itertools.count(secrets.randbits(48))
        self._asked: dict[int, tuple[int, asyncio.Future[Any], Callable[[], None]]] = {}
        self._answering: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._early: list[tuple[bytes, Sequence[Descriptor]]] | None = [] if turn else None

    def provide(self, *parts: object) -> None:
        self._parts |= {kind.__name__: part for part in parts for kind in type(part).__mro__}

    def require(self, key: str) -> None:
        """Raises unless this shard owns the object."""
        if not self.place.owns(key):
            raise Elsewhere(self.place.owner(key))

    @property
    def shards(self) -> range:
        return range(self.place.shards)

    @property
    def everyone(self) -> range:
        """The shards and their coordinator."""
        return range(self.place.coordinator + 1)

    def tell(self, number: int, method: Callable[Concatenate[S, P], None], *given: P.args, **named: P.kwargs) -> None:
        """With no answer. It is lost if the process dies."""
        assert not named, "only positional arguments are sent"
        if number == self.place.number:
            self._invoke(method, given)
        else:
            self._send(number, "tell", 0, (method, given))

    async def call(
        self,
        number: int,
        method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
        *given: P.args,
        **named: P.kwargs,
    ) -> T:
        """An Error is raised here too, and cancelling this cancels the method."""
        assert not named, "only positional arguments are sent"
        if number == self.place.number:
            return cast(T, await self._invoke(method, given))
        id, answer, context = next(self._ids), asyncio.Future[T](), contextvars.copy_context()
        self._asked[id] = number, answer, lambda: context.run(self._send, number, "call", id, (method, given))
        try:
            self._send(number, "call", id, (method, given))
            return await answer
        finally:
            del self._asked[id]
            if answer.cancelled():
                self._send(number, "cancel", id, None)

    async def each(
        self, method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]], *given: P.args, **named: P.kwargs
    ) -> list[T]:
        """Call every shard."""
        return await together(self.call(number, method, *given, **named) for number in self.shards)

    async def those_in_time(
        self,
        seconds: float,
        method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
        *given: P.args,
        **named: P.kwargs,
    ) -> dict[int, T]:
        """Call every process, and do without the answers of the shards that are frozen or starting."""
        answers = {self.place.number: await self.call(self.place.number, method, *given, **named)}
        others = (number for number in self.everyone if number != self.place.number)
        calls = {number: asyncio.ensure_future(self.call(number, method, *given, **named)) for number in others}
        try:
            done = (await asyncio.wait(calls.values(), timeout=seconds))[0] if calls else ()
            return answers | {number: call.result() for number, call in calls.items() if call in done}
        finally:
            for call in calls.values():
                call.cancel()

    def open(self) -> None:
        early, self._early = self._early or [], None
        for message in early:
            self.receive(*message)

    def note_successor(self, number: int) -> None:
        """The shard has died, and another process has its number."""
        for (sender, _), task in self._answering.items():
            if sender == number:
                task.cancel()
        for asked, _, send in list(self._asked.values()):
            if asked == number:
                send()

    def _invoke(self, method: Any, given: Sequence[object]) -> Any:
        return method(self._parts[method.__qualname__.partition(".")[0]], *given)

    def _send(self, number: int, kind: str, id: int, body: object) -> None:
        assert self._post is not None
        enclosed: list[Descriptor] = []

        def enclose(descriptor: Descriptor) -> Any:
            enclosed.append(descriptor)
            return _enclosure, (len(enclosed) - 1,)

        account = (found.run, found.tally.pid) if (found := ACCOUNT.get()) else None
        pickle.dump((kind, self.place.number, id, self.turns[number], account), message := io.BytesIO())
        pickler = pickle.Pickler(message)
        pickler.dispatch_table = copyreg.dispatch_table | {Descriptor: enclose}
        pickler.dump(body)
        self._post(number, message.getvalue(), enclosed)

    def receive(self, data: bytes, enclosed: Sequence[Descriptor]) -> None:
        """Only the daemon's own processes can send, so a pickle is safe."""
        head = _Head(*pickle.load(message := io.BytesIO(data)))
        if not head.turn and self._early is not None:
            self._early.append((data, enclosed))
        elif head.turn in (0, self._turn):
            contextvars.Context().run(self._act, head, message, enclosed)

    def _act(self, head: _Head, message: io.BytesIO, enclosed: Sequence[Descriptor]) -> None:
        def body() -> Any:
            token = _enclosed.set(enclosed)
            try:
                return pickle.load(message)
            finally:
                _enclosed.reset(token)

        name = head.sender, head.id
        if head.account and head.kind in ("tell", "call"):
            ACCOUNT.set(self.account_of(*head.account))
        if head.kind == "tell":
            self._invoke(*body())
        elif head.kind == "call" and name not in self._answering:
            self._answering[name] = self._tasks.spawn(
                "workers", self._answer(head, body), ended=lambda: self._answering.pop(name)
            )
        elif head.kind == "cancel" and name in self._answering:
            self._answering[name].cancel()
        elif (
            head.kind in ("result", "error")
            and head.id in self._asked
            and not (answer := self._asked[head.id][1]).done()
        ):
            if head.kind == "result":
                answer.set_result(body())
            else:
                answer.set_exception(codes.rebuild(*body()))

    async def _answer(self, head: _Head, body: Callable[[], Any]) -> None:
        try:
            self._send(head.sender, "result", head.id, await self._invoke(*body()))
        except Exception as raised:
            known = raised if isinstance(raised, Error) else None
            error = known or Unavailable(f"internal error ({type(raised).__name__}); see the daemon's log")
            self._send(head.sender, "error", head.id, (codes.code_of(error), str(error), error.reason))
            if known is None:
                raise


async def together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """As `asyncio.gather`, but the first failure cancels the others."""
    if len(calls := list(calls)) == 1:
        return [await calls[0]]
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
