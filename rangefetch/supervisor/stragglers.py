"""The processes that a run's command leaves behind, such as an upload in the background. Linux shows them in /proc.

Their variables still lead to the run. So `run` leaves a keeper, which holds the run's descriptors until they end.
"""

import contextlib
import glob
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path


def find(run_socket: str) -> list[int]:
    mark, found = f"\0RANGEFETCH_SOCKET={run_socket}\0".encode(errors="surrogateescape"), []
    for path in glob.glob("/proc/[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in b"\0" + Path(path).read_bytes():
                found.append(int(path.split("/")[2]))
    return found


def start_keeper(run_socket: str, descriptors: Iterable[int | None]) -> None:
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    command, held = [sys.executable, "-I", "-S", __file__, run_socket], list(filter(None, descriptors))
    subprocess.Popen(command, pass_fds=held, start_new_session=True, **streams)  # type: ignore[call-overload]


if __name__ == "__main__":
    while find(sys.argv[1]):
        time.sleep(1)
    shutil.rmtree(Path(sys.argv[1]).parent, ignore_errors=True)
