"""Listing a store that has folders, or its own order, in the sorted pages that a bucket gives.

The entries are gathered one step for each try, so that a fault repeats only its own step. They are then kept for a
while, since scanning again for each page would take quadratic time. A token is the last key of its page.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from rangefetch.clock import Clock
from rangefetch.errors import Invalid
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery, Request
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.version import Validator
from rangefetch.tasks import SingleFlight, unobserved

MAX_ENTRIES = 2_000_000

Step = Callable[[Request], Awaitable["Found"]]
Found = tuple[Sequence[ListedObject], Sequence[Step]]
"""Entries, and the steps that find the rest. A folder's key ends with a slash."""

_KEPT = 60.0
_KEY = attrgetter("key")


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
    entries: list[ListedObject] = field(default_factory=list)
    finished_at: float | None = None
    flights: SingleFlight[asyncio.Task[None]] = field(default_factory=SingleFlight)
    """The step under way, which every listing waits for."""
    expiry: asyncio.TimerHandle | None = None

    def abandon_step(self) -> None:
        for flight in self.flights.running.values():
            if flight is not asyncio.current_task():
                flight.cancel()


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
            if len(scan.entries) > MAX_ENTRIES:
                self._forget(name)
                raise Fault("bad_status", f"it has over {MAX_ENTRIES:,} entries. List a part of it", AT_ONCE, Invalid)
        if scan.steps:
            return None
        page = page_of(scan.entries, query)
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
            scan.entries += entries
            if not scan.steps:
                scan.entries.sort(key=_KEY)
                scan.finished_at = self._now()

    def _forget(self, name: Hashable) -> None:
        if (scan := self._scans.pop(name, None)) and scan.expiry:
            scan.expiry.cancel()
            scan.abandon_step()


def page_of(entries: Sequence[ListedObject], query: ListQuery) -> ListPage:
    """One page of sorted entries. No I/O."""
    prefix, after = query.prefix, query.token or query.start_after
    at = max(bisect_left(entries, prefix, key=_KEY), bisect_right(entries, after, key=_KEY) if after else 0)
    objects, folders, last = list[ListedObject](), list[str](), ""
    while at < len(entries) and (key := entries[at].key).startswith(prefix):
        cut = key.find(query.delimiter, len(prefix)) if query.delimiter else -1
        name = key if cut < 0 else key[: cut + len(query.delimiter)]
        if name > after:
            if len(objects) + len(folders) >= query.most:
                return ListPage(objects, folders, last or None)
            objects.append(entries[at]) if cut < 0 else folders.append(name)
            last = name
        at = at + 1 if cut < 0 else bisect_right(entries, name, at, key=lambda entry: entry.key[: len(name)])
    return ListPage(objects, folders)
