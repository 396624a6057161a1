"""One seed's scenario: nodes, perhaps with a parent and a mirror, read while origins, disks and clocks misbehave."""

import asyncio
import errno
import logging
import random
from collections import Counter
from unittest import mock

from rangefetch.cache import pages
from rangefetch.ranges import PAGE, SEGMENT
from rangefetch.server import connections
from tests.simulation.disk import FakeDisk
from tests.simulation.holds import Holds
from tests.simulation.model import RECOVERY, Episode, History, Timeline, require
from tests.simulation.origin_faults import DIALECTS, KINDS, own_etags
from tests.simulation.readers import HttpReader, run_jobs
from tests.simulation.world import World
from tests.support import damage, faults
from tests.support.content import Virtual

_SIZES = (0, 100, PAGE, PAGE + 1, 5 * PAGE - 1, 300_000, 300_000, 1_000_000, 3_000_000)
_SECONDS, _BETWEEN_CHECKS = 200, 10
_BRIEF = 0.3  # A brief scenario's share of the time, and of the gaps between faults.
_MOST_REQUESTS = 100  # A second, from one node to a failing origin.
_DISK_FAULTS = {
    "slow": ("latency", 0.2),
    "hangs": ("latency", 12.0),
    "fails": ("error", errno.EIO),
    "refuses writes": ("error", errno.ENOSPC),
    "full": ("free", 0),
}


class Host:
    """A machine, on which one node runs after another."""

    def __init__(self, world, small):
        self.server, self.small = world.network.add_daemon(), small
        self.node, self.up = None, asyncio.Event()
        self.life, self.ready_at = 0, 0.0
        self.changing = asyncio.Lock()
        """Held while the node restarts, or a shard is replaced."""
        self.known = set()
        """The objects that its present node has served."""
        self.disk_faults = Timeline()
        self.fetches = Counter()
        """By the object's name."""

    def start(self, node):
        self.node, self.ready_at = node, node.core.clock.now()
        self.server.start()
        for core in node.processes.cores:
            self._add(core)
        self.up.set()

    def _add(self, core):
        launch = core.fetches.launch

        def counted_launch(handle, *arguments, **options):
            self.fetches[handle.target.url.rpartition("/")[2]] += 1
            return launch(handle, *arguments, **options)

        core.fetches.launch = counted_launch
        self.server.add(core)

    async def replace_shard(self, number, after):
        """Readers may be cut off and held up meanwhile, as by a restart."""
        self.life, self.known = self.life + 1, set()
        self.server.doors[number].break_connections()
        await self.node.processes.kill(number)
        await asyncio.sleep(after)
        await self.node.processes.replace(number, self._add)
        self.life, self.known, self.ready_at = self.life + 1, set(), self.node.core.clock.now()

    def stop(self):
        self.life, self.known = self.life + 1, set()
        self.up.clear()
        self.server.stop()


class Scenario:
    MOST_PAUSED = 5000.0

    def __init__(self, world, seed, only=None, brief=False, shards=None):
        self._world, self._brief, self._share = world, brief, _BRIEF if brief else 1
        self._chance = chance = random.Random(seed)
        self.shards = shards or random.Random(f"shards {seed}").choice([1, 1, 2, 3])
        self.now = world.clock.now
        self.deadline = chance.choice([30, 60, 120])
        self.revalidate = chance.choice([0, 1, 5, 60])
        self.running = True
        self.outages, self.deaths = Timeline(), []
        self.counts = Counter()
        self.events = []
        self.objects, self._origins, self._hosts, self._parent = [], [], [], None
        self._kinds = chance.sample(sorted(KINDS), chance.choice([1, 3, len(KINDS)]))
        self._kinds = [only] if only else self._kinds
        self._harms_disks = chance.random() < 0.5
        self._tasks, self._dialects, self._holds = [], set(), None

    def note(self, event):
        self.events.append(f"{self.now():8.1f} {event}")

    def _begin(self, work, *arguments):
        """Each activity has its own dice, so that the order in which they run changes none of their choices."""
        self._tasks.append(asyncio.create_task(work(random.Random(self._chance.random()), *arguments)))

    async def run(self):
        try:
            await self._run()
        finally:  # A reader that is left would start fetches again as fast as its stopping node cancels them.
            for task in self._tasks:
                task.cancel()
            for host in self._all_hosts:
                host.stop()

    async def _run(self):
        await self._build()
        chance = self._chance
        cached = [self._add(f"cached-{number}", 5 * PAGE) for number in range(3)]
        self.objects = [self._add(f"part-{number}", chance.choice(_SIZES)) for number in range(5)]
        large = chance.random() < 0.2 and not (self._dialects & {"digests", "no ranges"})  # They would take long.
        if not self._brief:
            self.objects.append(self._add("large", SEGMENT + 100_000 if large else 6_000_000))
        if chance.random() < 0.5:
            self._holds = Holds(self, self._hosts[0], self._add, not self._harms_disks)
            await self._holds.prepare()
            await self._restart(chance, self._hosts[0])
            self._begin(self._holds.read)
        readers = []
        for host in self._hosts:
            for keeps in (True, False) if self._brief else (True, True, False):
                readers.append(HttpReader(self, host, keeps))
                self._begin(readers[-1].read_at_random)
            self._begin(lambda chance, host=host: run_jobs(self, host, chance))
            if not self._harms_disks and not host.small:
                readers.append(HttpReader(self, host, chance.random() < 0.5))
                for history in cached:
                    await readers[-1].read(history, 0, len(history.current))
                self._begin(readers[-1].read_cached, cached)
        await asyncio.sleep(1)
        fetched = self._fetches_of(cached)
        self._begin_faults()
        for _ in range(round(self._share * _SECONDS / _BETWEEN_CHECKS)):
            failed, _ = await asyncio.wait(self._tasks, timeout=_BETWEEN_CHECKS, return_when=asyncio.FIRST_EXCEPTION)
            if failed:
                break
            self._check_still_cached(cached, fetched)
        await self._finish()
        for reader in readers:
            reader.close()
        if self._holds:
            await self._holds.end()
        self._check_still_cached(cached, fetched)
        await self._check_recovery()
        await self._check_gauges()

    async def _build(self):
        chance, world = self._chance, self._world
        for name in ("origin", "mirror")[: chance.choice([1, 1, 2])]:
            origin, dialect = world.origin(latency=chance.choice([0.001, 0.03, 0.15])), chance.choice(sorted(DIALECTS))
            origin.name, origin.dialect = name, faults.chain(*[own_etags][: len(self._origins)], DIALECTS[dialect])
            origin.fault = origin.dialect
            self._dialects.add(dialect)
            self._kinds += ["flipped bit", "flipped bit, cut"] * len(self._kinds) if dialect == "digests" else []
            self._origins.append(origin)
            self.note(f"{name}: {dialect}, {origin.latency}s away")
        main, *mirrors = (f"{origin.base}/" for origin in self._origins)
        flags = {"deadline": f"{self.deadline}s", "revalidate": f"{self.revalidate}s"}
        flags["file"] = {"sources": {"corpus": {"url": main, "mirrors": mirrors}}}
        if chance.random() < 0.35:
            self._parent = await self._host(flags)
            flags["parent"] = self._parent.server.base
        self._hosts = [await self._host(flags) for _ in range(2 if self._parent else 1)]
        self.note(f"{flags}; {self.shards} shards; small caches: {[host.small for host in self._all_hosts]}")

    async def _host(self, flags):
        host = Host(self._world, self._chance.random() < 0.3)
        disk = FakeDisk(self._world.clock)
        disk.reads_without_waiting = not self._harms_disks  # Such reads pass by the queues, where faults strike.
        size = "4MiB" if host.small else "1GiB"
        host.start(await self._world.node(**flags, disk=disk, max_size=size, workers=self.shards))
        return host

    @property
    def _all_hosts(self):
        return [*self._hosts, *filter(None, [self._parent])]

    def _add(self, key, size):
        history = History(key, f"corpus://{key}", [Virtual(key, size)])
        self._publish(history)
        return history

    def _publish(self, history):
        for origin in self._origins:
            origin.add(history.key, history.current)

    def _fetches_of(self, histories):
        """Those that the nodes have launched, and the requests to origins that go past the first page."""
        keys = {history.key for history in histories}
        launched = sum(host.fetches[key] for host in self._hosts for key in keys)
        if self._parent and self._parent.small:  # It loses first pages, and compares other pages to fetch them again.
            return launched
        requests = [request for origin in self._origins for request in origin.requests if request.key in keys]
        spans = [request.span(5 * PAGE) for request in requests if request.status == 206]
        return launched + sum(end > PAGE and end - start > 1 for start, end in spans)

    def _check_still_cached(self, histories, fetched):
        kept = self._fetches_of(histories) == fetched
        require(kept or self.outages.misled(0, self.now()), f"a passing fault dropped cached bytes by {self.now():.1f}")

    # Faults

    @property
    def parent_life(self):
        return self._parent and self._parent.life

    def _begin_faults(self):
        chance = self._chance
        for origin in self._origins:
            self._begin(self._repeat, 25, self._fail_origin, origin)
        if chance.random() < 0.6:
            self._begin(self._repeat, 40, self._change_object, self.objects)
        if self._holds:
            self._begin(self._repeat, 20, self._change_object, self._holds.objects)
        if chance.random() < 0.5:
            self._begin(self._repeat, 60, self._disturb_clock)
        if self._parent:
            self._begin(self._repeat, 60, self._silence_parent)
        for host in self._all_hosts:
            if self._harms_disks:
                self._begin(self._repeat, 40, self._fail_disk, host)
            if chance.random() < 0.4 or (self._holds and host is self._holds.host):
                self._begin(self._repeat, 60, self._restart, host)
            if self.shards > 1 and chance.random() < 0.6:
                self._begin(self._repeat, 60, self._kill_shard, host)

    async def _repeat(self, chance, gap, fault, *arguments):
        while True:
            await self._pass(RECOVERY + chance.uniform(0, self._share * gap))
            if not self.running:
                return
            await fault(chance, *arguments)

    async def _pass(self, seconds):
        """Time in which the machine is paused does not count."""
        until = self.now() + seconds
        while (left := until - self.now()) > 0:
            await asyncio.sleep(left)

    async def _last(self, episode, seconds, timeline):
        self.note(f"{episode.name} for {seconds:.1f}s")
        timeline.append(episode)
        await self._pass(seconds)
        episode.end = self.now()

    async def _fail_origin(self, chance, origin):
        name, share = chance.choice(self._kinds), chance.choice([1, 1, 0.3])
        kind = KINDS[name]
        believed_after = (
            min(kind.believed_after, self.deadline - 1) if kind.believed_after == 60 else kind.believed_after
        )
        passing = min(self.deadline - RECOVERY - 1, believed_after - 0.5)
        seconds = chance.choices([0.1, 1.5, chance.uniform(0, passing), passing, self.deadline + 20], [2, 2, 6, 3, 1])[
            0
        ]
        episode = Episode(f"{origin.name}, {share:.0%}: {name}", self.now(), refuses=kind.refuses)
        episode.believed_after = believed_after
        self.deaths += [episode] if kind.dead and share == 1 else []
        fault = faults.when(lambda _: chance.random() < share, kind.fault)
        first = name in ("shifted", "ignores ranges", "wrong range")  # They need a body that knows its object.
        origin.fault = faults.chain(fault, origin.dialect) if first else faults.chain(origin.dialect, fault)
        before = len(origin.requests)
        await self._last(episode, seconds, self.outages)
        origin.fault = origin.dialect
        requests = origin.requests[before:]
        useful = {(one.key, one.headers.get("range")) for one in requests if one.status == 206 and one.sent}
        count = len(requests) - len(useful)
        require(count < _MOST_REQUESTS * len(self._all_hosts) * (seconds + 5), f"{count} requests during {episode}")

    async def _change_object(self, chance, histories):
        history = chance.choice(histories)
        if chance.random() < 0.25:
            for origin in self._origins:
                del origin.objects[history.key]
            await self._last(Episode(f"{history.key} is removed", self.now()), chance.choice([5, 80]), history.removed)
        size = chance.choice([len(history.current), chance.choice(_SIZES)])
        while "no validator" in self._dialects and size in map(len, history.versions):  # Nothing else would show it.
            size += 1
        history.replace(size, self.now())
        self.note(f"{history.key} is replaced, and has {size} bytes")
        self._origins[0].add(history.key, history.current)
        if len(self._origins) > 1 and chance.random() < 0.5:
            await self._last(Episode("the mirror lags", self.now()), chance.uniform(0, 15), self.outages)
        self._publish(history)

    async def _disturb_clock(self, chance):
        seconds = chance.choice([2, 30, 200])
        if chance.random() < 0.6:
            self.note(f"every machine is paused for {seconds}s")
            self._world.loop.pause(seconds)
        else:
            self._world.loop.skew = chance.choice([-86400, -seconds, seconds, 86400])
            self.note(f"the wall clock is off by {self._world.loop.skew}s")

    async def _silence_parent(self, chance):
        self._parent.server.silent = True
        await self._last(Episode("the parent is silent", self.now()), chance.uniform(0, 20), self.outages)
        self._parent.server.silent = False
        self._parent.server.break_connections()

    async def _fail_disk(self, chance, host):
        name = chance.choice([*_DISK_FAULTS, "damaged"])
        if name == "damaged":
            self.note(f"files of {host.server.port} are damaged")
            for path in sorted(host.node.core.settings.cache_dirs[0].glob("*/objects/*/*.seg")):
                damage.at_random(path, chance)
            return
        disk, (field, value) = host.node.disk, _DISK_FAULTS[name]
        usual = getattr(disk, field)
        setattr(disk, field, value)
        episode = Episode(f"the disk of {host.server.port}: {name}", self.now())
        await self._last(episode, chance.uniform(0, 15), host.disk_faults)
        episode.end += disk.latency
        setattr(disk, field, usual)

    async def _kill_shard(self, chance, host):
        async with host.changing:
            self.note(f"shard {(number := chance.randrange(self.shards))} of {host.server.port} is killed")
            self.counts["shards killed"] += 1
            await host.replace_shard(number, chance.choice([0.01, 0.5, 2]))

    async def _restart(self, chance, host):
        async with host.changing:
            await self._start_again(chance, host)

    async def _start_again(self, chance, host):
        loses_cache = self._harms_disks and chance.random() < 0.5
        self.note(f"{host.server.port} restarts{', with an empty cache' if loses_cache else ''}")
        host.stop()
        changes = {"cache_dir": f"{host.node.flags['cache_dir']}+"} if loses_cache else {}
        if self._holds and host is self._holds.host:
            changes["lock"] = chance.choice([self._holds.lock, self._holds.lock, ()])
            self.note(f"{host.server.port} has {len(changes['lock'])} locked files")
        host.start(await self._world.restart(host.node, chance.choice([0, 0.5, 10]), **changes))

    # The end

    async def _finish(self):
        self.running = False
        done, pending = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in pending:
            task.cancel()
        for task in sorted(done, key=self._tasks.index):
            task.result()

    async def _check_recovery(self):
        """With every fault gone, a new reader gets the current version."""
        await self._pass(2 * self.revalidate + RECOVERY + 30)  # For that long an origin may count as silent.
        if self.outages.changed_etags(self.now()) >= 2:
            await self._pass(600)  # For that long a version that keeps coming back is refused.
        for host in self._hosts:
            reader = HttpReader(self, host, False)
            for history in filter(lambda history: len(history.current), self.objects):
                etag = await reader.read(history, 0, 200_000)
                require(
                    history.current in history.named.get(etag, ()),
                    f"{history.url}: old at {host.server.port}, {self.now():.1f}",
                )
            reader.close()

    async def _check_gauges(self):
        await self._pass(100)
        gauges = {f"requests to the {origin.name}": origin.active for origin in self._origins}
        processes = [(host, core) for host in self._all_hosts for core in host.node.processes.cores]
        for host, core in processes:
            load = host.server.doors[number := core.siblings.place.number].app._load()
            healths = core.origins.registry._healths.values()
            found = {
                "bytes in flight": load["bytes_in_flight"],
                "connections": load["connections"],
                "long reads": core.fetches.streams,
                "waiting readers": len(core.stats.waits.of_readers | core.stats.waits.of_jobs),
                "busy origins": sum(not health.idle for health in healths),
                "held bytes": core.cache.usage().held,
                "cache out of use": core.cache.state != "ok",
            }
            gauges |= {f"{name} in process {number} of {host.server.port}": value for name, value in found.items()}
        tasks = {task for _, core in processes for task in core.tasks._running}
        await self._pass(5)  # The standing tasks start short ones.
        names = [task.get_coro().__qualname__ for task in tasks if not task.done()]
        gauges |= Counter(f"tasks in {name}" for name in names if "keep_running" not in name)
        require(not any(gauges.values()), f"not back at zero: { {name: n for name, n in gauges.items() if n} }")


class _Log(logging.Handler):
    def __init__(self, scenario, verbose):
        super().__init__()
        self._scenario, self._verbose = scenario, verbose
        self.crashes = []

    def emit(self, record):
        if record.exc_info or record.name == "asyncio":
            self.crashes.append(self.format(record))
        if self._verbose:
            self._scenario.note(f"  {record.getMessage()}")


def run_scenario(seed, folder, verbose=False, only=None, brief=False, shards=None):
    """Any failure says how to repeat it. With `verbose`, it also has the faults and the nodes' logs.

    `only` names the one kind of fault that origins then have. A `brief` scenario is shorter, and has fewer
    readers and no large object. The seed chooses the number of `shards`, unless that is given.
    """
    world = World(folder)
    scenario = Scenario(world, seed, only, brief, shards)
    logging.getLogger().addHandler(log := _Log(scenario, verbose))
    try:
        # What the kernel has in memory, and when a connection is moved for balance, would differ between runs.
        with mock.patch.object(pages, "_NOWAIT", 0), mock.patch.object(connections, "time", world.loop):
            world.run(scenario.run())
        require(not log.crashes, f"a traceback in the log: {log.crashes[:1]}")
    except Exception as failure:
        failure.add_note("\n".join([*(scenario.events if verbose else ()), *log.crashes[:1]]))
        flags = (f" --only {only!r}" if only else "") + (" --brief" if brief else "")
        flags += f" --shards {shards}" if shards else ""
        failure.add_note(f"Repeat it with: python -m tests.simulation --seed {seed}{flags}")
        raise
    finally:
        logging.getLogger().removeHandler(log)
    return scenario
