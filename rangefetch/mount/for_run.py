"""Mounts that last as long as a run's command. Runs that ask for the same mount share it: see `members.py`."""

import contextlib
import errno
import json
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from typing import Self

from rangefetch import child
from rangefetch.errors import SHOWN_PATH, Invalid, Unavailable, printable
from rangefetch.mount import device, members
from rangefetch.mount.namespace import Namespace
from rangefetch.protocol import launchers
from rangefetch.urls import redact

_TRIES = 200


def parse_mounts(given: Sequence[str]) -> dict[str, list[str]]:
    """The corpora for each folder, from `CORPUS=DIR`. A URL may have a `=` of its own."""
    mounts: dict[str, list[str]] = {}
    for text in given:
        corpus, _, folder = text.rpartition("=")
        if not corpus or not folder:
            raise Invalid(f"--mount takes CORPUS=DIR, not '{printable(redact(text))}'")
        mounts.setdefault(os.path.realpath(os.path.expanduser(folder)), []).append(corpus)
    return mounts


class RunMounts:
    def __init__(self, path: str, group: str, servers: int | None) -> None:
        """`path` is the run's socket. Only runs of one `group` share."""
        self.has_joined = False
        """Whether a mount is one that another run has started."""
        self._path, self._group, self._servers = path, group, servers
        self._cleanup = contextlib.ExitStack()
        self._namespace = Namespace(self._cleanup)
        self.enter = self._namespace.enter

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, folder: str, corpora: Sequence[str]) -> None:
        """Returns once it is mounted. The command inherits the connection, and so keeps the mount if we are killed."""
        if not (is_hidden := device.needs_namespace()):
            device.require_fuse()
        # A mount dies with its Slurm step, so other steps must not share it. In a namespace, each can have its own.
        step = launchers.slurm_step()
        place = members.digest(os.geteuid(), self._namespace.number, folder, is_hidden and step)
        address = f"\0rangefetch-mount-{place}"
        named = [os.path.realpath(corpus) if os.path.exists(corpus) else corpus for corpus in corpora]
        request = members.Request(members.digest(named, self._group, step), self._path)
        for _ in range(_TRIES):
            with contextlib.ExitStack() as attempt:
                listener, connection = (
                    attempt.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in range(2)
                )
                is_first = _listen(listener, address)
                with contextlib.suppress(ConnectionError):  # The mount is ending, or has failed to start.
                    connection.connect(address)
                    if not members.is_our_user(connection):
                        raise Unavailable(
                            f"another user's process holds the address of the mount on {printable(folder, SHOWN_PATH)}"
                        )
                    connection.send(json.dumps(request).encode())
                    own = self._start(folder, corpora, listener, request, is_hidden) if is_first else None
                    if answer := connection.recv(members.LONGEST):
                        _require_same(folder, pid := int(answer))
                        self._namespace.take_from(pid) if is_hidden else None
                        connection.set_inheritable(True)
                        self._cleanup.enter_context(attempt.pop_all())
                        self._cleanup.callback(_leave, connection, own, folder)
                        self.has_joined |= not is_first
                        return
            time.sleep(0.05)
        raise Unavailable(f"the mount on {printable(folder, SHOWN_PATH)} neither starts nor ends")

    def _start(
        self, folder: str, corpora: Sequence[str], listener: socket.socket, request: members.Request, is_hidden: bool
    ) -> child.Child:
        flags = ["--for-run", str(listener.fileno()), request.terms, "--socket", self._path]
        flags += [] if self._servers is None else ["--workers", str(self._servers)]
        options = {"pass_fds": [listener.fileno()], "preexec_fn": self._namespace.enter_to_mount if is_hidden else None}
        launch = child.program(
            "rangefetch", "mount", *flags, "--", *corpora, folder, stdout=subprocess.DEVNULL, **options
        )
        try:
            with listener:
                mount = child.Child(launch)
        except subprocess.SubprocessError:
            raise Unavailable(
                f"{device.NO_HELPER}, or a user namespace, which `unshare -Urm` cannot make either. {device.INSTEAD}"
            ) from None
        try:
            mount.wait_until_ready("the mount did not start")
        except BaseException:
            child.stop([mount])
            raise
        return mount


def _listen(listener: socket.socket, address: str) -> bool:
    """False if another run has been quicker."""
    try:
        listener.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    listener.listen(socket.SOMAXCONN)
    return True


def _require_same(folder: str, pid: int) -> None:
    if not pid:
        raise Invalid(
            f"{printable(folder, SHOWN_PATH)} is already mounted, by a run with another corpus, another daemon, "
            "another Slurm job or --write-lock. Give this run a folder of its own."
        )


def _leave(connection: socket.socket, own: child.Child | None, folder: str) -> None:
    """The last run waits for the mount to end."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)  # For the command's copies too.
        if connection.recv(members.LONGEST) == members.STAYS:
            return
    if own is not None:
        child.stop([own])
        if own.status and own.status < 0:  # Its servers have gone on without it.
            device.unmount_if_made_by(own.pid, folder)
