"""Whether one of the cache's disks may be used, and how much of it."""

import errno
import logging
import os
import sys
from collections import deque
from typing import Literal, get_args

from rangefetch.cache.quota import Quota
from rangefetch.cache.tally import Cell, Tally
from rangefetch.clock import Clock
from rangefetch.config import Floor
from rangefetch.stats import Stats
from rangefetch.tasks import Signal
from rangefetch.units import format_size

log = logging.getLogger(__name__)

CacheState = Literal["ok", "full", "sick", "off"]
STATES: tuple[CacheState, ...] = get_args(CacheState)
"""From the best to the worst."""

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LIMIT = 1 << 52
_ABOUT_TO_FILL = 2 << 30
_NOT_THE_DISK = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Health:
    def __init__(self, name: str, floor: Floor, tally: Tally, changed: Signal, clock: Clock, stats: Stats) -> None:
        """A disk has a `name` if it is one of several. `changed` is announced at each new state or measurement."""
        self.state: CacheState = "off"
        self.reason = "not opened yet"
        self.free = 0
        self.floor = 0
        self.wanted_floor = floor
        self.disk_limit = _NO_LIMIT
        """How much all shards could have here with the floor left free. Negative if even nothing is too much."""
        self.pin_limit = _NO_LIMIT
        """The same for pins, which give way only above it."""
        self.under_quota = False
        self.inodes_short = 0
        self.released = False
        """Whether the next daemon has the folder. It is then off, but its pages may still be read."""
        self._name = name
        self._tally = tally
        self._changed = changed
        self._clock = clock
        self._stats = stats
        self._errors: deque[float] = deque(maxlen=3)

    def set(self, state: CacheState, reason: str = "") -> None:
        """Only the coordinator logs it, since it hears of every shard's trouble."""
        if self._tally.place.is_coordinator and (state != self.state or (state == "off" and reason != self.reason)):
            if state != "ok":
                effect = f"nothing is cached in {self._name}" if self._name else "reads pass through uncached"
                log.warning("%s: %s", effect, reason, extra={"event": f"cache_{state}"})
            elif self.reason != "not opened yet":
                log.info("%s is in use again", self._name or "the cache", extra={"event": "cache_ok"})
        self.state, self.reason = state, reason
        self._tally.set(Cell.STATE, STATES.index(state) if state != "off" else 0)
        self._changed.announce()

    def release(self) -> None:
        self.released |= self.state != "off"
        self.state, self.reason = "off", "the next daemon has the cache"

    def trouble_of_shards(self) -> tuple[CacheState, str] | None:
        """For a coordinator that writes nothing itself."""
        place = self._tally.place
        worst = STATES[int(max(self._tally.each(Cell.STATE)[: place.shards]))]
        if place.is_shard or worst == "ok":
            return None
        return (
            worst,
            f"the cache's disk {'refuses writes' if worst == 'full' else 'is failing, or not answering in time'}",
        )

    def measured(self, disk: os.statvfs_result, quota: Quota | None, allocated: int) -> None:
        """`allocated` is what the cache held when the disk was asked."""
        total, self.free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        self.under_quota = quota is not None and (quota.free <= self.free or not total)
        writable = self.free
        if quota is not None and self.under_quota:
            writable = min(quota.free + quota.grace, writable if total else sys.maxsize)
            total, self.free = quota.total, quota.free
        self.floor = last_floor = self.wanted_floor.of(total)
        if self.wanted_floor.is_default:
            last_floor = min(self.floor, _ABOUT_TO_FILL)
            if self.under_quota:  # The cache takes at most half of the room that it shares with checkpoints.
                self.floor = max(self.floor, (allocated + self.free) // 2)
        self.disk_limit = allocated + self.free - self.floor if total else _NO_LIMIT
        self.pin_limit = allocated + writable - last_floor if total else _NO_LIMIT
        # A file system that reports no inodes at all does not count them.
        self.inodes_short = max(min(disk.f_files // 100 + 4, 10_000) - disk.f_favail, 0) if disk.f_files else 0
        self._changed.announce()

    def shortage(self) -> str | None:
        """Why nothing can be cached, if so."""
        if self.inodes_short:
            return "the cache's disk has run out of inodes"
        if self.disk_limit <= 0:
            return f"the cache's {self.room_in_words()}"
        return None

    def room_in_words(self) -> str:
        free, floor = format_size(self.free), format_size(self.floor)
        return f"{'quota' if self.under_quota else 'disk'} has {free} free, and --min-free asks for {floor}"

    def failed(self, error: OSError) -> None:
        if error.errno in _NOT_THE_DISK:
            return
        self._stats.disk_errors += 1
        self._errors.append(self._clock.now())
        if self.state == "off":
            return
        self._tally.add(Cell.REFUSALS, error.errno == errno.EDQUOT)
        if error.errno in _NO_SPACE:
            self.set("full", f"the cache's disk refuses writes: {error.strerror}")
        elif isinstance(error, TimeoutError):
            self.set("sick", "the cache's disk is not answering in time")
        elif len(self._errors) == 3 and self._errors[-1] - self._errors[0] < 10:
            self.set("sick", f"the cache's disk keeps failing: {error.strerror}")
