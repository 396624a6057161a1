"""A real `rangefetch mount` process.

with Mount(daemon, origin.base + "/part-{0..3}.bin") as mount:
    (mount.folder / "part-0.bin").read_bytes()
"""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from rangefetch.errors import Unavailable
from rangefetch.mount import device
from tests.support import forks
from tests.support.children import children_of
from tests.support.programs import skip_or_fail
from tests.support.waiting import wait_until


def why_no_fuse():
    try:
        device.require_fuse()
    except Unavailable as error:
        return str(error)


def require_fuse():
    if why := why_no_fuse():
        skip_or_fail(why)


def is_mounted(folder):
    return device.owner_of(str(folder)) is not None


def forget_pages(path):
    """Empty the kernel's cache of this file."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Mount:
    def __init__(self, daemon, *arguments, folder=None):
        self._home = Path(tempfile.mkdtemp(prefix="rf-", dir="/tmp"))
        self.folder = Path(folder or self._home / "data set")
        command = [daemon.python, "-m", "rangefetch", "mount", *map(str, arguments), str(self.folder)]
        with (self._home / "log").open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = forks.popen(command, env=daemon.environment, start_new_session=True, **streams)

    def __enter__(self):
        try:
            wait_until(lambda: "Mounted" in self.log or self.process.poll() is not None, "the mount", timeout=120)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        if device.owner_of(str(self.folder)) == self.process.pid:
            device.unmount(str(self.folder))
        log = self.log
        shutil.rmtree(self._home)
        assert "Traceback" not in log and "crashed" not in log and "internal error" not in log, log

    @property
    def log(self):
        return (self._home / "log").read_text(errors="replace")

    def stop(self, how=signal.SIGTERM):
        os.killpg(self.process.pid, how)
        return self.process.wait(60)

    def servers(self):
        """One that is being replaced just now is missing."""
        found = []
        for pid in children_of(self.process.pid):
            with suppress(OSError):
                found += [pid] * ("/dev/fuse" in map(os.readlink, Path(f"/proc/{pid}/fd").iterdir()))
        return found

    def kill_server(self, how=signal.SIGKILL, choose=min):
        """False if there is none just now."""
        if servers := self.servers():
            with suppress(ProcessLookupError):
                os.kill(choose(servers), how)
                return True
        return False
