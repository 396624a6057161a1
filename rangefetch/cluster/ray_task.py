"""What `prefetch --ray` runs on each node: the plain command, as a process that uses the node's daemon."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any, NamedTuple

_MAX_LINES = 100


class NodeReport(NamedTuple):
    done: int = 0
    total: int = 0
    status: int | None = None
    """The exit status, once there is one."""
    result: dict[str, Any] | None = None
    """What --json printed."""
    errors: tuple[str, ...] = ()


class NodeTask:
    def __init__(self, arguments: list[str], folder: str, standard_input: bytes) -> None:
        self._report = NodeReport()
        log = tempfile.TemporaryFile()  # noqa: SIM115 (the thread closes it)
        with tempfile.TemporaryFile() as given:
            given.write(standard_input)
            given.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rangefetch", "prefetch", "--json-lines", *arguments],
                cwd=folder if os.path.isdir(folder) else None,
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=log,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A node may run with it ignored.
            )
        threading.Thread(target=self._follow, args=(log,), daemon=True).start()

    def report(self) -> NodeReport:
        return self._report

    def interrupt(self) -> None:
        """As Ctrl-C does, which cancels the daemon's job."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def _follow(self, log: IO[bytes]) -> None:
        job: dict[str, Any] = {}
        with self._process as process, log:
            for line in process.stdout or ():
                with contextlib.suppress(ValueError):
                    job = json.loads(line)
                self._report = NodeReport(job.get("done_bytes", 0), job.get("total_bytes", 0))
            status = process.wait()
            if "ok" not in job:  # Only the result has this field, so the command ended without one.
                log.seek(0)
                said = filter(None, map(str.strip, log.read().decode(errors="replace").splitlines()[-_MAX_LINES:]))
                self._report = NodeReport(
                    status=status or 1, errors=tuple(s.removeprefix("rangefetch: ") for s in said)
                )
                return
        errors = [*job.get("errors", ()), *filter(None, [job.get("reason")])]
        if status and not errors:
            errors = ["the check found errors" if "check" in job else f"the job was {job['state']}"]
        self._report = self._report._replace(status=status, result=job, errors=tuple(errors))
