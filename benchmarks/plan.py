"""What a plan gains, and what large prefetches cost the daemon.

    python -m benchmarks.plan [--reads 4096] [--rounds 3]
    python -m benchmarks.plan --large [--urls 100000] [--ranges 10000000]

The first has one `http.client` reader make random 16 KiB reads of an origin 50 ms away: directly, and through
an empty cache half their size that has their plan. The clock starts before the plan is sent. The second
prefetches a list of small objects to its end while the daemon holds a long plan, and reads a cached page all
the while. Both print JSON, and exit with 1 if a target is missed.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time

from benchmarks import readers
from benchmarks.distant import Link, distant_origin
from benchmarks.shards import SMALL, Failed, MiB, written
from tests.support.daemon import Daemon
from tests.support.jobs import call, peak_memory
from tests.support.origin import Origin

_DIRECT_READS = 60


def _rate(read, truth, reads, began):
    for wanted in reads:
        if read(*wanted) != truth(*wanted):
            raise Failed(f"wrong bytes for {wanted}")
    return len(reads) / (time.perf_counter() - began)


def _round(shards, base, reads):
    urls, truth = [f"{base}/{name}" for name in shards.names], readers.pread(shards.paths)
    direct = readers.keep_alive(urls)
    direct(-1, 0, SMALL)
    directly = _rate(direct, truth, reads[:_DIRECT_READS], time.perf_counter())
    with Daemon("--max-size", len(reads) * SMALL // 2) as daemon:
        began = time.perf_counter()
        daemon.client().prefetch((urls[index], offset, length) for index, offset, length in reads)
        planned = _rate(readers.keep_alive([daemon.address(url) for url in urls]), truth, reads, began)
        fetched = daemon.metric("rangefetch_origin_received_bytes_total")
    if fetched < len(reads) * SMALL:
        raise Failed(f"the daemon counted only {fetched} bytes from the origin")
    return directly, planned, planned / directly, fetched / (len(reads) * SMALL)


def following(count, rounds):
    with written(4, max(4 * MiB, count * SMALL)) as shards, distant_origin(shards, Link(latency=0.050)) as base:
        results = [_round(shards, base, shards.plan(SMALL, seed)[:count]) for seed in range(rounds)]
    directly, planned, speedup, cost = zip(*results, strict=True)
    return {
        "direct_reads_per_second": round(statistics.median(directly), 1),
        "planned_reads_per_second": round(statistics.median(planned), 1),
        "speedups": [round(one, 1) for one in speedup],
        "origin_bytes_per_byte_read": round(max(cost), 3),
        "ok": statistics.median(speedup) >= 10 and max(cost) <= 1.2,
    }


def large(url_count, range_count):
    chance, waits = random.Random(0), []
    with Origin() as origin, Daemon() as daemon:
        urls = [origin.add(f"corpus/train/part-{n:06}.npy", b"tokens" * 100) for n in range(url_count)]
        big = [f"big-{n}.npy" for n in range(1000)]
        for key in big:
            origin.add_virtual(key, 1 << 32)
        big = [origin.url(key) for key in big]
        read = readers.keep_alive([daemon.address(origin.add("cached", bytes(SMALL)))])
        read(0, 0, SMALL)
        (daemon.folder / "list.txt").write_text("\n".join(urls))

        began = time.perf_counter()
        ranges = ((chance.choice(big), chance.getrandbits(18) * SMALL, SMALL) for _ in range(range_count))
        plan = daemon.client().prefetch(ranges)
        plan.wait()
        sent = time.perf_counter()
        command = [sys.executable, "-m", "rangefetch", "prefetch", daemon.folder / "list.txt"]
        with subprocess.Popen(command, env=daemon.environment, stdout=sys.stderr) as job:
            while job.poll() is None:
                asked = time.perf_counter()
                read(0, 0, SMALL)
                waits.append(time.perf_counter() - asked)
                time.sleep(0.02)
        peak, held = peak_memory(daemon), call(daemon, "GET", f"/-/jobs/{plan.id}")
        if job.returncode or (held["state"], held["reads"]) != ("running", range_count):
            raise Failed(f"the prefetch exited with {job.returncode}, and the plan is {held}")
        return {
            "seconds_to_send_the_plan": round(sent - began, 1),
            "seconds_to_prefetch": round(time.perf_counter() - sent, 1),
            "peak_mib": round(peak / MiB),
            "cached_read_ms": {
                "median": round(1000 * statistics.median(waits), 1),
                "99th": round(1000 * sorted(waits)[len(waits) * 99 // 100], 1),
                "slowest": round(1000 * max(waits), 1),
            },
            "ok": peak < 400 * MiB and max(waits) < 2,
        }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.plan", description=__doc__.partition("\n")[0])
    parser.add_argument("--large", action="store_true")
    for flag, default in ("--reads", 4096), ("--rounds", 3), ("--urls", 100_000), ("--ranges", 10_000_000):
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    result = large(given.urls, given.ranges) if given.large else following(given.reads, given.rounds)
    print(json.dumps(result, indent=2))
    sys.exit(not result["ok"])


if __name__ == "__main__":
    main()
