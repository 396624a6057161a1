"""What a cache of many objects costs: start time, hits, /metrics and memory."""

import asyncio
import contextlib
import glob
import itertools
import re
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import loops, peers, readers
from benchmarks.processes import together
from benchmarks.shards import Failed, KiB, MiB, written
from benchmarks.trials import interleave
from benchmarks.warm import scrape
from rangefetch.cache.catalog import Catalog
from rangefetch.cache.disk import DiskQueue
from rangefetch.cache.files import SegmentFiles
from rangefetch.cache.record import KEY_LENGTH, Record
from rangefetch.cache.store import StoreFolder
from rangefetch.clock import Clock
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.resolver import TargetResolver
from rangefetch.protocol import routes, segment
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks
from rangefetch.urls import to_route
from tests.support.children import children_of
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

FEW, MANY, MILLION = "10,000 objects", "100,000 objects", "1,000,000 objects"
START, COUNTED, METRICS = "start to first hit", "start to counted", "/metrics"
HITS = FIRST_HIT, HTTP_HIT, CLIENT_HIT = "an object's first hit", "hit over HTTP", "hit through Client"
MEMORY, AT_REST = "peak memory", "memory once counted"
READY = AFTER_STOP, AFTER_CHANGE, AFTER_STOP_OF_FOUR = (
    "restart to first writes",
    "restart to first writes from one worker to four",
    "restart to first writes with four workers",
)
UNITS = {
    **dict.fromkeys((START, COUNTED, *READY), "s"),
    **dict.fromkeys(HITS, "µs"),
    METRICS: "ms",
    MEMORY: "MiB",
    AT_REST: "MiB",
}
_SIZE = 4 * KiB
_KINDS = 251  # Distinct contents, so that one object's bytes rarely pass for another's.
_SAMPLE = 500


def series(measure, size):
    return f"{measure}, {size}"


def _url(origin, number):
    return f"{origin}/copy-{number}/shard-{number % _KINDS:03}.bin"


def _check(bodies, shards, numbers):
    paths = shards.paths

    def truth(index, *_):
        return Path(paths[index]).read_bytes()

    for number, got in zip(numbers, bodies, strict=True):
        loops.check(got, truth, (number % _KINDS, 0, _SIZE))


def _peak_memory(daemon):
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in (daemon.pid, *children_of(daemon.pid))]
    return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / KiB


def _key(url):
    return TargetResolver((), Backends(BackendSetup(None, Clock(), {}, ""))).resolve(url).key


def _plant(_, cache_dir, model, origin, shards, numbers):
    """Store objects as the daemon stored `model`. Returns their size on disk, and their records."""
    store, allocated, records = StoreFolder(cache_dir, None), 0, []
    targets = TargetResolver((), Backends(BackendSetup(None, Clock(), {}, "")))
    files, contents = SegmentFiles(store), [Path(path).read_bytes() for path in shards.paths]
    for number in numbers:
        url, data = _url(origin, number), contents[number % _KINDS]
        etag = targets.resolve(url).key + model.version_id[KEY_LENGTH:]
        record = replace(model, version_id=etag, url=url, checked=time.time())
        allocated += files.write(record, 0, data, segment.sums(data, segment.seed(etag)), False).allocated
        records.append(record)
    return allocated, records


def _write_catalog(_, cache_dir, records):
    async def write():
        catalog = Catalog(StoreFolder(cache_dir, None).root / "catalog", DiskQueue(1, Clock()), Tasks(Stats()))
        catalog.enable(True)
        for number, record in enumerate(records, 1):
            catalog.put_record(record)
            if number % 50_000 == 0:  # Its queue is bounded.
                await catalog.flush()
        await catalog.flush()

    asyncio.run(write())


def _stock(daemon, origin, shards, count):
    """Fill the daemon's cache and leave it stopped. Returns the size of what was added."""
    daemon.get(_url(origin, 0))
    (path,) = wait_until(daemon.segments, "the first object to be cached")
    daemon.stop()
    model = Record.decode(segment.parse_header(path.read_bytes()[: segment.TABLE_AT]))
    allocated = 0
    for first in range(1, count, 100_000):
        parts = [range(first + odd, min(first + 100_000, count), 2) for odd in (0, 1)]
        halves = together(_plant, *[(daemon.cache_dir, model, origin, shards, part) for part in parts])
        together(_write_catalog, (daemon.cache_dir, halves[0][1] + halves[1][1]))
        allocated += halves[0][0] + halves[1][0]
    return allocated


def _start(daemon, origin, shards, allocated, rounds, number):
    """The last round leaves the daemon running, once it has counted its cache."""
    start = time.perf_counter()
    daemon.start()
    body = daemon.get(_url(origin, number + 1)).body
    figures = {START: time.perf_counter() - start}
    _check([body], shards, [number + 1])
    if number < rounds - 1:
        daemon.kill()
        return figures
    wait_until(lambda: daemon.status()["cache"]["size_bytes"] >= allocated, "the cache to be counted", 900, 0.1)
    return figures | {COUNTED: time.perf_counter() - start}


def _passes(_, opener, shards, numbers, count):
    """The mean microseconds of a read, in each of `count` passes over the objects."""
    read, means = opener(), []
    for _ in range(count):
        start = time.perf_counter()
        bodies = [read(index, 0, _SIZE) for index in range(len(numbers))]
        means.append((time.perf_counter() - start) / len(numbers) * 1e6)
        _check(bodies, shards, numbers)
    return means


def _hits(daemon, origin, shards, count, sample, number):
    numbers = range(number + 4, count, count // sample)
    urls = [_url(origin, each) for each in numbers]
    over_http = partial(readers.keep_alive, [daemon.address(url) for url in urls])
    first, again = together(_passes, (over_http, shards, numbers, 2))[0]
    _, *direct = together(_passes, (partial(readers.client, daemon.socket, urls), shards, numbers, 6))[0]
    return {
        FIRST_HIT: first,
        HTTP_HIT: again,
        CLIENT_HIT: sum(direct) / len(direct),
        METRICS: scrape(daemon.base),
        MEMORY: _peak_memory(daemon),
    }


def measure(scale):
    counts = {FEW: max(round(10_000 * scale), 20), MANY: max(round(100_000 * scale), 200)}
    sample = counts[FEW] * _SAMPLE // 10_000
    # The origin is gone by the time of the hits, so they must not come due for revalidation.
    flags = ("--revalidate", "24h", "--deadline", "5s")
    with written(_KINDS, _SIZE) as shards, Daemon(*flags) as few, Daemon(*flags) as many:
        starts, hits = {}, {}
        with peers.fast_origin(shards) as origin:
            for size, daemon in ((FEW, few), (MANY, many)):
                allocated = _stock(daemon, origin, shards, counts[size])
                starts[size] = partial(_start, daemon, origin, shards, allocated, 3)
                hits[size] = partial(_hits, daemon, origin, shards, counts[size], sample)
        started, hit = interleave(starts, 3), interleave(hits, 5)
    return {
        series(name, size): values
        for name in UNITS
        for size in counts
        if (values := [figures[name] for figures in started[size] + hit[size] if name in figures])
    }


def _read_each(_, daemon_base, origin, shards, numbers):
    read = readers.keep_alive([daemon_base + to_route(_url(origin, number)) for number in numbers])
    for index, number in enumerate(numbers):
        _check([read(index, 0, _SIZE)], shards, [number])


def _list(daemon, count):
    """It waits until the cache has been counted."""
    with contextlib.closing(daemon.connect("socket", 900)) as connection:
        connection.request("POST", routes.CACHE_LS, b"{}")
        listing = connection.getresponse()
        if listing.status != 200 or sum(map(len, iter(lambda: listing.read(MiB), b""))) < 50 * count:
            raise Failed("the cache was not listed")


def _until_it_writes(daemon, origin, shards, unread):
    """After a clean stop, the seconds from the launch until eight new objects in a row have reached the cache."""
    if status := daemon.stop():
        raise Failed(f"the daemon exited with {status}")
    objects, start = StoreFolder(daemon.cache_dir, None).objects, time.perf_counter()
    daemon.start()
    while time.perf_counter() - start < 900:
        numbers = list(itertools.islice(unread, 8))
        _check([daemon.get(_url(origin, number)).body for number in numbers], shards, numbers)
        keys = [_key(_url(origin, number)) for number in numbers]
        for _ in range(10):
            if not (keys := [key for key in keys if not glob.glob(f"{objects}/{key[:2]}/{key}*.seg")]):
                return time.perf_counter() - start
            time.sleep(0.02)
    raise Failed("the daemon stored nothing for 900 s")


def million(scale):
    """Enough objects are read to fill every table that the daemon keeps of recent ones. Then all are listed."""
    count, flags = max(round(1_000_000 * scale), 200), ("--revalidate", "24h", "--deadline", "5s", "--workers", 1)
    with written(_KINDS, _SIZE) as shards, Daemon(*flags) as daemon:
        with peers.fast_origin(shards) as origin:
            allocated = _stock(daemon, origin, shards, count)
        figures = _start(daemon, origin, shards, allocated, 1, 0) | {AT_REST: _peak_memory(daemon)}
        for turn in range(16):
            together(_read_each, *[(daemon.base, origin, shards, range(4 * turn + n, count, 400)) for n in range(4)])
        _list(daemon, count)
        figures[MEMORY] = _peak_memory(daemon)
        with peers.fast_origin(shards) as origin:
            restart = partial(_until_it_writes, daemon, origin, shards, itertools.count(count))
            figures[AFTER_STOP] = restart()
            daemon.flags[-1] = "4"
            figures[AFTER_CHANGE] = restart()
            _list(daemon, count)
            figures[AFTER_STOP_OF_FOUR] = restart()
        return {series(name, MILLION): [value] for name, value in figures.items()}
