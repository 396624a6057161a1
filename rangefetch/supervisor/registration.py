"""Holding a run's listeners and records, and keeping them with a daemon. `protocol/runs.py` has the exchange."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rangefetch.client import notices
from rangefetch.client.connection import NOTICE_AFTER, DaemonConnection
from rangefetch.client.control import NoDaemon, poll_status
from rangefetch.config import Settings
from rangefetch.config_files import load_listings
from rangefetch.descriptors import unnamed_file
from rangefetch.errors import Error, Unavailable
from rangefetch.protocol import routes, runs, sockets
from rangefetch.supervisor import stragglers
from rangefetch.supervisor.daemons import DaemonChoice
from rangefetch.supervisor.data import Data
from rangefetch.supervisor.totals import RunTotals
from rangefetch.units import format_duration

_BACKLOG = 4096
_RETRY = 0.1
_STRAGGLING = 1.0  # For a loader's workers to end, and for the daemon's next update to come.
_ANSWER_TIMEOUT = 10.0
_ROOM_FOR_A_SOCKET = len("/run-12345678/socket")


class Registration:
    """The run's readers wait in its listeners' backlogs while it has no daemon."""

    def __init__(
        self,
        cleanup: contextlib.ExitStack,
        choice: DaemonChoice,
        settings: Settings,
        data: Data,
        name: str,
        say: Callable[[str], None],
        writes_lock: bool,
    ) -> None:
        self.totals, self.secret = RunTotals(), secrets.token_hex(16)
        self.folder = _folder_beside(choice.lease.socket)
        """For files that must last as long as the command."""
        self._is_left_running = False
        cleanup.callback(lambda: None if self._is_left_running else shutil.rmtree(self.folder, ignore_errors=True))
        self.socket = str(self.folder / "socket")
        unix = cleanup.enter_context(socket.create_server(self.socket, family=socket.AF_UNIX, backlog=_BACKLOG))
        self._descriptors = {"socket": unix.fileno(), "versions": _appending_file(cleanup)}
        self.address = self.lock_rows = None
        if settings.listen is not None:
            tcp = cleanup.enter_context(_bind(runs.PORTS if settings.listen.port else range(0)))
            self._descriptors["tcp"], self.address = tcp.fileno(), f"127.0.0.1:{tcp.getsockname()[1]}"
        if writes_lock:
            self._descriptors["lock"] = self.lock_rows = _appending_file(cleanup)
        order = runs.RunOrder(
            name=name,
            began=self.totals.began,
            secret=self.secret,
            prefixes=[*data.prefixes, *settings.allow],
            files=runs.pack_files(data.files),
            kinds=sorted(data.kinds | {prefix.partition("://")[0] for prefix in settings.allow}),
            restricted=bool(settings.allow or settings.sources),
            listings=load_listings(settings),
            descriptors=list(self._descriptors),
        )
        self._order, self._choice, self._say = json.dumps(order).encode(), choice, say
        self._links: dict[socket.socket, threading.Thread] = {}
        self._ended, self._needs_daemon = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        try:
            self.link = self._register()
        except OSError as error:
            raise (
                error if isinstance(error, Error) else Unavailable(f"the daemon did not take the run: {error}")
            ) from None
        self._keeper.start()
        cleanup.callback(self.end)

    def leave_to_stragglers(self) -> list[int]:
        """In place of `end`, if the command has left processes behind. Returns their pids."""
        if stragglers.find(self.socket):
            time.sleep(_STRAGGLING)
        if not (found := stragglers.find(self.socket)):
            return []
        self._is_left_running = True
        self._ended.set()
        stragglers.start_keeper(self.socket, [self._choice.lease.descriptor, *(one.fileno() for one in self._links)])
        return found

    def end(self) -> None:
        """The totals are complete after this."""
        if not self._ended.is_set():
            self._ended.set()
            self._needs_daemon.set()
            self._keeper.join(_ANSWER_TIMEOUT)
            for link, thread in self._links.copy().items():
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_WR)  # For the command's copy of the descriptor, too.
                thread.join(_ANSWER_TIMEOUT)

    def _register(self) -> socket.socket:
        with contextlib.closing(DaemonConnection(self._choice.lease.socket, _ANSWER_TIMEOUT)) as connection:
            connection.send("POST", routes.RUNS, body=self._order).expect(101)
            socket.send_fds(connection.socket, [b"."], list(self._descriptors.values()))
            link = connection.socket.dup()
        self._links[link] = threading.Thread(target=self._follow, args=(link,), daemon=True)
        self._links[link].start()
        return link

    def _follow(self, link: socket.socket) -> None:
        """Until the link closes. A daemon that has released the run still reports the replies that it finishes."""
        received, heard_at, released = bytearray(), time.monotonic(), False
        link.settimeout(NOTICE_AFTER)
        with link, contextlib.suppress(OSError):
            while True:
                try:
                    if not (more := link.recv(1 << 20)):
                        break
                except TimeoutError:
                    _warn_of_wait(heard_at, "the daemon is not answering")
                    continue
                (*lines, received), heard_at = (received + more).split(b"\n"), time.monotonic()
                for update in map(json.loads, lines):
                    self.totals.add(update)
                    for wait in update["waits"]:
                        if wait["stalled_seconds"] >= NOTICE_AFTER:
                            notices.warn(f"{wait['reader']} is {notices.in_words(wait)}")
                    if update["released"] and not released:
                        released = True
                        self._needs_daemon.set()
        self._links.pop(link, None)
        if not released:
            self._needs_daemon.set()

    def _keep(self) -> None:
        while self._needs_daemon.wait() and not self._ended.is_set():
            self._needs_daemon.clear()
            lost_at = time.monotonic()
            while not self._ended.is_set() and (why_not := self._register_again()):
                _warn_of_wait(lost_at, why_not)
                self._ended.wait(_RETRY)
            self._ended.wait(_RETRY)

    def _register_again(self) -> str:
        """Returns why that is not possible yet, or ""."""
        choice, earlier = self._choice, self._choice.status
        try:
            try:
                status = poll_status(choice.lease.socket, 2.0)
            except NoDaemon:  # As when the Slurm job that started the daemon has ended, and killed its processes.
                if choice.replace_if_lost():
                    self._say("the daemon had gone, so this run started one")
                return "the daemon has gone"
            choice.confirm(status)
            self._register()
        except OSError as error:
            failure = choice.lease.failure()
            return f"the daemon does not start, and is tried again: {failure}" if failure else str(error)
        self.totals.restarts += choice.status["pid"] != earlier["pid"]
        if choice.status["lock_digest"] != earlier["lock_digest"]:
            self._say(
                "the daemon was restarted with another lock, which applies to the files that the run has not read yet"
            )
        return ""


def _warn_of_wait(since: float, why: str) -> None:
    if (waited := time.monotonic() - since) >= NOTICE_AFTER:
        notices.warn(f"reads have waited for {format_duration(round(waited))}, because {why}")


def _folder_beside(path: str) -> Path:
    """A container that is given the daemon's folder then reaches the run's socket too."""
    parent = os.path.abspath(os.path.dirname(path))
    fits = len(os.fsencode(parent)) + _ROOM_FOR_A_SOCKET <= sockets.MAX_PATH and os.access(parent, os.W_OK)
    prefix, parent = ("run-", parent) if fits else ("rangefetch-run-", "/tmp")
    for left in Path(parent).glob(f"{prefix}????????/socket"):  # By runs that were killed.
        with contextlib.suppress(OSError):
            if left.is_socket() and time.time() - left.stat().st_mtime > 60 and not sockets.is_live(str(left)):
                shutil.rmtree(left.parent)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))


def _bind(ports: range) -> socket.socket:
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
    return socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)


def _appending_file(cleanup: contextlib.ExitStack) -> int:
    """It is in memory where that is possible, so a full or slow disk costs no entry and holds up no read."""
    cleanup.callback(os.close, descriptor := unnamed_file("rangefetch-run"))
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor
