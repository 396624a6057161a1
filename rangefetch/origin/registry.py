"""What the daemon keeps about origins between reads: the ways to them, their health, and their open replies."""

import asyncio
import logging
from dataclasses import dataclass, field

from cachetools import LRUCache

from rangefetch import schemes, urls
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.errors import Unavailable
from rangefetch.origin.attempt import Attempt, Way
from rangefetch.origin.backend import Backend, Reply
from rangefetch.origin.backends import Backends
from rangefetch.origin.digests import BlockSums
from rangefetch.origin.faults import Fault
from rangefetch.origin.health import USUAL_CEILING, OriginHealth
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.shared_health import SharedHealth, find_rows
from rangefetch.origin.stores.parent import ParentBackend
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import ProbeResult, Version
from rangefetch.ranges import Span
from rangefetch.shared_table import SharedTable
from rangefetch.sources import Site
from rangefetch.stats import Stats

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
    _version: Version | None = None
    _timer: asyncio.TimerHandle | None = None

    def keep(self, replica: Replica, version: Version, reply: Reply, read_to: int) -> None:
        self.close()
        self._kept, self._replica, self._version = (reply, read_to), replica, version
        self._timer = asyncio.get_running_loop().call_later(_KEPT_OPEN_FOR, self.close)

    def has(self, replica: Replica, start: int, version: Version | None = None) -> bool:
        """Whether this replica's open reply has not passed `start`, and was left by a transfer of `version`."""
        is_ours = replica == self._replica and (version is None or version is self._version)
        return self._kept is not None and is_ours and self._kept[1] <= start

    def take(self, replica: Replica, start: int) -> tuple[Reply, int] | None:
        """This replica's open reply and how far it has been read, unless that is past `start`."""
        if not self.has(replica, start):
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
    def __init__(
        self,
        backends: Backends,
        resolver: TargetResolver,
        parent: ParentBackend | None,
        clock: Clock,
        stats: Stats,
        concurrency: int,
        settings: Settings,
        table: SharedTable,
    ) -> None:
        """`concurrency` is the most requests that one origin may ever have under way."""
        self.clock = clock
        self.resolver = resolver
        self.offline = settings.offline
        self.rangeless: dict[str, Rangeless] = {}
        """By the object's key."""
        self.block_sums = LRUCache[tuple[str, str], BlockSums](_MAX_SUMMED)
        """By the digest that they have matched."""
        self._backends = backends
        self._stats = stats
        self._table = table
        self._concurrency = concurrency
        self._deadline = settings.deadline
        self._healths: dict[tuple[str | None, ...], OriginHealth] = {}
        self._parent = parent
        self.parent: Way | None = None
        if parent is not None:
            label = parent.label
            self.parent = Way(Replica(label, Site()), backends.of(label), self._health((), label), is_parent=True)

    def ways(self, target: Target) -> list[Way]:
        """One for each replica. They are kept in the target, unless a store's quotas make them change."""
        if target.ways:
            return target.ways
        ways = []
        for replica in target.replicas:
            backend, site = self._backends.of(replica.url), replica.site
            key = urls.origin_of(replica.url), site.root or site.endpoint or site.profile, backend.quota(replica)
            ways.append(Way(replica, backend, self._health(key, replica.origin)))
        if all(type(way.backend).quota is Backend.quota for way in ways):
            target.ways.extend(ways)
        return ways

    def _health(self, key: tuple[str | None, ...], label: str) -> OriginHealth:
        if (health := self._healths.get(key)) is None:
            if len(self._healths) >= _MAX_REMEMBERED:  # The parent's key is empty.
                self._healths = {key: other for key, other in self._healths.items() if not (key and other.idle)}
            health = self._healths[key] = self._new_health(key, label)
        return health

    def _new_health(self, key: tuple[str | None, ...], label: str) -> OriginHealth:
        counts, most, shards = self._stats.origin(label), self._concurrency, self._table.place.shards
        if shards > 1:
            if (first := find_rows(self._table, repr(key))) is not None:
                return SharedHealth(label, counts, most, self._deadline, self.clock, self._table, first)
            most = max(min(most, USUAL_CEILING) // shards, 1)  # The table is full, so each shard keeps to its part.
        return OriginHealth(label, counts, most, self._deadline, self.clock)

    def parent_for(self, target: Target) -> Way | None:
        """A path means another thing on another machine, and a parent serves only the current version."""
        direct = not target.through_parent or target.replicas[0].revision or schemes.of(target.url).source_only
        return None if direct else self.parent

    async def ask_parent(self, attempt: Attempt, target: Target, span: Span, known: Version | None) -> ProbeResult:
        assert self._parent is not None
        return await self._parent.ask(attempt, target.replicas[0], span, known)

    def require_online(self, target: Target, why: str = "it is not cached") -> None:
        if self.offline:
            raise Unavailable(f"{target}: {why}, and the daemon is offline.").because("offline")

    def down(self) -> set[str]:
        """The labels of the origins, and of the parent, whose latest requests all failed or go unanswered."""
        return {health.label for health in self._healths.values() if health.down or health.silent}

    def mark_rangeless(self, target: Target) -> Rangeless:
        if len(self.rangeless) >= _MAX_REMEMBERED:
            del self.rangeless[next(iter(self.rangeless))]
        return self.rangeless.setdefault(target.key, Rangeless())

    def report(self, way: Way, target: Target, fault: Fault) -> None:
        url = str(target) if way.is_parent else urls.redact(way.replica.public_url)
        self._stats.fail(way.health.label, self.clock.wall(), url, fault.reason, fault.detail)
        if not way.is_parent:  # One request's failures decide about a parent, since a router may hide many.
            way.health.failed(fault)
            log.warning("%s: %s", url, fault.detail, extra={"event": "origin_failure", "reason": fault.reason})
