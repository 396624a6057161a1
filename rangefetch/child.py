"""Starting and watching a process of ours. The parent holds a `Child`, and the child holds a `Parent`.

A pair of sockets links the two. Each message is a line of JSON with a kind and a body:

    order     to the child     Its arguments, if it takes any. This comes first.
    stop      to the child     No successor will follow, so the child should end soon.
    ready     to the parent    The child does its work now.
    failed    to the parent    The child cannot start. The body has the error's code and text.
    released  to the parent    The child only finishes what it has begun, so its successor may start.

The link closes when either process ends, however that happens, so nobody polls. An event loop can watch a child with
`add_reader(child.fileno(), child.receive)`.
"""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rangefetch.errors import Error, Unavailable
from rangefetch.protocol import codes

log = logging.getLogger(__name__)

_LONGEST_GAP = 2.0  # Between two starts of a child that keeps dying.

Kind = Literal["order", "stop", "ready", "failed", "released", "closed"]
Launch = Callable[[socket.socket, socket.socket], tuple[int, Callable[[], int]]]
"""Takes the parent's and the child's end of the link. Returns the pid, and a function that waits for the status."""


class Message(NamedTuple):
    kind: Kind
    body: Any = None


class _Link:
    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        return self._file.fileno()

    def send(self, kind: Kind, body: object = None) -> None:
        with contextlib.suppress(OSError):  # The other process has gone.
            self._file.write(json.dumps([kind, body]).encode() + b"\n")

    def receive(self) -> Message:
        """Wait for the next message."""
        with contextlib.suppress(OSError, ValueError):
            return Message(*json.loads(self._file.readline()))
        return Message("closed")


class Parent(_Link):
    """Until the child is ready, an error inside `with` goes to the parent, which tells the user."""

    def __init__(self) -> None:
        # The link comes as standard input. No process that this one starts may keep it open.
        super().__init__(os.dup(0))
        os.register_at_fork(after_in_child=self._file.close)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._ready = False
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # `rangefetch run` blocks those that it passes on.

    def report_ready(self, status: str = "") -> None:
        self._ready = True
        self.send("ready", status)

    def __enter__(self) -> "Parent":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Error) and not self._ready:
            self.send("failed", [codes.code_of(error), str(error)])
            raise SystemExit(1)
        if isinstance(error, Exception) and not self._ready:
            self.send("failed", [Unavailable.__name__, f"{type(error).__name__}: {error}"])


def program(module: str, *arguments: str, **options: Any) -> Launch:
    """Run one of our modules, with `Popen`'s options. The user's own `yaml.py`, say, must not shadow a library."""
    in_checkout = Path(__file__).resolve().parents[1] == Path.cwd()
    command = [sys.executable, *([] if in_checkout else ["-P"]), "-m", module, *arguments]

    def launch(_: socket.socket, theirs: socket.socket) -> tuple[int, Callable[[], int]]:
        process = subprocess.Popen(command, stdin=theirs.fileno(), **options)
        return process.pid, process.wait

    return launch


def fork(work: Callable[[Parent], None]) -> Launch:
    """Run a function in a fork, which has this process's memory at no cost. No other thread may be at work."""

    def launch(ours: socket.socket, theirs: socket.socket) -> tuple[int, Callable[[], int]]:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it was ignored, the exit status would be lost.
        if pid := os.fork():
            return pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        status = 1
        try:
            os.dup2(theirs.fileno(), 0)
            ours.close()
            theirs.close()
            with Parent() as parent:
                work(parent)
            status = 0
        except Exception as error:
            log.exception("process %d crashed: %r", os.getpid(), error)
        finally:
            logging.shutdown()
            os._exit(status)

    return launch


class Child(_Link):
    def __init__(self, launch: Launch, order: object = None, gap: float = 0.0) -> None:
        """If no process can be started, the child has failed and ended. `gap` is the least time to its successor."""
        self.pid = 0
        self.ready = self.released = False
        self.error: Error | None = None
        self.status: int | None = None
        """The exit status once the child has ended, or -N after signal N."""
        self._launch, self._order, self._gap, self._started = launch, order, gap, time.monotonic()
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                self.pid, self._reap = launch(ours, theirs)
                super().__init__(ours.detach())
        except OSError as error:
            self.error, self.status = Unavailable(str(error)), 1
        if order is not None and self.status is None:
            self.send("order", order)

    def receive(self) -> Message:
        message = super().receive()
        self.ready |= message.kind == "ready"
        self.released |= message.kind == "released"
        if message.kind == "failed":
            self.error = codes.rebuild(*message.body)
        elif message.kind == "closed":
            self._file.close()
            self.status = self._reap()
        return message

    def failure(self) -> Error:
        """Why the child has ended."""
        return self.error or Unavailable(f"it ended with status {self.status}")

    def wait_until_ready(self, otherwise: str) -> None:
        """Raises the child's own kind of error, with `otherwise` before its text."""
        while not self.ready and self.status is None:
            self.receive()
        if not self.ready:
            raise type(error := self.failure())(f"{otherwise}: {error}")

    @property
    def pause(self) -> float:
        """How long to wait before `successor`."""
        return 0.0 if self.released else max(0.0, self._started + self._gap - time.monotonic())

    def successor(self, order: object = None) -> "Child":
        """Start the same again, perhaps with another order. The gap between starts grows while children die young."""
        steady = self.released or time.monotonic() - self._started > 2 * _LONGEST_GAP
        return Child(self._launch, order or self._order, 0.0 if steady else min(2 * self._gap + 0.1, _LONGEST_GAP))

    def kill(self, number: int = signal.SIGKILL) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def wait(children: Sequence[Child], others: Sequence[int] = (), timeout: float | None = None) -> bool:
    """Wait until a child has sent a message or ended, and receive that. True if one of `others` is readable."""
    running = {child.fileno(): child for child in children if child.status is None}
    readable = connection.wait([*running, *others], timeout if len(running) == len(children) else 0)
    for descriptor, child in running.items():
        if descriptor in readable:
            child.receive()
    return any(descriptor in readable for descriptor in others)


def stop(children: Sequence[Child], timeout: float | None = None) -> None:
    """Ask the children to end, and kill those that take longer than the timeout."""
    began = time.monotonic()
    for child in children:
        if child.status is None:
            child.send("stop")
        if not child.ready:  # It does not read its link yet.
            child.kill(signal.SIGTERM)
    while running := [child for child in children if child.status is None]:
        if (left := None if timeout is None else began + timeout - time.monotonic()) is not None and left <= 0:
            break
        wait(running, timeout=left)
    for child in running:
        child.kill()
