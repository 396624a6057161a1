"""Named sets of objects that are neither evicted nor revalidated. Only keys are stored, never URLs."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rangefetch.errors import Error, Invalid, NotFound, Unavailable, printable
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.protocol.messages import PinInfo
from rangefetch.tasks import shared
from rangefetch.units import format_duration

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_NAME = 100
_AT_ONCE = 2048


@dataclass(frozen=True)
class Pin:
    name: str
    keys: frozenset[str]
    expires: float | None
    """By the wall clock."""
    owner: str
    created: float | None
    """The first release stored no owner and no time of creation."""
    former_keys: frozenset[str] = frozenset()
    """Those of its keys that were made with `Backend.former_scope`."""


def _file(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=12).hexdigest() + ".saved"


@dataclass
class PinParts:
    """Each process's side of the pins."""

    _context: PrefetchContext
    _former_keys: frozenset[str] = frozenset()

    async def change(self, name: str, keys: list[str], keeps: bool) -> None:
        self._context.versions.pinned.change(name, keys, keeps)

    async def size_of(self, keys: list[str]) -> int:
        return sum(map(self._context.cache.size_of, keys))

    def take_overview(self, anywhere: bool, former_keys: frozenset[str], pinned: frozenset[str]) -> None:
        """Every process must give an object the same key. `pinned` is needed only while there are former keys."""
        before, self._former_keys, versions = self._former_keys, former_keys, self._context.versions
        versions.pinned.anywhere = anywhere
        if before or former_keys:
            self._context.resolver.use_former_keys(former_keys, pinned.__contains__)
        for key in before - former_keys:  # So that no reader goes on under that key.
            versions.forget(key)


class Pins:
    def __init__(self, context: PrefetchContext) -> None:
        self._former_keys: frozenset[str] = frozenset()
        self._siblings, self._clock, self._tasks = context.siblings, context.clock, context.tasks
        self._folder = context.cache.saved_folder("pins")
        self._pins: dict[str, Pin] = {}
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        """Add the pins on disk to the known pins."""
        async with self._changing:
            for fields, _ in (await self._folder.load()).values():
                if fields["name"] not in self._pins:
                    keys, created = frozenset(fields["keys"]), fields.get("created")
                    former = frozenset(fields.get("former_keys", keys if created is None else ()))
                    await self._set(
                        Pin(fields["name"], keys, fields["expires"], fields.get("owner", ""), created, former)
                    )
        await self.expire()

    def check(self, name: str) -> None:
        if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
            raise Invalid(f"'{printable(name)}' cannot name a pin. Use 1 to {_MAX_NAME} printable characters.")
        if _file(name) in self._folder.newer:
            raise Invalid(f"the pin '{name}' was made by a newer rangefetch. Upgrade, or use another name.")

    def owner_of(self, name: str) -> str | None:
        return self._pins[name].owner if name in self._pins else None

    async def add(self, name: str, keys: Iterable[str], lifetime: float | None, owner: str) -> bool:
        """Objects join those that the name has already, and all get the new lifetime. False if not saved."""
        async with self._changing:
            now = self._clock.wall()
            before = self._pins.get(name) or Pin(name, frozenset(), None, owner, now)
            pin = replace(before, keys=before.keys.union(keys), expires=None if lifetime is None else now + lifetime)
            pin = replace(pin, former_keys=pin.keys & self._former_keys)
            if name in self._pins and pin.expires != before.expires:
                end = "never to expire" if lifetime is None else f"to expire in {format_duration(lifetime)}"
                log.info("a job of %s set the pin '%s' %s", owner, name, end, extra={"event": "pin_changed"})
            return await self._save(await self._set(pin))

    async def _to_the_end(self, change: Coroutine[Any, Any, T]) -> T:
        """If a caller's cancellation ended a change halfway, some shards would go on holding what the pin has not."""
        return await shared(self._tasks.spawn("job", change, expected=(Error,), must_finish=True))

    async def leave_out(self, name: str, keys: set[str]) -> None:
        await self._to_the_end(self._leave_out(name, keys))

    async def _leave_out(self, name: str, keys: set[str]) -> None:
        async with self._changing:
            if (pin := self._pins.get(name)) is None:
                return
            if kept := pin.keys - keys:
                await self._save(await self._set(replace(pin, keys=kept, former_keys=pin.former_keys & kept)))
            else:
                await self._end(pin)
                await self._folder.remove(_file(name))

    async def _set(self, pin: Pin) -> Pin:
        old = self._pins[pin.name].keys if pin.name in self._pins else frozenset()
        self._pins[pin.name] = pin
        self._former_keys = frozenset().union(*(one.former_keys for one in self._pins.values()))
        for keys, others, keeps in ((pin.keys, old, True), (old, pin.keys, False)):
            async for shard, some in self._by_shard(keys, others):
                await self._siblings.call(shard, PinParts.change, pin.name, some, keeps)
        for number in self._siblings.everyone:
            self._give_overview(number)
        return pin

    async def _by_shard(self, keys: Iterable[str], but: Container[str] = ()) -> AsyncIterator[tuple[int, list[str]]]:
        """A few at a time, so that no loop is held for long."""
        owner, waiting = self._siblings.place.owner, defaultdict[int, list[str]](list)
        for number, key in enumerate(keys, 1):
            if key not in but:
                waiting[shard := owner(key)].append(key)
                if len(waiting[shard]) >= _AT_ONCE:
                    yield shard, waiting.pop(shard)
            if not number % _AT_ONCE:
                await asyncio.sleep(0)
        for some in waiting.items():
            yield some

    def _give_overview(self, number: int) -> None:
        pinned = frozenset[str]().union(*(pin.keys for pin in self._pins.values() if self._former_keys))
        anywhere = any(pin.keys for pin in self._pins.values())
        self._siblings.tell(number, PinParts.take_overview, anywhere, self._former_keys, pinned)

    async def hold_in(self, shard: int) -> None:
        """For a shard that has just started. A change that is under way makes its own calls again."""
        for pin in list(self._pins.values()):
            async for owner, some in self._by_shard(pin.keys):
                kept = self._pins[pin.name].keys if pin.name in self._pins and owner == shard else frozenset()
                if some := [key for key in some if key in kept]:
                    await self._siblings.call(shard, PinParts.change, pin.name, some, True)
        self._give_overview(shard)

    async def _end(self, pin: Pin) -> None:
        await self._set(replace(pin, keys=frozenset(), former_keys=frozenset()))
        del self._pins[pin.name]

    async def _save(self, pin: Pin) -> bool:
        fields = vars(pin) | {"keys": list(pin.keys), "former_keys": list(pin.former_keys)}
        return await self._folder.save(_file(pin.name), fields)

    async def catch_up(self) -> None:
        await self._folder.catch_up()

    async def save_all(self) -> None:
        async with self._changing:
            for pin in self._pins.values():
                await self._save(pin)

    async def remove(self, name: str) -> PinInfo:
        return await self._to_the_end(self._remove(name))

    async def _remove(self, name: str) -> PinInfo:
        async with self._changing:
            self.check(name)
            if name not in self._pins:
                others = f"The pins are: {printable(', '.join(self._pins))}." if self._pins else "There are none."
                raise NotFound(f"there is no pin called '{name}'. {others}")
            if not await self._folder.remove(_file(name)):
                raise Unavailable(f"the pin '{name}' cannot be removed from the cache's disk. See the daemon's log.")
            await self._end(pin := self._pins[name])
            return await self._describe(pin)

    async def expire(self) -> None:
        async with self._changing:
            for pin in list(self._pins.values()):
                if pin.expires is not None and pin.expires <= self._clock.wall():
                    log.info("the pin '%s' has expired", pin.name, extra={"event": "pin_expired"})
                    await self._end(pin)
                    await self._folder.remove(_file(pin.name))

    async def summaries(self) -> list[PinInfo]:
        return [await self._describe(pin) for pin in list(self._pins.values())]

    async def _describe(self, pin: Pin) -> PinInfo:
        size = sum(
            [await self._siblings.call(shard, PinParts.size_of, some) async for shard, some in self._by_shard(pin.keys)]
        )
        return {
            "name": pin.name,
            "files": len(pin.keys),
            "bytes": size,
            "expires": pin.expires,
            "owner": pin.owner,
            "created": pin.created,
        }
