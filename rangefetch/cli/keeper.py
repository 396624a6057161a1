"""The process behind `rangefetch run` that holds the listening sockets and keeps a daemon on them.

It belongs to no one run. Each run holds a shared lock on SOCKET.users, and the keeper ends once it can lock
that file alone. It keeps that lock until it has gone, so a run that comes just then waits and starts the next
keeper.

Standard input has its order, as JSON. It closes standard output once the daemon serves, or writes there why
it does not. Standard error is the log.
"""

import contextlib
import ctypes
import fcntl
import json
import logging
import os
import signal
import sys
import time
from dataclasses import replace
from typing import Any

from rangefetch.cli.lease import FORWARDED, Order, lock, open_private, python
from rangefetch.client.control import poll_status
from rangefetch.config import Address, Settings
from rangefetch.config_files import load_settings
from rangefetch.errors import Error, Unavailable
from rangefetch.server import listeners, logs

log = logging.getLogger("rangefetch.keeper")

_POLL = 0.05
_STEADY = 10.0  # A daemon that lived this long is restarted without a pause.
_STOP_PATIENCE = 70.0
_MAX_LOG = 16 * 1024 * 1024
_PR_SET_PDEATHSIG = 1


def bind(settings: Settings, any_port: bool) -> listeners.Listeners:
    group = listeners.group_id(settings.group)
    try:
        return listeners.bind(settings, group)
    except Error:
        if not any_port or settings.listen is None:
            raise
        return listeners.bind(replace(settings, listen=Address(settings.listen.host, 0)), group)


def arguments(flags: dict[str, Any]) -> list[str]:
    """The command line that gives these flags."""
    words = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item is not False:
                words.append(flag if item is True else f"{flag}={item}")
    return words


class Daemon:
    """One `rangefetch serve`, given the sockets as systemd gives them."""

    def __init__(self, held: listeners.Listeners, flags: dict[str, Any]) -> None:
        self.started = time.monotonic()
        self._status: int | None = None
        keeper = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._become(held, flags, keeper)
            except OSError as error:
                os.write(2, f"the daemon cannot be started: {error}\n".encode())
            finally:
                os._exit(1)

    @staticmethod
    def _become(held: listeners.Listeners, flags: dict[str, Any], keeper: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":  # Nobody would ever stop a daemon that outlived its keeper.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != keeper:
            return
        named = {"unix": held.unix, "tcp": held.tcp, "tls": held.tls, "metrics": held.metrics}
        # First out of the way, since one of them may have the number that another is about to take.
        copies = {name: fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, 3 + len(named)) for name, it in named.items() if it}
        for number, copy in enumerate(copies.values(), 3):
            os.dup2(copy, number)
        os.dup2(2, 1)
        given = {
            "LISTEN_FDS": str(len(copies)),
            "LISTEN_FDNAMES": ":".join(copies),
            "LISTEN_PID": str(os.getpid()),
        }
        command = [*python("rangefetch"), "serve", *arguments(flags)]
        os.execve(sys.executable, command, os.environ | given)

    def poll(self) -> int | None:
        """The exit status, once it has ended."""
        if self._status is None and (result := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(result[1])
        return self._status

    def stop(self) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal.SIGTERM)
        give_up = time.monotonic() + _STOP_PATIENCE
        while self.poll() is None and time.monotonic() < give_up:
            time.sleep(_POLL / 5)
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)


def _trim_log(path: str) -> None:
    if os.fstat(2).st_size > _MAX_LOG:
        with contextlib.suppress(OSError), open(open_private(f"{path}.1"), "wb") as older:
            older.truncate(older.write(os.pread(2, 2 * _MAX_LOG, 0)))
        os.ftruncate(2, 0)


def keep(settings: Settings, held: listeners.Listeners, flags: dict[str, Any]) -> None:
    users = open_private(f"{settings.socket}.users")
    log_start = os.fstat(2).st_size
    daemon, serving, pause = Daemon(held, flags), False, 0.0
    try:
        while not lock(users, fcntl.LOCK_EX):
            if not serving and daemon.poll() is not None:
                said = os.pread(2, 4096, max(log_start, os.fstat(2).st_size - 4096)).decode(errors="replace")
                last = said.strip().rpartition("\n")[2] or f"it ended with status {daemon.poll()}"
                raise Unavailable(f"the daemon did not start: {last.removeprefix('rangefetch: ')}")
            if not serving:
                with contextlib.suppress(Error):
                    poll_status(settings.socket, 0.5)
                    serving = True
                    os.dup2(2, 1)
            elif daemon.poll() is not None:
                log.warning(
                    "the daemon ended with status %s, and is restarted",
                    daemon.poll(),
                    extra={"event": "restart"},
                )
                time.sleep(pause := pause if time.monotonic() - daemon.started < _STEADY else 0.0)
                daemon, pause = Daemon(held, flags), min(2 * pause + 0.05, 2.0)
            _trim_log(f"{settings.socket}.log")
            time.sleep(_POLL)
    finally:
        daemon.stop()


def main() -> None:
    # Slurm signals every process of a job, and the command may need the daemon while it saves its state.
    for number in FORWARDED:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    order = Order(**json.load(sys.stdin))
    os.set_inheritable(order.claim, False)
    try:
        settings = load_settings(order.flags)
        logs.configure(settings.log_format)
        with contextlib.closing(bind(settings, order.any_port)) as held:
            keep(settings, held, order.flags)
    except OSError as error:
        print(error)


if __name__ == "__main__":
    main()
