"""Taking the kernel's requests and replying, so that none is lost with a server.

A request is read straight into a slot of shared memory, which is cleared after its reply. The next server finds
the rest.
"""

import errno
import mmap
import os
import queue
import signal
import time
from collections.abc import Callable
from pathlib import Path

from rangefetch.mount import wire

SLOTS = 4 * wire.MAX_BACKGROUND
"""Beyond the background requests, each thread that waits in a system call has one."""

_CLEARED = bytes(4)
_SIGNAL_POLL = 0.1
_ENDING = sum(1 << number - 1 for number in (signal.SIGKILL, signal.SIGINT, signal.SIGQUIT))

Result = bytes | memoryview


def _is_ending(thread: int) -> bool:
    """Any fatal signal shows as SIGKILL. A thread that we cannot see must stay killable too."""
    try:
        lines = Path(f"/proc/{thread}/status").read_bytes().splitlines()
    except OSError:
        return True
    return any(int(line.split()[1], 16) & _ENDING for line in lines if line.startswith((b"SigPnd:", b"ShdPnd:")))


class Requests:
    """Make it before forking the first server."""

    def __init__(self, device: int) -> None:
        whole = memoryview(mmap.mmap(-1, SLOTS * wire.REQUEST_ROOM))
        self._device = device
        self._slots = [whole[at : at + wire.REQUEST_ROOM] for at in range(0, len(whole), wire.REQUEST_ROOM)]
        self._free = queue.SimpleQueue[memoryview]()
        self._waiting: dict[int, memoryview] = {}
        """By its id, each request that is answered later. Whoever takes it out replies."""

    def serve(self, handle: Callable[[memoryview], bool]) -> None:
        """Until the mount has gone. `handle` either replies and returns False, or defers and returns True."""
        left = [slot for slot in self._slots if wire.is_request(slot)]
        for slot in self._slots:
            if not wire.is_request(slot):
                self._free.put(slot)
        for slot in sorted(left, key=lambda slot: wire.header(slot)[1]):  # An interrupt follows its request.
            if not handle(slot):
                self._release(slot)
        slot = self._free.get()
        while True:
            try:
                os.readv(self._device, (slot,))
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                if error.errno != errno.ENOENT:  # That request was interrupted before we had it.
                    raise
                continue
            if handle(slot):
                slot = self._free.get()
            else:
                slot[:4] = _CLEARED

    def _release(self, slot: memoryview) -> None:
        slot[:4] = _CLEARED
        self._free.put(slot)

    def reply(self, unique: int, result: Result = b"", error: int = 0) -> None:
        try:
            os.writev(self._device, (wire.reply(unique, len(result), error), result))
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

    def drop(self, unique: int) -> None:
        """Forget a deferred request that takes no reply."""
        if (slot := self._waiting.pop(unique, None)) is not None:
            self._release(slot)

    def end_if_its_reader_does(self, unique: int) -> None:
        """Watch a request whose reader has had a signal, since that reader cannot even be killed until it has a reply.

        For a signal such as SIGCHLD it goes on waiting, or `os.path.exists` would take EINTR for a missing file.
        """
        while (request := self._waiting.get(unique)) is not None:
            if _is_ending(wire.header(request)[3]):
                self.finish(unique, error=errno.EINTR)
            time.sleep(_SIGNAL_POLL)
