"""The fsspec file system of a source, and that of an archive, whose index is read once for all threads."""

import contextlib
import json
import struct
import threading
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from rangefetch.errors import Denied
from rangefetch.origin.faults import AT_ONCE, BRIEF, Fault
from rangefetch.origin.stores.blocking import Status, changed_meanwhile
from rangefetch.origin.stores.buckets import iso_time
from rangefetch.sources import Site

Info = Mapping[str, Any]

# File systems have no common names for these.
_VERSIONS = ("generation", "etag", "ETag", "md5", "sha", "CRC", "checksum")
_TIMES = ("mtime", "modify", "modificationTime", "last_modified", "LastModified", "updated", "modified", "created")
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # Its mark, and the lengths of the name and the extra field before its data.
_MOST_OPEN = 16


class System:
    """For one thread at a time."""

    def __init__(self, site: Site) -> None:
        import fsspec

        try:
            self._system, self._root = fsspec.url_to_fs(site.root, **json.loads(site.options), skip_instance_cache=True)
        except FileNotFoundError:
            raise Fault("connect", f"the source's {site} does not exist", BRIEF) from None

    def path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}" if self._root else key

    def refresh(self) -> None:
        """Drop what the file system remembers. Raises a Fault if that is not enough."""
        self._system.invalidate_cache()

    def status(self, info: Info) -> Status:
        return _status(info)

    def look(self, key: str) -> Status:
        self.refresh()
        info = self._system.info(self.path(key))
        if info["type"] == "link" or info.get("islink"):
            raise Fault("denied", "it is a link, which may lead out of the source", AT_ONCE, Denied)
        if info["type"] != "file" or key.endswith("/"):
            raise FileNotFoundError
        if info.get("size") is None:
            raise Fault("bad_status", "its file system does not say how large it is", AT_ONCE)
        return self.status(info)

    def read(self, key: str, start: int, end: int) -> bytes:
        return bytes(self._system.cat_file(self.path(key), start=start, end=end))

    def entries(self, path: str) -> list[Info]:
        return list(self._system.ls(path, detail=True))


class Archive(System):
    """Good for one version of the archive."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._outer, self._place = self._system.of.fs, self._system.of.path
        self._turn = threading.RLock()
        is_thread_safe = self._outer.async_impl or getattr(self._outer, "local_file", False)
        self._outer_turn = contextlib.nullcontext() if is_thread_safe else self._turn
        self.version = _look_at(self._outer, self._place)
        with contextlib.suppress(FileNotFoundError):
            self._system.info("")  # This fills dir_cache.
        self._by_folder = defaultdict[str, list[Info]](list)
        """The file system's own listing would go through all members for each folder."""
        for name, info in self._system.dir_cache.items():
            self._by_folder[name.rstrip("/").rpartition("/")[0]].append(info)
        self._open: list[tuple[str, Any]] = []
        """A compressed member is read from its start, so each piece goes on from where another has ended."""

    def refresh(self) -> None:
        with self._outer_turn:
            if _look_at(self._outer, self._place) != self.version:
                raise changed_meanwhile()

    def status(self, info: Info) -> Status:
        own, outer = _status(info), self.version
        crc32 = f"{info['CRC']:08x}" if isinstance(info.get("CRC"), int) else ""
        return Status(own.size, own.modified or outer.modified, f"{outer.size}-{outer.identity}", crc32)

    def read(self, key: str, start: int, end: int) -> bytes:
        info = self._system.info(path := self.path(key))
        if info.get("compress_type") == 0 and not info["flag_bits"] & 1:  # A zip's member, stored and not encrypted.
            at = info["header_offset"] + _ZIP_ENTRY.size
            mark, *lengths = _ZIP_ENTRY.unpack(self._range(info["header_offset"], at).ljust(_ZIP_ENTRY.size))
            if mark != b"PK\x03\x04":
                raise Fault("bad_status", "its entry in the zip is damaged", BRIEF, stored=True)
            return self._range(at + sum(lengths) + start, at + sum(lengths) + end)
        with self._turn:
            before = [one for one in self._open if one[0] == path and one[1].tell() <= start]
            if nearest := max(before, key=lambda one: one[1].tell(), default=None):
                self._open.remove(nearest)
            member = nearest[1] if nearest else self._system.open(path)
            member.seek(start)
            data: bytes = member.read(end - start)
            self._open = [(path, member), *self._open][:_MOST_OPEN]
        return data

    def _range(self, start: int, end: int) -> bytes:
        with self._outer_turn:
            return bytes(self._outer.cat_file(self._place, start=start, end=end))

    def entries(self, path: str) -> list[Info]:
        return self._by_folder.get(path.strip("/"), [])


def is_archive(site: Site) -> bool:
    from fsspec import get_filesystem_class
    from fsspec.archive import AbstractArchiveFileSystem

    return issubclass(get_filesystem_class(site.root.partition(":")[0]), AbstractArchiveFileSystem)


def open_archive(site: Site) -> Archive:
    """Its index counts only if the archive was the same before that was read."""
    import fsspec

    before = None
    if inner := site.root.partition("::")[2]:
        options = {name: value for name, value in json.loads(site.options).items() if f"{name}:" in inner}
        before = _look_at(*fsspec.url_to_fs(inner, **options, skip_instance_cache=True))
    for _ in range(2):
        if (archive := Archive(site)).version == before:
            return archive
        before = archive.version
    raise changed_meanwhile()


def _look_at(system: Any, path: str) -> Status:
    system.invalidate_cache()
    try:
        return _status(system.info(path))
    except FileNotFoundError:
        raise Fault("connect", "the source's archive does not exist", BRIEF) from None


def _status(info: Info) -> Status:
    version, time = (next(filter(None, map(info.get, names)), "") for names in (_VERSIONS, _TIMES))
    time = time.timestamp() if isinstance(time, datetime) else time
    modified = time if isinstance(time, int | float) and 0 < time < 1e10 else iso_time(str(time))
    return Status(int(info["size"] or 0), modified, str(version or time))
