"""Named sets of objects that are neither evicted nor revalidated. Only keys are stored, never URLs."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rangefetch.engine.saved import Folder
from rangefetch.errors import Invalid, NotFound, Unavailable, printable

if TYPE_CHECKING:
    from rangefetch.engine.engine import Engine

log = logging.getLogger(__name__)

_MAX_NAME = 100


@dataclass(frozen=True, slots=True)
class Pin:
    name: str
    keys: frozenset[str]
    expires: float | None
    """By the wall clock."""


def keep(engine: "Engine", keys: Iterable[str], change: int) -> None:
    """Begin (+1) or end (-1) keeping objects from eviction, and their versions as they are."""
    frozen = engine.objects.frozen
    for key in keys:
        engine.cache.ledger.hold(key, change)
        frozen[key] += change
        if frozen[key] <= 0:
            del frozen[key]


def _file(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=12).hexdigest() + ".saved"


class Pins:
    def __init__(self, engine: "Engine", folder: Folder) -> None:
        self._engine = engine
        self._folder = folder
        self._pins: dict[str, Pin] = {}
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        """Add those on disk to those known."""
        async with self._changing:
            for fields, _ in (await self._folder.load()).values():
                if fields["name"] not in self._pins:
                    self._set(Pin(fields["name"], frozenset(fields["keys"]), fields["expires"]))
        await self.expire()

    def check(self, name: str) -> None:
        if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
            raise Invalid(f"'{printable(name)}' cannot name a pin. Use 1 to {_MAX_NAME} printable characters.")
        if _file(name) in self._folder.newer:
            raise Invalid(f"the pin '{name}' was made by a newer rangefetch. Upgrade, or use another name.")

    async def add(self, name: str, keys: Iterable[str], lifetime: float | None) -> bool:
        """Objects join those that the name has already, and all get the new lifetime. False if not saved."""
        async with self._changing:
            before = self._pins[name].keys if name in self._pins else frozenset()
            pin = Pin(name, before.union(keys), None if lifetime is None else time.time() + lifetime)
            self._set(pin)
            return await self._save(pin)

    def _set(self, pin: Pin) -> None:
        old = self._pins.get(pin.name)
        keep(self._engine, pin.keys - old.keys if old else pin.keys, +1)
        self._pins[pin.name] = pin

    async def _save(self, pin: Pin) -> bool:
        fields = {"name": pin.name, "keys": list(pin.keys), "expires": pin.expires}
        return await self._folder.save(_file(pin.name), fields)

    async def save_all(self) -> None:
        async with self._changing:
            for pin in self._pins.values():
                await self._save(pin)

    async def remove(self, name: str) -> dict[str, Any]:
        async with self._changing:
            self.check(name)
            if name not in self._pins:
                others = f"The pins are: {printable(', '.join(self._pins))}." if self._pins else "There are none."
                raise NotFound(f"there is no pin called '{name}'. {others}")
            if not await self._folder.remove(_file(name)):
                raise Unavailable(f"the pin '{name}' cannot be removed from the cache's disk. See the daemon's log.")
            pin = self._pins.pop(name)
            keep(self._engine, pin.keys, -1)
            return self._describe(pin)

    async def expire(self) -> None:
        async with self._changing:
            for pin in list(self._pins.values()):
                if pin.expires is not None and pin.expires <= time.time():
                    log.info("the pin '%s' has expired", pin.name, extra={"event": "pin_expired"})
                    keep(self._engine, self._pins.pop(pin.name).keys, -1)
                    await self._folder.remove(_file(pin.name))

    def summaries(self) -> list[dict[str, Any]]:
        return [self._describe(pin) for pin in self._pins.values()]

    def _describe(self, pin: Pin) -> dict[str, Any]:
        newest = self._engine.cache.ledger.newest
        size = sum(newest[key].allocated for key in pin.keys if key in newest)
        return {"name": pin.name, "files": len(pin.keys), "bytes": size, "expires": pin.expires}
