"""What the daemon keeps about each origin between reads: its backend, its limiter and its counters."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import dataclass, field

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.origin.backend import Backend, Reply
from rangefetch.origin.backends import Backends
from rangefetch.origin.digests import BlockSums
from rangefetch.origin.faults import WORKER_LOST, Fault
from rangefetch.origin.limiter import OriginLimiter
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Version
from rangefetch.stats import OriginStats, Stats

log = logging.getLogger(__name__)

_MAX_REMEMBERED = 4096
_MAX_SUMMED = 256
_KEPT_OPEN_FOR = 10.0


@dataclass
class Rangeless:
    """An object whose origin ignores Range. Its transfers take turns, and each leaves its reply open for the next."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    measured: Version | None = None
    """Its version, once a probe has read two whole replies that declare no length."""
    _kept: tuple[Reply, int] | None = None
    _replica: Replica | None = None
    _timer: asyncio.TimerHandle | None = None

    def keep(self, replica: Replica, reply: Reply, read_to: int) -> None:
        self.close()
        self._kept, self._replica = (reply, read_to), replica
        self._timer = asyncio.get_running_loop().call_later(_KEPT_OPEN_FOR, self.close)

    def take(self, replica: Replica, start: int) -> tuple[Reply, int] | None:
        """This replica's open reply and how far it has been read, unless that is past `start`."""
        if self._kept is None or replica != self._replica or self._kept[1] > start:
            return None
        kept, self._kept = self._kept, None
        return kept

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._kept is not None:
            self._kept[0].body.close()
        self._kept = self._timer = None


class OriginRegistry:
    def __init__(self, backends: Backends, clock: Clock, stats: Stats, concurrency: int, deadline: float) -> None:
        self.clock = clock
        self.rangeless: OrderedDict[str, Rangeless] = OrderedDict()
        """By the object's key."""
        self.block_sums: OrderedDict[tuple[str, str], BlockSums] = OrderedDict()
        """By the digest that they have matched."""
        self._backends = backends
        self._stats = stats
        self._concurrency = concurrency
        self._deadline = deadline
        self._limiters: dict[tuple[str, str | None, str], OriginLimiter] = {}

    def backend(self, replica: Replica) -> Backend:
        return self._backends.of(replica.url)

    def limiter(self, replica: Replica) -> OriginLimiter:
        site = replica.site
        key = (
            urls.origin_of(replica.url),
            site.root or site.endpoint or site.profile,
            self.backend(replica).quota(replica),
        )
        limiter = self._limiters.get(key)
        if limiter is None:
            if len(self._limiters) >= _MAX_REMEMBERED:
                self._limiters = {key: other for key, other in self._limiters.items() if not other.idle}
            limiter = self._limiters[key] = OriginLimiter(replica.origin, self._concurrency, self._deadline, self.clock)
            self.counts(limiter)
        return limiter

    def counts(self, limiter: OriginLimiter) -> OriginStats:
        return self._stats.origin(limiter.label)

    def down(self) -> set[str]:
        return {limiter.label for limiter in self._limiters.values() if limiter.down or limiter.silent}

    def mark_rangeless(self, target: Target) -> Rangeless:
        if len(self.rangeless) >= _MAX_REMEMBERED:
            self.rangeless.popitem(last=False)
        return self.rangeless.setdefault(target.key, Rangeless())

    def remember_sums(self, digest: tuple[str, str], sums: BlockSums) -> None:
        if len(self.block_sums) >= _MAX_SUMMED:
            self.block_sums.popitem(last=False)
        self.block_sums[digest] = sums

    def report(self, replica: Replica, fault: Fault) -> None:
        if fault.reason == WORKER_LOST:
            return
        limiter, url = self.limiter(replica), urls.redact(replica.public_url)
        limiter.failed(fault)
        self._stats.fail(limiter.label, self.clock.wall(), url, fault.reason, fault.detail)
        log.warning("%s: %s", url, fault.detail, extra={"event": "origin_failure", "reason": fault.reason})
