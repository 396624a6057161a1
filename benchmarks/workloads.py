"""The CPU that one read of each kind of training run costs, and the cores that follow from it for eight H100s."""

import random
import statistics
from functools import partial
from typing import NamedTuple

from benchmarks import loops, peers, readers
from benchmarks.processes import together
from benchmarks.shards import SMALL, Failed, GiB, KiB, sparse, written
from benchmarks.trials import interleave
from tests.support.daemon import Daemon

WAYS = BY_CLIENT, BY_HTTP, COLD = "cached, through Client", "cached, by HTTP", "cold, through Client"
_ROUNDS = 3
_LARGE_FILES = 32


class Workload(NamedTuple):
    name: str
    length: int
    """Of one read."""
    whole_files: bool
    rate: float
    """The reads a second of eight H100s."""
    described: str
    count: int
    """The reads in one round."""


WORKLOADS = (
    Workload("Language model", SMALL, False, 1000, "1,000 random reads of 16 KiB a second", 1500),
    Workload("ResNet-50", 112 * KiB, False, 14_300, "14,300 samples of 112 KiB a second, from large files", 1000),
    Workload("CosmoFlow", 2_800_000, True, 6.5e9 / 2_800_000, "6.5 GB/s in files of 2.8 MB", 48),
    Workload("3D U-Net", 147_000_000, True, 25e9 / 147_000_000, "25 GB/s in files of 147 MB", 2),
)


def series(workload, way):
    return f"{workload.name}, {way}"


def _files(workload, count):
    if workload.whole_files:
        return written(count, workload.length)
    starts = random.Random(0).sample(range(0, _LARGE_FILES * 4 * GiB, 256 * KiB), count)
    return sparse(_LARGE_FILES, 4 * GiB, [(start, workload.length) for start in starts])


def _round(workload, shards, daemon, number):
    """Milliseconds a read, by way. Each round has a bucket of its own, so its objects are new."""
    urls, plan = [f"s3://copy-{number}/{name}" for name in shards.names], shards.plan(workload.length, number)
    client = partial(readers.client, daemon.socket, urls)
    by_http = partial(readers.keep_alive, [daemon.address(url) for url in urls])
    # A run reads a whole file once, but a large file many times. So only for ranges is a first look-up left out.
    opening = [(index, 0, SMALL) for index in ([-1] if workload.whole_files else 8 * [*range(shards.count)])]
    again = opening if workload.whole_files else plan

    def cpu(opener, threads, warm_up):
        """The reader's, and then that of each of the daemon's processes."""
        work = (opener, loops.in_threads, shards, warm_up, plan, threads, daemon.pid)
        return [seconds / len(plan) * 1e3 for seconds in together(loops.cpu_by_process, work)[0]]

    def fetched():
        return daemon.status()["served_bytes"]["origin"]

    cold = sum(cpu(client, 32, opening))
    for _ in range(5):  # This also brings the pages into memory. A cache may skip what it cannot write in time.
        before = fetched()
        cpu(by_http, 4, [])
        if fetched() == before:
            return {BY_CLIENT: sum(cpu(client, 1, again)), BY_HTTP: sum(cpu(by_http, 32, again)[1:]), COLD: cold}
    raise Failed("the daemon did not keep what was read")


def costs(scale):
    samples = {}
    for workload in WORKLOADS:
        with (
            _files(workload, max(round(workload.count * scale), 1)) as shards,
            peers.tls_store(shards) as store,
            Daemon("--workers", 4, "--allow", "s3://", env=store) as daemon,
        ):
            # Each shard loads its S3 code at its first request.
            primers = partial(
                readers.client, daemon.socket, [f"s3://copy-{100 + n}/{shards.names[-1]}" for n in range(32)]
            )
            together(_read_first_pages, (primers, 32))
            (rounds,) = interleave({workload.name: partial(_round, workload, shards, daemon)}, _ROUNDS).values()
        samples |= {series(workload, way): [each[way] for each in rounds] for way in WAYS}
    return samples


def _read_first_pages(_, opener, count):
    read = opener()
    for index in range(count):
        read(index, 0, SMALL)


def cores(samples, workload, way):
    return statistics.median(samples[series(workload, way)]) / 1e3 * workload.rate
