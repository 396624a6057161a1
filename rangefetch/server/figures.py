"""The counters and gauges of all the daemon's processes, added up for `status` and the metrics."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prometheus_client import ProcessCollector

from rangefetch.cache.cache import DiskReport
from rangefetch.server.core import Core
from rangefetch.stats import MAX_ORIGINS, Stats, Waits

ANSWER_WITHIN = 1.0
"""How long a report waits for a shard. One that is silent counts as it last did."""


@dataclass
class Figures:
    stats: Stats = field(default_factory=Stats)
    waited: Counter[str] = field(default_factory=Counter)
    """By origin, the seconds that readers have waited, with the waits under way."""
    cpu_seconds: float = 0.0
    # The rest are gauges.
    oldest_waits: Counter[str] = field(default_factory=Counter)
    readers_waiting: int = 0
    down: set[str] = field(default_factory=set)
    load: Counter[str] = field(default_factory=Counter)
    disks: list[DiskReport] = field(default_factory=list)
    process: Counter[str] = field(default_factory=Counter)
    """Memory and descriptors, by the names of Prometheus's own metrics."""

    def add_counters(self, other: "Figures") -> None:
        self.stats.add(other.stats)
        self.cpu_seconds += other.cpu_seconds
        for origin, seconds in other.waited.items():
            self.waited[self._label(origin)] += seconds

    def add_gauges(self, other: "Figures") -> None:
        for label, age in ((self._label(origin), age) for origin, age in other.oldest_waits.items()):
            self.oldest_waits[label] = max(self.oldest_waits[label], age)
        self.readers_waiting += other.readers_waiting
        self.down |= {label if label in self.stats.origins else "other" for label in other.down}
        self.load.update(other.load)
        self.process.update(other.process)
        self.disks = [
            own._replace(size=own.size + more.size, held=own.held + more.held, files=own.files + more.files)
            for own, more in zip(self.disks, other.disks, strict=False)
        ] or other.disks

    def _label(self, origin: str) -> str:
        return origin if origin in self.waited or len(self.waited) < MAX_ORIGINS else "other"


class FigureSource:
    def __init__(self, core: Core, load: Callable[[], dict[str, int]]) -> None:
        self.ready_shards: Callable[[], int] = lambda: 1
        self._core, self._load = core, load
        self._process = ProcessCollector(registry=None)
        self._latest: dict[int, Figures] = {}
        self._of_the_dead = Figures()
        core.siblings.provide(self)

    async def own(self) -> Figures:
        core, stats = self._core, self._core.stats
        waited, oldest = stats.waits.by_origin(core.clock.now())
        process = {sample.name: sample.value for family in self._process.collect() for sample in family.samples}
        return Figures(
            replace(stats, waits=Waits(), runs={}),
            Counter(waited),
            process.get("process_cpu_seconds_total", 0.0),
            Counter(oldest),
            len(stats.waits.of_readers),
            core.origins.registry.down(),
            Counter(self._load()),
            core.cache.disks(),
            Counter({name: value for name, value in process.items() if name.endswith(("_bytes", "open_fds"))}),
        )

    async def of_all(self) -> Figures:
        """No counter is ever lower than in an earlier result."""
        self._latest |= await self._core.siblings.those_in_time(ANSWER_WITHIN, FigureSource.own)
        total = Figures()
        for part in (self._of_the_dead, *self._latest.values()):
            total.add_counters(part)
        for _, part in sorted(self._latest.items(), reverse=True):  # The coordinator knows each disk's state.
            total.add_gauges(part)
        total.stats.runs = self._core.stats.runs
        return total

    def note_death(self, shard: int) -> None:
        self._of_the_dead.add_counters(self._latest.pop(shard, Figures()))
        self._of_the_dead.stats.workers_lost += 1
