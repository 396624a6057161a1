"""The table: what is measured, and what it must reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import cold, faults, growth, warm
from benchmarks.growth import FEW, MANY, series
from benchmarks.peers import NGINX, OURS, PEERS, RCLONE, RCLONE_TUNED
from benchmarks.shards import SMALL, MiB
from benchmarks.trials import Target


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    measure: Callable
    """Takes the scale, and returns samples by contestant."""
    unit: str = ""
    """Empty where the contestants share none."""
    targets: tuple[Target, ...] = ()
    by_default: bool = True

    @property
    def lower_is_better(self):
        return not self.unit.endswith("/s")

    def unit_of(self, name):
        return self.unit or growth.UNITS[name.partition(",")[0]]


def _both(must, aim, against, label, subject=OURS, at_most=False):
    return (
        Target("must", subject, must, against, label, at_most),
        Target("aim", subject, aim, against, label, at_most),
    )


_HALF_OF_PREAD = Target("aim", OURS, 0.5, (warm.PREAD,), "pread")
_CLIENT = (
    Target("must", OURS, 12, NGINX, "nginx"),
    Target("must", OURS, 1, (warm.LOCAL,), "a local file"),
    _HALF_OF_PREAD,
)
_FAILING = _both(0.7, 0.9, (cold.FAULT_FREE,), "the fault-free rate", cold.FAILING)
_MEMORY = Target("must", series(growth.MEMORY, MANY), 400, label="MiB", at_most=True)
_GROWTH = (
    *(Target("must", series(growth.START, size), 2, label="s", at_most=True) for size in (FEW, MANY)),
    *(Target("must", series(hit, MANY), 1.5, (series(hit, FEW),), FEW, True) for hit in growth.HITS),
    _MEMORY,
)

FAULTS = Row("faults", "Faults", faults.measure)
ROWS = (
    Row(
        "client-1",
        "Warm random 16 KiB from Python, 1 process",
        partial(warm.from_python, length=SMALL, processes=1),
        "reads/s",
        _CLIENT,
    ),
    Row(
        "client-8",
        "Warm random 16 KiB from Python, 8 processes",
        partial(warm.from_python, length=SMALL, processes=8),
        "reads/s",
        _CLIENT,
    ),
    Row(
        "requests",
        "Warm random 16 KiB, requests.get, a connection each",
        warm.through_requests,
        "reads/s",
        _both(0.85, 1, NGINX, "nginx"),
    ),
    Row(
        "wrk",
        "Warm random 16 KiB under wrk",
        warm.under_wrk,
        "reads/s",
        _both(0.5, 1, NGINX, "one nginx worker"),
    ),
    Row("curl", "Warm whole shards through curl", warm.through_curl, "MiB/s", _both(0.8, 1, NGINX, "nginx")),
    Row(
        "client-1mib",
        "Warm random 1 MiB from Python",
        partial(warm.from_python, length=MiB, processes=1),
        "reads/s",
        (Target("must", OURS, 2, PEERS, "the best peer"), _HALF_OF_PREAD),
    ),
    Row(
        "cold-loopback",
        "Cold whole shards, loopback origin",
        cold.from_loopback,
        "MiB/s",
        _both(0.7, 1.5, PEERS, "the best peer"),
    ),
    Row(
        "cold-far",
        "Cold whole shard, 30 ms away, 40 MiB/s a connection",
        cold.from_afar,
        "MiB/s",
        _both(1, 2, (RCLONE, RCLONE_TUNED), "tuned rclone"),
    ),
    Row(
        "late",
        "Cold random 16 KiB, 1% of replies 2 s late: p99.9",
        cold.with_late_replies,
        "ms",
        _both(0.2, 0.1, (cold.DIRECT,), "a direct reader", at_most=True),
    ),
    Row("failing-random", "Cold random 16 KiB, 10% of replies fail", cold.failing_random, "reads/s", _FAILING),
    Row("failing-whole", "Cold whole shard, 10% of replies fail", cold.failing_whole, "MiB/s", _FAILING),
    Row(
        "metrics",
        "Slowest /metrics reply",
        warm.metrics_under_load,
        "ms",
        tuple(Target("must", load, 250, label="ms", at_most=True) for load in (warm.UNDER_SMALL, warm.UNDER_WHOLE)),
    ),
    Row("growth", "Growth", growth.measure, targets=_GROWTH),
    Row("fill", "Fetching 100,000 objects", growth.fill, targets=(_MEMORY,), by_default=False),
    FAULTS,
)
