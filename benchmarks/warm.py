"""Reads from full caches. The origin is stopped before the clock starts, so a miss cannot pass for a hit."""

import contextlib
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

from benchmarks import loops, peers, readers
from benchmarks.peers import FSSPEC, NGINX, OURS, RCLONE
from benchmarks.processes import program, together
from benchmarks.shards import SMALL, Failed, MiB, scaled, written
from benchmarks.trials import interleave

PREAD, LOCAL = "pread (the limit)", "local open, seek, read"
UNALIGNED = "rangefetch, unaligned reads"
IDLE, UNDER_SMALL, UNDER_WHOLE = "idle", "under 16 KiB reads", "under whole shards"
_SERVERS = (OURS, *NGINX, RCLONE)  # rclone's streams change only how it fetches.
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


@contextlib.contextmanager
def _filled(scale, names, nginx_workers="auto"):
    with contextlib.ExitStack() as stack:
        shards, running = stack.enter_context(written(4, scaled(64 * MiB, scale))), {}

        def fill(peer):
            together(loops.whole, (peer.open_stream, peer.urls, shards, False))

        with peers.fast_origin(shards) as origin, ThreadPoolExecutor(2) as pool:
            for name in names:
                options = {"workers": nginx_workers} if name in NGINX else {}
                running[name] = stack.enter_context(peers.CACHES[name](origin, shards.names, **options))
            list(pool.map(fill, running.values()))
        yield shards, running


def _taking_turns(trials, folders, rounds=_ROUNDS):
    """Virtual machines may drop idle page cache, so each contestant's files are read just before its turn."""

    def turn(name, number):
        for path in folders[name].rglob("*"):
            with contextlib.suppress(IsADirectoryError, FileNotFoundError), path.open("rb", buffering=0) as file:
                while file.read(MiB):
                    pass
        return trials[name](number)

    return interleave({name: partial(turn, name) for name in trials}, rounds)


def _folders(running):
    return {name: peer.folder for name, peer in running.items()}


def _steady(opener, shards, length, processes, seconds, number, shift=0):
    seeds = range(number * processes, (number + 1) * processes)
    results = together(loops.steady, *[(opener, shards, length, shift, seed, seconds) for seed in seeds])
    counts, starts, ends = zip(*results, strict=True)
    return sum(counts) / (max(ends) - min(starts))


def from_python(scale, length, processes):
    """Reads a second, each cache through its fastest way from Python."""
    with _filled(scale, (*_SERVERS, FSSPEC)) as (shards, running):
        openers = {name: peer.opener for name, peer in running.items()}
        openers[LOCAL] = partial(readers.open_seek_read, shards.paths)
        openers[PREAD] = partial(readers.pread, shards.paths)
        work = (shards, length, processes, 0.3 * scale)
        trials = {name: partial(_steady, opener, *work) for name, opener in openers.items()}
        if length == SMALL and processes == 1:
            trials[UNALIGNED] = partial(trials[OURS], shift=SMALL // 2)
        others = {LOCAL: shards.folder, PREAD: shards.folder, UNALIGNED: running[OURS].folder}
        return _taking_turns(trials, _folders(running) | others)


def through_requests(scale):
    with _filled(scale, _SERVERS) as (shards, running):
        trials = {
            name: partial(_steady, partial(readers.requests_get, peer.urls), shards, SMALL, 1, 0.3 * scale)
            for name, peer in running.items()
        }
        return _taking_turns(trials, _folders(running), _MANY_ROUNDS)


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


def under_wrk(scale):
    def trial(peer, number):
        _steady(partial(readers.keep_alive, peer.urls), shards, SMALL, 1, 0.05, number)  # wrk compares no bytes.
        with _wrk(peer, shards, SMALL, 32, number) as process:
            return _wrk_rate(process, SMALL)

    with _filled(scale, _SERVERS, nginx_workers=1) as (shards, running):
        return _taking_turns({name: partial(trial, peer) for name, peer in running.items()}, _folders(running))


def through_curl(scale):
    """MiB a second."""

    def trial(peer, _):
        command = [program("curl"), "-q", "-fsS", "--noproxy", "*", "-w", "%{size_download} %{time_total}\n"]
        command += [word for url in peer.urls[:-1] for word in ("-o", "/dev/null", url)]
        done = subprocess.run(command, capture_output=True, text=True)
        figures = [float(word) for word in done.stdout.split()]
        if done.returncode or figures[::2] != [shards.size] * shards.count:
            raise Failed(f"curl got {figures[::2]} bytes of {shards.size} each. {done.stderr}")
        return sum(figures[::2]) / MiB / sum(figures[1::2])

    with _filled(scale, _SERVERS) as (shards, running):
        for peer in running.values():  # curl compares no bytes.
            together(loops.whole, (peer.open_stream, peer.urls, shards, False))
        trials = {name: partial(trial, peer) for name, peer in running.items()}
        return _taking_turns(trials, _folders(running), _MANY_ROUNDS)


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
        return _taking_turns(trials, dict.fromkeys(trials, peer.folder), 3)
