"""The timed loops. Each runs in a new process, and raises Failed if it is given a wrong byte."""

import asyncio
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import uvloop

from benchmarks import machine, readers
from benchmarks.processes import cpu_used
from benchmarks.shards import SMALL, Failed, MiB

_BATCH = 32
_PIECE = 4 * MiB


def check(got, truth, read):
    if got != truth(*read):
        raise Failed("wrong bytes in shard {} at offset {}, length {}".format(*read))


def steady(barrier, opener, shards, length, shift, seed, seconds):
    """Random reads for a fixed time. Returns their number, and when they began and ended.

    Comparing 16 KiB takes about as long as the fastest ways take to read it. So every read of the warm-up is
    compared, and one in each batch under the clock.
    """
    read, truth, plan = opener(), readers.pread(shards.paths), shards.plan(length, seed, shift)
    batches = itertools.cycle([plan[at : at + _BATCH] for at in range(0, len(plan), _BATCH)])
    end = time.monotonic() + seconds / 2
    for number, wanted in enumerate(itertools.cycle(plan[::-1])):
        check(read(*wanted), truth, wanted)
        if number >= _BATCH and time.monotonic() > end:
            break
    barrier.wait()
    count, start = 0, time.monotonic()
    while (now := time.monotonic()) < start + seconds:
        for index, offset, size in (batch := next(batches)):
            got = read(index, offset, size)
        check(got, truth, batch[-1])
        count += len(batch)
    return count, start, now


def from_the_start(_, opener, shards, length, seed, seconds):
    """As `steady`, with no warm-up. Returns reads a second."""
    read, truth, plan = opener(), readers.pread(shards.paths), itertools.cycle(shards.plan(length, seed))
    count, start = 0, time.monotonic()
    while (now := time.monotonic()) < start + seconds:
        for wanted in itertools.islice(plan, _BATCH):
            got = read(*wanted)
        check(got, truth, wanted)
        count += _BATCH
    return count / (now - start)


def each_once(barrier, opener, shards, plan, threads):
    """These reads, from threads."""
    read, truth = opener(), readers.pread(shards.paths)
    barrier.wait()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda wanted: check(read(*wanted), truth, wanted), plan))


def in_threads(read, reads, count, received):
    def work():
        for wanted in reads:
            received(wanted, read(*wanted))

    with ThreadPoolExecutor(count) as pool:
        for future in [pool.submit(work) for _ in range(count)]:
            future.result()


def in_tasks(read, reads, count, received):
    async def work():
        for wanted in reads:
            received(wanted, await read(*wanted))

    async def gather():
        await asyncio.gather(*(work() for _ in range(count)))

    uvloop.run(gather())


def cpu_of_reads(*arguments):
    return sum(cpu_by_process(*arguments))


def cpu_by_process(_, opener, run, shards, warm_up, plan, concurrency, daemon_pid):
    """The CPU seconds of this process, then of the daemon's, if any. Every read is compared, which is not counted.

    `run` is `in_threads` or `in_tasks`.
    """
    read, truth, comparing = opener(), readers.pread(shards.paths), []

    def compare(wanted, got):
        start = time.thread_time()
        check(bytes(got), truth, wanted)
        comparing.append(time.thread_time() - start)

    run(read, iter(warm_up), concurrency, compare)
    comparing.clear()
    with cpu_used(daemon_pid) if daemon_pid else contextlib.nullcontext({}) as used:
        start = time.process_time()
        run(read, iter(plan), concurrency, compare)
        own = time.process_time() - start - sum(comparing)
    return [own, *used.values()]


def scattered(_, opener, shards, count, threads, seed):
    """Small reads from threads, none of them repeated. Returns the seconds of each read, and of them all."""
    read, truth = opener(), readers.pread(shards.paths)

    def timed(wanted):
        start = time.perf_counter()
        got = read(*wanted)
        seconds = time.perf_counter() - start
        check(got, truth, wanted)
        return seconds

    plan = shards.plan(SMALL, seed)[:count]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(timed, [(-1, offset, SMALL) for offset in reversed(range(0, MiB, SMALL))]))
        start = time.perf_counter()
        return list(pool.map(timed, plan)), time.perf_counter() - start


@contextlib.contextmanager
def download(url):
    with contextlib.closing(readers.connect(url)) as connection:
        connection.request("GET", urlsplit(url).path)
        response = connection.getresponse()
        if response.status != 200:
            raise Failed(f"{url} answered {response.status}, not 200")
        yield response


def whole(_, open_stream, urls, shards, give_up=True):
    """Read the shards in turn, and compare every byte once the clock has stopped. Returns bytes a second.

    With `give_up`, a reader that has less than a fifth after two seconds is stopped. It is rated at its best
    moment, because it may hold bytes that were fetched and not yet read.
    """
    total = shards.count * shards.size
    memory = memoryview(machine.touched_memory(total))
    machine.prepare_free_memory(total)
    with open_stream(urls[-1]) as stream:
        stream.read(SMALL)
    start, best = time.perf_counter(), 0.0
    with contextlib.closing(_pour(open_stream, urls[:-1], shards.size, memory)) as progress:
        for filled in progress:
            seconds = time.perf_counter() - start
            best = max(best, filled / seconds)
            if give_up and seconds > 2 and filled < total / 5:
                break
    truth = readers.pread(shards.paths)
    for at in range(0, filled, MiB):
        got = bytes(memory[at : min(at + MiB, filled)])
        check(got, truth, (*divmod(at, shards.size), len(got)))
    return total / seconds if filled == total else best


def _pour(open_stream, urls, size, memory):
    """Yields how much has arrived, at first in small steps so that a crawling reader is noticed."""
    filled = 0
    for end, url in zip(itertools.count(size, size), urls):
        with open_stream(url) as stream:
            while filled < end:
                step = min(max(filled // 4, SMALL), _PIECE, end - filled)
                if not (count := stream.readinto(memory[filled : filled + step])):
                    raise Failed(f"{url} ended {end - filled} bytes early")
                filled += count
                yield filled
