"""The version that one run has of each object that it has read.

The record is a file that `rangefetch run` holds open, so it outlasts the daemon. Each entry is an object's key and a
version's fingerprint. The first entry for a key decides, until an entry of zeros releases it. An old daemon and its
successor may both append, so an entry counts only once it has been read back.
"""

import json
import os
import weakref
from collections import defaultdict
from typing import Any, Literal

from rangefetch.cache.record import KEY_LENGTH
from rangefetch.errors import Unavailable

_KEY = KEY_LENGTH // 2
_RELEASED = bytes(8)
_ENTRY = _KEY + len(_RELEASED)


class RunVersions:
    def __init__(self, began: float, entries: int, lock_rows: int | None = None) -> None:
        """It owns the descriptors, which append. `supervisor/written_lock.py` reads the `lock_rows`."""
        self.began = began
        """By `Clock.wall`."""
        self.writes_lock = lock_rows is not None
        self._entries, self._lock_rows, self._read_to = entries, lock_rows, 0
        self._buckets = defaultdict[bytes, bytearray](bytearray)
        """The entries in force, by the start of their keys. A dict of a million would take five times the memory."""
        self._listed = defaultdict[bytes, bytearray](bytearray)
        """Likewise, the cached versions that the run's own listings have shown. This shard alone knows them."""
        _by_start[began] = self
        self._recorded: set[int] = set()
        for descriptor in filter(None, (entries, lock_rows)):
            weakref.finalize(self, os.close, descriptor)

    def __reduce__(self) -> Any:
        """Each of the daemon's processes has its own, on the same file."""
        return _of_run, (self.began,)

    def catch_up(self) -> None:
        while len(data := os.pread(self._entries, 4096 * _ENTRY, self._read_to)) >= _ENTRY:
            for at in range(0, len(data) - _ENTRY + 1, _ENTRY):
                entry = data[at : at + _ENTRY]
                bucket = self._buckets[entry[:2]]
                found, releases = bucket.find(entry[:_KEY]), entry.endswith(_RELEASED)
                if found < 0 and not releases:
                    bucket += entry
                elif found >= 0 and releases:
                    del bucket[found : found + _ENTRY]
                self._read_to += _ENTRY

    def version_of(self, key: str) -> str:
        """The version's id, or "" if the run has yet to read the object."""
        self.catch_up()
        name = bytes.fromhex(key)
        bucket = self._buckets.get(name[:2], b"")
        return "" if (at := bucket.find(name)) < 0 else bucket[at : at + _ENTRY].hex()

    def note_listed(self, version_id: str) -> None:
        if not self.has_listed(version_id):
            name = bytes.fromhex(version_id)
            self._listed[name[:2]] += name

    def has_listed(self, version_id: str) -> bool:
        return (name := bytes.fromhex(version_id)) in self._listed.get(name[:2], b"")

    def keep(self, version_id: str) -> None:
        os.write(self._entries, bytes.fromhex(version_id))

    def release(self, key: str, url: str) -> None:
        """The run has written the object, so its next read gets what it wrote."""
        self.record("written", url)
        if self.version_of(key):
            os.write(self._entries, bytes.fromhex(key) + _RELEASED)

    def record(self, kind: Literal["read", "listed", "written"], facts: object) -> None:
        """For `--write-lock`."""
        if self._lock_rows is None:
            return
        row = json.dumps([kind, facts]).encode() + b"\n"
        if (number := hash(row)) not in self._recorded:
            os.write(self._lock_rows, row)
            if kind != "read":  # Those never repeat.
                self._recorded.add(number)


_by_start = weakref.WeakValueDictionary[float, RunVersions]()
begun_at = _by_start.get


def _of_run(began: float) -> RunVersions:
    if (versions := _by_start.get(began)) is None:
        raise Unavailable("the run has ended")
    return versions
