"""Records or tar indexes, by name. Values are checksummed bytes, and never pickled. All shards share one.

The catalog is allowed to fail. A damaged one is set aside and begun again, and records come back from the segments'
headers. No method raises: a value that cannot be read is absent, and `put` says whether it worked.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import sqlite3
import stat
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import diskcache
import xxhash

from rangefetch.cache.disk import DiskQueue
from rangefetch.cache.record import Record
from rangefetch.cache.store import set_aside
from rangefetch.tasks import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")

DATABASE: str = diskcache.core.DBNAME

_BATCH = 256  # Other shards wait while one writes.
_TRIES = 8

# SQLite's own names for failures that say nothing about the file's contents.
_PASSING = (
    "SQLITE_FULL",
    "SQLITE_IOERR",
    "SQLITE_BUSY",
    "SQLITE_LOCKED",
    "SQLITE_CANTOPEN",
    "SQLITE_READONLY",
    "SQLITE_NOMEM",
)


class _PlainDisk(diskcache.Disk):  # type: ignore[misc]
    """Refuses what diskcache would unpickle, or read from a file that a row names."""

    def get(self, key: Any, raw: bool) -> Any:
        if not raw:
            raise ValueError("a pickled key")
        return key

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        if mode != diskcache.core.MODE_RAW or not isinstance(value, bytes):
            raise ValueError("a value that is not plain bytes")
        return value

    def remove(self, file_path: str) -> None:
        pass


def _digest(name: str, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, xxhash.xxh3_64_intdigest(name.encode()))


class Catalog:
    def __init__(self, folder: Path, queue: DiskQueue, tasks: Tasks, budget: int | None = None) -> None:
        """Beyond a `budget` in bytes, the values that were used longest ago go."""
        self.folder = folder
        self._budget = budget
        self.generation = 0
        """It grows whenever the catalog is begun again."""
        self._queue = queue
        self._tasks = tasks
        self._database: Any = None
        self._inode = 0
        self._enabled = self._trimming = False
        self._unsaved: dict[str, bytes | None] = {}
        self._saving: asyncio.Task[None] | None = None
        queue.when_idle = self._close_connection

    def enable(self, enabled: bool) -> None:
        """It is off while the folder is not ours to touch."""
        self._enabled = enabled

    async def get(self, name: str) -> bytes | None:
        if name in self._unsaved:
            return self._unsaved[name]
        stored = await self._run(lambda: self._database.get(name, retry=True))
        if stored is None or stored[:8] != _digest(name, stored[8:]):
            return None
        return bytes(stored[8:])

    async def put(self, name: str, value: bytes | None) -> bool:
        """None deletes."""
        self._unsaved.pop(name, None)
        return bool(await self._run(lambda: self._write({name: value})))

    async def get_record(self, key: str) -> Record | None:
        return None if self._queue.stuck else Record.decode(await self.get(f"object:{key}"))

    def is_behind(self, key: str) -> bool:
        """Whether `get_record` may have missed an entry."""
        return self._queue.stuck or not self._enabled or self._unsaved.get(f"object:{key}") is not None

    def put_record(self, record: Record) -> None:
        self.put_soon(f"object:{record.key}", record.encode())

    def drop_record(self, record: Record) -> None:
        self.put_soon(f"object:{record.key}", None)
        self.put_soon(f"index:{record.version_id}", None)  # An earlier release kept it here.

    def put_soon(self, name: str, value: bytes | None) -> None:
        """Records change often and can be learnt again, so they are written in batches, in the background."""
        if self._enabled and len(self._unsaved) < 100_000:
            self._unsaved[name] = value
            if self._saving is None:
                self._saving = self._tasks.spawn("disk", self._save(), must_finish=True)

    async def flush(self) -> None:
        if self._saving is not None:
            await asyncio.shield(self._saving)

    async def _save(self) -> None:
        try:
            while self._unsaved:
                batch = {name: self._unsaved.pop(name) for name in list(islice(self._unsaved, _BATCH))}
                await self._run(partial(self._write, batch))
                await asyncio.sleep(0.05 if 0 < len(self._unsaved) < _BATCH else 0)
        finally:
            self._saving = None

    async def set_budget(self, budget: int) -> None:
        self._budget = budget
        await self._queue.run(self._disconnect)  # A connection has its own copy of it.
        await self.trim()

    async def keep_size(self) -> None:
        """Raise the budget to what it takes now."""
        self._budget = max(self._budget or 0, await self._queue.run(self._size_on_disk))

    async def trim(self) -> None:
        """Come within the budget, which may have been larger before."""
        self._trimming = True
        try:
            if self._budget is not None and await self._queue.run(self._size_on_disk) > self._budget:
                await self._run(lambda: self._write({}))
        finally:
            self._trimming = False

    def size(self) -> int:
        """The bytes that it takes on disk, without those that `trim` is freeing. Blocks."""
        most = self._budget if self._trimming else None
        return self._size_on_disk() if most is None else min(self._size_on_disk(), most)

    def _size_on_disk(self) -> int:
        try:
            return (self.folder / DATABASE).stat().st_blocks * 512
        except OSError:
            return 0

    def _write(self, values: Mapping[str, bytes | None]) -> bool:
        with self._database.transact():
            for name, value in values.items():
                if value is None:
                    self._database.delete(name)
                else:
                    self._database.set(name, _digest(name, value) + value)
        if self._budget is not None:
            self._database.cull(retry=True)
        return True

    async def _run(self, action: Callable[[], T]) -> T | None:
        return await self._queue.run(self._try, action) if self._enabled else None

    def _try(self, action: Callable[[], T]) -> T | None:
        begun_again = False
        for tries_left in reversed(range(_TRIES)):
            try:
                self._connect()
                return action()
            except Exception as error:  # Damage surfaces from SQLite and diskcache as almost any exception.
                self._disconnect()
                if tries_left and getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    continue
                passing = isinstance(error, OSError | diskcache.Timeout) or (
                    isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorname", "").startswith(_PASSING)
                )
                if passing or begun_again:
                    log.warning("the catalog cannot be used just now: %s", error, extra={"event": "catalog"})
                    return None
                self._begin_again(error)
                begun_again = True
        return None

    def _connect(self) -> None:
        path = self.folder / DATABASE
        if self._database is not None and self._found() == self._inode:
            return
        self._disconnect()
        set_aside(self.folder, stat.S_ISDIR)
        self.folder.mkdir(0o700, exist_ok=True)
        for suffix in ("", "-journal", "-wal", "-shm"):  # SQLite opens any of these that it finds, even a FIFO.
            set_aside(f"{path}{suffix}", stat.S_ISREG)
        self.generation += bool(self._inode) and not path.exists()
        self._inode = self._found()
        self._database = diskcache.Cache(
            str(self.folder),
            timeout=1,
            disk=_PlainDisk,
            disk_min_file_size=2**31,
            eviction_policy="none" if self._budget is None else "least-recently-used",
            cull_limit=0 if self._budget is None else 4,
            size_limit=self._budget or 0,
            # With WAL or mmap, a file that is truncated under the daemon would kill it with SIGBUS.
            sqlite_journal_mode="truncate",
            sqlite_mmap_size=0,
            sqlite_synchronous=0,
            sqlite_cache_size=1024,
        )
        self._inode = path.stat().st_ino

    def _found(self) -> int:
        try:
            return (self.folder / DATABASE).stat().st_ino
        except OSError:
            return 0

    def _close_connection(self) -> None:
        """Each thread opens its own. That of a thread that has ended would stay open until a full collection."""
        if self._database is not None:
            with contextlib.suppress(Exception):
                self._database.close()

    def _disconnect(self) -> None:
        self._close_connection()
        self._database = None

    def _begin_again(self, error: Exception) -> None:
        if self._inode and self._found() != self._inode:  # Another shard has done it.
            return
        aside = self.folder.with_suffix(".damaged")
        log.warning(
            "the catalog is damaged (%s). It is set aside as %s and rebuilt.",
            type(error).__name__,
            aside,
            extra={"event": "catalog"},
        )
        with contextlib.suppress(OSError):
            set_aside(aside, stat.S_ISDIR)
            shutil.rmtree(aside, ignore_errors=True)
            os.rename(self.folder, aside)
        self.generation += 1
