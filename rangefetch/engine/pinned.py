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
        self.anywhere = False
        """Whether any shard has a pinned object."""
        self._cache = cache
        self._changed = changed
        self._names: dict[str, tuple[str, ...]] = {}
        """By key, the names of its pins."""

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def change(self, holder: str, keys: Iterable[str], keeps: bool) -> None:
        """Begin or end keeping objects from eviction, and their versions as they are. Doing it twice does no more.

        A `holder` is a pin's name. That of a job which is making the pin is followed by a newline and the job's id.
        """
        alone = (holder,)  # One tuple for all the keys that have no other pin.
        for key in keys:
            if (holder in (names := self._names.get(key, ()))) != keeps:
                self._cache.hold(key, 1 if keeps else -1, pin=True)
                self._names[key] = names + alone if keeps else tuple(name for name in names if name != holder)
                if not self._names[key]:
                    del self._names[key]
                self._changed(key)

    def explain(self, handle: ObjectHandle, error: Error) -> Error:
        """The error, naming the object's pin or lock if it has one."""
        if handle.target.locked is not None and isinstance(error, ObjectChanged | NotFound):
            return type(error)(f"{error} The lock has {handle.version}.").because(error.reason)
        if not (names := self._names.get(handle.target.key)):
            return error
        size, held = handle.record.size, self._cache.size_of(handle.target.key)
        share = f", of whose {format_size(size)} the cache has about {format_size(held)}" if held < size else ""
        pins = sorted({holder.partition("\n")[0] for holder in names})
        ends = " and ".join(f"`rangefetch cache unpin {shlex.quote(name)}`" for name in pins)
        named = copy.copy(error)  # Other readers have the same error.
        named.args = (f"{error} A pin keeps this version{share}. End it with {ends}.",)
        return named
