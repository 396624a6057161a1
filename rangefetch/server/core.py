"""The daemon without its listeners. This is the one place where its parts are made and given to each other."""

import resource
import secrets
from collections.abc import Mapping, Sequence
from functools import partial

from rangefetch.cache.cache import Cache
from rangefetch.cache.disk import Disk
from rangefetch.cache.scrub import scrub
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.engine.context import EngineContext
from rangefetch.engine.reads import Reads
from rangefetch.engine.repair import repair_damage
from rangefetch.engine.state import Timing
from rangefetch.engine.versions import Versions
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.http.network import Network
from rangefetch.origin.origins import Origins
from rangefetch.origin.registry import OriginRegistry
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores.parent import ParentBackend
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.jobs import Jobs
from rangefetch.protocol.lock import LockedFile
from rangefetch.shared_table import SharedTable
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks

_MOST_OPEN = 65536  # The segments of 4 TiB.
_OTHER_DESCRIPTORS = 8192  # For readers' connections and those to origins.
_RELEASE_TIMEOUT = 0.75


class Core:
    def __init__(
        self,
        settings: Settings,
        network: Network,
        table: SharedTable,
        disk: Disk,
        clock: Clock,
        stats: Stats,
        tasks: Tasks,
        environ: Mapping[str, str],
        group: int | None = None,
        own_addresses: tuple[str, ...] = (),
        lock: Sequence[LockedFile] = (),
    ) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.settings, self.clock, self.identity = settings, clock, secrets.token_hex(8)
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
        context = EngineContext(origins, cache, clock, stats, tasks, Timing(settings.revalidate, settings.deadline))
        self.versions = versions = Versions(context)
        self.fetches = versions.fetches
        self.reads = reads = Reads(context, versions, disk)
        self.verifier = verifier = reads.verifier
        resolver, deadline = self.resolver, settings.deadline
        self.jobs = Jobs(PrefetchContext(cache, versions, reads, verifier, resolver, clock, stats, tasks, deadline))
        self._repair = partial(repair_damage, cache, versions, reads, self.resolver, tasks, deadline)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Take the settings that can change while it runs."""
        if settings.sources != self.settings.sources:
            self.resolver.configure(settings.sources)
        if self._parent is not None:
            self._parent.token = next(iter(settings.tokens), None)
        self.cache.set_limits(settings)
        self.settings = settings

    async def start(self, *, temporary: bool = False, locks: Sequence[int | None] = ()) -> None:
        """`Cache.open` explains the arguments."""
        await self.cache.open(temporary=temporary, locks=locks)
        await self.jobs.load()
        self.tasks.spawn("upkeep", self.cache.records.find_superseded())
        self.tasks.keep_running("upkeep", self.jobs.keep_up)
        self.tasks.keep_running("watcher", self.cache.watch)
        self.tasks.keep_running("scrub", partial(scrub, self.cache, self.clock, self.stats))
        self.tasks.keep_running("repair", self._repair)

    async def release(self) -> None:
        """Leave the cache and the jobs to the next daemon. Reads go on."""
        await self.tasks.stop(("upkeep", "watcher", "scrub", "repair", "job", "plan"), _RELEASE_TIMEOUT)
        await self.cache.release()

    async def stop(self) -> None:
        """Jobs stay on disk as they are, and go on at the next start."""
        await self.tasks.stop()
        await self.backends.close()
