"""What reads cost at the origin."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, in_parallel
from tests.support import faults
from tests.support.waiting import wait_until


@pytest.mark.parametrize("reader", ["client", "http"])
@pytest.mark.parametrize(("size", "count"), [(1 << 30, 50), (2 * MIB, 128)], ids=["a sliver", "every page"])
def test_cold_shuffled_reads_cost_their_own_bytes_and_one_request(patient, client, origin, reader, size, count):
    chance, shards = random.Random(0), [Shard(origin, size) for _ in range(4)]
    reads = [(shard, page * PAGE) for shard in shards for page in chance.sample(range(size // PAGE), count)]
    chance.shuffle(reads)
    for shard, offset in reads:
        shard.read(client, offset) if reader == "client" else shard.get(patient, offset)
    print(f"{len(reads)} reads: {origin.bytes_sent / PAGE:g} pages in {len(origin.requests)} requests")
    assert origin.bytes_sent <= 1.1 * len(reads) * PAGE
    assert len(origin.requests) <= 1.1 * len(reads)
    assert origin.connections <= 0.1 * len(reads)


@pytest.mark.parametrize("size_known", [False, True], ids=["first contact", "size known"])
def test_concurrent_misses_of_one_page_share_a_request(daemon, origin, shard, size_known):
    if size_known:
        shard.get(daemon, 40 * PAGE)
    origin.clear_log()
    origin.fault = faults.hold(answer := threading.Event())
    with ThreadPoolExecutor(32) as pool:
        reads = [pool.submit(shard.get, daemon, 5 * PAGE + 100 * number, 100) for number in range(32)]
        wait_until(lambda: daemon.status()["load"]["connections"] > 32, "every reader")
        answer.set()
        for read in reads:
            read.result()
    # A held request looks like a stall, so a slow machine may add hedges.
    assert len(origin.requests) <= 1 + daemon.metric("rangefetch_origin_hedges_total")
    assert len(origin.requests) <= 8


def test_workers_that_read_one_shard_download_it_once(patient, origin):
    shard = Shard(origin, 16 * MIB)
    in_parallel(lambda _: shard.read_all(patient.client()), range(8))
    assert origin.bytes_sent <= 1.5 * shard.size


def test_a_read_fetches_only_the_pages_that_it_lacks(patient, origin, shard):
    shard.cache(patient, 8 * PAGE, 48 * PAGE)
    origin.clear_log()
    shard.get(patient, 4 * PAGE, 56 * PAGE)
    assert origin.bytes_sent <= 13 * PAGE


def test_a_reader_that_leaves_does_not_fail_one_that_shares_its_fetch(patient, origin, shard):
    origin.fault = faults.hold(answer := threading.Event())
    quitter = patient.connect()
    quitter.request("GET", patient.address(shard.url).removeprefix(patient.base), headers={"Range": "bytes=0-99"})
    wait_until(lambda: origin.requests, "the fetch to begin")
    before = patient.status()["load"]["connections"]
    with ThreadPoolExecutor() as pool:
        read = pool.submit(shard.get, patient, 0, 100)
        wait_until(lambda: patient.status()["load"]["connections"] > before, "the second reader")
        quitter.close()
        wait_until(lambda: patient.status()["load"]["connections"] <= before, "the first reader to leave")
        answer.set()
        read.result()
