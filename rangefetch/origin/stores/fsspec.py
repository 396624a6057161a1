"""Any protocol that fsspec has. Few of them check what they read, so each read lies between two looks at the file."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from rangefetch import urls
from rangefetch.errors import Denied
from rangefetch.origin.faults import AT_ONCE, BRIEF, Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores import trees
from rangefetch.origin.stores.blocking import BlockingBackend, Scanned, Status, changed_meanwhile
from rangefetch.origin.stores.buckets import iso_time
from rangefetch.sources import Site

# File systems have no common names for these.
_VERSIONS = ("generation", "etag", "ETag", "md5", "sha", "CRC", "checksum")
_TIMES = ("mtime", "modify", "modificationTime", "last_modified", "LastModified", "updated", "modified", "created")
_SECRET = re.compile("pass|secret|token|credential|key$", re.IGNORECASE)
_PASSWORD = re.compile(":[^/:]*(?=@)")


class _Connection:
    """A source's file system. That of an archive has read its index once, and so is good for one version of it."""

    def __init__(self, site: Site) -> None:
        import fsspec

        try:
            self.system, self._root = fsspec.core.url_to_fs(
                site.root, **json.loads(site.options), skip_instance_cache=True
            )
        except FileNotFoundError:
            raise Fault("connect", f"the source's {site} does not exist", BRIEF) from None
        opened = getattr(self.system, "of", None)
        self._archive = opened if isinstance(opened, fsspec.core.OpenFile) else None
        self.archive_status = self._look_at_archive()

    def path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}" if self._root else key

    def _look_at_archive(self) -> Status | None:
        if self._archive is None:
            return None
        self._archive.fs.invalidate_cache()
        try:
            return _status(self._archive.fs.info(self._archive.path))
        except FileNotFoundError:
            raise Fault("connect", "the source's archive does not exist", BRIEF) from None

    def refresh(self) -> None:
        """Drop what the file system remembers. Raises a Fault if that is not enough."""
        self.system.invalidate_cache()
        if self._look_at_archive() != self.archive_status:
            raise changed_meanwhile()

    def status(self, info: Mapping[str, Any]) -> Status:
        status, outer = _status(info), self.archive_status
        return (
            status
            if outer is None
            else Status(status.size, status.modified or outer.modified, f"{outer.size}-{outer.identity}")
        )

    def look(self, key: str) -> Status:
        self.refresh()
        info = self.system.info(self.path(key))
        if info["type"] == "link" or info.get("islink"):
            raise Fault("denied", "it is a link, which may lead out of the source", AT_ONCE, Denied)
        if info["type"] != "file" or key.endswith("/"):
            raise FileNotFoundError
        if info.get("size") is None:
            raise Fault("bad_status", "its file system does not say how large it is", AT_ONCE)
        return self.status(info)


class FsspecBackend(BlockingBackend):
    most_calls = 16

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._idle = defaultdict[Site, list[_Connection]](list)
        self._archives: dict[Site, Status | None] = {}

    def scope(self, site: Site) -> str:
        """Any option may choose the server or the folder. Secrets are left out, so that a new one costs no cache."""
        options = {name: value for name, value in json.loads(site.options).items() if not _SECRET.search(name)}
        return f"{_PASSWORD.sub('', site.root)} {json.dumps(options)}"

    @contextlib.contextmanager
    def _connected(self, site: Site) -> Iterator[_Connection]:
        """For this thread alone. After a failure it is not used again."""
        try:
            connection = self._idle[site].pop()
        except IndexError:
            connection = self._connect(site)
        try:
            yield connection
        except FileNotFoundError:
            self._idle[site].append(connection)
            raise
        self._idle[site].append(connection)

    def _connect(self, site: Site) -> _Connection:
        """An archive's index counts only if the archive was the same before it was read."""
        for _ in range(2):
            before, connection = self._archives.get(site), _Connection(site)
            self._archives[site] = connection.archive_status
            if connection.archive_status == before:
                return connection
        raise changed_meanwhile()

    def read_piece(self, site: Site, key: str, start: int, end: int) -> tuple[Status, bytes]:
        if urls.climbs(key):  # Its server may decode the path.
            raise Fault("denied", "its path leads out of the source", AT_ONCE, Denied)
        with self._connected(site) as connection:
            before = connection.look(key)
            end = min(end, before.size)
            data = bytes(connection.system.cat_file(connection.path(key), start=start, end=end)) if start < end else b""
            if connection.look(key) != before:
                raise changed_meanwhile()
        return before, data

    def scan(self, site: Site, folder: str, prefix: str) -> Scanned:
        files, folders = [], []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._connected(site) as connection:
            connection.refresh()
            for info in connection.system.ls(path := connection.path(folder), detail=True):
                name = info["name"].rstrip("/").rpartition("/")[2]
                if info["name"].strip("/") == path.strip("/") or not name.startswith(prefix):
                    continue
                if info.get("islink") or info["type"] not in ("file", "directory"):
                    files.append(trees.left_out(name, "it is a link, or neither a file nor a folder"))
                elif info["type"] == "directory":
                    folders.append(name)
                else:
                    files.append(connection.status(info).listed(name))
        return Scanned(files, folders)


def _status(info: Mapping[str, Any]) -> Status:
    version, time = (next(filter(None, map(info.get, names)), "") for names in (_VERSIONS, _TIMES))
    time = time.timestamp() if isinstance(time, datetime) else time
    modified = time if isinstance(time, int | float) and 0 < time < 1e10 else iso_time(str(time))
    return Status(int(info["size"] or 0), modified, str(version or time))
