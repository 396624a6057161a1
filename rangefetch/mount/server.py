"""Answering the kernel. One loop answers what needs no wait, and gives each miss and each look-up a thread."""

import errno
import itertools
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rangefetch.client.client import Client, ObjectVersion
from rangefetch.client.control import error_in
from rangefetch.errors import SHOWN_PATH, Denied, Error, NotFound, ObjectChanged, Unavailable, printable
from rangefetch.mount import wire
from rangefetch.mount.adviser import Adviser
from rangefetch.mount.contents import Contents
from rangefetch.mount.inodes import Inodes
from rangefetch.mount.requests import SLOTS, Requests, Result
from rangefetch.mount.tree import File, Tree

log = logging.getLogger(__name__)

_FOR_EVER = 365 * 86400.0
_LOGGED_EVERY = 10.0  # For each file. The kernel asks again, and so does every worker.
_EMPTY_RESULT = (wire.RELEASE, wire.RELEASEDIR, wire.DESTROY)
_ERRNOS = ((ObjectChanged, errno.ESTALE), (Denied, errno.EACCES))


class Server:
    def __init__(self, requests: Requests, tree: Tree, inodes: Inodes, client: Client, adviser: Adviser) -> None:
        self._requests = requests
        self._tree = tree
        self._inodes = inodes
        self._client = client
        self._adviser = adviser
        self._threads = ThreadPoolExecutor(2 * SLOTS)  # An interrupted request has two.
        self._contents = Contents(client, self._threads, self._advise)
        self._logged_at: dict[str, float] = {}
        self._owner = os.getuid(), os.getgid()

    def run(self) -> None:
        """Until the mount has gone."""
        self._inodes.recover()
        self._requests.serve(self._handle)

    def _handle(self, request: memoryview) -> bool:
        """True if a thread now has the request."""
        operation, unique, inode, thread = wire.header(request)
        if operation == wire.READ:
            return self._read(request, unique, inode, thread)
        if operation == wire.LOOKUP:
            return self._look_up(request, unique, inode)
        if operation == wire.INTERRUPT:
            self._requests.defer(unique, request)  # It stays in its slot, so that the next server watches too.
            self._threads.submit(self._watch_interrupted, unique, wire.interrupted(request))
            return True
        if operation not in (wire.FORGET, wire.BATCH_FORGET):
            result = self._result(operation, request, inode)
            self._requests.reply(unique, result or b"", errno.ENOSYS if result is None else 0)
        return False

    def _watch_interrupted(self, interrupt: int, request: int) -> None:
        self._requests.end_if_its_reader_does(request)
        self._requests.drop(interrupt)

    def _result(self, operation: int, request: memoryview, inode: int) -> bytes | None:
        if operation == wire.GETATTR:
            return wire.attributes(self._attributes(inode), _FOR_EVER)
        if operation in (wire.OPEN, wire.OPENDIR):
            return wire.opened(keep_cache=operation == wire.OPEN)
        if operation == wire.READDIR:
            return self._listing(inode, *wire.span(request))
        if operation == wire.STATFS:
            return wire.file_system(len(self._tree.files))
        if operation == wire.INIT:
            return wire.initialised(request)
        return b"" if operation in _EMPTY_RESULT else None

    def _attributes(self, inode: int) -> wire.Attributes:
        if inode in self._tree.folders:
            return wire.Attributes(inode, True, 0, 0, *self._owner)
        _, version = self._inodes.versions[inode]
        return wire.Attributes(inode, False, version.size, version.modified, *self._owner)

    def _listing(self, inode: int, first: int, room: int) -> bytes:
        folder, start = self._tree.folders[inode], max(first - 2, 0)
        numbered = ((name, folder.children[name]) for name in folder.names[start : start + room // 32])
        entries = itertools.chain([(b".", inode), (b"..", folder.parent)][first:], numbered)
        return wire.directory(((name, number, number in self._tree.folders) for name, number in entries), first, room)

    def _look_up(self, request: memoryview, unique: int, parent: int) -> bool:
        number = self._tree.folders[parent].children.get(wire.name(request))
        if number is None:
            self._requests.reply(unique, error=errno.ENOENT)
        elif number in self._tree.folders:
            self._requests.reply(unique, wire.entry(self._attributes(number), _FOR_EVER, _FOR_EVER))
        else:
            self._on_thread(request, unique, self._tree.files[number], partial(self._entry, number), errno.ENOENT)
            return True
        return False

    def _entry(self, number: int) -> bytes:
        file = self._tree.files[number]
        version = self._current(file)
        if file.sizes != () and version.size not in (file.sizes or ()):
            raise Unavailable(f"it has {version.size:,} bytes, which is not what its index or list says")
        inode, changed = self._inodes.of(number, version)
        if changed:
            shown = printable(file.path, SHOWN_PATH)
            log.warning("%s has changed at its origin. Whoever opens it from now on gets the new version", shown)
        return wire.entry(self._attributes(inode), version.fresh_for, _FOR_EVER)

    def _current(self, file: File) -> ObjectVersion:
        if file.locked is None:
            return self._client.current(file.url)
        (served,) = self._client.control.versions("served", [file.locked])
        if error := error_in(served):
            raise error
        if (version := self._client.current(file.url)).name not in served["names"]:
            raise ObjectChanged("it has just changed, and is no longer the version that the lock has")
        return version

    def _read(self, request: memoryview, unique: int, inode: int, thread: int) -> bool:
        (number, version), (offset, length) = self._inodes.versions[inode], wire.span(request)
        end = min(offset + length, version.size)
        # A short reply would tell the kernel that the file ends there, so it is all or an error.
        data = self._contents.read_now(inode, version, offset, end) if offset < end else b""
        if data is None:
            work = partial(self._contents.read, inode, version, offset, end)
            self._on_thread(request, unique, self._tree.files[number], work, errno.ESTALE)
        else:
            self._requests.reply(unique, data)
        if thread != self._adviser.pid:
            self._contents.note_read(inode, version, offset, length)
        return data is None

    def _advise(self, inode: int, start: int, end: int) -> None:
        self._adviser.advise(self._tree.files[self._inodes.versions[inode][0]].path, start, end)

    def _on_thread(
        self, request: memoryview, unique: int, file: File, work: Callable[[], Result], if_gone: int
    ) -> None:
        def answer() -> None:
            try:
                self._requests.finish(unique, work())
            except Exception as error:  # Even after a bug, the reader must get an answer.
                self._log_failure(file, error)
                kinds = (*_ERRNOS, (NotFound, if_gone))
                self._requests.finish(
                    unique, error=next((code for kind, code in kinds if isinstance(error, kind)), errno.EIO)
                )

        self._requests.defer(unique, request)
        self._threads.submit(answer)

    def _log_failure(self, file: File, error: Exception) -> None:
        if time.monotonic() - self._logged_at.get(file.path, -_LOGGED_EVERY) >= _LOGGED_EVERY:
            self._logged_at[file.path] = time.monotonic()
            cause = error if isinstance(error, Error) else f"internal error ({type(error).__name__})"
            log.error("%s cannot be read: %s", printable(file.path, SHOWN_PATH), cause)
