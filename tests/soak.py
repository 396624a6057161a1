"""Processes read and compare while the origin misbehaves, the cache rots, and the daemon and its workers are killed.

    python -m tests.soak --seconds 600

It fails on any wrong byte, on any failed read by Client or mount, on a traceback in the daemon's log, and unless the
daemon's descriptors, tasks and bytes in flight come back to rest. Plain HTTP readers have no retries, so a
kill may break their reads, but must not falsify them. The last daemon lives through the final third of the
run, so that a leak has time to show.
"""

import argparse
import http.client
import mmap
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from rangefetch.ranges import PAGE
from rangefetch.units import format_size
from rangefetch.urls import to_route
from tests.support import damage, faults
from tests.support.children import children_of, is_alive
from tests.support.content import Virtual
from tests.support.daemon import Daemon
from tests.support.mount import Mount, why_no_fuse
from tests.support.origin import Origin
from tests.support.waiting import wait_until

MIB = 2**20
CORPUS = [Virtual(f"soak/part-{n:02}.bin", (70 if n == 0 else 4) * MIB + 4099 * n) for n in range(32)]
CACHE = 96 * MIB
GAUGES = ("descriptors", "tasks", "bytes_in_flight", "workers")


class Reader:
    def __init__(self, client, origin_base, port, folder, seed):
        self.client, self.origin_base, self.port, self.folder = client, origin_base, port, folder
        self.chance = random.Random(seed)
        self.counts = Counter()
        self.problems = []
        self.slowest = 0.0

    def pick(self, longest):
        content = self.chance.choice(CORPUS)
        length = self.chance.choice([PAGE, self.chance.randint(1, longest)])
        offset = self.chance.randrange(len(content) - length + 1)
        offset = self.chance.choice(
            [offset, offset, offset - offset % PAGE, offset - offset % PAGE, len(content) - length]
        )
        return content, f"{self.origin_base}/{content.key}", offset, length

    def compare(self, how, got, content, offset, length):
        self.counts[f"{how} reads"] += 1
        self.counts["bytes"] += len(got)
        if got != content[offset : offset + length]:
            self.counts["wrong reads"] += 1
            self.problems.append(f"wrong bytes from {how}: {content.key} at {offset}, {len(got)} of {length}")

    def read(self):
        content, url, offset, length = self.pick(self.chance.choice([4 * PAGE] * 20 + [3 * MIB]))
        self.compare("Client", self.client.read(url, offset, length), content, offset, length)

    def read_many(self):
        picks = [self.pick(2 * PAGE) for _ in range(16)]
        for (content, _, *span), got in zip(picks, self.client.read_many([p[1:] for p in picks]), strict=True):
            self.compare("Client", got, content, *span)

    def read_file(self):
        content, url, offset, length = self.pick(2 * MIB)
        with self.client.open(url) as file:
            file.seek(offset)
            got = b"".join(file.read(min(100_000, length - done)) for done in range(0, length, 100_000))
        self.compare("Client", got, content, offset, length)

    def read_far(self):
        """Long enough to be spread over the daemon's workers."""
        content, length = CORPUS[0], self.chance.randint(8 * MIB, 32 * MIB)
        offset = self.chance.randrange(len(content) - length)
        got = b"".join(self.client.stream(f"{self.origin_base}/{content.key}", offset, length))
        self.compare("Client", got, content, offset, length)

    def read_mounted(self):
        """A failure under the mapping is SIGBUS, which ends the soak."""
        content, _, offset, length = self.pick(self.chance.choice([4 * PAGE] * 20 + [3 * MIB]))
        with open(self.folder / Path(content.key).name, "rb") as file:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)
            if self.chance.random() < 0.5:
                got = os.pread(file.fileno(), length, offset)
            else:
                with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                    got = mapped[offset : offset + length]
        self.compare("mount", got, content, offset, length)

    def read_over_http(self):
        content, url, offset, length = self.pick(self.chance.choice([4 * PAGE] * 20 + [3 * MIB]))
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        try:
            connection.request("GET", to_route(url), headers={"Range": f"bytes={offset}-{offset + length - 1}"})
            got = connection.getresponse().read()
        except (ConnectionError, http.client.HTTPException) as error:
            self.counts["HTTP reads broken"] += 1
            if got := getattr(error, "partial", b""):
                self.compare("HTTP", got, content, offset, len(got))
        else:
            self.compare("HTTP", got, content, offset, length)
        finally:
            connection.close()

    def run(self, until):
        ways = [self.read, self.read_many, self.read_file, self.read_far, self.read_over_http, self.read_mounted]
        while time.time() < until and len(self.problems) < 10:
            started = time.monotonic()
            try:
                self.chance.choices(ways, [80, 4, 1, 0.2, 15, 20 if self.folder else 0])[0]()
            except Exception as error:
                self.counts["failed reads"] += 1
                self.problems.append(f"{type(error).__name__}: {error}")
            self.slowest = max(self.slowest, time.monotonic() - started)
        self.client.close()
        return self.counts, self.problems, self.slowest


def misbehave(daemon, origin, mount, seconds, chance, counts):
    started = time.monotonic()
    next_kill, next_outage, back_at, next_worker_kill = chance.uniform(2, 4), chance.uniform(3, 8), 0, 0
    while (now := time.monotonic() - started) < seconds:
        time.sleep(0.1)
        assert daemon.process.poll() is None, f"the daemon died by itself:\n{daemon.log[-5000:]}"
        if files := daemon.segments():
            damage.at_random(chance.choice(files), chance)
            counts["cache files damaged"] += 1
        if mount and chance.random() < 0.03:
            counts["mount servers killed"] += mount.kill_server()
        if now > next_outage:
            origin.stop()
            counts["outages"] += 1
            back_at, next_outage = now + chance.uniform(0.5, 5), now + chance.uniform(20, 60)
        elif now > back_at:
            origin.start()
        if next_kill < now < seconds * 2 / 3:
            counts["corruptions counted"] += int(daemon.metric("rangefetch_cache_corruptions_total"))
            workers = children_of(daemon.pid)
            daemon.kill()
            wait_until(lambda workers=workers: not any(map(is_alive, workers)), "the workers to end with the daemon")
            daemon.start()
            counts["kills"] += 1
            next_kill = time.monotonic() - started + chance.uniform(0.2, 12)
        if now > next_worker_kill and daemon.metric("rangefetch_workers") and (workers := children_of(daemon.pid)):
            os.kill(chance.choice(workers), signal.SIGKILL)
            counts["workers killed"] += 1
            next_worker_kill = now + chance.uniform(0.2, 6)
    origin.start()


def gauges(daemon):
    """The daemon keeps one descriptor for each cached file that it has read, and those are left out."""
    load = daemon.status()["load"] | {"workers": len(children_of(daemon.pid))}
    opened = {Path(os.path.realpath(link)) for link in Path(f"/proc/{daemon.pid}/fd").iterdir()}
    load["descriptors"] -= len(opened & {path.resolve() for path in daemon.segments()})
    return {name: load[name] for name in GAUGES}


def soak(seconds, readers, workers, seed):
    """Returns the figures and the problems."""
    counts, problems, slowest = Counter(), [], 0.0
    common, stalls = faults.Mix(0.1, seed), faults.Mix(0.002, seed + 1, ["stalls"])
    origin = Origin({content.key: content for content in CORPUS})
    with origin, Daemon("--max-size", CACHE, "--revalidate", "30s", "--workers", workers) as daemon:
        client = daemon.client()
        daemon.get(origin.url("absent"), method="HEAD")  # The first look-up opens the catalog, for good.
        origin.drop_connections()
        time.sleep(1)
        rest = gauges(daemon)
        client.size(origin.url(CORPUS[0].key))
        client.close()
        origin.fault = lambda request, reply: common(request, reply) or stalls(request, reply)
        with (
            nullcontext() if why_no_fuse() else Mount(daemon, *(origin.url(one.key) for one in CORPUS)) as mount,
            ProcessPoolExecutor(readers, multiprocessing.get_context("spawn")) as pool,
        ):
            until, folder = time.time() + seconds, mount and mount.folder
            team = [Reader(client, origin.base, daemon.port, folder, f"{seed} {n}") for n in range(readers)]
            runs = [pool.submit(reader.run, until) for reader in team]
            misbehave(daemon, origin, mount, seconds, random.Random(seed), counts)
            for run in runs:
                its_counts, its_problems, its_slowest = run.result()
                counts.update(its_counts)
                problems += its_problems
                slowest = max(slowest, its_slowest)
        counts["corruptions counted"] += int(daemon.metric("rangefetch_cache_corruptions_total"))
        origin.fault = None
        with suppress(AssertionError):
            wait_until(
                lambda: all(now <= rest[name] for name, now in gauges(daemon).items()),
                timeout=120,
                interval=1,
            )
        end = gauges(daemon)
        problems += [f"{name} stayed at {end[name]}, not {rest[name]}" for name in GAUGES if end[name] > rest[name]]
        if status := daemon.stop():
            problems.append(f"the daemon exited with {status}")
    if not counts["Client reads"]:
        problems.append("no read finished")
    figures = {
        "run": f"{seconds:g} s, {readers} readers, {workers} workers, seed {seed}",
        "corpus, cache": f"{format_size(sum(map(len, CORPUS)))}, {format_size(CACHE)}",
        "bytes compared": format_size(counts["bytes"]),
        **{name: counts[name] for name in ("Client reads", "HTTP reads", "HTTP reads broken")},
        "mount reads": why_no_fuse() or counts["mount reads"],
        "origin requests": len(origin.requests),
        "origin faults": ", ".join(f"{n} {kind}" for kind, n in sorted((common.injected + stalls.injected).items())),
        **{name: counts[name] for name in ("outages", "kills", "workers killed", "mount servers killed")},
        **{name: counts[name] for name in ("cache files damaged", "corruptions counted")},
        "slowest call": f"{slowest:.1f} s",
        **{name.replace("_", " "): f"{rest[name]} before, {end[name]} after" for name in GAUGES},
        **{name: counts[name] for name in ("wrong reads", "failed reads")},
    }
    return figures, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--readers", type=int, default=16)
    parser.add_argument("--workers", type=int, default=4, help="the daemon's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    figures, problems = soak(options.seconds, options.readers, options.workers, options.seed)
    for name, value in figures.items():
        print(f"{name:22}{value}")
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
