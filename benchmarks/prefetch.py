"""Downloading a corpus from an S3 endpoint over TLS. One run gives the speed and the CPU."""

import functools
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import loops, machine, peers, readers
from benchmarks.peers import FOUR, OURS, S5CMD
from benchmarks.processes import cpu_used, program
from benchmarks.shards import SMALL, Failed, GiB, MiB, scaled, written
from benchmarks.trials import interleave
from rangefetch.client.jobs import updates
from tests.support import jobs
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

_ROUNDS = 9
_COPIES = 4


class Cost(NamedTuple):
    seconds: float
    cpu: list[float]
    """Of each process."""


def _files(shards):
    """The index of each URL's shard."""
    return {f"s3://copy-{copy}/{shards.names[n]}": n for copy in range(_COPIES) for n in range(shards.count)}


def _compare(shards, index, read):
    truth = readers.pread(shards.paths)
    for at in range(0, shards.size, MiB):
        loops.check(read(at, MiB), truth, (index, at, MiB))


def _job(daemon, reads):
    *_, job = updates(daemon.client().control, jobs.submit(daemon, reads))
    if job["state"] != "done":
        raise Failed(f"the prefetch {job['state']}: {job['reason'] or job['errors']}")


def _ours(shards, store, flags, _):
    files = _files(shards)
    with Daemon(*flags, env=store) as daemon:
        lengths = 4 * [min(16 * MiB, shards.size)] + 28 * [SMALL]  # Enough objects for each shard to load its S3 code.
        _job(daemon, [(f"s3://copy-{_COPIES + n}/{shards.names[0]}", 0, length) for n, length in enumerate(lengths)])

        def at_rest():
            with cpu_used(daemon.pid) as used:
                time.sleep(0.1)
            return sum(used.values()) < 0.02

        wait_until(at_rest, "the daemon to come to rest")
        os.sync()
        machine.prepare_free_memory(len(files) * shards.size)
        with cpu_used(daemon.pid) as used:
            start = time.perf_counter()
            _job(daemon, jobs.whole(files))
            os.sync()
            seconds = time.perf_counter() - start
        fetched = daemon.status()["served_bytes"]["origin"]
        for url, index in files.items():
            _compare(shards, index, functools.partial(daemon.client().read, url))
        if daemon.status()["served_bytes"]["origin"] != fetched:
            raise Failed("the prefetch left some bytes out")
    return Cost(seconds, list(used.values()))


def _s5cmd(shards, store, _):
    with tempfile.TemporaryDirectory(prefix="rf-peer-") as folder:
        copies = {Path(folder, str(number)): item for number, item in enumerate(_files(shards).items())}
        commands = "".join(f"cp {url} {path}\n" for path, (url, _) in copies.items())
        os.sync()
        machine.prepare_free_memory(len(copies) * shards.size)
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run(
            [program("s5cmd"), "run"], input=commands, env=os.environ | store, capture_output=True, text=True
        )
        os.sync()
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        if done.returncode:
            raise Failed(done.stderr[-1000:])
        for path, (_, index) in copies.items():
            with path.open("rb") as file:
                _compare(shards, index, lambda _, length, file=file: file.read(length))
    return Cost(seconds, [after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime])


@functools.cache
def _costs(scale):
    """The corpus's size, and the costs by contestant."""
    with written(2, scaled(256 * MiB, scale)) as shards, peers.tls_store(shards) as store:
        flags = {OURS: (), FOUR: ("--workers", 4)}
        trials = {name: functools.partial(_ours, shards, store, flags[name]) for name in flags}
        trials[S5CMD] = functools.partial(_s5cmd, shards, store)
        return _COPIES * shards.count * shards.size, interleave(trials, _ROUNDS)


def speed(scale, costs_at=_costs):
    size, costs = costs_at(scale)
    return {name: [size / MiB / cost.seconds for cost in each] for name, each in costs.items()}


def cpu(scale, costs_at=_costs):
    size, costs = costs_at(scale)
    return {name: [sum(cost.cpu) / (size / GiB) for cost in each] for name, each in costs.items()}
