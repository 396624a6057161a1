"""Whether the cache's disk may be used, and how much of it."""

import errno
import logging
import os
import sys
from collections import deque
from typing import Literal

from rangefetch.cache.quota import Quota
from rangefetch.clock import Clock
from rangefetch.config import Floor
from rangefetch.stats import Stats
from rangefetch.tasks import Signal
from rangefetch.units import format_size

log = logging.getLogger(__name__)

CacheState = Literal["ok", "full", "sick", "off"]

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ABOUT_TO_FILL = 2 << 30
_NOT_THE_DISK = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Health:
    def __init__(self, max_size: int, floor: Floor, clock: Clock, stats: Stats) -> None:
        self.state: CacheState = "off"
        self.reason = "not opened yet"
        self.max_size = self.capacity = max_size
        self.free = 0
        self.floor = 0
        self.overhead = 0
        """What the catalog takes."""
        self.disk_limit = max_size
        """How large the cache could be with the floor left free. Negative if even an empty one is too large."""
        self.pin_limit = max_size
        """The same for pins, which give way only above it."""
        self.under_quota = False
        self.refused_by_quota = False
        """Whether a write has failed for a quota since the disk was measured."""
        self.inodes_short = 0
        self.initial_size = 0
        """What the folder held when it was opened, as far as that has been counted."""
        self.keeps_initial_size = False
        """Whether that much may stay, whatever the limits are."""
        self.released = False
        """Whether the next daemon has the folder. It is then off, but its pages may still be read."""
        self.changed = Signal()
        """Announced at each change of state, and each measurement of the disk."""
        self._floor = floor
        self._clock = clock
        self._stats = stats
        self._errors: deque[float] = deque(maxlen=3)

    def counted(self, initial_size: int) -> None:
        self.initial_size = initial_size
        self._set_capacity()

    def _set_capacity(self) -> None:
        limit = min(self.max_size - self.overhead, self.disk_limit)
        self.capacity = max(limit, self.initial_size if self.keeps_initial_size else 0)

    def set_limits(self, max_size: int, floor: Floor) -> None:
        self.max_size, self._floor = max_size, floor
        self._set_capacity()

    def set(self, state: CacheState, reason: str = "") -> None:
        if state != self.state or (state == "off" and reason != self.reason):
            if state != "ok":
                log.warning("reads pass through uncached: %s", reason, extra={"event": f"cache_{state}"})
            elif self.reason != "not opened yet":
                log.info("the cache is in use again", extra={"event": "cache_ok"})
        self.state, self.reason = state, reason
        self.changed.announce()

    def measured(self, disk: os.statvfs_result, quota: Quota | None, allocated: int) -> None:
        """`allocated` is what the cache held when the disk was asked."""
        total, self.free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        self.under_quota = quota is not None and (quota.free <= self.free or not total)
        writable = self.free
        if quota is not None and self.under_quota:
            writable = min(quota.free + quota.grace, writable if total else sys.maxsize)
            total, self.free = quota.total, quota.free
        self.floor = last_floor = self._floor.of(total)
        if self._floor.is_default:
            last_floor = min(self.floor, _ABOUT_TO_FILL)
            if self.under_quota:  # The cache takes at most half of the room that it shares with checkpoints.
                self.floor = max(self.floor, (allocated + self.free) // 2)
        self.disk_limit = allocated + self.free - self.floor if total else self.max_size
        self.pin_limit = allocated + writable - last_floor if total else self.max_size
        # A file system that reports no inodes at all does not count them.
        self.inodes_short = max(min(disk.f_files // 100 + 4, 10_000) - disk.f_favail, 0) if disk.f_files else 0
        self._set_capacity()
        self.changed.announce()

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
        self.refused_by_quota |= error.errno == errno.EDQUOT
        if error.errno in _NO_SPACE:
            self.set("full", f"the cache's disk refuses writes: {error.strerror}")
        elif isinstance(error, TimeoutError):
            self.set("sick", "the cache's disk is not answering in time")
        elif len(self._errors) == 3 and self._errors[-1] - self._errors[0] < 10:
            self.set("sick", f"the cache's disk keeps failing: {error.strerror}")
