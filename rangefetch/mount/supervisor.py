"""Holding a mount's descriptors, and replacing a server that dies or freezes, so that readers only wait."""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from rangefetch import child, memory
from rangefetch.child import Child, Parent
from rangefetch.errors import Error
from rangefetch.mount import device
from rangefetch.mount.adviser import Adviser
from rangefetch.mount.board import Board
from rangefetch.mount.client import MountClient
from rangefetch.mount.inodes import Inodes
from rangefetch.mount.members import Members
from rangefetch.mount.requests import Requests
from rangefetch.mount.server import Server
from rangefetch.mount.tree import Tree

log = logging.getLogger(__name__)

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_LAST_REPORT = 1.0  # For an unmounted server to report its hits. With a file still open, it does not end by itself.
_SWITCH_INTERVAL = 0.0002  # How long a thread may keep the loop from the GIL.
# In the supervisor's own ticks, so that a pause of the whole mount is held against no server.
_TICK, _SILENT_TICKS = 1.0, 5


class _Crew:
    """The servers and their adviser."""

    def __init__(self, folder: str, descriptors: Sequence[int], tree: Tree, client: MountClient) -> None:
        self._folder, self._tree, self._client = folder, tree, client
        self._requests = [Requests(descriptor) for descriptor in descriptors]
        self._inodes, self._board = Inodes(tree), Board(len(descriptors))
        self._reports, self._reported = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._silences = [(0, 0)] * len(descriptors)
        """Each server's last beat, and for how many ticks it has been that."""
        self._ticked_at = time.monotonic()
        self.servers = [Child(child.fork(partial(self._serve, number))) for number in range(len(descriptors))]
        self.adviser = Child(child.fork(self._advise))

    def _begin(self, parent: Parent, own: Requests | None) -> None:
        """With another's descriptor, a process could keep the mount alive when nobody answers on it."""
        parent.report_ready()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        while self._requests:
            if (requests := self._requests.pop()) is not own:
                os.close(requests.device)

    def _serve(self, number: int, parent: Parent) -> None:
        self._begin(parent, requests := self._requests[number])
        with self._client as client:
            Server(requests, self._tree, self._inodes, self._board, client, self._reports).run(number)

    def _advise(self, parent: Parent) -> None:
        self._begin(parent, None)
        self._reports.close()
        Adviser(self._folder, self._tree, self._inodes, self._client).run(self._reported)

    @property
    def has_ended(self) -> bool:
        """Whether somebody has unmounted the folder."""
        return any(server.status == 0 for server in self.servers)

    def keep(self) -> None:
        if time.monotonic() >= self._ticked_at + _TICK:
            self._ticked_at = time.monotonic()
            for number, (beat, ticks) in enumerate(self._silences):
                self._silences[number] = (now := self._board.beats[number]), ticks + 1 if now == beat else 0
                if self._silences[number][1] > _SILENT_TICKS:
                    self.servers[number].kill()
        if self.adviser.status is not None and not self.adviser.pause:
            self.adviser = self.adviser.successor()
        for number, server in enumerate(self.servers):
            if server.status is not None and not server.pause:
                why = "it stopped answering" if self._silences[number][1] > _SILENT_TICKS else server.failure()
                log.warning("a server of the mount is restarted: %s", why)
                self.servers[number], self._silences[number] = server.successor(), (0, 0)

    def wait(self, others: Sequence[int]) -> bool:
        """As `child.wait`, until there is something for `keep` to do."""
        everyone = [self.adviser, *self.servers]
        running = [one for one in everyone if one.status is None]
        return child.wait(running, others, _TICK if running == everyone else 0.05)

    def read_through(self, client: MountClient) -> None:
        """Each process is replaced by one that has this client."""
        self._client, before = client, [self.adviser, *self.servers]
        for one in before:
            one.kill()
        child.stop(before, _LAST_REPORT)
        self.adviser, *self.servers = (one if one.status is None else one.successor() for one in before)

    def stop(self) -> None:
        self.adviser.kill()
        child.stop(self.servers, _LAST_REPORT)


def _signals(are_heeded: bool) -> list[int]:
    """A descriptor that becomes readable when a signal says to stop.

    A run's mount ignores signals, since the command may need its files while it saves its state. Forks inherit handlers
    that do nothing, so a signal to the whole group stops the mount in order.
    """
    for number in (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, (lambda *_: None) if number in _STOPPING else signal.SIG_IGN)
    if not are_heeded:
        return []
    signals, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    return [signals]


def _client_of(path: str) -> MountClient:
    """A client that has met the daemon waits out its restarts."""
    with MountClient(path) as client, contextlib.suppress(Error):
        client.control.status()
    return client


def supervise(
    folder: str,
    tree: Tree,
    path: str,
    members: Members | None,
    keep_daemon: Callable[[], None],
    *,
    servers: int,
    allow_other: bool,
    mounted: Callable[[], None],
) -> None:
    """Until somebody unmounts the folder, a signal says to stop, or the last of the `members` has left.

    It reads through the socket at `path`, and then through a remaining member's. `keep_daemon` is called each second.
    """
    signals, client = _signals(members is None), _client_of(path)
    memory.make_threads_small()
    with contextlib.ExitStack() as cleanup:
        children = cleanup.enter_context(contextlib.ExitStack())  # They are killed last, after unmounting.
        descriptors = [device.mount(folder, allow_other, cleanup)]
        for _ in range(servers - 1):
            descriptors.append(device.clone(descriptors[0]))
            cleanup.callback(os.close, descriptors[-1])
        children.callback((crew := _Crew(folder, descriptors, tree, client)).stop)
        mounted()
        while True:
            if crew.wait(members.descriptors if members else signals):
                if members is None or (earliest := members.follow()) is None:
                    return
                if earliest != path:
                    crew.read_through(_client_of(path := earliest))
                members.dismiss()
            if crew.has_ended:
                return
            keep_daemon()
            crew.keep()
