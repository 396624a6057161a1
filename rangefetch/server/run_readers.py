"""Which of a run's processes is at the other end of a connection, and that process's rank. Linux tells it in /proc.

A TCP connection shows only its socket's inode, which has to be looked for among the processes' descriptors. A loader
that connects for each read uses the same descriptor each time, so those are tried first. The search gets a twentieth of
the daemon's time. Until a connection's process is found, its reads count for the run and for no process.
"""

import contextlib
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from cachetools import LRUCache

from rangefetch.errors import printable
from rangefetch.protocol import launchers
from rangefetch.protocol.runs import ReaderUpdate
from rangefetch.server.callers import caller_on
from rangefetch.stats import Account, Tally
from rangefetch.tcp_owners import TcpOwners

_SHARE, _MOST_AT_ONCE = 0.05, 0.02
_LOW_DESCRIPTORS = 1024  # A Client keeps its thousands of files above these.
_MOST_REMEMBERED = 1024


class RunReaders:
    def __init__(self, began: float, root: int | None, owners: TcpOwners) -> None:
        """`root` is the pid of `rangefetch run`."""
        self._began, self._root, self._owners = began, root, owners
        self._tallies: dict[int | None, Tally] = {None: Tally()}
        self._unknown = LRUCache[str, Account](_MOST_REMEMBERED)
        """By what /proc calls their sockets."""
        self._usual: dict[str, int] = {}
        """The descriptors at which connections were found, with their pids. The latest is last."""
        self._walk: Iterator[int] = iter(())
        self._credit, self._credited_at = _MOST_AT_ONCE, time.monotonic()

    def account_for(self, connection: socket.socket) -> Account:
        if connection.family == socket.AF_UNIX:
            return self.account_of(caller_on(connection).pid)
        account = Account(self._tallies[None], self._began)
        if self._root and (inode := self._owners.inode_of_peer(connection)):
            self._unknown[name := f"socket:[{inode}]"] = account
            self._search(name)
        return account

    def account_of(self, pid: int | None) -> Account:
        return Account(self._tally(pid), self._began)

    def take_updates(self, now: float) -> list[ReaderUpdate]:
        """What has been counted since the last call."""
        if self._unknown:
            self._search("")
        updates: list[ReaderUpdate] = []
        for pid, tally in list(self._tallies.items()):
            if counts := tally.take(now):
                updates.append({"pid": pid, "program": tally.program, "rank": tally.rank, "counts": counts})
            elif pid is not None and not os.path.exists(f"/proc/{pid}"):
                del self._tallies[pid]
        return updates

    def _tally(self, pid: int | None) -> Tally:
        if pid not in self._tallies:
            tally = self._tallies[pid] = Tally(pid)
            with contextlib.suppress(OSError):
                tally.program = printable(Path(f"/proc/{pid}/comm").read_text(errors="replace").strip())
                tally.rank = rank_in(Path(f"/proc/{pid}/environ").read_bytes())
        return self._tallies[pid]

    def _search(self, wanted: str) -> None:
        """Until the `wanted` socket is found, every process has been searched, or the time is used up."""
        began = time.monotonic()
        self._credit = min(self._credit + (began - self._credited_at) * _SHARE, _MOST_AT_ONCE)
        for _ in self._steps() if self._credit > 0 else ():
            if (wanted and wanted not in self._unknown) or time.monotonic() - began > self._credit:
                break
        self._credited_at = time.monotonic()
        self._credit -= self._credited_at - began

    def _steps(self) -> Iterator[None]:
        for path, pid in reversed(list(self._usual.items())):
            self._look(path, pid)
            yield
        for pid in self._walk:  # An earlier search ran out of time here.
            self._look_in(pid)
            yield
        missing, self._walk = list(self._unknown), _descendants(self._root or 0)
        for pid in self._walk:
            self._look_in(pid)
            yield
        for name in missing:  # It has been closed, or is not the run's.
            self._unknown.pop(name, None)

    def _look_in(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                if int(number) < _LOW_DESCRIPTORS:
                    self._look(f"/proc/{pid}/fd/{number}", pid)

    def _look(self, path: str, pid: int) -> None:
        try:
            account = self._unknown.pop(os.readlink(path), None)
        except OSError:
            return
        if account is not None:
            account.tally = self._tally(pid)
            self._usual.pop(path, None)
            self._usual[path] = pid
            if len(self._usual) > _MOST_REMEMBERED:
                del self._usual[next(iter(self._usual))]


def rank_in(environ: bytes) -> int | None:
    """From a process's variables, as /proc has them."""
    for name, _ in launchers.VARIABLES:
        if found := re.search(rb"(?:^|\0)%b=([0-9]{1,9})\0" % name.encode(), environ):
            return int(found[1])
    return None


def _descendants(root: int) -> Iterator[int]:
    waiting = [root]
    while waiting:
        pid = waiting.pop()
        if pid != os.getpid():  # The daemon may be one of them.
            yield pid
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as children:
                        waiting += map(int, children.read().split())
