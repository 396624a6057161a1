"""What a run has read, added up from its daemons' updates."""

import threading
import time
from collections import Counter
from typing import Any, NamedTuple

from rangefetch.protocol.runs import RunUpdate

REPORT_FORMAT = 1
_FIGURES = ("read_bytes", "origin_bytes", "origin_requests")
_MOST_READERS = 10_000  # A loader may start a process for each shard. Further ones share a row for each rank.


class Process(NamedTuple):
    pid: int | None
    program: str
    rank: int | None


def with_prefix(counts: Counter[str], prefix: str) -> Counter[str]:
    return Counter({name.removeprefix(prefix): count for name, count in counts.items() if name.startswith(prefix)})


def hit_bytes(counts: Counter[str]) -> int:
    """What was fetched ahead of a reader is in the cache when it is read, but is no hit."""
    return max(min(counts["hit_bytes"], counts["read_bytes"] - counts["origin_bytes"]), 0)


class RunTotals:
    def __init__(self) -> None:
        self.began = time.time()
        self.restarts = 0
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.readers: dict[Process, Counter[str]] = {}
        self._lock = threading.Lock()

    def add(self, update: RunUpdate) -> None:
        with self._lock:
            self.examples = update["examples"] | self.examples
            for reader in update["readers"]:
                process = Process(reader["pid"], reader["program"], reader["rank"])
                if process not in self.readers and len(self.readers) >= _MOST_READERS:
                    process = Process(None, "", process.rank)
                self.readers.setdefault(process, Counter()).update(reader["counts"])
                self.counts.update(reader["counts"])

    def waits_by_rank(self) -> dict[int, float]:
        waits: dict[int, float] = {}
        for process, counts in self.readers.items():
            if process.rank is not None:
                waits[process.rank] = waits.get(process.rank, 0.0) + counts["wait_seconds"]
        return waits

    def report(self, exit_status: int) -> dict[str, Any]:
        readers = [process._asdict() | _figures(counts) for process, counts in self.readers.items()]
        return {
            "format": REPORT_FORMAT,
            "exit_status": exit_status,
            "seconds": round(time.time() - self.began, 3),
            **_figures(self.counts),
            "unconfirmed_objects": self.counts["unconfirmed"],
            "readers": [one for one in readers if any(one[name] for name in (*_FIGURES, "wait_seconds", "errors"))],
        }


def _figures(counts: Counter[str]) -> dict[str, float]:
    return {name: counts[name] for name in _FIGURES} | {
        "hit_bytes": hit_bytes(counts),
        "wait_seconds": round(counts["wait_seconds"], 6),
        "errors": with_prefix(counts, "error:").total(),
    }
