"""How the daemon's CPU spreads over its processes. A few cores cannot show a node's rate, but they show what is serial.

A trial gives each process's CPU seconds, the first process first. With several shards, that is the coordinator.
"""

import contextlib
import functools
import random
from functools import partial

from benchmarks import loops, peers, readers, warm
from benchmarks.peers import FOUR, OTHER, OURS
from benchmarks.processes import together
from benchmarks.shards import Failed, GiB, KiB, MiB, scaled, sparse, written
from benchmarks.trials import interleave

ONE = "rangefetch, --workers 1"
COLD_CLIENT, COLD_HTTP = "cold reads through Client", "cold reads by HTTP"
CACHED, HOT, PARENT = "cached shards by HTTP", "one hot object", "as a parent"
SMALL_READS = (COLD_CLIENT, COLD_HTTP, HOT)
_CONNECTIONS = 32
_SAMPLE = 112 * KiB
_FULL_CACHE = 64 * MiB
_ROUNDS = 5
_PAIRED_ROUNDS = 8


def _daemon(workers, *flags, checkout=None):
    return partial(peers.ours, flags=("--workers", workers, "--revalidate", "24h", *flags), checkout=checkout)


def _by_http(peer):
    return partial(readers.keep_alive, peer.urls)


def _seconds_a_read(pid, opener, shards, plan, warm_up=()):
    work = (opener, loops.in_threads, shards, warm_up, plan, _CONNECTIONS, pid)
    return [seconds / len(plan) for seconds in together(loops.cpu_by_process, work)[0][1:]]


@functools.cache
def _cold(scale):
    count = warm_up = max(round(2000 * scale), 100)  # The warm-up opens the reader's connections to each shard.
    filling = _FULL_CACHE // _SAMPLE * 2
    # No two reads touch, and none crosses the end of a file.
    starts = random.Random(0).sample(range(0, 200 * 4 * GiB, 256 * KiB), filling + _ROUNDS * (warm_up + count))

    def trial(peer, opener, number):
        reads = plan[filling + number * (warm_up + count) :]
        each_file = [(index, 0, 1) for index in range(shards.count)]  # A Client learns which shard has it.
        return _seconds_a_read(peer.pid, opener, shards, reads[warm_up : warm_up + count], each_file + reads[:warm_up])

    with sparse(200, 4 * GiB, [(start, _SAMPLE) for start in starts]) as shards, contextlib.ExitStack() as stack:
        origin, plan, trials = stack.enter_context(peers.fast_origin(shards)), shards.plan(_SAMPLE, 0), {}
        for name, workers in {COLD_CLIENT: 4, COLD_HTTP: 4, ONE: 1}.items():
            peer = stack.enter_context(_daemon(workers, "--max-size", _FULL_CACHE)(origin, shards.names))
            opener = _by_http(peer) if name == COLD_HTTP else peer.opener
            _seconds_a_read(peer.pid, opener, shards, plan[:filling])
            trials[name] = partial(trial, peer, opener)
        return interleave(trials, _ROUNDS)


@contextlib.contextmanager
def _filled(scale, daemons):
    """Yields the shards, the URL of their origin, which has been stopped, and the daemons that have them."""
    with written(16, scaled(16 * MiB, scale)) as shards, contextlib.ExitStack() as stack:
        with peers.fast_origin(shards) as origin:
            running = {name: stack.enter_context(daemon(origin, shards.names)) for name, daemon in daemons.items()}
            for peer in 2 * [*running.values()]:  # A cache may skip what it cannot write in time.
                together(loops.whole, (peer.open_stream, peer.urls, shards, False))
        yield shards, origin, running


def _whole_shards(peer, shards, number):
    return _seconds_a_read(peer.pid, _by_http(peer), shards, 4 * shards.plan(shards.size, number))


@functools.cache
def _cached(scale):
    def hot(number):
        chance, count = random.Random(number), max(round(6000 * scale), 200)
        plan = [(0, chance.randrange(shards.size // _SAMPLE) * _SAMPLE, _SAMPLE) for _ in range(count)]
        return _seconds_a_read(peer.pid, _by_http(peer), shards, plan)

    def as_a_parent(number):
        flags = ("--parent", peer.urls[0].partition("/http/")[0], "--deadline", "20s")
        with _daemon(1, *flags)(origin, shards.names) as child:
            return _seconds_a_read(peer.pid, _by_http(child), shards, shards.plan(MiB, number))

    with _filled(scale, {FOUR: _daemon(4)}) as (shards, origin, running):
        peer = running[FOUR]
        trials = {CACHED: partial(_whole_shards, peer, shards), HOT: hot, PARENT: as_a_parent}
        return warm.taking_turns(trials, dict.fromkeys(trials, peer.folder), _ROUNDS)


def _with_four_shards(scale):
    costs = {name: rounds for name, rounds in (_cold(scale) | _cached(scale)).items() if name != ONE}
    if any(len(each) != 5 for rounds in costs.values() for each in rounds):
        raise Failed("the daemon did not have a coordinator and four workers")
    return costs


def busiest(scale):
    """Per cent."""
    return {name: [100 * max(each) / sum(each) for each in rounds] for name, rounds in _with_four_shards(scale).items()}


def coordinator(scale):
    """Microseconds a read."""
    return {name: [each[0] * 1e6 for each in _with_four_shards(scale)[name]] for name in SMALL_READS}


def four_over_one(scale):
    """Microseconds a read."""
    return {
        label: [sum(each) * 1e6 for each in _cold(scale)[name]] for label, name in {FOUR: COLD_CLIENT, ONE: ONE}.items()
    }


def cached_by_http(scale, other=None):
    """Seconds a GiB."""

    def trial(peer, number):
        return sum(_whole_shards(peer, shards, number)) * GiB / shards.size

    rival = {FOUR.replace(OURS, OTHER): _daemon(4, checkout=other)} if other else {ONE: _daemon(1)}
    with _filled(scale, {FOUR: _daemon(4), **rival}) as (shards, _, running):
        trials = {name: partial(trial, peer) for name, peer in running.items()}
        return warm.taking_turns(trials, {name: peer.folder for name, peer in running.items()}, _PAIRED_ROUNDS)
