"""Pins and jobs on one disk. They are files rather than catalog entries because they cannot be learnt again.

A file is a line with its format, checksum and time, a line of JSON, and then any bytes. One of a newer format is
never read, replaced or removed. The disk never makes a method raise.
"""

import contextlib
import errno
import json
import logging
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rangefetch.cache.disk import DiskQueue
from rangefetch.cache.health import Health
from rangefetch.cache.store import set_aside

log = logging.getLogger(__name__)

FORMAT = 1

Parts = Sequence[bytes | memoryview]


class SavedFile(NamedTuple):
    fields: Any
    data: memoryview


class Dated(NamedTuple):
    time: int
    file: SavedFile


class SavedCopy:
    """Changes reach the disk in the order in which they were asked for."""

    def __init__(self, path: Path, health: Health, queue: DiskQueue, newer: set[str]) -> None:
        self.newer = newer
        """The names of the files that have a newer format."""
        self._path = path
        self._health = health
        self._queue = queue
        self._latest: dict[str, object] = {}
        """By name, the save under way that no other change has followed."""
        self._failed: dict[str, tuple[int, Any, Parts]] = {}

    async def load(self) -> dict[str, Dated]:
        return await self._run(self._load) or {}

    async def save(self, name: str, time: int, fields: Any, data: Parts = ()) -> bool:
        """If it fails, it is tried again by `catch_up`, and before each later save, which may depend on it."""
        self._failed.pop(name, None)
        self._latest[name] = call = object()
        if self._failed:
            await self.catch_up()
        return await self._write(name, call, time, fields, data)

    async def catch_up(self) -> None:
        for name in list(self._failed):
            if contents := self._failed.pop(name, None):
                self._latest[name] = call = object()
                await self._write(name, call, *contents)

    async def _write(self, name: str, call: object, time: int, fields: Any, data: Parts) -> bool:
        if self._latest.get(name) is not call:  # A later change has taken its place.
            return True
        saved = name not in self.newer and bool(await self._run(self._save, self._path / name, time, fields, data))
        if self._latest.get(name) is call:
            del self._latest[name]
            if not saved and name not in self.newer and self._health.state != "off":
                self._failed[name] = time, fields, data
        return saved

    async def remove(self, name: str) -> bool:
        self._failed.pop(name, None)
        self._latest.pop(name, None)
        return name not in self.newer and bool(await self._run(self._remove, self._path / name))

    async def _run(self, action: Callable[..., Any], *arguments: Any) -> Any:
        if self._health.state == "off":
            return None
        try:
            return await self._queue.run(action, *arguments)
        except OSError as error:
            log.warning("%s cannot be used: %s", self._path, error.strerror, extra={"event": "not_saved"})
            return None

    def _load(self) -> dict[str, Dated]:
        set_aside(self._path, stat.S_ISDIR)
        files = {}
        for path in sorted(self._path.glob("*.saved")):
            with contextlib.suppress(OSError):
                if path.is_file() and (saved := self._read(path)):
                    files[path.name] = saved
        return files

    def _read(self, path: Path) -> Dated | None:
        with open(path, "rb") as file, contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
            head = json.loads(file.readline(4096))
            if head["format"] > FORMAT:
                log.warning("%s is from a newer rangefetch, and is left untouched", path)
                self.newer.add(path.name)
                return None
            line, data = file.readline(), file.read()
            if head["checksum"] == _checksum([line, data]):
                return Dated(int(head.get("time", 0)), SavedFile(json.loads(line), memoryview(data)))
        log.warning("%s is damaged and is set aside. Run its prefetch again.", path, extra={"event": "damaged"})
        path.rename(path.with_suffix(".damaged"))
        return None

    def _save(self, path: Path, time: int, fields: Any, data: Parts) -> bool:
        parts = [json.dumps(fields).encode() + b"\n", *data]
        head = json.dumps({"format": FORMAT, "checksum": _checksum(parts), "time": time}).encode() + b"\n"
        set_aside(self._path, stat.S_ISDIR)
        self._path.mkdir(0o700, exist_ok=True)
        draft = self._path / "draft"
        draft.unlink(missing_ok=True)
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines([head, *parts])
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for folder in (self._path, *self._path.parents[:2]):  # Each may be as new as the file.
            _sync(folder)
        return True

    def _remove(self, path: Path) -> bool:
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            _sync(self._path)
        return True


def _sync(folder: Path) -> None:
    """A new, renamed or removed file outlasts a power cut only once its folder is on the disk too."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):  # Some file systems cannot, and some folders are not ours.
            raise


def _checksum(parts: Parts) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
