"""Mounts that last as long as a run's command."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence

from rangefetch import child
from rangefetch.errors import Invalid, printable
from rangefetch.mount import device
from rangefetch.urls import redact


def parse_mounts(given: Sequence[str]) -> dict[str, list[str]]:
    """The corpora for each folder, from `CORPUS=DIR`. A URL may have a `=` of its own."""
    mounts: dict[str, list[str]] = {}
    for text in given:
        corpus, _, folder = text.rpartition("=")
        if not corpus or not folder:
            raise Invalid(f"--mount takes CORPUS=DIR, not '{printable(redact(text))}'")
        mounts.setdefault(os.path.realpath(os.path.expanduser(folder)), []).append(corpus)
    return mounts


@contextlib.contextmanager
def mounted(folder: str, corpora: Sequence[str], socket: str) -> Iterator[None]:
    """The command inherits the link to the mount, so the mount stays with the command if this process is killed."""
    arguments = "mount", "--for-run", "--socket", socket, "--", *corpora, folder
    mount = child.Child(child.program("rangefetch", *arguments, stdout=subprocess.DEVNULL))
    try:
        mount.wait_until_ready("the mount did not start")
        os.set_inheritable(mount.fileno(), True)
        yield
    finally:
        child.stop([mount])
        if mount.status and mount.status < 0:  # Its server has gone on without it.
            device.unmount_if_made_by(mount.pid, folder)
