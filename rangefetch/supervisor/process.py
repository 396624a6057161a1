"""The supervisor: the process behind `rangefetch run` that holds the listening sockets and keeps a daemon on them.

It belongs to no one run, and ends once it can lock SOCKET.users exclusively. It keeps that lock until it has exited,
so a run that comes just then waits, and starts the next supervisor.

Its parent sends a `SupervisorOrder`, and is told whether the first daemon has started. If the parent sends "stop", the
supervisor makes way for another run's, and ends when its daemons' replies are finished. Standard error is the log.
"""

import contextlib
import fcntl
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rangefetch import child
from rangefetch.child import Child, Parent
from rangefetch.config import Settings
from rangefetch.config_files import load_settings
from rangefetch.errors import Error
from rangefetch.server import listeners, logs
from rangefetch.supervisor.addresses import is_taken
from rangefetch.supervisor.lease import FORWARDED, SupervisorOrder, open_private

log = logging.getLogger("rangefetch.supervisor")

_STOP_TIMEOUT = 15.0
_MAX_LOG = 16 * 1024 * 1024
_LOG_CHECKED_EVERY = 1.0


def bind(settings: Settings, any_port: bool) -> listeners.Listeners:
    group = listeners.group_id(settings.group)
    try:
        return listeners.bind(settings, group)
    except Error:
        if not any_port:
            raise
    addresses = {name: getattr(settings, name) for name in ("listen", "metrics_listen")}
    moved: dict[str, Any] = {name: one._replace(port=0) for name, one in addresses.items() if one and is_taken(one)}
    return listeners.bind(replace(settings, **moved), group)


def _rotate_log(path: str) -> None:
    if os.fstat(2).st_size > _MAX_LOG:
        with contextlib.suppress(OSError), open(open_private(f"{path}.1"), "wb") as older:
            older.truncate(older.write(os.pread(2, 2 * _MAX_LOG, 0)))
        os.ftruncate(2, 0)


def _readable_once(has_happened: Callable[[], bool]) -> int:
    """A descriptor that becomes readable if a function, which may block, returns True."""
    reading, writing = os.pipe()

    def wait() -> None:
        if has_happened():
            os.close(writing)

    threading.Thread(target=wait, daemon=True).start()
    return reading


def _last_user_leaves(path: str) -> bool:
    fcntl.flock(open_private(f"{path}.users"), fcntl.LOCK_EX)
    return True


def _publish_failure(claim: int, text: str) -> None:
    """For every run's `DaemonLease.failure`. A full disk must not end the supervisor."""
    with contextlib.suppress(OSError):
        os.ftruncate(claim, os.pwrite(claim, text.encode(errors="replace"), 0))


def _make_way(daemon: Child, draining: list[Child], held: listeners.Listeners, claim: int, unused: int) -> None:
    """Leave the sockets and the cache to the next supervisor. Returns when no reply is under way, or no run is left."""
    daemon.kill(signal.SIGTERM)
    while daemon.status is None and not daemon.released:
        if child.wait([daemon], [unused]):
            return
    held.close()
    os.close(claim)
    while running := [one for one in (daemon, *draining) if one.status is None]:
        if child.wait(running, [unused]):
            return


def _supervise(path: str, held: listeners.Listeners, order: SupervisorOrder, parent: Parent) -> None:
    passed, serving = held.descriptors(), False
    unused = _readable_once(lambda: _last_user_leaves(path))
    dismissed = _readable_once(lambda: parent.receive().kind == "stop")
    launch = child.program("rangefetch", "serve", "--supervised", pass_fds=list(dict(passed)))
    daemon = Child(launch, [order.flags, passed])
    draining: list[Child] = []
    published = None
    try:
        while not child.wait([daemon, *draining], [unused, dismissed], _LOG_CHECKED_EVERY):
            draining = [earlier for earlier in draining if earlier.status is None]
            if (daemon.ready or daemon.error) and (failure := str(daemon.error or "")) != published:
                _publish_failure(order.claim, published := failure)
            if daemon.ready and not serving:
                serving = True
                parent.report_ready()
            if daemon.released or daemon.status is not None:
                if not serving:
                    raise daemon.failure()
                why = "it was told to stop" if daemon.released else daemon.failure()
                log.warning("the daemon is restarted: %s", why, extra={"event": "restart"})
                time.sleep(daemon.pause)
                draining.append(daemon)
                daemon = daemon.successor()
            _rotate_log(f"{path}.log")
        if not child.wait([], [unused], 0):
            _make_way(daemon, draining, held, order.claim, unused)
    finally:
        child.stop([daemon, *draining], _STOP_TIMEOUT)


def main() -> None:
    # Slurm signals every process of a job, and the command may need the daemon while it saves its state.
    for number in FORWARDED:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with Parent() as parent:
        order = SupervisorOrder(*parent.receive().body)
        settings = load_settings(order.flags)
        logs.configure(settings.log_format)
        with contextlib.closing(bind(settings, order.any_port)) as held:
            _supervise(settings.socket, held, order, parent)


if __name__ == "__main__":
    main()
