"""The supervisor: the process behind `rangefetch run` that holds the listening sockets and keeps a daemon on them.

It belongs to no one run, and ends once it can lock SOCKET.users exclusively. It keeps that lock until it has exited,
so a run that comes just then waits, and starts the next supervisor.

Standard input has its `SupervisorOrder`, as JSON. It closes standard output once the daemon serves, or writes there
why it does not. Standard error is the log.
"""

import contextlib
import ctypes
import fcntl
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

from rangefetch.config import Address, Settings
from rangefetch.config_files import load_settings
from rangefetch.errors import Error, Unavailable
from rangefetch.server import handover, listeners, logs
from rangefetch.supervisor.lease import FORWARDED, SupervisorOrder, last_line, open_private, python_command, try_lock

log = logging.getLogger("rangefetch.supervisor")

_POLL = 0.05
_STEADY = 10.0  # A daemon that lived this long is restarted without a pause.
_STOP_PATIENCE = 15.0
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


def _start_daemon(held: listeners.Listeners, link: socket.socket, flags: dict[str, Any]) -> subprocess.Popen[bytes]:
    """Start `rangefetch serve`, and pass it the sockets as systemd does."""
    command, supervisor = python_command("rangefetch", "serve"), os.getpid()
    for name, value in flags.items():
        flag, items = f"--{name.replace('_', '-')}", value if isinstance(value, list) else [value]
        command += [flag if item is True else f"{flag}={item}" for item in items if item not in (None, False)]

    def in_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":  # Nobody would ever stop a daemon that outlived its supervisor.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != supervisor:
            os._exit(1)
        named = {"unix": held.unix, "tcp": held.tcp, "tls": held.tls, "metrics": held.metrics, "handover": link}
        # They are copied to high numbers first, since one may have the number that another is about to take.
        copies = {name: fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, 3 + len(named)) for name, it in named.items() if it}
        for number, copy in enumerate(copies.values(), 3):
            os.dup2(copy, number)
        os.environ.update(LISTEN_FDS=str(len(copies)), LISTEN_FDNAMES=":".join(copies), LISTEN_PID=str(os.getpid()))

    return subprocess.Popen(command, stdout=2, close_fds=False, preexec_fn=in_child)


class _Daemon:
    def __init__(self, held: listeners.Listeners, flags: dict[str, Any]) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            self.process = _start_daemon(held, theirs, flags)
        self.started = time.monotonic()
        self._said = b""

    def has_said(self, message: bytes) -> bool:
        with contextlib.suppress(OSError):
            self._said += self._link.recv(16, socket.MSG_DONTWAIT)
        return message in self._said

    def quit(self) -> None:
        with contextlib.suppress(OSError):
            self._link.send(handover.QUIT)
        if not self.has_said(handover.SERVING):
            self.process.terminate()


def _rotate_log(path: str) -> None:
    if os.fstat(2).st_size > _MAX_LOG:
        with contextlib.suppress(OSError), open(open_private(f"{path}.1"), "wb") as older:
            older.truncate(older.write(os.pread(2, 2 * _MAX_LOG, 0)))
        os.ftruncate(2, 0)


def _supervise(path: str, held: listeners.Listeners, flags: dict[str, Any]) -> None:
    users, log_start = open_private(f"{path}.users"), os.fstat(2).st_size
    daemons, serving, pause = [_Daemon(held, flags)], False, 0.0
    try:
        while not try_lock(users, fcntl.LOCK_EX):
            # The last one serves. Any others are finishing their replies.
            *earlier, daemon = daemons
            daemons = [*(one for one in earlier if one.process.poll() is None), daemon]
            status = daemon.process.poll()
            if not serving and (serving := daemon.has_said(handover.SERVING)):
                os.dup2(2, 1)
            if status is not None and not serving:
                said = last_line(os.pread(2, 4096, max(log_start, os.fstat(2).st_size - 4096)))
                raise Unavailable(f"the daemon did not start: {said or f'it ended with status {status}'}")
            if (released := daemon.has_said(handover.RELEASED)) or status is not None:
                how = "was told to stop" if released else f"ended with status {status}"
                log.warning("the daemon %s, and is restarted", how, extra={"event": "restart"})
                time.sleep(pause := 0.0 if released or time.monotonic() - daemon.started > _STEADY else pause)
                pause = min(2 * pause + 0.05, 2.0)
                try:
                    daemons.append(_Daemon(held, flags))
                except OSError as error:
                    log.warning("the daemon cannot be started: %s", error)
            _rotate_log(f"{path}.log")
            time.sleep(_POLL)
    finally:
        for daemon in daemons:
            daemon.quit()
        for daemon in daemons:
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon.process.wait(_STOP_PATIENCE)
            daemon.process.kill()


def main() -> None:
    # Slurm signals every process of a job, and the command may need the daemon while it saves its state.
    for number in FORWARDED:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    order = SupervisorOrder(**json.load(sys.stdin))
    os.set_inheritable(order.claim, False)
    try:
        settings = load_settings(order.flags)
        logs.configure(settings.log_format)
        with contextlib.closing(bind(settings, order.any_port)) as held:
            _supervise(settings.socket, held, order.flags)
    except OSError as error:
        print(error)


if __name__ == "__main__":
    main()
