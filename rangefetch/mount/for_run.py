"""Mounts that last as long as a run's command."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence

from rangefetch.errors import Invalid, printable
from rangefetch.mount import device
from rangefetch.supervisor.lease import python_command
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
    """The command inherits the mount's standard input, so the mount stays with it if this process is killed."""
    command = python_command("rangefetch", "mount", "--for-run", "--socket", socket, "--", *corpora, folder)
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin is not None and process.stdout is not None
        try:
            if not process.stdout.readline():  # The mount failed, and has printed its error.
                raise SystemExit(max(process.wait(), 1))
            os.set_inheritable(process.stdin.fileno(), True)
            yield
        finally:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"\n")
            process.wait()
            if process.returncode < 0:  # Its server has gone on without it.
                device.unmount_if_made_by(process.pid, folder)
