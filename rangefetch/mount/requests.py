"""Taking the kernel's requests on one descriptor and replying, so that none is lost with a server.

A request is read straight into a slot of shared memory, which is cleared after its reply. The next server finds
the rest.
"""

import contextlib
import errno
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from rangefetch.mount import wire
from rangefetch.mount.board import shared_array

SLOTS = 2 * wire.MAX_BACKGROUND
"""Beyond the background requests, each thread that waits in a system call has one."""

_CLEARED = bytes(4)
_FATAL = 1 << signal.SIGKILL - 1  # Any fatal signal shows as this.
_FROM_THE_KEYBOARD = 1 << signal.SIGINT - 1 | 1 << signal.SIGQUIT - 1
_OPENING = {"x86_64": "257", "aarch64": "56"}  # The number of `openat`.

Result = bytes | memoryview


def _may_end(operation: int, thread: int) -> bool:
    """Whether a request should fail with EINTR, since its reader cannot even be killed until it has a reply.

    Ctrl-C ends an `open` or a `read`, which a program that goes on repeats. `os.path.exists` would take the error for a
    missing file, and a page fault would be SIGBUS. A thread that we cannot see must stay killable.
    """
    try:
        lines = Path(f"/proc/{thread}/status").read_bytes().splitlines()
    except OSError:
        return True
    own, shared = (int(line.split()[1], 16) for line in lines if line.startswith((b"SigPnd:", b"ShdPnd:")))
    if (own | shared) & _FATAL or not (own | shared) & _FROM_THE_KEYBOARD:
        return bool((own | shared) & _FATAL)
    call = ""
    with contextlib.suppress(OSError):
        call = Path(f"/proc/{thread}/syscall").read_text().split()[0]
    return call == _OPENING.get(os.uname().machine) if operation == wire.LOOKUP else call != "-1"


class Requests:
    """Make it before forking the first server."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._memory = shared_array("B", SLOTS * wire.REQUEST_ROOM)
        self._free = deque[memoryview]()
        """The one that was used last is at the end, so that few are ever touched."""
        self._waiting: dict[int, memoryview] = {}
        """By its id, each request that is answered later. Whoever takes it out replies."""

    def serve(self, handle: Callable[[memoryview], bool], is_successor: bool) -> None:
        """Until the mount has gone. `handle` either replies and returns False, or defers and returns True."""
        slots = [self._memory[at : at + wire.REQUEST_ROOM] for at in range(0, len(self._memory), wire.REQUEST_ROOM)]
        for slot in slots:
            if not (is_successor and wire.is_request(slot) and handle(slot)):
                self._release(slot) if is_successor else self._free.append(slot)
        slot = self._take_slot()
        while True:
            try:
                os.readv(self.device, (slot,))
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                if error.errno != errno.ENOENT:  # That request was interrupted before we had it.
                    raise
                continue
            if handle(slot):
                slot = self._take_slot()
            else:
                slot[:4] = _CLEARED

    def _take_slot(self) -> memoryview:
        while not self._free:
            time.sleep(0.001)
        return self._free.pop()

    def _release(self, slot: memoryview) -> None:
        slot[:4] = _CLEARED
        self._free.append(slot)

    def reply(self, unique: int, result: Result = b"", error: int = 0) -> None:
        try:
            os.writev(self.device, (wire.reply(unique, len(result), error), result))
        except OSError as failure:
            # An earlier server had replied, or the mount is gone.
            if failure.errno not in (errno.ENOENT, errno.ENODEV):
                raise

    def defer(self, unique: int, request: memoryview) -> None:
        self._waiting[unique] = request

    def finish(self, unique: int, result: Result = b"", error: int = 0) -> None:
        """Reply to a deferred request, unless that has been done."""
        if (slot := self._waiting.pop(unique, None)) is not None:
            self.reply(unique, result, error)
            self._release(slot)

    def end_for_signals(self, is_interrupted: Callable[[int], bool]) -> None:
        for unique, request in self._waiting.copy().items():
            operation, _, _, thread = wire.header(request)
            if is_interrupted(unique) and _may_end(operation, thread):
                self.finish(unique, error=errno.EINTR)
