"""Progress on standard error: a bar on a terminal, and a plain line now and then anywhere else."""

import collections
import sys
import threading
import time
from collections.abc import Callable
from typing import Self

import rich.console
import rich.progress

from rangefetch.units import format_duration, format_size

_RATE_WINDOW = 20.0
_BAR_INTERVAL = 0.2
_FIRST_LINE = 3.0


class Progress:
    """Counts bytes, and files if they are given. A context manager; any thread may report to it.

    Without a terminal, a line appears after a few seconds and then every `interval`, so quick work prints nothing.
    """

    def __init__(self, label: str, total: int = 0, *, files: int | None = None, interval: float = 5.0) -> None:
        self._label = label
        self._total = total
        self._files = files
        self._done = self._files_done = self._skipped = 0
        self._lock = threading.Lock()
        self._samples = collections.deque([(time.monotonic(), 0)])
        self._stopped = threading.Event()
        self._bar: rich.progress.Progress | None = None
        console = rich.console.Console(stderr=True)
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(bar_width=None),
                rich.progress.TextColumn("{task.fields[figures]}", markup=False),
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(label, total=None, figures="")
        self._interval = interval if self._bar is None else _BAR_INTERVAL
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        self._ticker.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._stopped.set()
        self._ticker.join()
        if self._bar is not None:
            self._bar.stop()

    def advance(self, count: int = 0, *, files: int = 0, skipped: int = 0) -> None:
        """`skipped` bytes count as done, but not towards the rate."""
        with self._lock:
            self._done += count + skipped
            self._skipped += skipped
            self._files_done += files

    def update(
        self, done: int | None = None, total: int | None = None, *, files: int | None = None, skipped: int | None = None
    ) -> None:
        """Sets the figures that are given. `done` includes `skipped`, and `files` is how many are done."""
        with self._lock:
            self._done = self._done if done is None else done
            self._total = self._total if total is None else total
            self._files_done = self._files_done if files is None else files
            self._skipped = self._skipped if skipped is None else skipped

    def figures(self) -> str:
        """`12/40 files, 1.2 GiB of 4.0 GiB (30%), 210.0 MiB/s, 14s left`."""
        with self._lock:
            now, moved = time.monotonic(), self._done - self._skipped
            while len(self._samples) > 1 and now - self._samples[1][0] > _RATE_WINDOW:
                self._samples.popleft()
            then, before = self._samples[0]
            self._samples.append((now, moved))
            rate = max(moved - before, 0) / max(now - then, 1e-3)
            parts = [] if self._files is None else [f"{self._files_done:,}/{self._files:,} files"]
            if self._total:
                share = min(100, 100 * self._done // self._total)
                parts.append(f"{format_size(self._done)} of {format_size(self._total)} ({share}%)")
            elif self._done or not parts:
                parts.append(format_size(self._done))
            if moved:
                parts.append(f"{format_size(rate)}/s")
            if self._total and rate and self._done < self._total:
                parts.append(f"{format_duration(max(1, round((self._total - self._done) / rate)))} left")
            return ", ".join(parts)

    def _tick(self) -> None:
        pause = min(self._interval, _FIRST_LINE)
        while not self._stopped.wait(pause):
            pause = self._interval
            if self._bar is None:
                print(f"{self._label}: {self.figures()}", file=sys.stderr, flush=True)
                continue
            done, total = (self._done, self._total) if self._total else (self._files_done, self._files)
            self._bar.update(self._task, completed=done, total=total, figures=self.figures(), refresh=True)


class Activity(Progress):
    """For work of unknown length. It shows what `describe` says of it, and for how long it has gone on."""

    def __init__(self, label: str, describe: Callable[[], str]) -> None:
        super().__init__(label)
        self._describe = describe
        self._began = time.monotonic()

    def figures(self) -> str:
        return f"{self._describe()}, {format_duration(round(time.monotonic() - self._began))}"
