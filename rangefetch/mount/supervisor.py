"""Holding a mount's descriptor, and replacing its server if that dies, so that readers only wait."""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

from rangefetch import child
from rangefetch.child import Child, Parent
from rangefetch.client.client import Client
from rangefetch.mount import adviser, device
from rangefetch.mount.inodes import Inodes
from rangefetch.mount.requests import Requests
from rangefetch.mount.server import Server
from rangefetch.mount.tree import Tree

log = logging.getLogger(__name__)

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_LAST_REPORT = 1.0  # For an unmounted server to report its hits. With a file still open, it does not end by itself.
_SWITCH_INTERVAL = 0.0002  # How long a thread may keep the loop from the GIL.


def _stop_request(run: Parent | None) -> int:
    """A descriptor that becomes readable when the mount should stop.

    A run's mount ignores signals, since the command may need its files while it saves its state. Forks inherit handlers
    that do nothing, so a signal to the whole group stops the mount in order.
    """
    for number in (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, (lambda *_: None) if number in _STOPPING else signal.SIG_IGN)
    if run:
        return run.fileno()
    signals, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    return signals


def supervise(
    folder: str,
    tree: Tree,
    client: Client,
    run: Parent | None,
    keep_daemon: Callable[[], None] | None,
    *,
    allow_other: bool,
    mounted: Callable[[], None],
) -> None:
    """Until somebody unmounts the folder, or a signal or the run says to stop. `keep_daemon` is called each second."""
    stop_request = _stop_request(run)
    with contextlib.ExitStack() as cleanup:
        children = cleanup.enter_context(contextlib.ExitStack())  # They are killed last, after unmounting.
        advice, advised = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptor = device.mount(folder, allow_other, cleanup)
        requests, inodes = Requests(descriptor), Inodes(tree)

        def give_advice(parent: Parent) -> None:
            parent.report_ready()
            os.close(descriptor)  # With it, a process that waits on the mount could keep that alive for ever.
            advice.close()
            adviser.run(advised, folder)

        def serve(parent: Parent) -> None:
            parent.report_ready()
            sys.setswitchinterval(_SWITCH_INTERVAL)
            with client:
                Server(requests, tree, inodes, client, adviser.Adviser(advice, advising.pid)).run()

        advising = Child(child.fork(give_advice))
        children.callback(lambda: advising.kill())
        server = Child(child.fork(serve))
        children.callback(lambda: child.stop([server], _LAST_REPORT))
        mounted()
        while not child.wait([advising, server], [stop_request], keep_daemon and 1.0) and server.status != 0:
            if keep_daemon:
                keep_daemon()
            if advising.status is not None:
                time.sleep(advising.pause)
                advising = advising.successor()
                server.kill()  # The server recognises the adviser's requests by its pid, which has changed.
            if server.status is not None:
                log.warning("the mount's server is restarted: %s", server.failure())
                time.sleep(server.pause)
                server = server.successor()
