"""A machine on which daemons are started by `rangefetch run`."""

import fcntl
import http.client
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rangefetch.supervisor.lease import try_lock
from tests.support import forks
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


class Node(Daemon):
    """A socket and a cache folder, on which only `run` starts daemons."""

    def __init__(self):
        super().__init__(env={"RANGEFETCH_LISTEN": "127.0.0.1:0", "RANGEFETCH_MIN_FREE": "0"})
        self.runs = []
        self._log = Path(f"{self.socket}.log")
        self._log.touch()

    def run(self, script=HOLD, *flags, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "rangefetch", "run", *flags, "--", sys.executable, "-c", script]
        self.runs.append(forks.popen(command, env=self.environment | (env or {}), text=True, **pipes | options))
        return self.runs[-1]

    def hold(self, *flags, env=None):
        """A run whose command lasts until its input is closed. `get` then reads as that run, whose `env` is known."""
        run = self.run(HOLD, *flags, env=env)
        line = run.stdout.readline()
        assert line, run.stderr.read()
        run.env = json.loads(line)
        self.port = run.port = int(run.env["RANGEFETCH_URL"].rpartition(":")[2])
        return run

    def daemon_pid(self):
        with suppress(OSError, http.client.HTTPException):
            return self.status()["pid"]

    def wait_for_no_daemon(self):
        with open(f"{self.socket}.supervisor", "a") as claim:
            wait_until(lambda: try_lock(claim.fileno(), fcntl.LOCK_SH), "the supervisor to end", timeout=90)
        assert self.daemon_pid() is None

    def close(self):
        for run in self.runs:
            if run.returncode is None:
                run.terminate()
                run.communicate(timeout=90)
        self.wait_for_no_daemon()
        super().close()


def finish(run):
    """What it has said."""
    _, said = run.communicate(timeout=120)
    assert run.returncode == 0, said
    return said
