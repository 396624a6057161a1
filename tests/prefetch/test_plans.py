import asyncio
import itertools
import random

import numpy as np
import pytest

import rangefetch
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.policy import Claim, Policy
from rangefetch.cache.record import Record
from rangefetch.prefetch import following
from rangefetch.prefetch.window import Step, Window
from rangefetch.ranges import PAGE
from tests.formats.archives import archive
from tests.prefetch import virtual
from tests.simulation.loop import until
from tests.support.jobs import MiB, call, ended, shards
from tests.support.waiting import wait_until


class Run:
    """Random pages of four shards, and a record of which of them the origin has been asked for."""

    def __init__(self, origin, count):
        self.origin, self.files = origin, shards(origin, 4, 32 * MiB)
        every = [(url, at, PAGE) for url in self.files for at in range(0, 32 * MiB, PAGE)]
        self.reads = random.Random(5).sample(every, count)
        self._asked, self._seen = set(), 0

    def asked(self):
        for request in self.origin.requests[self._seen :]:
            self._seen += 1
            self._asked |= {(self.origin.url(request.key), at, PAGE) for at in range(*request.span(1 << 40), PAGE)}
        return self._asked

    async def await_ahead(self, number):
        await until(lambda: self.reads[number] in self.asked())

    def expected(self, number):
        url, at, count = self.reads[number]
        return self.files[url][at : at + count]

    async def read(self, node, number):
        assert await node.fetch(*self.reads[number]) == self.expected(number)


@pytest.fixture
def small(start_daemon):
    return start_daemon("--max-size", "4MiB")


@pytest.mark.parametrize("by", ["http", "client"])
def test_a_plan_twice_the_cache_stays_ahead_of_its_reader(origin, small, by):
    run, client = Run(origin, 512), small.client()
    plan = client.prefetch(iter(run.reads))
    wait_until(lambda: run.reads[60] in run.asked())
    assert not run.asked() & set(run.reads[100:])
    for number, (url, at, count) in enumerate(run.reads):
        wait_until(lambda n=number: run.reads[n] in run.asked(), f"read {number} to be fetched", interval=0.002)
        header = {"Range": f"bytes={at}-{at + count - 1}"}
        assert (client.read(url, at, count) if by == "client" else small.get(url, header).body) == run.expected(number)
    assert ended(small, plan.id)["state"] == "done"
    assert origin.bytes_sent <= 1.2 * 512 * PAGE


async def test_a_plan_twice_the_cache_stays_ahead_of_workers_that_read_out_of_order(world):
    run, node, chance = Run(world.origin(), 512), await world.node(max_size="4MiB"), random.Random(6)
    plan = await node.submit(run.reads, "plan")
    await run.await_ahead(60)
    assert not run.asked() & set(run.reads[100:])
    for number in sorted(range(512), key=lambda n: n + chance.uniform(0, 20)):
        await run.await_ahead(number)
        await run.read(node, number)
    assert (await virtual.ended(plan))["state"] == "done"
    assert run.origin.bytes_sent <= 1.2 * 512 * PAGE


async def test_a_plan_at_its_end_waits_five_seconds_for_slower_workers(world):
    run, node = Run(world.origin(), 10), await world.node()
    plan = await node.submit(run.reads, "plan")
    await run.await_ahead(9)
    await run.read(node, 9)
    for seconds, state in ((4.9, "running"), (0.2, "done")):
        await asyncio.sleep(seconds)
        await plan.refresh()
        assert plan.state == state


def test_a_spent_page_that_repeats_in_the_plan_is_not_the_next_to_go():
    ledger, window, record = Ledger(float), Window(), Record("a" * 40, MiB, "http://origin/part", "")
    policy = Policy(ledger, lambda: MiB, float)
    policy.wanted.append(window.covers)
    ledger.resize(record, 0, MiB)
    for position, page in enumerate((0, 2)):
        window.add(Step(position, 0, record.key, page * PAGE, page * PAGE + PAGE))
    for _, start, end in window.retire(everything=True):
        policy.mark_consumed(record, start, end)
    window.add(Step(2, 0, record.key, 10, 20))
    assert policy.victim(PAGE, None, Claim.AHEAD)[1:3] == (2 * PAGE, 3 * PAGE)


async def test_a_plan_finds_a_reader_that_starts_far_into_it_and_is_not_misled_by_one_read(world):
    run, node = Run(world.origin(), 6000), await world.node(max_size="4MiB")
    plan = await node.submit(run.reads, "plan")
    await run.await_ahead(60)
    for number in 5000, 0, 60, 1, 2:
        await run.read(node, number)
    await plan.refresh()
    assert plan.describe()["position"] == 2

    for number in range(3000, 3003):
        await run.read(node, number)
    for number in range(3003, 3200):
        await run.await_ahead(number)
        await run.read(node, number)
    assert not run.asked() & set(run.reads[300:3000])

    for number in range(1000, 1003):
        await run.read(node, number)
    await run.await_ahead(1040)


def test_a_plan_follows_whole_shards_that_are_each_larger_than_its_window(origin, start_daemon):
    daemon, files = start_daemon("--max-size", "24MiB"), shards(origin, 4, 20 * MiB)
    plan = daemon.client().prefetch([(url, 0, len(content)) for url, content in files.items()])
    for number, (url, content) in enumerate(files.items()):
        wait_until(lambda key=f"part-{number}": any(request.key == key for request in origin.requests))
        assert daemon.get(url).body == content[:]
    assert ended(daemon, plan.id)["state"] == "done"


def test_an_endless_plan_is_taken_lazily_and_ends_when_cancelled(origin, small):
    run, taken = Run(origin, 2000), itertools.count()
    endless = (read for read, _ in zip(itertools.cycle(run.reads), taken))
    with small.client().prefetch(endless) as plan:
        wait_until(lambda: not call(small, "GET", f"/-/jobs/{plan.id}")["wants_more"])
    plan.wait()
    assert next(taken) < 400_000
    assert ended(small, plan.id)["state"] == "cancelled"
    assert call(small, "GET", "/-/jobs")["plans"] == []


async def test_a_plan_that_nobody_follows_expires_after_an_hour(world):
    node = await world.node()
    await node.core.tasks.stop(["watcher", "upkeep", "scrub"])  # An hour of their turns would take seconds.
    plan = await node.submit(Run(world.origin(), 10).reads, "plan")
    await asyncio.sleep(3599)
    assert plan.state == "running"
    await asyncio.sleep(2)
    assert plan.describe()["state"] == "expired"


async def test_an_attended_plan_lasts_as_long_as_its_sender_asks_about_it(world):
    node = await world.node()
    await node.core.tasks.stop(["watcher", "upkeep", "scrub"])
    plan = await node.submit(Run(world.origin(), 10).reads, "plan", attended=True)
    for _ in range(300):
        await asyncio.sleep(14)
        await node.core.jobs.refresh_plans(plan.id)
    assert plan.state == "running"
    for _ in range(17):
        await asyncio.sleep(1)
        await node.core.jobs.refresh_plans("")  # Somebody watches the list.
    assert plan.state == "expired"


async def test_a_plan_that_a_daemon_leaves_behind_has_expired_and_was_not_cancelled(world):
    node = await world.node()
    plan = await node.submit(Run(world.origin(), 10).reads, "plan")
    await node.core.tasks.stop(["plan"])
    assert (await virtual.ended(plan))["state"] == "expired"


async def test_one_rank_s_reads_do_not_make_another_s_plan_look_for_its_reader(world, monkeypatch):
    run, node, searches = Run(world.origin(), 400), await world.node(), []
    monkeypatch.setattr(following, "locate", lambda *given: searches.append(given))
    for rank in range(2):
        await node.submit(run.reads[rank::2], "plan")
    await run.await_ahead(399)
    for step in range(0, 40, 8):
        for number in (*range(step, step + 8, 2), *range(step + 1, step + 8, 2)):
            await run.read(node, number)
        await asyncio.sleep(3)
    assert not searches


def test_what_cannot_be_fetched_is_passed_over_and_what_is_no_read_is_an_error(origin, daemon):
    url, client = origin.add("a", bytes(100)), daemon.client()
    client.prefetch([(origin.url("missing"), 0, 10), (url, 1 << 40, 1 << 60), (url, 5, 0)])
    good = origin.add("b", b"data")
    client.prefetch([(origin.url("missing"), 0, 10), (good, np.int64(0), np.uint8(4))])
    wait_until(lambda: any(request.key == "b" for request in origin.requests))
    assert ended(daemon, client.prefetch([]).id)["state"] == "done"

    for bad in (url, -1, 1), (url, 0, 1.5), (url, 0), url + "?secret", (None, 0, 1), (url, 1 << 63, 1):
        with pytest.raises(rangefetch.Invalid, match="is not a read") as caught:
            client.prefetch([bad])
        assert "secret" not in str(caught.value)
    with pytest.raises(rangefetch.Invalid, match="no source called 'typo'"):
        client.prefetch([("typo://a", 0, 1)])
    late = client.prefetch(itertools.chain([(url, 0, 1)] * 5000, [(url, -1, 1)]))
    with pytest.raises(rangefetch.Invalid, match="is not a read"):
        late.wait()


def test_a_dataset_prefetches_in_a_samplers_order(origin, daemon):
    shard = origin.add_virtual("tokens.npy", 64 * MiB)
    dataset = rangefetch.TokenDataset([origin.url("tokens.npy")], 4096, "uint32", client=daemon.client())
    order = random.Random(7).sample(range(1, len(dataset)), 50)
    plan = dataset.prefetch(order)
    wait_until(lambda: call(daemon, "GET", f"/-/jobs/{plan.id}")["fetched_bytes"] == 50 * PAGE)
    origin.stop()
    assert all(dataset[n].tobytes() == shard[n * PAGE : n * PAGE + PAGE] for n in order)


def test_a_tar_dataset_prefetches_a_batch_samplers_order_and_no_more(origin, daemon):
    chance = random.Random(8)
    samples = [chance.randbytes(20 * PAGE) for _ in range(40)]
    urls = [origin.add(f"{at}.tar", archive({f"{n}.bin": samples[n] for n in range(at, at + 20)})) for at in (0, 20)]
    dataset = rangefetch.TarDataset(urls, client=daemon.client())
    assert daemon.cli("cache", "rm", "--all").returncode == 0  # Indexing has read them.
    origin.clear_log()
    batches = [[31, 4], [17, 22], [39, 0]]
    plan = dataset.prefetch(iter(batches))
    wait_until(lambda: daemon.metric("rangefetch_cache_size_bytes") >= 6 * 20 * PAGE and not origin.active)
    assert origin.bytes_sent <= 1.2 * 6 * 20 * PAGE
    assert all(dataset[n]["bin"] == samples[n] for batch in batches for n in batch)
    assert origin.bytes_sent <= 1.2 * 6 * 20 * PAGE
    assert ended(daemon, plan.id)["state"] == "done"
