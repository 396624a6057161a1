"""Answering the kernel. One loop answers what needs no wait, and threads wait for the daemon and the disk."""

import errno
import logging
import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from rangefetch.client.control import error_in
from rangefetch.errors import SHOWN_PATH, Denied, Error, NotFound, ObjectChanged, Unavailable, printable
from rangefetch.mount import adviser, wire
from rangefetch.mount.board import Board, Habit
from rangefetch.mount.client import MountClient
from rangefetch.mount.contents import Contents
from rangefetch.mount.inodes import Inodes
from rangefetch.mount.requests import SLOTS, Requests, Result
from rangefetch.mount.streams import GAP, Read
from rangefetch.mount.threads import Threads
from rangefetch.mount.tree import UNKNOWN, WEIGHTS, Tree
from rangefetch.ranges import SMALL_OBJECT

log = logging.getLogger(__name__)

_FOR_EVER = 365 * 86400.0
_TICK = 0.25
_LOGGED_EVERY = 10.0  # For each file. The kernel asks again, and so does every worker.
_EMPTY_RESULT = (wire.RELEASE, wire.RELEASEDIR, wire.DESTROY)
_ERRNOS = ((ObjectChanged, errno.ESTALE), (Denied, errno.EACCES))
_CACHED, _DIRECT, _ADVISED = range(3)  # The handles of open files.
_LARGE_READ = 128 * 1024
_SMALL_READS = 64  # So many in a row make a habit.


class _Superseded(Exception):
    """The inode is not that of the file's current version. On ESTALE, the kernel looks the file up again."""


class Server:
    def __init__(
        self, requests: Requests, tree: Tree, inodes: Inodes, board: Board, client: MountClient, reports: socket.socket
    ) -> None:
        self._requests, self._tree, self._inodes, self._board = requests, tree, inodes, board
        self._client, self._reports = client, reports
        self._threads, self._contents = Threads(SLOTS), Contents(client)
        self._small_reads = Counter[int]()
        self._logged_at: dict[int, float] = {}
        self._owner = os.getuid(), os.getgid()

    def run(self, number: int) -> None:
        """Until the mount has gone. The timer needs no thread, and shows that the loop itself can run."""

        def tick(*_: object) -> None:
            self._board.beats[number] += 1
            self._requests.end_for_signals(self._board.is_interrupted)

        is_successor = self._board.beats[number] > 0
        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
        tick()
        self._requests.serve(self._handle, is_successor)

    def _handle(self, request: memoryview) -> bool:
        """True if a thread now has the request."""
        operation, unique, inode, thread = wire.header(request)
        if operation == wire.READ:
            return self._read(request, unique, inode, thread)
        if operation == wire.LOOKUP:
            return self._look_up(request, unique, inode)
        if operation == wire.OPEN:
            return self._open(request, unique, inode)
        if operation == wire.INTERRUPT:
            self._board.note_interrupt(wire.interrupted(request))
        elif operation not in (wire.FORGET, wire.BATCH_FORGET):
            result = self._result(operation, request, inode)
            self._requests.reply(unique, result or b"", errno.ENOSYS if result is None else 0)
        return False

    def _result(self, operation: int, request: memoryview, inode: int) -> bytes | None:
        if operation in _EMPTY_RESULT:
            return b""
        if operation == wire.GETATTR:
            return wire.attributes(self._attributes(inode), _FOR_EVER)
        if operation == wire.OPENDIR:
            return wire.opened()
        if operation == wire.READDIR:
            _, first, room, _ = wire.read(request)
            return wire.directory(self._tree.entries(inode, first), first, room)
        if operation == wire.INIT and not wire.can_map_direct_files(request):
            self._board.rule_out_direct_io()
        if operation == wire.INIT:
            return wire.initialised(request)
        return wire.file_system(self._tree.files) if operation == wire.STATFS else None

    def _attributes(self, inode: int) -> wire.Attributes:
        return wire.Attributes(inode, self._tree.is_folder(inode), *self._inodes.size_and_time(inode), *self._owner)

    def _look_up(self, request: memoryview, unique: int, parent: int) -> bool:
        """A folder, and a file whose size the tree has, need no request. Such a file is confirmed when it is opened."""
        if (number := self._tree.child(parent, wire.name(request))) is None:
            self._requests.reply(unique, error=errno.ENOENT)
        elif self._tree.sizes[number] != UNKNOWN:
            self._requests.reply(unique, self._entry(self._inodes.latest(number) or number, _FOR_EVER))
        elif fresh_for := self._inodes.fresh_for(number):
            self._requests.reply(unique, self._entry(self._inodes.latest(number), fresh_for))
        else:
            self._on_thread(request, number, lambda: self._entry(self._confirm(number), self._inodes.fresh_for(number)))
            return True
        return False

    def _entry(self, inode: int, valid_for: float) -> bytes:
        return wire.entry(self._attributes(inode), valid_for, _FOR_EVER)

    def _open(self, request: memoryview, unique: int, inode: int) -> bool:
        file = self._inodes.file_of(inode)
        is_advised = wire.open_flags(request) & adviser.OPEN_FLAGS == adviser.OPEN_FLAGS
        if self._inodes.latest(file) == inode and (is_advised or self._inodes.fresh_for(file)):
            self._requests.reply(unique, wire.opened(_ADVISED) if is_advised else self._opened(inode, file))
            return False

        def confirm() -> bytes:
            if self._confirm(file) != inode:
                raise _Superseded
            return self._opened(inode, file)

        self._on_thread(request, file, confirm)
        return True

    def _opened(self, inode: int, file: int) -> bytes:
        is_large = self._inodes.size_and_time(inode)[0] >= SMALL_OBJECT
        is_direct = is_large and self._board.habits[self._tree.kinds[file]] == Habit.LARGE_READS
        return wire.opened(_DIRECT if is_direct else _CACHED, direct=is_direct)

    def _confirm(self, number: int) -> int:
        """The inode of the file's current version. The first time, a small file is fetched by the same request."""
        file, size, names = self._tree.file(number), self._tree.sizes[number], None
        if file.locked is not None:
            (served,) = self._client.control.versions("served", [file.locked])
            if error := error_in(served):
                raise error
            names = served["names"]
        if 0 < size < SMALL_OBJECT and not self._inodes.latest(number):
            version = self._client.current_with(file.url, size)
        else:
            version = self._client.current(file.url)
        if names is not None and version.name not in names:
            raise ObjectChanged("it has just changed, and is no longer the version that the lock has")
        if file.sizes != () and version.size not in (file.sizes or ()):
            raise Unavailable(f"it has {version.size:,} bytes, which is not what its index or list says")
        inode, has_changed = self._inodes.note(number, version)
        if has_changed:
            shown = printable(file.path, SHOWN_PATH)
            log.warning("%s has changed at its origin. Whoever opens it from now on gets the new version", shown)
        return inode

    def _read(self, request: memoryview, unique: int, inode: int, thread: int) -> bool:
        (file, version), (handle, offset, length, flags) = self._inodes.version(inode), wire.read(request)
        end = min(offset + length, version.size)
        if offset + -offset % GAP < end and handle != _ADVISED and version.size >= SMALL_OBJECT:
            adviser.report(self._reports, Read(inode, thread, offset, end), wire.is_direct(flags))
        if handle == _DIRECT or (length >= _LARGE_READ and handle == _CACHED):
            self._note_habit(self._tree.kinds[file], handle, length, flags)
        # A short reply would tell the kernel that the file ends there, so it is all or an error.
        if (data := self._contents.read_now(version, offset, end) if offset < end else b"") is not None:
            self._requests.reply(unique, data)
            return False
        work = partial(self._contents.read, version, offset, end, self._tree.kinds[file] == WEIGHTS)
        self._on_thread(request, file, work, errno.ESTALE)
        return True

    def _note_habit(self, kind: int, handle: int, length: int, flags: int) -> None:
        habits, count = self._board.habits, 0 if length >= _LARGE_READ // 2 else self._small_reads[kind] + 1
        self._small_reads[kind] = count
        if handle == _CACHED:
            habits[kind] = habits[kind] or Habit.LARGE_READS
        elif count >= _SMALL_READS or not wire.is_direct(flags):
            habits[kind] = Habit.NEEDS_KERNEL

    def _on_thread(
        self, request: memoryview, file: int, work: Callable[[], Result], if_gone: int = errno.ENOENT
    ) -> None:
        def answer() -> None:
            try:
                self._requests.finish(unique, work())
            except _Superseded:
                self._requests.finish(unique, error=errno.ESTALE)
            except Exception as error:  # Even after a bug, the reader must get an answer.
                self._log_failure(file, error)
                kinds = (*_ERRNOS, (NotFound, if_gone))
                self._requests.finish(
                    unique, error=next((code for kind, code in kinds if isinstance(error, kind)), errno.EIO)
                )

        self._requests.defer(unique := wire.header(request)[1], request)
        self._threads.submit(answer)

    def _log_failure(self, file: int, error: Exception) -> None:
        if time.monotonic() - self._logged_at.get(file, -_LOGGED_EVERY) >= _LOGGED_EVERY:
            self._logged_at[file] = time.monotonic()
            cause = error if isinstance(error, Error) else f"internal error ({type(error).__name__})"
            log.error("%s cannot be read: %s", printable(self._tree.file(file).path, SHOWN_PATH), cause)
