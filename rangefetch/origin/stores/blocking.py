"""The base of the stores that are reached through calls that block, and may hang.

Each call has a thread of its own. Retries and hedges join a call that is under way, so a file that hangs takes few
threads, and the others stay readable.
"""

import asyncio
import errno
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from email.utils import formatdate
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from rangefetch.errors import Denied, NotFound, printable
from rangefetch.leftovers import is_leftover
from rangefetch.origin.backend import Backend, Head, ListedObject, ListPage, ListQuery, Reply, Request
from rangefetch.origin.faults import AT_ONCE, BRIEF, LONG, Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores import trees
from rangefetch.origin.target import Replica
from rangefetch.origin.version import Validator
from rangefetch.sources import Site
from rangefetch.tasks import SingleFlight, on_thread, shared

T = TypeVar("T")

_PIECE = 4 * 1024 * 1024
_ENTRIES_AT_ONCE = 2048
_JOINED_FOR = 55.0  # This often a retry makes a call of its own, in case only a connection is stuck.


class Status(NamedTuple):
    size: int
    modified: float
    identity: str
    crc32: str = ""

    @property
    def validator(self) -> Validator:
        return Validator.of(
            {"Last-Modified": formatdate(self.modified, usegmt=True)} if self.modified else {}, self.identity
        )

    def listed(self, key: str) -> ListedObject:
        return ListedObject(key, self.size, self.modified, self.validator)


class Scanned(NamedTuple):
    files: Sequence[ListedObject] = ()
    folders: Sequence[str] = ()
    more: Sequence[Callable[[], "Scanned"]] = ()
    """Calls that find the rest of a large folder."""


class BlockingBackend(Backend):
    most_calls = 256
    """For each source."""

    def __init__(self, setup: BackendSetup) -> None:
        self._clock = setup.clock
        self._listings = trees.TreeListings(setup.clock, fresh_for=0.0)
        self._calls = SingleFlight[asyncio.Task[Any]]()
        self._slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(self.most_calls))

    @abstractmethod
    def read_piece(self, site: Site, key: str, start: int, end: int) -> tuple[Status, bytes]:
        """What a file has of a span, and its status, which was the same before and after. It runs on a thread."""

    @abstractmethod
    def scan(self, site: Site, folder: str, prefix: str) -> Scanned:
        """The entries of one folder whose names begin with `prefix`, by their names alone. It runs on a thread."""

    async def read(self, request: Request) -> Reply:
        assert request.span is not None
        start, end = request.span
        status, data = await self._piece(request.replica, start, end)
        if start >= status.size:
            head = Head(416, start, start, status.size, status.validator)
        else:
            head = Head(206, start, min(end, status.size), status.size, status.validator, stored=True)
            head.digests = {"crc32": status.crc32} if status.crc32 else None
        return Reply(head, _Pieces(partial(self._piece, request.replica), status, start, head.end or 0, data), True)

    async def _piece(self, replica: Replica, start: int, end: int) -> tuple[Status, bytes]:
        end = min(end, start + _PIECE)
        status, data = await self._call(replica.site, self.read_piece, replica.site, _key(replica), start, end)
        if len(data) != (due := max(min(end, status.size) - start, 0)):
            raise Fault("truncated", f"{len(data)} bytes for a range of {due}")
        return status, data

    async def list(self, request: Request, query: ListQuery) -> ListPage | None:
        site, root, deep = request.replica.site, _key(request.replica), trees.is_deep(query)

        async def step(folder: str, call: Callable[[], Scanned], _: Request) -> trees.Found:
            files, folders, more = await self._call(site, call)
            if len(files) + len(folders) > 2 * _ENTRIES_AT_ONCE:  # Each part becomes a step, so that none takes long.
                cuts = range(0, max(len(files), len(folders)), _ENTRIES_AT_ONCE)
                parts = (slice(at, at + _ENTRIES_AT_ONCE) for at in cuts)
                files, folders, more = (), (), [*more, *(partial(Scanned, files[p], folders[p]) for p in parts)]
            entries = [file._replace(key=folder + file.key) for file in files]
            steps = [partial(step, folder, rest) for rest in more]
            if not deep:
                return [*entries, *map(trees.folder_entry, folders)], steps
            # Hidden folders, such as a file server's snapshots, are entered only when the prefix names them.
            named = not folder and query.prefix.startswith(".")
            hidden = set() if named else {name for name in folders if name.startswith(".") and is_leftover(name)}
            entries += (trees.left_out(folder + name, "it is a hidden folder") for name in hidden)
            below = (f"{folder}{name}/" for name in folders if name not in hidden)
            return entries, [*steps, *(partial(step, one, partial(self.scan, site, root + one, "")) for one in below)]

        first = partial(step, "", partial(self.scan, site, root, query.prefix))
        return await self._listings.page(request, query, first, query.prefix)

    async def _call(self, site: Site, function: Callable[..., T], *arguments: object) -> T:
        async def call() -> T:
            async with asyncio.timeout(_JOINED_FOR):  # Nobody may be waiting for the call by then.
                await (slots := self._slots[site.root]).acquire()
            try:
                return await on_thread(partial(function, *arguments))
            finally:
                slots.release()

        name = (self._clock.now() // _JOINED_FOR, function, *arguments)
        try:
            return cast(T, await shared(self._calls.join(name, lambda: asyncio.create_task(call()))))
        except Fault:
            raise
        except Exception as error:
            raise _fault(error) from None


class _Pieces:
    def __init__(
        self,
        read: Callable[[int, int], Awaitable[tuple[Status, bytes]]],
        status: Status,
        start: int,
        end: int,
        first: bytes,
    ) -> None:
        self._read = read
        self._status = status
        self._at, self._end, self._ready = start + len(first), end, memoryview(first)

    async def receive(self, most: int = -1) -> memoryview:
        if not self._ready and self._at < self._end:
            status, piece = await self._read(self._at, self._end)
            if status != self._status:
                raise changed_meanwhile()
            self._at, self._ready = self._at + len(piece), memoryview(piece)
        data = self._ready if most < 0 else self._ready[:most]
        self._ready = self._ready[len(data) :]
        return data

    def close(self) -> None:
        self._ready = memoryview(b"")


def changed_meanwhile() -> Fault:
    """The next try shows which version there is now."""
    return Fault("changed", "the file changed while it was being read")


def _key(replica: Replica) -> str:
    key = replica.url[len(replica.site.prefix) :]
    if key.startswith("/") or "\0" in key or ".." in key.split("/"):
        raise Fault("denied", "its path leads out of the source", AT_ONCE, Denied)
    return key


def _fault(error: Exception) -> Fault:
    """A library's own text may hold secrets, so only the system's is quoted."""
    number = getattr(error, "errno", None)
    cause = os.strerror(number) if isinstance(number, int) else printable(type(error).__name__)
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError) or number == errno.ENAMETOOLONG:
        return Fault("not_found", "there is no such file", AT_ONCE, NotFound)
    if isinstance(error, PermissionError):
        return Fault("denied", f"the daemon may not read it ({cause})", AT_ONCE, Denied)
    if isinstance(error, ValueError | TypeError | ImportError):
        return Fault(
            "bad_status", f"it cannot be read ({cause}). Check its source's url and options", BRIEF, stored=True
        )
    return Fault(
        "server_error", f"it cannot be read ({cause})", None if isinstance(error, OSError | EOFError) else LONG
    )
