"""One run's claim on a daemon: the one that is running, or one that it starts through a supervisor.

Two lock files lie beside the socket. Every run holds SOCKET.users shared, and the supervisor holds SOCKET.supervisor.
The kernel drops both locks when their holders die, so no crash leaves anything stale.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from rangefetch.client.connection import OtherProtocol
from rangefetch.client.control import NoDaemon, poll_status
from rangefetch.errors import Denied, Error, Unavailable, printable
from rangefetch.protocol import sockets
from rangefetch.protocol.messages import DaemonStatus

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_POLL = 0.05
_START_PATIENCE = 120.0
_STOP_PATIENCE = 10.0
_LOG_TAIL = 16384


class SupervisorOrder(NamedTuple):
    flags: dict[str, Any]
    any_port: bool
    """Whether another port will do if the one in the settings is taken."""
    claim: int = -1
    """The inherited descriptor that holds SOCKET.supervisor."""


def python_command(module: str, *arguments: str) -> list[str]:
    """A command that runs one of our modules. The user's own `yaml.py`, say, must not shadow a library."""
    in_checkout = Path(__file__).resolve().parents[2] == Path.cwd()
    return [sys.executable, *([] if in_checkout else ["-P"]), "-m", module, *arguments]


def last_line(log: bytes) -> str:
    """The error with which one of our commands ended, to pass on to the user."""
    return log.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("rangefetch: ")


def open_private(path: str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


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
        self._supervisor: subprocess.Popen[bytes] | None = None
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
        give_up = time.monotonic() + _START_PATIENCE
        while True:
            try:
                status = poll_status(self.socket, _START_PATIENCE)
            except Unavailable as error:
                may_pass = isinstance(error, NoDaemon) or self._has_supervisor()
                if time.monotonic() > give_up or isinstance(error, OtherProtocol) or not may_pass:
                    raise
                if not self.start(order):
                    time.sleep(_POLL)
            else:
                self.supervised = self._has_supervisor()
                return status

    def log_size(self) -> int:
        try:
            return os.path.getsize(f"{self.socket}.log")
        except OSError:
            return 0

    def failure_since(self, offset: int) -> str:
        """The error with which a supervised daemon last ended, if its log has one beyond this offset."""
        with contextlib.suppress(OSError), open(f"{self.socket}.log", "rb") as log:
            log.seek(max(offset, self.log_size() - _LOG_TAIL))
            return last_line(b"\n".join(line for line in log.read().splitlines() if line.startswith(b"rangefetch: ")))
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
            if self._supervisor is not None:
                self._supervisor.wait()
            # The supervisor may outlive this run. If it had our stderr, a pipe's reader would wait for it.
            with open(open_private(f"{self.socket}.log", os.O_RDWR | os.O_APPEND), "ab") as log:
                supervisor = self._supervisor = subprocess.Popen(
                    python_command("rangefetch.supervisor.process"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[claim.fileno()],
                    start_new_session=True,
                )
            assert supervisor.stdin is not None and supervisor.stdout is not None
            with contextlib.suppress(BrokenPipeError), supervisor.stdin:
                supervisor.stdin.write(json.dumps(order._replace(claim=claim.fileno())._asdict()).encode())
        with supervisor.stdout:
            complaint = supervisor.stdout.read().decode(errors="replace").strip()
        if not complaint and not self._has_supervisor():
            complaint = f"the daemon did not start. See {self.socket}.log"
        if complaint:
            raise Unavailable(printable(complaint, 2000))
        self.supervised = self.started = True
        return True

    def end(self) -> bool:
        """Give the claim up. The last run also waits for the daemon to stop, and gets True."""
        if self.descriptor is None:
            return False
        others = False
        give_up = time.monotonic() + _STOP_PATIENCE
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # For the command's copies of the descriptor, too.
        while self._has_supervisor() and time.monotonic() < give_up:
            # Other runs hold shared locks, whereas the supervisor takes an exclusive one as it ends.
            others = not try_lock(self.descriptor, fcntl.LOCK_EX) and try_lock(self.descriptor, fcntl.LOCK_SH)
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            if others:
                break
            time.sleep(_POLL / 2)
        os.close(self.descriptor)
        return self.supervised and not others
