"""How many shards a daemon has if `--workers` does not say, and how much memory a process may use."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rangefetch import address_space
from rangefetch.config import Settings

_MOST = 32
_CACHE_FOR_EACH = 8 << 30
_MEMORY_FOR_EACH = 512 << 20
_MEMORY_SHARE = 1 / 8  # The rest is the trainer's.
_SPARE_SHARE = 1 / 4
_LOCK_IN_MEMORY = 5  # Times its file's size. Each process has the whole lock.
_TASKS_FOR_EACH = 128  # A shard has about a quarter as many threads.


def of(settings: Settings, root: Path = Path("/")) -> int:
    """Only Linux has what several shards need."""
    if sys.platform != "linux":
        return 1
    if settings.workers is not None:
        return max(settings.workers, 1)
    lock = 0
    with contextlib.suppress(OSError):
        lock = settings.locked.stat().st_size if settings.locked else 0
    cpus = min(len(os.sched_getaffinity(0)), _limit(root, "cpu.max"), _limit_of_v1_cpu(root))
    by_memory = _memory(root) * _MEMORY_SHARE / (_MEMORY_FOR_EACH + _LOCK_IN_MEMORY * lock)
    processes = min(_limit(root, "pids.max"), _limit(root, "pids.max", "pids"), _rlimit(resource.RLIMIT_NPROC))
    return max(
        int(min(cpus / 2, by_memory, processes / _TASKS_FOR_EACH, settings.max_size / _CACHE_FOR_EACH, _MOST)), 1
    )


def spare_memory(shards: int) -> Callable[[], float]:
    """For one shard. The limit of a control group may be the trainer's too."""
    share = _memory(Path("/")) * _SPARE_SHARE / shards
    return partial(address_space.left, at_most=share)


def _memory(root: Path) -> float:
    """Of the machine, or of the daemon's control group."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, _limit(root, "memory.max"), _limit(root, "memory.limit_in_bytes", "memory"))


def _rlimit(kind: int) -> float:
    return math.inf if (limit := resource.getrlimit(kind)[0]) == resource.RLIM_INFINITY else limit


def _limit_of_v1_cpu(root: Path) -> float:
    period = _limit(root, "cpu.cfs_period_us", "cpu")
    return _limit(root, "cpu.cfs_quota_us", "cpu") / period if period < math.inf else math.inf


def _limit(root: Path, name: str, controller: str = "") -> float:
    """The lowest in this process's control group and those above it. Version 1 has a tree for each `controller`."""
    found, tree = math.inf, root / "sys/fs/cgroup" / controller
    with contextlib.suppress(OSError):
        for _, controllers, path in (
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ):
            for group in (Path(path), *Path(path).parents) if controller in controllers.split(",") else ():
                with contextlib.suppress(OSError, ValueError):  # No limit is written as "max" or -1.
                    amount, period = map(int, [*(tree / group.relative_to("/") / name).read_text().split(), "1"][:2])
                    found = min(found, amount / period if amount > 0 else math.inf)
    return found
