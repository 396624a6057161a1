"""Reads through empty caches. Every trial starts its cache anew and deletes it afterwards."""

from dataclasses import replace
from functools import partial

from benchmarks import loops, peers
from benchmarks.distant import Link, distant_origin
from benchmarks.peers import NGINX_SMALL, OURS, RCLONE_TUNED
from benchmarks.processes import together
from benchmarks.shards import MiB, scaled, written
from benchmarks.trials import interleave, percentile

DIRECT = "direct, no cache"
FAILING, FAULT_FREE = "rangefetch, 10% failing", "rangefetch, no faults"
_FAR = Link(latency=0.030, rate=40 * MiB)
_NEAR = Link(latency=0.020)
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


def _in_turn(shards, link, names=tuple(peers.CACHES), rounds=3 * _ROUNDS):
    return interleave({name: partial(_whole, peers.CACHES[name], shards, link) for name in names}, rounds)


def from_loopback(scale):
    with written(4, scaled(64 * MiB, scale)) as shards:
        return _in_turn(shards, None, rounds=_MANY_ROUNDS)


def from_afar(scale):
    with written(1, scaled(256 * MiB, scale)) as shards:
        samples = _in_turn(shards, _FAR)
        # These two are closer to each other than a median of nine rounds is to the next.
        for name, more in _in_turn(shards, _FAR, (OURS, RCLONE_TUNED), 12 * _ROUNDS).items():
            samples[name] += more
        return samples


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
