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
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores.blocking import BlockingBackend, Scanned, Status, changed_meanwhile
from rangefetch.origin.stores.buckets import iso_time
from rangefetch.sources import Site

# File systems have no common names for these.
_VERSIONS = ("generation", "etag", "ETag", "md5", "sha", "CRC", "checksum")
_TIMES = ("mtime", "modify", "modificationTime", "last_modified", "LastModified", "updated", "modified", "created")
_SECRET = re.compile("pass|secret|token|credential|key$", re.IGNORECASE)
_PASSWORD = re.compile(":[^/:]*(?=@)")


class FsspecBackend(BlockingBackend):
    most_calls = 16

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._idle = defaultdict[Site, list[tuple[Any, str]]](list)

    def scope(self, site: Site) -> str:
        """Any option may choose the server or the folder. Secrets are left out, so that a new one costs no cache."""
        options = {name: value for name, value in json.loads(site.options).items() if not _SECRET.search(name)}
        return f"{_PASSWORD.sub('', site.root)} {json.dumps(options)}"

    @contextlib.contextmanager
    def _connected(self, site: Site, key: str) -> Iterator[tuple[Any, str]]:
        """A file system for this thread alone, and the key's path in it. After a failure it is not used again."""
        import fsspec

        try:
            system, root = self._idle[site].pop()
        except IndexError:
            options = json.loads(site.options)
            system, root = fsspec.core.url_to_fs(site.root, **options, skip_instance_cache=True)
        try:
            yield system, f"{root.rstrip('/')}/{key}" if root else key
        except FileNotFoundError:
            self._idle[site].append((system, root))
            raise
        self._idle[site].append((system, root))

    def read_piece(self, site: Site, key: str, start: int, end: int) -> tuple[Status, bytes]:
        if urls.climbs(key):  # Its server may decode the path.
            raise Fault("denied", "its path leads out of the source", AT_ONCE, Denied)
        with self._connected(site, key) as (system, path):
            before = _look(system, path)
            end = min(end, before.size)
            data = bytes(system.cat_file(path, start=start, end=end)) if start < end else b""
            if _look(system, path) != before:
                raise changed_meanwhile()
        return before, data

    def scan(self, site: Site, folder: str, prefix: str) -> Scanned:
        files, folders = [], []
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            self._connected(site, folder) as (system, path),
        ):
            system.invalidate_cache()
            for info in system.ls(path, detail=True):
                name = info["name"].rstrip("/").rpartition("/")[2]
                if info["name"].strip("/") == path.strip("/") or not name.startswith(prefix) or info.get("islink"):
                    continue
                if info["type"] == "directory":
                    folders.append(name)
                elif info["type"] == "file":
                    files.append(_status(info).listed(name))
        return Scanned(files, folders)


def _look(system: Any, path: str) -> Status:
    system.invalidate_cache()
    info = system.info(path)
    if info["type"] == "link" or info.get("islink"):
        raise Fault("denied", "it is a link, which may lead out of the source", AT_ONCE, Denied)
    if info["type"] != "file" or path.endswith("/"):
        raise FileNotFoundError
    if info.get("size") is None:
        raise Fault("bad_status", "its file system does not say how large it is", AT_ONCE)
    return _status(info)


def _status(info: Mapping[str, Any]) -> Status:
    version, time = (next(filter(None, map(info.get, names)), "") for names in (_VERSIONS, _TIMES))
    time = time.timestamp() if isinstance(time, datetime) else time
    modified = time if isinstance(time, int | float) and 0 < time < 1e10 else iso_time(str(time))
    return Status(int(info["size"] or 0), modified, str(version or time))
