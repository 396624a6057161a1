"""The table: what is measured, and what it must reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import (
    cold,
    cores,
    epochs,
    faults,
    growth,
    mixture,
    mounted_datasets,
    mounts,
    outage,
    prefetch,
    traffic,
    uploads,
    warm,
    workloads,
)
from benchmarks.growth import FEW, MANY, series
from benchmarks.peers import FOUR, MOSAICML, NGINX, OBSTORE_THREADS, OURS, PEERS, RCLONE_MOUNT, RCLONE_TUNED, S5CMD
from benchmarks.shards import KiB
from benchmarks.trials import Target


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    measure: Callable
    """Takes the scale, and returns samples by contestant."""
    unit: str = ""
    """Empty where the contestants share none."""
    targets: tuple[Target, ...] = ()
    by_default: bool = True

    @property
    def lower_is_better(self):
        return not self.unit.endswith("/s")

    @property
    def subject(self):
        """The contestant with which the others are compared, if any."""
        return next((target.subject for target in self.targets[:1] if target.subject.startswith(OURS)), None)

    def unit_of(self, name):
        return self.unit or growth.UNITS[name.partition(",")[0]]


def _both(must, aim, against, label, subject=OURS, at_most=False):
    return (
        Target("must", subject, must, against, label, at_most),
        Target("aim", subject, aim, against, label, at_most),
    )


def _mounted_slices(name, kibibytes, shift, most):
    title = f"Mount, cold mapped {kibibytes} KiB slices, {'unaligned' if shift else 'aligned'}: origin bytes"
    measure, unit = partial(mounts.origin_bytes, length=kibibytes * KiB, shift=shift), "x the slices'"
    return Row(name, title, measure, unit, (Target("must", OURS, most, label=unit, at_most=True),))


def _mounted_epoch(name, work, measure, unit, most):
    target = Target("must", OURS, most, (RCLONE_MOUNT,), "rclone", at_most=True)
    return Row(name, f"Mount, {work} epoch: CPU", measure, unit, (target,))


_HALF_OF_PREAD = Target("aim", OURS, 0.5, (warm.PREAD,), "pread")
_AS_OVER_A_FEW = _both(1 / 2, 1 / 1.2, (warm.FEW_SEGMENTS,), "its rate over 5 segments")
_CLIENT = (
    *_AS_OVER_A_FEW,
    Target("must", OURS, 12, NGINX, "nginx"),
    Target("must", OURS, 1, (warm.LOCAL,), "a local file"),
    _HALF_OF_PREAD,
)
_FAILING = _both(0.7, 0.9, (cold.FAULT_FREE,), "the fault-free rate", cold.FAILING)
_GROWTH = (
    *(Target("must", series(growth.START, size), 2, label="s", at_most=True) for size in (FEW, MANY)),
    *(Target("must", series(hit, MANY), 1.5, (series(hit, FEW),), FEW, True) for hit in growth.HITS),
    Target("must", series(growth.MEMORY, MANY), 400, label="MiB", at_most=True),
)

FAULTS = Row("faults", "Faults", faults.measure)
WORKLOADS = Row("workloads", "One read of each workload, four workers: CPU", workloads.costs, "ms a read")
_SHARES = {cores.COLD_CLIENT: 35, cores.COLD_HTTP: 35, cores.CACHED: 40, cores.HOT: 45, cores.PARENT: 45}
ROWS = (
    Row(
        "prefetch",
        "Prefetch over TLS, flushed to disk",
        prefetch.speed,
        "MiB/s",
        (Target("must", OURS, 1, (S5CMD,), "s5cmd"),),
    ),
    Row(
        "prefetch-cpu",
        "Prefetch over TLS, flushed to disk: CPU",
        prefetch.cpu,
        "s a GiB",
        _both(1.1, 1, (S5CMD,), "s5cmd", at_most=True),
    ),
    Row(
        "busiest",
        "Four workers: the busiest process's share of the CPU",
        cores.busiest,
        "%",
        tuple(Target("must", work, most, label="%", at_most=True) for work, most in _SHARES.items()),
    ),
    Row(
        "coordinator",
        "Four workers: the coordinator's CPU",
        cores.coordinator,
        "µs a read",
        tuple(Target("must", work, 5, label="µs", at_most=True) for work in cores.SMALL_READS),
    ),
    Row(
        "four-shards",
        "Cold random 112 KiB through Client, four workers and one: CPU",
        cores.four_over_one,
        "µs a read",
        (Target("must", FOUR, 1.3, (cores.ONE,), "one worker", at_most=True),),
    ),
    Row(
        "http-cpu",
        "Cached shards by HTTP, 32 connections: CPU",
        cores.cached_by_http,
        "s a GiB",
        (Target("aim", FOUR, 1.3, (cores.ONE,), "one worker", at_most=True),),
    ),
    WORKLOADS,
    Row(
        "upload",
        "A checkpoint of 1 GiB, in parts",
        uploads.speed,
        "MiB/s",
        (Target("must", OURS, 0.7, (uploads.DIRECT,), "a direct upload"),),
    ),
    Row(
        "upload-cpu",
        "A checkpoint of 1 GiB, in parts: CPU with the writer's",
        uploads.cpu,
        "s a GiB",
        (Target("aim", OURS, 1.5, (uploads.DIRECT,), "a direct upload", at_most=True),),
    ),
    Row(
        "cold-random",
        "Cold random 16 KiB, cache full: CPU",
        cold.through_a_full_cache,
        "µs a read",
        _both(2.5, 1.3, NGINX, "nginx", at_most=True),
    ),
    Row(
        "cold-s3",
        "Cold random 112 KiB from S3 over TLS, cache full: CPU with the reader's",
        cold.from_s3,
        "µs a read",
        _both(2.5, 1.4, (OBSTORE_THREADS,), "obstore from threads", at_most=True),
    ),
    Row(
        "client-1",
        "Warm 16 KiB over 5,000 segments, Python, 1 process",
        partial(warm.small_from_python, processes=1),
        "reads/s",
        _CLIENT,
    ),
    Row(
        "client-8",
        "Warm 16 KiB over 5,000 segments, Python, 8 processes",
        partial(warm.small_from_python, processes=8),
        "reads/s",
        _CLIENT,
    ),
    Row(
        "requests",
        "Warm 16 KiB over 5,000 segments, requests.get",
        warm.through_requests,
        "reads/s",
        _both(0.85, 1, NGINX, "nginx"),
    ),
    Row(
        "wrk",
        "Warm 16 KiB over 5,000 segments, wrk",
        warm.under_wrk,
        "reads/s",
        (*_AS_OVER_A_FEW, *_both(0.5, 1, NGINX, "one nginx worker")),
    ),
    Row("curl", "Warm whole shards through curl", warm.through_curl, "MiB/s", _both(0.8, 1, NGINX, "nginx")),
    Row(
        "client-1mib",
        "Warm random 1 MiB from Python",
        warm.large_from_python,
        "reads/s",
        (Target("must", OURS, 2, PEERS, "the best peer"), _HALF_OF_PREAD),
    ),
    Row(
        "cold-loopback",
        "One cold shard, loopback origin",
        partial(cold.one_shard, far=False),
        "MiB/s",
        _both(0.85, 1.2, PEERS, "the best peer"),
    ),
    Row(
        "cold-far",
        "One cold shard, 30 ms away, 40 MiB/s a connection",
        partial(cold.one_shard, far=True),
        "MiB/s",
        _both(1, 1.5, PEERS, "the best peer"),
    ),
    Row(
        "cold-fresh",
        "One cold shard of 192 MiB, 30 ms away, from a fresh daemon",
        cold.from_a_fresh_daemon,
        "MiB/s",
        (
            Target("must", FOUR, 1, (RCLONE_TUNED,), "tuned rclone"),
            Target("aim", OURS, 1, (RCLONE_TUNED,), "tuned rclone, by default"),
        ),
    ),
    Row(
        "late",
        "Cold random 16 KiB, 1% of replies 2 s late: p99.9",
        cold.with_late_replies,
        "ms",
        _both(0.2, 0.1, (cold.DIRECT,), "a direct reader", at_most=True),
    ),
    Row("failing-random", "Cold random 16 KiB, 10% of replies fail", cold.failing_random, "reads/s", _FAILING),
    Row("failing-whole", "Cold whole shard, 10% of replies fail", cold.failing_whole, "MiB/s", _FAILING),
    Row(
        "silent",
        "Warm 16 KiB with --revalidate 1s, origin silent",
        outage.cached_reads,
        "reads/s",
        tuple(Target("must", silent, 0.9, (usual,), "its usual rate") for silent, usual in outage.PAIRS),
    ),
    Row(
        "traffic",
        "Origin bytes on healthy links",
        traffic.origin_bytes,
        "x the files'",
        tuple(Target("must", name, 1.03, label="x the files'", at_most=True) for name in traffic.SETUPS),
    ),
    _mounted_slices("mount-aligned", 16, 0, 1.25),
    _mounted_slices("mount-unaligned", 16, 6002, 2.25),
    _mounted_slices("mount-64kib", 64, 6002, 1.5),
    Row(
        "mount-slices",
        "Mount, warm mapped 16 KiB slices",
        mounts.warm_slices,
        "reads/s",
        (Target("must", OURS, 1, (RCLONE_MOUNT,), "rclone"),),
    ),
    Row(
        "mount-stream",
        "Mount, a warm sequential read",
        mounts.warm_stream,
        "MiB/s",
        (Target("must", OURS, 1, PEERS, "the best peer"),),
    ),
    Row(
        "mount-requests",
        "Mount, 20,000 files of 100 KiB: requests",
        mounted_datasets.requests_a_file,
        "a file",
        tuple(
            Target("must", series(step, OURS), most, label="a file", at_most=True)
            for step, most in zip(mounted_datasets.STEPS, (0.01, 1.05, 0.05), strict=True)
        ),
    ),
    _mounted_epoch("mount-small-cold", "20,000 files of 100 KiB, first", mounted_datasets.small_cold, "µs a file", 1),
    _mounted_epoch("mount-small-warm", "20,000 files of 100 KiB, later", mounted_datasets.small_warm, "µs a file", 1),
    _mounted_epoch("mount-npz-cold", "whole .npz files, first", mounted_datasets.npz_cold, "s a GiB", 1.5),
    _mounted_epoch("mount-npz-warm", "whole .npz files, later", mounted_datasets.npz_warm, "s a GiB", 0.75),
    Row(
        "mount-busiest",
        "Mount, four servers and 32 readers: the busiest process's share of the CPU",
        mounted_datasets.busiest,
        "%",
        (Target("must", FOUR, 40, label="%", at_most=True),),
    ),
    Row(
        "mount-weights",
        "Mount, a cold safetensors file of 1 GiB, 30 ms away",
        mounted_datasets.weights,
        "s",
        (Target("must", OURS, 1.25, (S5CMD,), "s5cmd and a local load", at_most=True),),
    ),
    Row(
        "metrics",
        "Slowest /metrics reply",
        warm.metrics_under_load,
        "ms",
        tuple(Target("must", load, 250, label="ms", at_most=True) for load in (warm.UNDER_SMALL, warm.UNDER_WHOLE)),
    ),
    Row(
        "tars",
        "TarDataset, tars ten times the cache: origin bytes in the second epoch",
        epochs.tar_traffic,
        "x the samples'",
        _both(1.5, 1.2, (), "x the samples'", epochs.SAMPLES, at_most=True),
    ),
    Row(
        "mixture-wait",
        "A cold mixture, 50 ms away: the trainer's wait",
        mixture.waiting,
        "%",
        (Target("must", OURS, 1, label="%", at_most=True),),
    ),
    Row(
        "mixture-bytes",
        "A cold mixture, 50 ms away: origin bytes",
        mixture.traffic,
        "x the pages read",
        (Target("must", OURS, 1.1, label="x the pages read", at_most=True),),
    ),
    Row(
        "mixture-resume",
        "A cold mixture, 50 ms away: the first batch after a resume",
        mixture.first_batch,
        "s",
        (Target("must", OURS, 1, (MOSAICML,), MOSAICML, at_most=True),),
    ),
    Row(
        "eviction",
        "Hits with half a reshuffled corpus cached, simulated",
        epochs.hits,
        "%",
        _both(42, 49, (), "%", epochs.LEAST),
    ),
    Row("growth", "Growth", growth.measure, targets=_GROWTH),
    Row(
        "million",
        "A million objects",
        growth.million,
        targets=(
            *_both(500, 250, (), "MiB", series(growth.MEMORY, growth.MILLION), at_most=True),
            *(Target("must", series(ready, growth.MILLION), 5, label="s", at_most=True) for ready in growth.READY),
        ),
        by_default=False,
    ),
    FAULTS,
)
WARM = ("client-1", "client-8", "requests", "wrk", "curl", "client-1mib", "silent", "mount-slices", "mount-stream")
WARM += ("http-cpu",)
"""Their `measure` takes `other`, a checkout, and then has the two checkouts as its only contestants."""
