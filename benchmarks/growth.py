"""What a cache of 100,000 objects costs, against one of 10,000: start time, hits, /metrics and memory."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import rangefetch
from benchmarks import loops, peers, readers
from benchmarks.processes import together
from benchmarks.shards import KiB, written
from benchmarks.trials import interleave
from benchmarks.warm import scrape
from tests.support.daemon import Daemon

FEW, MANY = "10,000 objects", "100,000 objects"
START, MEMORY, METRICS = "start to first hit", "peak memory", "/metrics"
HITS = FIRST_HIT, HTTP_HIT, CLIENT_HIT = "first hit after a start", "hit over HTTP", "hit through Client"
UNITS = {START: "s", FIRST_HIT: "µs", HTTP_HIT: "µs", CLIENT_HIT: "µs", METRICS: "ms", MEMORY: "MiB"}
_SIZE = 4 * KiB
_KINDS = 251  # Distinct contents, so that one object's bytes rarely pass for another's.
_BATCH = 500
_SAMPLE = 500


def series(measure, size):
    return f"{measure}, {size}"


def _url(origin, number):
    return f"{origin}/copy-{number}/shard-{number % _KINDS:03}.bin"


def _peak_memory(daemon):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) / KiB


def _fill(daemon, origin, shards, count):
    contents = [Path(path).read_bytes() for path in shards.paths]

    def fetch(first):
        numbers = range(first, min(first + _BATCH, count))
        with rangefetch.Client(daemon.socket) as client:
            bodies = client.read_many([(_url(origin, number), 0, _SIZE) for number in numbers])
        for number, got in zip(numbers, bodies, strict=True):
            loops.check(got, lambda index, *_: contents[index], (number % _KINDS, 0, _SIZE))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fetch, range(0, count, _BATCH)))
    return _peak_memory(daemon)


def _passes(_, opener, shards, numbers, count):
    """The mean microseconds of a read, in each of `count` passes over the objects."""
    read, truth, means = opener(), readers.pread(shards.paths), []
    for _ in range(count):
        start = time.perf_counter()
        bodies = [read(index, 0, _SIZE) for index in range(len(numbers))]
        means.append((time.perf_counter() - start) / len(numbers) * 1e6)
        for number, got in zip(numbers, bodies, strict=True):
            loops.check(got, truth, (number % _KINDS, 0, _SIZE))
    return means


def _trial(daemon, origin, shards, count, filling_peak, number):
    numbers = range(number + 1, count, max(count // _SAMPLE, 1))
    urls = [_url(origin, each) for each in numbers]
    start = time.perf_counter()
    daemon.start()
    first = daemon.get(_url(origin, 0)).body
    figures = {START: time.perf_counter() - start}
    loops.check(first, lambda *_: Path(shards.paths[0]).read_bytes(), (0, 0, _SIZE))
    over_http = partial(readers.keep_alive, [daemon.address(url) for url in urls])
    figures[FIRST_HIT], figures[HTTP_HIT] = together(_passes, (over_http, shards, numbers, 2))[0]
    _, *again = together(_passes, (partial(readers.client, daemon.socket, urls), shards, numbers, 4))[0]
    figures[CLIENT_HIT] = sum(again) / len(again)
    figures[METRICS] = scrape(daemon.base)
    figures[MEMORY] = max(filling_peak, _peak_memory(daemon))
    daemon.stop()
    return figures


def measure(scale):
    counts = {FEW: max(round(10_000 * scale), 10), MANY: max(round(100_000 * scale), 100)}
    # The origin is gone by the time of the hits, so they must not come due for revalidation.
    flags = ("--revalidate", "24h", "--deadline", "30s")
    with written(_KINDS, _SIZE) as shards, Daemon(*flags) as few, Daemon(*flags) as many:
        trials = {}
        with peers.fast_origin(shards) as origin:
            for size, daemon in ((FEW, few), (MANY, many)):
                peak = _fill(daemon, origin, shards, counts[size])
                daemon.stop()
                trials[size] = partial(_trial, daemon, origin, shards, counts[size], peak)
        rounds = interleave(trials, 3)
    return {series(name, size): [each[name] for each in rounds[size]] for name in UNITS for size in counts}
