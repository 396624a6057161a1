"""What comparing a store's checksums costs, on MinIO. `--write-docs` rewrites its table in RESULTS.md.

Each figure is a ratio to the same work unchecked. For large files, that is a copy stored with no checksum. A small file
would still cost its HEAD request then, so there it is a read of all but the first page.
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import botocore.session

from benchmarks import machine, report
from benchmarks.processes import cpu_used, program
from benchmarks.shards import Failed, KiB, MiB
from benchmarks.trials import interleave
from rangefetch.client.jobs import updates
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE
from tests.support import jobs
from tests.support.checksums import checksum
from tests.support.daemon import Daemon
from tests.support.environment import clean_environment
from tests.support.minio import Minio

_ROUNDS = 7
_READERS = 8
_KINDS = {"CRC64NVME": "crc64nvme", "CRC32": "crc32", "SHA-256": "sha256"}
_UNCHECKED = "unchecked"


def _prefetch(daemon, urls, content, first):
    reads = [(url, first, len(content) - first if first else WHOLE) for url in urls]
    *_, job = updates(daemon.client().control, jobs.submit(daemon, reads))
    if job["state"] != "done":
        raise Failed(f"the prefetch {job['state']}: {job['reason'] or job['errors']}")


def _read(daemon, urls, content, first):
    client, wanted = daemon.client(), content[first:]

    def read(url):
        at = 0
        for piece in client.stream(url, first, len(wanted)):
            if not wanted.startswith(piece, at):
                raise Failed(f"{url} has wrong bytes after {at}")
            at += len(piece)

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, urls))


_WORK = {
    "Prefetch 4 files of 256 MiB": (_prefetch, 4, 256 * MiB),
    "Read 4 cold files of 256 MiB": (_read, 4, 256 * MiB),
    "Prefetch 1,000 files of 112 KiB": (_prefetch, 1000, 112 * KiB),
    "Read 1,000 cold files of 112 KiB": (_read, 1000, 112 * KiB),
}


def _trial(minio, work, urls, content, first, _):
    """The seconds that it takes, and those of the daemon's CPU."""
    with Daemon(env=minio.aws_environment) as daemon:
        daemon.client().read("s3://bench/primer", 0, 1)
        os.sync()
        machine.prepare_free_memory(len(urls) * len(content))
        with cpu_used(daemon.pid) as used:
            start = time.perf_counter()
            work(daemon, urls, content, first)
            seconds = time.perf_counter() - start
    return seconds, sum(used.values())


def _measure(minio):
    minio.put("bench", "primer", b"primer")
    store = botocore.session.Session().create_client("s3", endpoint_url=minio.endpoint)

    @functools.cache
    def uploaded(kind, count, size):
        content = b"".join(random.Random(at).randbytes(min(MiB, size - at)) for at in range(0, size, MiB))
        keys = [f"{kind}/{size}/{n}" for n in range(count)]
        for key in keys:
            if kind == _UNCHECKED:
                minio.put("bench", key, content)
            else:
                sealed = {f"Checksum{kind.upper()}": checksum(kind, content)}
                store.put_object(Bucket="bench", Key=key, Body=content, **sealed)
        return [f"s3://bench/{key}" for key in keys], content

    for title, (work, *shape) in _WORK.items():
        trials = {name: (*uploaded(kind, *shape), 0) for name, kind in _KINDS.items()}
        trials[_UNCHECKED] = (*uploaded(_UNCHECKED, *shape), 0 if shape[1] > MiB else PAGE)
        samples = interleave(
            {name: functools.partial(_trial, minio, work, *one) for name, one in trials.items()}, _ROUNDS
        )
        unchecked = samples.pop(_UNCHECKED)
        for part, what in enumerate(("time", "the daemon's CPU")):
            usual = [cost[part] for cost in unchecked]
            ratios = ([cost[part] / one for cost, one in zip(each, usual, strict=True)] for each in samples.values())
            cells = (f"{statistics.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})" for each in ratios)
            yield f"{title}: {what}", f"{report.figure(statistics.median(usual))} s", *cells


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.checksums", description=__doc__)
    parser.add_argument("--write-docs", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rf-bench-") as folder, contextlib.ExitStack() as stack:
        environment = clean_environment(folder)
        os.environ.clear()
        os.environ.update(environment)
        rows = list(_measure(stack.enter_context(Minio(program("minio"), folder))))
    table = report.table(("Work", "Unchecked", *_KINDS), *rows)
    print(text := f"{table}\n\n{machine.describe().splitlines()[0]}")
    if arguments.write_docs:
        page = report.PAGE
        page.write_text(report.with_part(page.read_text(encoding="utf-8"), "checksums", text), encoding="utf-8")


if __name__ == "__main__":
    main()
