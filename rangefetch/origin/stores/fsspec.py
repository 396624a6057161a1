"""Any protocol that fsspec has. Few of them check what they read, so each read lies between two looks at the file."""

import contextlib
import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator

from rangefetch import urls
from rangefetch.errors import Denied
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores import trees
from rangefetch.origin.stores.blocking import BlockingBackend, Scanned, Status, changed_meanwhile
from rangefetch.origin.stores.fsspec_systems import Archive, System, is_archive, open_archive
from rangefetch.sources import Site

_SECRET = re.compile("pass|secret|token|credential|key$", re.IGNORECASE)
_PASSWORD = re.compile(":[^/:]*(?=@)")


class FsspecBackend(BlockingBackend):
    most_calls = 16

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self._idle = defaultdict[Site, list[System]](list)
        self._archives: dict[Site, Archive] = {}
        self._indexing = defaultdict[Site, threading.Lock](threading.Lock)

    def scope(self, site: Site) -> str:
        """Any option may choose the server or the folder. Secrets are left out, so that a new one costs no cache."""
        options = {name: value for name, value in json.loads(site.options).items() if not _SECRET.search(name)}
        return f"{_PASSWORD.sub('', site.root)} {json.dumps(options)}"

    def _connected(self, site: Site) -> contextlib.AbstractContextManager[System]:
        return self._shared_archive(site) if is_archive(site) else self._own_system(site)

    @contextlib.contextmanager
    def _own_system(self, site: Site) -> Iterator[System]:
        """After a failure it is not used again."""
        try:
            system = self._idle[site].pop()
        except IndexError:
            system = System(site)
        try:
            yield system
        except FileNotFoundError:
            self._idle[site].append(system)
            raise
        self._idle[site].append(system)

    @contextlib.contextmanager
    def _shared_archive(self, site: Site) -> Iterator[System]:
        """It is indexed again once it has changed or its connection has failed, and not for a member's own fault."""
        with self._indexing[site]:
            archive = self._archives.get(site) or self._archives.setdefault(site, open_archive(site))
        try:
            yield archive
        except (Fault, OSError, EOFError) as error:
            is_spent = (
                error.reason == "changed" if isinstance(error, Fault) else not isinstance(error, FileNotFoundError)
            )
            if is_spent and self._archives.get(site) is archive:
                self._archives.pop(site, None)
            raise

    def read_piece(self, site: Site, key: str, start: int, end: int) -> tuple[Status, bytes]:
        if urls.climbs(key):  # Its server may decode the path.
            raise Fault("denied", "its path leads out of the source", AT_ONCE, Denied)
        with self._connected(site) as system:
            before = system.look(key)
            end = min(end, before.size)
            data = system.read(key, start, end) if start < end else b""
            if system.look(key) != before:
                raise changed_meanwhile()
        return before, data

    def scan(self, site: Site, folder: str, prefix: str) -> Scanned:
        files, folders = [], []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._connected(site) as system:
            system.refresh()
            for info in system.entries(path := system.path(folder)):
                name = info["name"].rstrip("/").rpartition("/")[2]
                if info["name"].strip("/") == path.strip("/") or not name.startswith(prefix):
                    continue
                if info.get("islink") or info["type"] not in ("file", "directory"):
                    files.append(trees.left_out(name, "it is a link, or neither a file nor a folder"))
                elif info["type"] == "directory":
                    folders.append(name)
                else:
                    files.append(system.status(info).listed(name))
        return Scanned(files, folders)
