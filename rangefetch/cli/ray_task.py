"""What `prefetch --ray` runs on each node: the plain command, as a process that uses the node's daemon."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from typing import IO, Any

from rangefetch.units import parse_size

_PROGRESS = re.compile(r"(?:Sizing|Checking|Fetched ahead|Prefetching): (?:(\S+ \w+) of (\S+ \w+) \()?")
_MAX_LINES = 100


@dataclass(frozen=True, slots=True)
class Report:
    done: int = 0
    total: int = 0
    status: int | None = None
    """The exit status, once there is one."""
    result: dict[str, Any] | None = None
    """What --json printed."""
    errors: tuple[str, ...] = ()


class Task:
    def __init__(self, arguments: list[str], folder: str, standard_input: bytes) -> None:
        self._report = Report()
        output = tempfile.TemporaryFile()  # noqa: SIM115 (the thread closes it)
        with tempfile.TemporaryFile() as given:
            given.write(standard_input)
            given.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rangefetch", "prefetch", *arguments],
                cwd=folder if os.path.isdir(folder) else None,
                stdin=given,
                stdout=output,
                stderr=subprocess.PIPE,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A node may run with it ignored.
            )
        threading.Thread(target=self._follow, args=(output,), daemon=True).start()

    def report(self) -> Report:
        return self._report

    def interrupt(self) -> None:
        """As Ctrl-C does, which cancels the daemon's job."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def _follow(self, output: IO[bytes]) -> None:
        said: list[str] = []
        with self._process as process, output:
            for raw in process.stderr or ():
                line = raw.decode(errors="replace").strip()
                if not (figures := _PROGRESS.match(line)):
                    said = [*said[-_MAX_LINES:], line.removeprefix("rangefetch: ")] if line else said
                elif figures[1]:
                    self._report = Report(parse_size(figures[1]), parse_size(figures[2]))
            status = process.wait()
            output.seek(0)
            try:
                job = json.load(output)
            except ValueError:
                self._report = Report(status=status or 1, errors=tuple(said))
                return
        errors = [*job.get("errors", ()), *filter(None, [job.get("reason")])]
        if status and not errors:
            errors = ["the check found errors" if "check" in job else f"the job was {job['state']}"]
        self._report = Report(job.get("done_bytes", 0), job.get("total_bytes", 0), status, job, tuple(errors))
