"""The inodes that a mount has given out, in a journal that outlives its server."""

import json
import os
import threading
from dataclasses import replace

from rangefetch import descriptors
from rangefetch.client.client import ObjectVersion
from rangefetch.mount.tree import Tree


class Inodes:
    """The kernel caches pages by inode, so each version of a file has its own, which is never used again."""

    def __init__(self, tree: Tree) -> None:
        self.versions: dict[int, tuple[int, ObjectVersion]] = {}
        """By inode, the file's number and its version."""
        self._tree = tree
        self._journal = descriptors.unnamed_file("rangefetch-inodes")
        self._length = 0
        self._numbers: dict[tuple[int, str], int] = {}
        self._latest: dict[int, int] = {}
        self._adding = threading.Lock()

    def recover(self) -> None:
        """In a new server, learn what the earlier ones have written."""
        *lines, _ = os.pread(self._journal, os.fstat(self._journal).st_size, 0).split(b"\n")
        for line in lines:
            file, *facts = json.loads(line)
            self._note(file, ObjectVersion(self._tree.files[file].url, *facts))
            self._length += len(line) + 1
        os.ftruncate(self._journal, self._length)

    def _note(self, file: int, version: ObjectVersion) -> int:
        inode = self._numbers[file, version.name] = self._latest[file] = self._tree.last_number + len(self.versions) + 1
        self.versions[inode] = file, replace(version, fresh_for=0.0)
        return inode

    def of(self, file: int, version: ObjectVersion) -> tuple[int, bool]:
        """Its inode, which is in the journal by then, and whether the file was last seen with another."""
        with self._adding:
            before = self._latest.get(file)
            if (inode := self._numbers.get((file, version.name))) is None:
                line = json.dumps([file, version.name, version.size, version.modified]).encode() + b"\n"
                self._length += os.pwrite(self._journal, line, self._length)
                inode = self._note(file, version)
            self._latest[file] = inode
            return inode, before not in (None, inode)
