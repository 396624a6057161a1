"""Named sets of objects that are neither evicted nor revalidated. Only keys are stored, never URLs."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.engine.versions import Versions
from rangefetch.errors import Invalid, NotFound, Unavailable, printable
from rangefetch.origin.resolver import TargetResolver
from rangefetch.protocol.messages import PinInfo
from rangefetch.units import format_duration

log = logging.getLogger(__name__)

_MAX_NAME = 100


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


class Pins:
    def __init__(self, cache: Cache, versions: Versions, clock: Clock, resolver: TargetResolver) -> None:
        self._resolver = resolver
        self._former_keys: frozenset[str] = frozenset()
        self._cache = cache
        self._versions = versions
        self._clock = clock
        self._folder = cache.saved_folder("pins")
        self._pins: dict[str, Pin] = {}
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        """Add the pins on disk to the known pins."""
        async with self._changing:
            for fields, _ in (await self._folder.load()).values():
                if fields["name"] not in self._pins:
                    keys, created = frozenset(fields["keys"]), fields.get("created")
                    former = frozenset(fields.get("former_keys", keys if created is None else ()))
                    self._set(Pin(fields["name"], keys, fields["expires"], fields.get("owner", ""), created, former))
        await self.expire()

    def check(self, name: str) -> None:
        if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
            raise Invalid(f"'{printable(name)}' cannot name a pin. Use 1 to {_MAX_NAME} printable characters.")
        if _file(name) in self._folder.newer:
            raise Invalid(f"the pin '{name}' was made by a newer rangefetch. Upgrade, or use another name.")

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
            return await self._save(self._set(pin))

    async def leave_out(self, name: str, keys: set[str]) -> None:
        async with self._changing:
            if (pin := self._pins.get(name)) is None:
                return
            if kept := pin.keys - keys:
                await self._save(self._set(replace(pin, keys=kept, former_keys=pin.former_keys & kept)))
            else:
                self._end(pin)
                await self._folder.remove(_file(name))

    def _set(self, pin: Pin) -> Pin:
        old = self._pins[pin.name].keys if pin.name in self._pins else frozenset()
        self._versions.pinned.change(pin.name, pin.keys - old, +1)
        self._versions.pinned.change(pin.name, old - pin.keys, -1)
        self._pins[pin.name] = pin
        before, self._former_keys = self._former_keys, frozenset().union(*(p.former_keys for p in self._pins.values()))
        if before or self._former_keys:
            self._resolver.use_former_keys(self._former_keys, self._versions.pinned.__contains__)
        for key in before - self._former_keys:  # So that no reader goes on under that key.
            self._versions.forget(key)
        return pin

    def _end(self, pin: Pin) -> None:
        self._set(replace(pin, keys=frozenset(), former_keys=frozenset()))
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
        async with self._changing:
            self.check(name)
            if name not in self._pins:
                others = f"The pins are: {printable(', '.join(self._pins))}." if self._pins else "There are none."
                raise NotFound(f"there is no pin called '{name}'. {others}")
            if not await self._folder.remove(_file(name)):
                raise Unavailable(f"the pin '{name}' cannot be removed from the cache's disk. See the daemon's log.")
            self._end(pin := self._pins[name])
            return self._describe(pin)

    async def expire(self) -> None:
        async with self._changing:
            for pin in list(self._pins.values()):
                if pin.expires is not None and pin.expires <= self._clock.wall():
                    log.info("the pin '%s' has expired", pin.name, extra={"event": "pin_expired"})
                    self._end(pin)
                    await self._folder.remove(_file(pin.name))

    def summaries(self) -> list[PinInfo]:
        return [self._describe(pin) for pin in self._pins.values()]

    def _describe(self, pin: Pin) -> PinInfo:
        size = sum(map(self._cache.size_of, pin.keys))
        return {
            "name": pin.name,
            "files": len(pin.keys),
            "bytes": size,
            "expires": pin.expires,
            "owner": pin.owner,
            "created": pin.created,
        }
