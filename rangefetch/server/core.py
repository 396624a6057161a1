"""The daemon without its listeners. This is the one place where its parts are made and given to each other."""

import asyncio
import contextlib
import resource
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import get_args

from rangefetch.cache.cache import Cache
from rangefetch.cache.disk import Disk
from rangefetch.cache.scrub import scrub
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.engine.context import EngineContext
from rangefetch.engine.cursor import Lender
from rangefetch.engine.reads import Reads
from rangefetch.engine.repair import repair_damage
from rangefetch.engine.state import Timing
from rangefetch.engine.sweeps import Sweeps
from rangefetch.engine.versions import Versions
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.network import Network
from rangefetch.origin.origins import Origins
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores.parent import ParentBackend
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.following import PlanParts
from rangefetch.prefetch.jobs import Jobs
from rangefetch.prefetch.parts import JobParts
from rangefetch.prefetch.pins import PinParts
from rangefetch.protocol.lock import LockedFile
from rangefetch.server import owners
from rangefetch.shards import count
from rangefetch.shards.siblings import Siblings, together
from rangefetch.stats import Stats
from rangefetch.tasks import TaskName, Tasks

_MOST_OPEN = 65536  # The segments of 4 TiB.
_OTHER_DESCRIPTORS = 8192  # For readers' connections and those to origins.
_RELEASE_TIMEOUT = 0.75
_ALL_BUT_CALLS = set(get_args(TaskName)) - {"workers"}
_SHARDS_TIMEOUT = 6.0  # A frozen shard must not keep the cache from the next daemon.


class Core:
    def __init__(
        self,
        settings: Settings,
        network: Network,
        siblings: Siblings,
        disk: Disk,
        clock: Clock,
        stats: Stats,
        tasks: Tasks,
        environ: Mapping[str, str],
        group: int | None = None,
        own_addresses: tuple[str, ...] = (),
        lock: Sequence[LockedFile] = (),
        identity: str = "",
    ) -> None:
        """All of a daemon's processes have one `identity`."""
        self.siblings, table = siblings, siblings.table
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.settings, self.clock, self.identity = settings, clock, identity or secrets.token_hex(8)
        self.stats, self.tasks, self.network = stats, tasks, network
        setup = BackendSetup(network, clock, environ, self.identity)
        self.backends = backends = Backends(setup)
        self._parent = parent = ParentBackend(setup, backends, settings.parent) if settings.parent else None
        self.resolver = TargetResolver(settings.sources, backends, own_addresses, lock)
        concurrency = min(max(descriptors // 16, 2), 2048)
        registry = OriginRegistry(backends, self.resolver, parent, clock, stats, concurrency, settings, table)
        self.origins = origins = Origins(registry)
        most_open = min(max(descriptors // 8, descriptors - _OTHER_DESCRIPTORS, 2), _MOST_OPEN)
        self.cache = cache = Cache(settings, group, disk, table, clock, stats, tasks, most_open)
        timing, spare = Timing(settings.revalidate, settings.deadline), count.spare_memory(table.place.shards)
        context = EngineContext(origins, cache, clock, stats, tasks, timing, siblings, spare)
        self.versions = versions = Versions(context)
        self.fetches = versions.fetches
        self.reads = reads = Reads(context, versions, disk)
        self.verifier = verifier = reads.verifier
        self.sweeps = Sweeps(context, versions, reads)
        versions.before_check = self.sweeps.before_check
        resolver, deadline = self.resolver, settings.deadline
        prefetch = PrefetchContext(cache, versions, reads, verifier, resolver, clock, stats, tasks, deadline, siblings)
        self.jobs = Jobs(prefetch)
        """Only the coordinator's has any."""
        siblings.provide(self, versions, self.fetches, self.sweeps, Lender(context, versions))
        job_parts = JobParts(prefetch)
        verifier.may_empty = partial(owners.may_empty, job_parts)
        siblings.provide(job_parts, PlanParts(prefetch), PinParts(prefetch))
        self._repair = partial(repair_damage, cache, versions, reads, self.resolver, tasks, deadline)
        self._keeps_up = False
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Take the settings that can change while it runs."""
        if settings.sources != self.settings.sources:
            self.resolver.configure(settings.sources)
        if self._parent is not None:
            self._parent.token = next(iter(settings.tokens), None)
        self.cache.set_limits(settings)
        self.settings = settings

    async def open(self, *, temporary: bool = False, locks: Sequence[int | None] = ()) -> None:
        """`Cache.open` explains the arguments. The coordinator opens first, and then each of its shards."""
        await self.cache.open(temporary=temporary, locks=locks)

    async def start(self) -> None:
        """The coordinator then gives the shards their pins, and lets everyone begin."""
        await self.jobs.load()
        self.tasks.keep_running("upkeep", self.jobs.keep_up)
        await together(self.siblings.call(number, Core.begin_upkeep) for number in self.siblings.everyone)

    async def begin_upkeep(self) -> None:
        if not self._keeps_up:
            self._keeps_up = True
            self.tasks.spawn("upkeep", self.cache.records.find_superseded())
            self.tasks.keep_running("watcher", self.cache.watch)
            self.tasks.keep_running("scrub", partial(scrub, self.cache, self.clock, self.stats))
            self.tasks.keep_running("repair", self._repair)

    async def take_successor(self, shard: int) -> None:
        """For the coordinator, once the shard has been told to open."""
        await self.jobs.hold_in(shard)
        await self.siblings.call(shard, Core.begin_upkeep)

    async def release(self) -> None:
        """Leave the cache and the jobs to the next daemon. Reads go on."""
        await self.tasks.stop(("upkeep", "watcher", "scrub", "repair", "job", "plan"), _RELEASE_TIMEOUT)
        if not self.siblings.place.is_shard:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.siblings.each(Core.release), _SHARDS_TIMEOUT)
        await self.cache.release()

    async def stop(self) -> None:
        """Jobs stay on disk as they are, and go on at the next start."""
        await self.tasks.stop(_ALL_BUT_CALLS)
        if not self.siblings.place.is_shard and self._keeps_up:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.siblings.each(Core.stop), _SHARDS_TIMEOUT)
        await self.cache.close()
        await self.backends.close()
