"""Processes read and compare while the origin misbehaves, the cache rots, and the daemon, shards and a disk die.

    python -m tests.soak --seconds 600

It fails on any wrong byte, on any failed read by Client or mount, on a traceback in the daemon's log, and unless the
descriptors, tasks and bytes in flight of all its processes come back to rest. Plain HTTP readers have no retries, so a
kill may break their reads, but must not falsify them. The last daemon, and half of its shards, live through the final
third of the run, so that a leak has time to show.
"""

import argparse
import glob
import http.client
import json
import mmap
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext, suppress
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
PICTURES = [Virtual(f"soak/{n:03}.jpg", 30_000 + 401 * n) for n in range(300)]
CACHE = 96 * MIB
GAUGES = ("descriptors", "tasks", "bytes_in_flight")
DISKS = 3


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
        """Long enough to be fetched in several requests at once."""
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

    def read_picture(self):
        content = self.chance.choice(PICTURES)
        with open(self.folder / Path(content.key).name, "rb") as file:
            self.compare("small file", file.read(), content, 0, len(content))
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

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
        ways = [self.read, self.read_many, self.read_file, self.read_far, self.read_over_http]
        mounted = [self.read_mounted, self.read_picture]
        while time.time() < until and len(self.problems) < 10:
            started = time.monotonic()
            try:
                self.chance.choices(ways + mounted, [80, 4, 1, 0.2, 15, *2 * [20 if self.folder else 0]])[0]()
            except Exception as error:
                self.counts["failed reads"] += 1
                self.problems.append(f"{type(error).__name__}: {error}")
            self.slowest = max(self.slowest, time.monotonic() - started)
        self.client.close()
        return self.counts, self.problems, self.slowest


class Disk:
    """A cache folder that is removed, or replaced by a file. It comes back as it was, or empty."""

    def __init__(self, folder):
        self.folder, self._hidden = folder, folder.with_name(f"{folder.name}-away")
        self.is_away = False

    def _force(self, step):
        """The daemon makes a missing folder again, perhaps just before the step."""
        for _ in range(100):
            with suppress(OSError):
                return step()
            shutil.rmtree(self.folder, ignore_errors=True)
        return step()

    def lose(self, chance):
        if not self.folder.exists():
            return
        self.folder.rename(self._hidden)
        self.is_away = True
        if chance.random() < 0.7:
            self._force(lambda: self.folder.touch(exist_ok=False))
        if chance.random() < 0.4:
            shutil.rmtree(self._hidden, ignore_errors=True)

    def bring_back(self):
        if self.is_away and self.folder.is_file():
            self.folder.unlink()
        if self.is_away and self._hidden.exists():
            self._force(lambda: self._hidden.rename(self.folder))
        self.is_away = False


def stored(disks, pattern="objects/*/*.seg"):
    return sorted(Path(path) for disk in disks for path in glob.glob(f"{disk.folder}/rangefetch-store/{pattern}"))


def misbehave(daemon, disks, origin, mount, seconds, chance, counts):
    started, spared = time.monotonic(), None
    next_kill, next_outage, back_at = chance.uniform(2, 4), chance.uniform(3, 8), 0
    next_shard_kill, next_freeze, next_disk_change = 1, chance.uniform(4, 6), chance.uniform(1, 3)
    while (now := time.monotonic() - started) < seconds:
        time.sleep(0.1)
        assert daemon.process.poll() is None, f"the daemon died by itself:\n{daemon.log[-5000:]}"
        if files := stored(disks):
            with suppress(NotADirectoryError):
                damage.at_random(chance.choice(files), chance)
            counts["cache files damaged"] += 1
        if mount and chance.random() < 0.03:
            freezes = chance.random() < 0.1
            hit = mount.kill_server(signal.SIGSTOP if freezes else signal.SIGKILL, chance.choice)
            counts["mount servers frozen" if freezes else "mount servers killed"] += hit
        if now > next_outage:
            origin.stop()
            counts["outages"] += 1
            back_at, next_outage = now + chance.uniform(0.5, 5), now + chance.uniform(20, 60)
        elif now > back_at:
            origin.start()
        if now > next_disk_change:  # The first disk begins with the catalog.
            disks[0].bring_back() if disks[0].is_away else disks[0].lose(chance)
            counts["disks lost"] += disks[0].is_away
            next_disk_change = now + chance.uniform(0.5, 8)
        if next_kill < now < seconds * 2 / 3:
            with suppress(OSError, http.client.HTTPException), closing(daemon.connect("socket", 2)) as connection:
                connection.request("GET", "/-/status")  # A frozen shard may hold it.
                counts["corruptions counted"] += json.load(connection.getresponse())["cache"]["corruptions"]
            shards = children_of(daemon.pid)
            daemon.kill()
            wait_until(lambda shards=shards: not any(map(is_alive, shards)), "the shards to end with the daemon")
            daemon.start()
            counts["kills"] += 1
            next_kill = time.monotonic() - started + chance.uniform(0.2, 12)
        shards = children_of(daemon.pid)
        if spared is None and now > seconds * 2 / 3:  # Only now does a daemon surely live to notice a frozen shard.
            spared, next_freeze = shards[: len(shards) // 2], now
        if now > min(next_shard_kill, next_freeze) and (shards := [one for one in shards if one not in (spared or ())]):
            freezes = now > next_freeze
            with suppress(ProcessLookupError, FileNotFoundError):
                shard = chance.choice(shards)
                # A process that is frozen before it has run any of our code cannot be ended by its parent's death.
                freezes = freezes and "uvloop" in Path(f"/proc/{shard}/maps").read_text()
                os.kill(shard, signal.SIGSTOP if freezes else signal.SIGKILL)
                counts["workers frozen" if freezes else "workers killed"] += 1
            next_freeze = now + chance.uniform(15, 40) if freezes else next_freeze
            next_shard_kill = now + (12 if freezes and spared else chance.uniform(0.2, 6))
    origin.start()
    disks[0].bring_back()


def gauges(daemon, disks):
    """Of all its processes. Each keeps one descriptor for each cached file that it has used, and those are left out."""
    load, kept = daemon.status()["load"], {*stored(disks), *stored(disks, "catalog/*"), *stored(disks, "indexes/*")}
    for pid in (daemon.pid, *children_of(daemon.pid)):
        load["descriptors"] -= len(kept & {Path(os.path.realpath(link)) for link in glob.glob(f"/proc/{pid}/fd/*")})
    return {name: load[name] for name in GAUGES}


def unrest(daemon, disks, workers, rest):
    """What is not yet as it was before the run."""
    status, now, processes = daemon.status(), gauges(daemon, disks), len(children_of(daemon.pid))
    found = [f"{name} stayed at {now[name]}, not {rest[name]}" for name in GAUGES if now[name] > rest[name]]
    found += [f"{one['folder']} stayed {one['state']}" for one in status["cache"]["disks"] if one["state"] != "ok"]
    if workers > 1 and not status["workers"] == processes == workers:
        found.append(f"{status['workers']} shards are ready in {processes} processes, not {workers}")
    return found


def soak(seconds, readers, workers, seed):
    """Returns the figures and the problems."""
    counts, problems, slowest = Counter(), [], 0.0
    common, stalls = faults.Mix(0.1, seed), faults.Mix(0.002, seed + 1, ["stalls"])
    origin = Origin({content.key: content for content in CORPUS + PICTURES}, s3=True)
    daemon = Daemon("--max-size", CACHE, "--revalidate", "30s", "--workers", workers, env=origin.aws_environment)
    disks = [Disk(daemon.cache_dir), *(Disk(daemon.folder / f"disk-{number}") for number in range(1, DISKS))]
    daemon.flags += [f"--cache-dir={disk.folder}" for disk in disks[1:]]
    with origin, daemon:
        client = daemon.client()
        for number in range(8 * workers):  # A shard's first look-up opens what it keeps for good.
            daemon.get(origin.url(f"absent-{number}"), method="HEAD")
            daemon.get(f"s3://soak/absent-{number}", method="HEAD")
        origin.drop_connections()
        time.sleep(1)
        rest = gauges(daemon, disks)
        client.size(origin.url(CORPUS[0].key))
        client.close()
        origin.fault = lambda request, reply: common(request, reply) or stalls(request, reply)
        with (
            nullcontext() if why_no_fuse() else Mount(daemon, "--workers", workers, "s3://soak/") as mount,
            ProcessPoolExecutor(readers, multiprocessing.get_context("spawn")) as pool,
        ):
            until, folder = time.time() + seconds, mount and mount.folder
            team = [Reader(client, origin.base, daemon.port, folder, f"{seed} {n}") for n in range(readers)]
            runs = [pool.submit(reader.run, until) for reader in team]
            misbehave(daemon, disks, origin, mount, seconds, random.Random(seed), counts)
            for run in runs:
                its_counts, its_problems, its_slowest = run.result()
                counts.update(its_counts)
                problems += its_problems
                slowest = max(slowest, its_slowest)
        origin.fault = None
        with suppress(AssertionError):
            wait_until(lambda: not unrest(daemon, disks, workers, rest), timeout=120, interval=1)
        problems += unrest(daemon, disks, workers, rest)
        counts["corruptions counted"] += daemon.status()["cache"]["corruptions"]
        end, shards = gauges(daemon, disks), children_of(daemon.pid)
        if status := daemon.stop():
            problems.append(f"the daemon exited with {status}")
        problems += [f"the shard with pid {pid} outlived the daemon" for pid in filter(is_alive, shards)]
    if not counts["Client reads"]:
        problems.append("no read finished")
    figures = {
        "run": f"{seconds:g} s, {readers} readers, {workers} shards, {DISKS} disks, seed {seed}",
        "corpus, cache": f"{format_size(sum(map(len, CORPUS)))}, {format_size(CACHE)}",
        "bytes compared": format_size(counts["bytes"]),
        **{name: counts[name] for name in ("Client reads", "HTTP reads", "HTTP reads broken")},
        **{name: why_no_fuse() or counts[name] for name in ("mount reads", "small file reads")},
        "origin requests": len(origin.requests),
        "origin faults": ", ".join(f"{n} {kind}" for kind, n in sorted((common.injected + stalls.injected).items())),
        **{name: counts[name] for name in ("outages", "kills", "workers killed", "workers frozen", "disks lost")},
        **{name: counts[name] for name in ("mount servers killed", "mount servers frozen")},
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
    parser.add_argument("--workers", type=int, default=4, help="the daemon's shards, and the mount's servers")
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
