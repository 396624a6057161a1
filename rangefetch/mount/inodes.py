"""The inodes of a mount's files, in memory that its servers share and that outlives them.

The kernel caches pages by inode, so each version of a file has its own, which is never used again. The first is the
file's number in the tree. If the tree has the file's size, the kernel gets that inode before its version is known.
"""

import fcntl
import struct
import threading
import time
from functools import lru_cache

from rangefetch import descriptors
from rangefetch.client.client import ObjectVersion
from rangefetch.errors import Unavailable
from rangefetch.mount.board import shared_array
from rangefetch.mount.tree import UNKNOWN, Tree

_RECORD = struct.Struct("=I20sQd")  # The file's number, and the version's name, size and time.
_LEAST_CHANGES = 500_000


class Inodes:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._most = len(tree) + max(2 * len(tree), _LEAST_CHANGES)
        self._records = shared_array("B", self._most * _RECORD.size)
        self._latest, self._fresh_until = shared_array("I", len(tree)), shared_array("d", len(tree))
        self._changes = shared_array("I", 1)
        # The kernel ends a dead server's lock. A record counts only once `_latest` names it.
        self._lock, self._adding = descriptors.unnamed_file("rangefetch-inodes"), threading.Lock()
        self.version = lru_cache(maxsize=2048)(self._version)

    def file_of(self, inode: int) -> int:
        return inode if inode < len(self._tree) else int(_RECORD.unpack_from(self._records, inode * _RECORD.size)[0])

    def latest(self, file: int) -> int:
        """The inode of the version that the daemon last gave, or 0."""
        return int(self._latest[file])

    def fresh_for(self, file: int) -> float:
        """How much longer the daemon need not be asked."""
        return float(max(self._fresh_until[file] - time.monotonic(), 0.0))

    def size_and_time(self, inode: int) -> tuple[int, float]:
        if inode < len(self._tree) and self._tree.sizes[inode] != UNKNOWN:
            return self._tree.sizes[inode], self._tree.times[inode]
        return _RECORD.unpack_from(self._records, inode * _RECORD.size)[2:]

    def _version(self, inode: int) -> tuple[int, ObjectVersion]:
        """The file's number and its version, for an inode that `note` has returned."""
        file, name, size, modified = _RECORD.unpack_from(self._records, inode * _RECORD.size)
        return file, ObjectVersion(self._tree.file(file).url, name.hex(), size, modified)

    def note(self, file: int, version: ObjectVersion) -> tuple[int, bool]:
        """The daemon has given this version. Returns its inode, and whether the file was last seen with another."""
        name, before = bytes.fromhex(version.name), self.latest(file)
        if not self._is_of(inode := before, name):
            with self._adding:
                fcntl.lockf(self._lock, fcntl.LOCK_EX)
                try:
                    if not self._is_of(inode := (before := self.latest(file)), name):
                        inode = self._add(file, name, version)
                finally:
                    fcntl.lockf(self._lock, fcntl.LOCK_UN)
        self._fresh_until[file] = time.monotonic() + version.fresh_for
        return inode, inode != (before or file)

    def _is_of(self, inode: int, name: bytes) -> bool:
        return bool(inode and _RECORD.unpack_from(self._records, inode * _RECORD.size)[1] == name)

    def _add(self, file: int, name: bytes, version: ObjectVersion) -> int:
        inode = file
        if self._latest[file] or self._tree.sizes[file] not in (UNKNOWN, version.size):
            if (inode := len(self._tree) + self._changes[0]) >= self._most:
                raise Unavailable(f"the mount's files have changed {self._changes[0]:,} times. Mount them again.")
            self._changes[0] += 1
        _RECORD.pack_into(self._records, inode * _RECORD.size, file, name, version.size, version.modified)
        self._latest[file] = inode
        return inode
