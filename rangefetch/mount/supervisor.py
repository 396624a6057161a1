"""Holding a mount's descriptor, and replacing its server if that dies, so that readers only wait."""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

from rangefetch.client.client import Client
from rangefetch.mount import adviser, device
from rangefetch.mount.inodes import Inodes
from rangefetch.mount.requests import Requests
from rangefetch.mount.server import Server
from rangefetch.mount.tree import Tree

log = logging.getLogger(__name__)

_STEADY = 1.0  # A server that lived this long is replaced without a pause.
_LAST_REPORT = 1.0  # For an unmounted server to report its hits. With a file still open, it does not end by itself.
_SWITCH_INTERVAL = 0.0002  # How long a thread may keep the loop from the GIL.


class _Child:
    """A fork, which has the tree and the shared memory at no cost."""

    def __init__(self, work: Callable[[], None], cleanup: contextlib.ExitStack) -> None:
        self._work = work
        self.status: int | None = None
        self.start()
        cleanup.callback(self.kill)

    def start(self) -> None:
        self.status, self.started_at = None, time.monotonic()
        self.pid = os.fork()
        if not self.pid:
            try:
                self._work()
                os._exit(0)
            except BaseException as error:
                log.error("a process of the mount crashed: %r", error)
            finally:
                os._exit(1)

    def has_ended(self) -> bool:
        if self.status is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(found[1])
        return self.status is not None

    def wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self.has_ended() and time.monotonic() < until:
            time.sleep(0.01)

    def kill(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)


def supervise(
    folder: str,
    tree: Tree,
    client: Client,
    *,
    allow_other: bool,
    mounted: Callable[[], None],
    wait: Callable[[], bool],
) -> None:
    """Until somebody unmounts it, or `wait` returns False. That should return soon after a child has ended."""
    with contextlib.ExitStack() as cleanup:
        children = cleanup.enter_context(contextlib.ExitStack())  # They are killed last, after unmounting.
        advice, advised = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptor = device.mount(folder, allow_other, cleanup)
        requests, inodes = Requests(descriptor), Inodes(tree)

        def give_advice() -> None:
            os.close(descriptor)  # With it, a process that waits on the mount could keep that alive for ever.
            advice.close()
            adviser.run(advised, folder)

        def serve() -> None:
            sys.setswitchinterval(_SWITCH_INTERVAL)
            with client:
                Server(requests, tree, inodes, client, adviser.Adviser(advice, advising.pid)).run()

        advising = _Child(give_advice, children)
        server = _Child(serve, children)
        children.callback(server.wait, _LAST_REPORT)
        mounted()
        while wait():
            if advising.has_ended():
                advising.start()
                server.kill()  # The server recognises the adviser's requests by its pid, which has changed.
            if server.has_ended():
                if server.status == 0:
                    return
                log.warning("the mount's server ended with status %s, and is restarted", server.status)
                time.sleep(0.0 if time.monotonic() - server.started_at > _STEADY else 0.1)
                server.start()
