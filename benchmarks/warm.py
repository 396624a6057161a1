"""Reads from full caches. The origin is stopped before the clock starts, so a miss cannot pass for a hit."""

import contextlib
import os
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

from benchmarks import loops, peers, readers
from benchmarks.peers import FSSPEC, NGINX, NGINX_SMALL, OTHER, OURS, RCLONE
from benchmarks.processes import program, together
from benchmarks.shards import SEGMENT, SMALL, Failed, GiB, MiB, scaled, sparse, written
from benchmarks.trials import PAIRED_ROUNDS, interleave

PREAD, LOCAL = "pread (the limit)", "local open, seek, read"
UNALIGNED, FEW_SEGMENTS = "rangefetch, unaligned reads", "rangefetch, 5 segments"
FEW_DESCRIPTORS = "rangefetch, ulimit -n 1024"
IDLE, UNDER_SMALL, UNDER_WHOLE = "idle", "under 16 KiB reads", "under whole shards"
_SERVERS = (OURS, *NGINX, RCLONE)  # rclone's streams change only how it fetches.
_SEGMENTS, _PAGES_EACH = 5000, 3
_OURS = partial(peers.ours, flags=("--revalidate", "24h"))
_ROUNDS = 9
_MANY_ROUNDS = 81  # Where the contestants are closer to each other than one round is to the next.
_WRK_SCRIPT = """
local reads, ready, at = {%s}, {}, 0
function init()
    for number, read in ipairs(reads) do ready[number] = wrk.format("GET", read[1], {Range = read[2]}) end
end
function request()
    at = at %% #ready + 1
    return ready[at]
end
function done(summary)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status
    print(string.format("totals %%d %%d %%d %%d", summary.requests, summary.bytes, summary.duration, failed))
end
"""


def _both_checkouts(other):
    return {OURS: _OURS, OTHER: partial(_OURS, checkout=other)}


@contextlib.contextmanager
def _filled(scale, names, other=None):
    caches = _both_checkouts(other) if other else {name: peers.CACHES[name] for name in names} | {OURS: _OURS}
    with contextlib.ExitStack() as stack:
        shards, running = stack.enter_context(written(4, scaled(64 * MiB, scale))), {}

        def fill(peer):
            for _ in range(2):  # A cache may skip what it cannot write in time.
                together(loops.whole, (peer.open_stream, peer.urls, shards, False))

        with peers.fast_origin(shards) as origin, ThreadPoolExecutor(2) as pool:
            for name, cache in caches.items():
                running[name] = stack.enter_context(cache(origin, shards.names))
            list(pool.map(fill, running.values()))
        yield shards, running


@contextlib.contextmanager
def _spread(scale, other, nginx_workers="auto"):
    """Caches that hold the same number of pages, in 5,000 segments or in five. Yields their shards, and them."""
    count, chance, length = max(round(_SEGMENTS * scale / 5), 1) * 5, random.Random(0), _PAGES_EACH * SMALL
    many = [(n * SEGMENT + chance.randrange(0, SEGMENT - length, SMALL), length) for n in range(count)]
    with contextlib.ExitStack() as stack:
        wide = stack.enter_context(sparse(-(-count // 64), 4 * GiB, many))
        narrow = stack.enter_context(sparse(1, 4 * GiB, [(n * SEGMENT, count // 5 * length) for n in range(5)]))
        nginx = partial(peers.CACHES[NGINX_SMALL], workers=nginx_workers)
        caches = _both_checkouts(other) if other else {OURS: _OURS, FEW_SEGMENTS: _OURS, NGINX_SMALL: nginx}
        shards, running = {name: narrow if name == FEW_SEGMENTS else wide for name in caches}, {}
        for name, files in shards.items():
            with peers.fast_origin(files) as origin:
                peer = running[name] = stack.enter_context(caches[name](origin, files.names))
                read_all = (partial(readers.keep_alive, peer.urls), files, files.plan(length, 0), 2)
                together(loops.each_once, read_all)
            together(loops.each_once, read_all)
        yield shards, running


def _read_data(path):
    """All but its holes."""
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:  # Past its last data, seeking fails.
        end = 0
        while True:
            start = file.seek(end, os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
            for at in range(start, end, MiB):
                os.pread(file.fileno(), min(MiB, end - at), at)


def taking_turns(trials, folders, rounds=_ROUNDS):
    """Virtual machines may drop idle page cache, so each contestant's files are read just before its turn."""

    def turn(name, number):
        for path in folders[name].rglob("*"):
            _read_data(path)
        return trials[name](number)

    return interleave({name: partial(turn, name) for name in trials}, rounds)


def _folders(running):
    return {name: peer.folder for name, peer in running.items()}


def _steady(opener, shards, length, processes, seconds, number, shift=0):
    seeds = range(number * processes, (number + 1) * processes)
    results = together(loops.steady, *[(opener, shards, length, shift, seed, seconds) for seed in seeds])
    counts, starts, ends = zip(*results, strict=True)
    return sum(counts) / (max(ends) - min(starts))


def _local(shards):
    return {LOCAL: partial(readers.open_seek_read, shards.paths), PREAD: partial(readers.pread, shards.paths)}


def small_from_python(scale, processes, other=None):
    """Reads a second, each cache through its fastest way from Python."""
    with _spread(scale, other) as (shards, running):
        wide, ours = shards[OURS], running[OURS]
        openers = {name: peer.opener for name, peer in running.items()} | ({} if other else _local(wide))
        if processes == 1 and not other:
            openers |= {UNALIGNED: ours.opener, FEW_DESCRIPTORS: partial(readers.with_few_descriptors, ours.opener)}
        work = (SMALL, processes, (0.6 + 0.2 * processes) * scale)
        trials = {
            name: partial(_steady, opener, shards.get(name, wide), *work, shift=SMALL // 2 if name == UNALIGNED else 0)
            for name, opener in openers.items()
        }
        others = {name: ours.folder if name.startswith(OURS) else wide.folder for name in trials}
        rounds = 7 if processes == 1 else 5
        return taking_turns(trials, others | _folders(running), PAIRED_ROUNDS if other else rounds)


def large_from_python(scale, other=None):
    with _filled(scale, (*_SERVERS, FSSPEC), other) as (shards, running):
        openers = {name: peer.opener for name, peer in running.items()} | ({} if other else _local(shards))
        trials = {name: partial(_steady, opener, shards, MiB, 1, 0.3 * scale) for name, opener in openers.items()}
        folders = dict.fromkeys(trials, shards.folder) | _folders(running)
        return taking_turns(trials, folders, PAIRED_ROUNDS if other else _ROUNDS)


def through_requests(scale, other=None):
    with _spread(scale, other) as (shards, running):
        trials = {
            name: partial(_steady, partial(readers.requests_get, running[name].urls), shards[name], SMALL, 1, scale / 2)
            for name in (OURS, OTHER if other else NGINX_SMALL)
        }
        return taking_turns(trials, _folders(running), 27)


@contextlib.contextmanager
def _wrk(peer, shards, length, connections, seed):
    """A second of load. Yields the process."""
    routes, script = [urlsplit(url).path for url in peer.urls], shards.folder / "reads.lua"
    reads = (f'{{"{routes[index]}", "bytes={at}-{at + size - 1}"}}' for index, at, size in shards.plan(length, seed))
    script.write_text(_WRK_SCRIPT % ",\n".join(reads))
    command = [program("wrk"), "-t1", f"-c{connections}", "-d1s", "-s", script, peer.urls[0]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        yield process


def _wrk_rate(process, length):
    output = process.communicate()[0]
    if not (totals := re.search(r"^totals (.*)", output, re.MULTILINE)):
        raise Failed(f"wrk failed: {output}")
    count, size, microseconds, failed = map(int, totals[1].split())
    if failed or not size or size < count * length:
        raise Failed(f"wrk got {failed} errors and {size} bytes in {count} replies of {length} bytes")
    return count / microseconds * 1e6


def under_wrk(scale, other=None):
    def trial(name, number):
        peer, files = running[name], shards[name]
        _steady(partial(readers.keep_alive, peer.urls), files, SMALL, 1, 0.05, number)  # wrk compares no bytes.
        with _wrk(peer, files, SMALL, 32, number) as process:
            return _wrk_rate(process, SMALL)

    with _spread(scale, other, nginx_workers=1) as (shards, running):
        trials = {name: partial(trial, name) for name in running}
        return taking_turns(trials, _folders(running), PAIRED_ROUNDS if other else _ROUNDS)


def through_curl(scale, other=None):
    """MiB a second."""

    def trial(peer, _):
        command = [program("curl"), "-q", "-fsS", "--noproxy", "*", "-w", "%{size_download} %{time_total}\n"]
        command += [word for url in peer.urls[:-1] for word in ("-o", "/dev/null", url)]
        done = subprocess.run(command, capture_output=True, text=True)
        figures = [float(word) for word in done.stdout.split()]
        if done.returncode or figures[::2] != [shards.size] * shards.count:
            raise Failed(f"curl got {figures[::2]} bytes of {shards.size} each. {done.stderr}")
        return sum(figures[::2]) / MiB / sum(figures[1::2])

    with _filled(scale, _SERVERS, other) as (shards, running):
        for peer in running.values():  # curl compares no bytes.
            together(loops.whole, (peer.open_stream, peer.urls, shards, False))
        trials = {name: partial(trial, peer) for name, peer in running.items()}
        return taking_turns(trials, _folders(running), _MANY_ROUNDS)


def scrape(url):
    """The milliseconds that /metrics takes, on a new connection to the daemon behind `url`."""
    start = time.perf_counter()
    with loops.download(f"http://{urlsplit(url).netloc}/metrics") as response:
        if b"rangefetch_cache_corruptions_total" not in response.read():
            raise Failed("/metrics lacks rangefetch_cache_corruptions_total")
    return (time.perf_counter() - start) * 1000


def metrics_under_load(scale):
    """The slowest scrape of each round, in milliseconds."""

    def scrapes(go_on):
        times = []
        while not times or go_on(times):
            times.append(scrape(peer.urls[0]))
            time.sleep(0.02)
        return max(times)

    def loaded(length, connections, number):
        with _wrk(peer, shards, length, connections, number) as process:
            slowest = scrapes(lambda _: process.poll() is None)
            _wrk_rate(process, length)
        return slowest

    with _filled(scale, [OURS]) as (shards, running):
        peer = running[OURS]
        trials = {
            IDLE: lambda _: scrapes(lambda times: len(times) < 10),
            UNDER_SMALL: partial(loaded, SMALL, 128),
            UNDER_WHOLE: partial(loaded, shards.size, 8),
        }
        return taking_turns(trials, dict.fromkeys(trials, peer.folder), 3)
