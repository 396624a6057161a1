"""The objects whose versions pins keep, and saying so in errors."""

import copy
import shlex
from collections.abc import Callable, Iterable

from rangefetch.cache.cache import Cache
from rangefetch.engine.handle import ObjectHandle
from rangefetch.errors import Error, NotFound, ObjectChanged
from rangefetch.units import format_size


class Pinned:
    def __init__(self, cache: Cache, changed: Callable[[str], None]) -> None:
        """`changed` is told each key that gains or loses a pin."""
        self._cache = cache
        self._changed = changed
        self._names: dict[str, tuple[str, ...]] = {}
        """By key, the names of its pins."""

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def change(self, name: str, keys: Iterable[str], change: int) -> None:
        """Begin (+1) or end (-1) keeping objects from eviction, and their versions as they are."""
        alone = (name,)  # One tuple for all the keys that have no other pin.
        for key in keys:
            self._cache.hold(key, change, pin=True)
            names = self._names.pop(key, ())
            if change > 0:
                self._names[key] = names + alone
            elif len(names) > 1:
                at = names.index(name)
                self._names[key] = names[:at] + names[at + 1 :]
            self._changed(key)

    def explain(self, handle: ObjectHandle, error: Error) -> Error:
        """The error, naming the object's pin or lock if it has one."""
        if handle.target.locked is not None and isinstance(error, ObjectChanged | NotFound):
            return type(error)(f"{error} The lock has {handle.version}.").because(error.reason)
        if not (names := self._names.get(handle.target.key)):
            return error
        size, held = handle.record.size, self._cache.size_of(handle.target.key)
        share = f", of whose {format_size(size)} the cache has about {format_size(held)}" if held < size else ""
        ends = " and ".join(f"`rangefetch cache unpin {shlex.quote(name)}`" for name in sorted(set(names)))
        named = copy.copy(error)  # Other readers have the same error.
        named.args = (f"{error} A pin keeps this version{share}. End it with {ends}.",)
        return named
