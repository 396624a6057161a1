"""Listing a store that has folders, or its own order, in the sorted pages that a bucket gives.

The entries are gathered one step for each try, so that a fault repeats only its own step. They are then kept for a
while, since scanning again for each page would take quadratic time. A token is the last key of its page.
"""

import asyncio
import contextlib
import sys
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from rangefetch.clock import Clock
from rangefetch.errors import Invalid
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery, Request
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.version import Validator
from rangefetch.tasks import SingleFlight, in_turns, sort_in_steps, unobserved

MAX_ENTRIES = 2_000_000

Step = Callable[[Request], Awaitable["Found"]]
Found = tuple[Sequence[ListedObject], Sequence[Step]]
"""Entries, and the steps that find the rest. A folder's key ends with a slash."""

_KEPT = 60.0
_FREED_AT_ONCE = 16384


class SortedEntries(Protocol):
    def first_from(self, key: str) -> ListedObject | None:
        """The entry with the least key that is not below this one."""


Entries = Sequence[ListedObject] | SortedEntries


def folder_entry(key: str) -> ListedObject:
    return ListedObject(f"{key}/", 0, 0.0, Validator())


def left_out(key: str, why: str) -> ListedObject:
    """Bytes of a name that are not UTF-8 are spelt out, so that it can be a listing's token."""
    return ListedObject(key.encode(errors="backslashreplace").decode(), 0, 0.0, Validator(), left_out=why)


def is_deep(query: ListQuery) -> bool:
    """Whether a query needs what lies in the folders below its own."""
    return query.delimiter != "/"


@dataclass(eq=False)
class _Scan:
    steps: list[Step]
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    """Plain tuples, which the garbage collector leaves alone."""
    sorting: Iterator[None] | None = None
    finished_at: float | None = None
    flights: SingleFlight[asyncio.Task[None]] = field(default_factory=SingleFlight)
    """The step under way, which every listing waits for."""
    expiry: asyncio.TimerHandle | None = None

    def first_from(self, key: str) -> ListedObject | None:
        if (at := bisect_left(self.rows, (key,))) == len(self.rows):
            return None
        key, size, modified, encoding, why_left_out, *labels = self.rows[at]
        return ListedObject(key, size, modified, Validator(*labels), encoding, why_left_out)

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError):  # No loop is running.
            _free_in_turns(self.rows)

    def abandon_step(self) -> None:
        for flight in self.flights.running.values():
            if flight is not asyncio.current_task():
                flight.cancel()


def _free_in_turns(rows: list[Any]) -> None:
    del rows[-_FREED_AT_ONCE:]
    if rows:
        asyncio.get_running_loop().call_soon(_free_in_turns, rows)


class TreeListings:
    def __init__(self, clock: Clock, fresh_for: float) -> None:
        """A scan also answers new listings for `fresh_for` seconds."""
        self._now = clock.now
        self._fresh_for = fresh_for
        self._scans: dict[Hashable, _Scan] = {}

    async def page(self, request: Request, query: ListQuery, first: Step, prefix: str) -> ListPage | None:
        """As `Backend.list`. `first` and its further steps find at least the keys that begin with `prefix`."""
        name = (request.replica, request.demand.privileged, prefix, is_deep(query))
        scan = self._scans.get(name)
        old = scan is not None and scan.finished_at is not None and self._now() - scan.finished_at >= self._fresh_for
        if scan is None or (old and not query.token):
            self._forget(name)
            scan = self._scans[name] = _Scan([first])
        if scan.expiry is not None:
            scan.expiry.cancel()
        scan.expiry = asyncio.get_running_loop().call_later(_KEPT, self._forget, name)
        if scan.steps:
            await (self._advance(scan, request) if request.fresh else self._join(scan, request))  # A hedge goes alone.
            if len(scan.rows) > MAX_ENTRIES:
                self._forget(name)
                raise Fault("bad_status", f"it has over {MAX_ENTRIES:,} entries. List a part of it", AT_ONCE, Invalid)
        if scan.steps:
            return None
        if scan.finished_at is None:
            scan.sorting = scan.sorting or sort_in_steps(scan.rows)
            await in_turns(scan.sorting)
            scan.finished_at = self._now()
        page = page_of(scan, query)
        if not (page.token or query.token or self._fresh_for):
            self._forget(name)
        return page

    async def _join(self, scan: _Scan, request: Request) -> None:
        running = scan.flights.join(scan.steps[-1], lambda: asyncio.create_task(self._advance(scan, request)))
        await asyncio.wait([unobserved(running)])
        if not running.cancelled():
            running.result()

    async def _advance(self, scan: _Scan, request: Request) -> None:
        if not scan.steps:
            return
        entries, more = await (step := scan.steps[-1])(request)
        if scan.steps and scan.steps[-1] is step:  # Or another try was quicker.
            scan.abandon_step()
            scan.steps[-1:] = more
            scan.rows += [(*one[:3], one.encoding, one.left_out, *one.validator) for one in entries]

    def _forget(self, name: Hashable) -> None:
        if (scan := self._scans.pop(name, None)) and scan.expiry:
            scan.expiry.cancel()
            scan.abandon_step()


def page_of(entries: Entries, query: ListQuery) -> ListPage:
    """One page of sorted entries. No I/O."""
    first_from = partial(_first_in, entries) if isinstance(entries, Sequence) else entries.first_from
    prefix, after = query.prefix, query.token or query.start_after
    objects, folders, last = list[ListedObject](), list[str](), ""
    start: str | None = max(prefix, after and after + "\0")
    while start is not None and (entry := first_from(start)) and (key := entry.key).startswith(prefix):
        cut = key.find(query.delimiter, len(prefix)) if query.delimiter else -1
        name = key if cut < 0 else key[: cut + len(query.delimiter)]
        if name > after:
            if len(objects) + len(folders) >= query.most:
                return ListPage(objects, folders, last or None)
            objects.append(entry) if cut < 0 else folders.append(name)
            last = name
        start = key + "\0" if cut < 0 else _beyond(name)
    return ListPage(objects, folders)


def _first_in(entries: Sequence[ListedObject], key: str) -> ListedObject | None:
    return entries[at] if (at := bisect_left(entries, key, key=attrgetter("key"))) < len(entries) else None


def _beyond(prefix: str) -> str | None:
    """The least key after all that begin with `prefix`, if there can be one."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    return stem[:-1] + chr(ord(stem[-1]) + 1) if stem else None
