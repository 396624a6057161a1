"""One run's claim on a daemon: the one that is running, or one that it starts through a supervisor.

Two lock files lie beside the socket. Every run holds SOCKET.users shared, and the supervisor holds SOCKET.supervisor.
The kernel drops both locks when their holders die, so no crash leaves anything stale. While the daemon cannot be
restarted, SOCKET.supervisor has the error's text.
"""

import contextlib
import fcntl
import math
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from rangefetch import child
from rangefetch.child import Child
from rangefetch.client.connection import OtherProtocol
from rangefetch.client.control import NoDaemon, poll_status
from rangefetch.errors import Denied, Error, Unavailable, printable
from rangefetch.protocol import launchers, sockets
from rangefetch.protocol.messages import DaemonStatus, not_caching

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_RETRY = 0.05  # Another run's supervisor has its lock, but does not listen yet or any more.
_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 10.0
_SIBLINGS_GRACE = 2.0  # The runs of one Slurm job end together, and then the daemon has no need to move.
_OWNER_GRACE = 10.0  # For whoever runs a daemon by hand to restart it, before a run takes its socket.


class SupervisorOrder(NamedTuple):
    flags: dict[str, Any]
    any_port: bool
    """Whether another port will do if the one in the settings is taken."""
    claim: int = -1
    """The inherited descriptor that holds SOCKET.supervisor."""


def open_private(path: str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def cache_warnings(status: DaemonStatus) -> list[str]:
    """A supervised daemon says these only in its log."""
    return [not_caching(disk["folder"], disk["reason"]) for disk in status["cache"]["disks"] if disk["state"] != "ok"]


class DaemonLease:
    def __init__(self, path: str) -> None:
        self.socket = path
        self.supervised = False
        """Whether the daemon has a supervisor, rather than having been started some other way."""
        self.started = False
        """Whether this run started it."""
        self.descriptor: int | None = None
        """None where the socket's folder is another user's, as with a system service."""
        self._refusal = ""
        self._supervisor: Child | None = None
        self._lost = (0.0, -math.inf)
        """When the daemon was first and last found to be missing."""
        try:
            os.makedirs(os.path.dirname(path) or ".", 0o700, exist_ok=True)
            sockets.check_default_folder(path)
            self.descriptor = open_private(f"{path}.users")
            fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        except Error:
            raise
        except OSError as error:
            self.descriptor, self._refusal = None, str(error.strerror)

    def begin(self, order: SupervisorOrder) -> DaemonStatus:
        """The status of a daemon that serves."""
        give_up = time.monotonic() + _START_TIMEOUT
        while True:
            try:
                status = poll_status(self.socket, _START_TIMEOUT)
            except Unavailable as error:
                may_pass = isinstance(error, NoDaemon) or self._has_supervisor()
                if time.monotonic() > give_up or isinstance(error, OtherProtocol) or not may_pass:
                    raise
                if not self.start(order):
                    time.sleep(_RETRY)
            else:
                self.supervised = self._has_supervisor()
                return status

    def replace_if_lost(self, order: SupervisorOrder) -> bool:
        """Start a supervisor if the daemon and its supervisor have both gone. Call this again and again."""
        if sockets.is_live(self.socket):
            return False
        now, (first, last) = time.monotonic(), self._lost
        first = first if now - last < _OWNER_GRACE / 2 else now
        self._lost = first, now
        return (self.supervised or now - first > _OWNER_GRACE) and self.start(order)

    def failure(self) -> str:
        """Why the supervisor cannot restart the daemon, if that is so."""
        with contextlib.suppress(OSError):
            return printable(Path(f"{self.socket}.supervisor").read_text(errors="replace"), 2000)
        return ""

    def _has_supervisor(self) -> bool:
        if self.descriptor is None:
            return False
        with open(open_private(f"{self.socket}.supervisor"), "rb") as claim:
            return not try_lock(claim.fileno(), fcntl.LOCK_SH)

    def start(self, order: SupervisorOrder) -> bool:
        """Start a supervisor and wait for its daemon. False if there is a supervisor already."""
        if self.descriptor is None:
            raise Denied(
                f"no daemon is running at {printable(self.socket)}, and none can be started there: "
                f"{self._refusal}. Choose a socket in a folder of your own with --socket."
            )
        with open(open_private(f"{self.socket}.supervisor"), "rb") as claim:
            if not try_lock(claim.fileno(), fcntl.LOCK_EX):
                return False
            while self._supervisor is not None and self._supervisor.status is None:
                self._supervisor.receive()  # It has ended, since its lock was free.
            # The supervisor may outlive this run. If it had our stderr, a pipe's reader would wait for it.
            with open(open_private(f"{self.socket}.log", os.O_RDWR | os.O_APPEND), "ab") as log:
                options = {"stdout": log, "stderr": log, "pass_fds": [claim.fileno()], "start_new_session": True}
                launch = child.program("rangefetch.supervisor.process", **options)
                self._supervisor = Child(launch, order._replace(claim=claim.fileno()))
        self._supervisor.wait_until_ready("the daemon did not start")
        self.supervised = self.started = True
        return True

    def end(self) -> bool:
        """Give the claim up. The last run also waits for the daemon to stop, and gets True."""
        if self.descriptor is None:
            return False
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # For the command's copies of the descriptor, too.
        # Other runs hold shared locks, whereas the supervisor takes an exclusive one as it ends.
        others = not try_lock(self.descriptor, fcntl.LOCK_EX) and try_lock(self.descriptor, fcntl.LOCK_SH)
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)
        if others:
            self._hand_over()
            return False
        (waiting := threading.Thread(target=self._wait_for_no_supervisor, daemon=True)).start()
        waiting.join(_STOP_TIMEOUT)
        return self.supervised and not waiting.is_alive()

    def _hand_over(self) -> None:
        """Slurm kills a job's processes at its end, which would break the requests that other jobs have under way.

        So the daemon that this run has started finishes those requests now, and another run starts the next daemon.
        """
        if self._supervisor is None or not launchers.slurm_step():
            return
        child.wait([self._supervisor], timeout=_SIBLINGS_GRACE)
        if self._supervisor.status is None:
            self._supervisor.send("stop")
            child.wait([self._supervisor], timeout=_STOP_TIMEOUT)

    def _wait_for_no_supervisor(self) -> None:
        with contextlib.suppress(OSError), open(f"{self.socket}.supervisor", "rb") as claim:
            fcntl.flock(claim, fcntl.LOCK_SH)
