"""Reads of bytes that no cache has."""

import contextlib
import random
from dataclasses import replace
from functools import partial

from benchmarks import loops, peers, readers
from benchmarks.distant import Link, distant_origin
from benchmarks.peers import FOUR, NGINX_SMALL, OBSTORE_ASYNC, OBSTORE_THREADS, OURS, RCLONE_TUNED
from benchmarks.processes import cpu_used, together
from benchmarks.shards import SMALL, GiB, KiB, MiB, scaled, sparse, written
from benchmarks.trials import interleave, percentile
from tests.support import s3
from tests.support.daemon import Daemon

DIRECT, BY_CLIENT = "direct, no cache", "rangefetch, through Client"
FAILING, FAULT_FREE = "rangefetch, 10% failing", "rangefetch, no faults"
_FAR = Link(latency=0.030, rate=40 * MiB)
_NEAR = Link(latency=0.020)
_FULL_CACHE = 64 * MiB
_ROUNDS = 3
_MANY_ROUNDS = 27  # For rows whose single trials spread wider than the distance to their target.


def _whole(cache, shards, link, number, give_up=True):
    """MiB a second."""
    origin = distant_origin(shards, link, number) if link else peers.fast_origin(shards)
    with origin as base, cache(base, shards.names) as peer:
        return together(loops.whole, (peer.open_stream, peer.urls, shards, give_up))[0] / MiB


def _scattered(cache, shards, link, count, threads, number):
    with distant_origin(shards, link, number) as base, cache(base, shards.names) as peer:
        return together(loops.scattered, (peer.opener, shards, count, threads, number))[0]


def one_shard(scale, *, far):
    """nginx keeps each slice's file open until its reply ends, so with small slices it runs out of descriptors."""
    caches = {name: cache for name, cache in peers.CACHES.items() if name != NGINX_SMALL}
    with written(1, scaled(GiB, scale)) as shards:
        link = _FAR if far else None
        return interleave({name: partial(_whole, cache, shards, link) for name, cache in caches.items()}, 9)


def from_a_fresh_daemon(scale):
    """A shard so small that what a cache does only once, such as opening its connections, counts."""
    caches = {
        OURS: peers.ours,
        FOUR: partial(peers.ours, flags=("--workers", 4)),
        RCLONE_TUNED: peers.CACHES[RCLONE_TUNED],
    }
    with written(1, scaled(192 * MiB, scale)) as shards:
        return interleave({name: partial(_whole, cache, shards, _FAR) for name, cache in caches.items()}, 6)


def through_a_full_cache(scale):
    """The microseconds of the cache's CPU for each read."""
    rounds, count, filling = 7, max(round(4000 * scale), 200), 3 * _FULL_CACHE // SMALL // 2
    pages = random.Random(0).sample(range(0, 200 * 4 * GiB, SMALL), filling + rounds * count)

    def read(opener, reads):
        together(loops.each_once, (opener, shards, reads[::2], 8), (opener, shards, reads[1::2], 8))

    def trial(peer, opener, number):
        with cpu_used(peer.pid) as used:
            read(opener, plan[filling + number * count :][:count])
        return sum(used.values()) / count * 1e6

    ours = partial(peers.ours, flags=("--max-size", _FULL_CACHE))
    caches = {OURS: ours, BY_CLIENT: ours, NGINX_SMALL: partial(peers.CACHES[NGINX_SMALL], max_size=_FULL_CACHE)}
    with sparse(200, 4 * GiB, [(page, SMALL) for page in pages]) as shards, contextlib.ExitStack() as stack:
        origin, plan, trials = stack.enter_context(peers.fast_origin(shards)), shards.plan(SMALL, 0), {}
        for name, cache in caches.items():
            peer = stack.enter_context(cache(origin, shards.names))
            opener = peer.opener if name == BY_CLIENT else partial(readers.keep_alive, peer.urls)
            read(opener, plan[:filling])
            trials[name] = partial(trial, peer, opener)
        return interleave(trials, rounds)


def from_s3(scale):
    """The microseconds of CPU for each read: the reader's, and the daemon's with it."""
    length, rounds, concurrency, bucket = 112 * KiB, 9, 16, "copy-0"
    count, warm_up, filling = max(round(1200 * scale), 50), max(round(400 * scale), 20), 3 * _FULL_CACHE // length // 2
    # No two reads touch, and none crosses the end of a file.
    starts = random.Random(0).sample(range(0, 200 * 4 * GiB, 256 * KiB), filling + rounds * (warm_up + count))

    def trial(opener, run, pid, number):
        reads = plan[filling + number * (warm_up + count) :]
        work = (opener, run, shards, reads[:warm_up], reads[warm_up : warm_up + count], concurrency, pid)
        return together(loops.cpu_of_reads, work)[0] / count * 1e6

    with (
        sparse(200, 4 * GiB, [(start, length) for start in starts]) as shards,
        peers.tls_store(shards) as store,
        Daemon("--max-size", _FULL_CACHE, env=store) as daemon,
    ):
        plan = shards.plan(length, 0)
        client = partial(readers.client, daemon.socket, [f"s3://{bucket}/{name}" for name in shards.names])
        obstore = partial(readers.obstore_s3, s3.environment(store["AWS_ENDPOINT_URL"]) | store, bucket, shards.names)
        together(loops.each_once, (client, shards, plan[:filling], concurrency))
        trials = {
            OURS: partial(trial, client, loops.in_threads, daemon.pid),
            OBSTORE_THREADS: partial(trial, partial(obstore, awaited=False), loops.in_threads, None),
            OBSTORE_ASYNC: partial(trial, partial(obstore, awaited=True), loops.in_tasks, None),
        }
        return interleave(trials, rounds)


def with_late_replies(scale):
    """The 99.9th percentile in milliseconds. The peers with larger blocks would soon turn warm."""

    def trial(cache, number):
        seconds, _ = _scattered(cache, shards, replace(_NEAR, late=0.01), max(round(2000 * scale), 200), 32, number)
        return percentile(seconds, 99.9) * 1000

    caches = {
        OURS: peers.ours,
        NGINX_SMALL: partial(peers.CACHES[NGINX_SMALL], timeout=0.1),
        DIRECT: peers.direct,
    }
    with written(4, scaled(64 * MiB, scale)) as shards:
        return interleave({name: partial(trial, cache) for name, cache in caches.items()}, _ROUNDS)


def _with_and_without_faults(trial, link, rounds=_ROUNDS):
    trials = {FAILING: partial(trial, replace(link, failing=0.1)), FAULT_FREE: partial(trial, link)}
    return interleave(trials, rounds)


def failing_random(scale):
    """Reads a second."""

    def trial(link, number):
        each, seconds = _scattered(peers.ours, shards, link, max(round(1000 * scale), 100), 16, number)
        return len(each) / seconds

    with written(4, scaled(64 * MiB, scale)) as shards:
        return _with_and_without_faults(trial, _NEAR)


def failing_whole(scale):
    with written(1, scaled(256 * MiB, scale)) as shards:
        return _with_and_without_faults(partial(_whole, peers.ours, shards, give_up=False), _FAR, _MANY_ROUNDS)
