"""A run starts fresh and stays fixed, on virtual time."""

import asyncio
import contextlib
import fcntl
import os
import sys
import tempfile

import pytest

import rangefetch
from rangefetch.engine.reader import Reader
from rangefetch.engine.run_versions import RunVersions
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE
from rangefetch.stats import ACCOUNT, Account, Tally
from tests.faults.shards import Shard, assert_same
from tests.simulation.loop import now, until


@pytest.fixture
def record():
    with tempfile.TemporaryFile() as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        yield file


class Run:
    """As the daemon of `node` knows it. Another daemon is given the same `record`."""

    def __init__(self, node, record, began=None):
        self.core, self.tally = node.core, Tally()
        self.began = node.core.clock.wall() if began is None else began
        self.versions = RunVersions(self.began, os.dup(record.fileno()))
        self._reader = Reader(node.core.settings.deadline, run=self.versions)

    async def fetch(self, shard, page):
        reads, span = self.core.reads, (page * PAGE, (page + 1) * PAGE)

        async def respond(handle):
            return b"".join(await reads.read(handle, self._reader, *span))

        token = ACCOUNT.set(Account(self.tally, self.began))
        try:
            return await reads.serve(self.core.resolver.resolve(shard.url), self._reader, span, None, respond)
        finally:
            ACCOUNT.reset(token)

    async def read(self, shard, page, content=None):
        assert_same(await self.fetch(shard, page), (content or shard.content)[page * PAGE : (page + 1) * PAGE])

    async def has_written(self, shard):
        await self.core.versions.overwritten(target := self.core.resolver.resolve(shard.url))
        self.versions.release(target.key, shard.url)

    async def is_told_of_the_change(self, shard, page):
        with pytest.raises(rangefetch.ObjectChanged, match="This run"):
            await self.fetch(shard, page)


async def test_a_run_gets_the_origins_version_although_the_cached_one_is_not_due(world, record):
    shard, node = Shard(world.origin()), await world.node(revalidate="1h")
    await node.read(shard)
    await asyncio.sleep(1)
    shard.replace()
    await Run(node, record).read(shard, 5)


async def test_a_first_read_does_not_rely_on_what_another_reader_has_confirmed_since_the_run_began(world, record):
    shard, node = Shard(world.origin()), await world.node()
    run = Run(node, record)
    await node.read(shard)
    shard.replace()
    await run.read(shard, 5)


async def test_what_the_runs_own_job_has_fetched_is_not_confirmed_again(world, record):
    shard, node = Shard(origin := world.origin()), await world.node()
    run = Run(node, record)
    token = ACCOUNT.set(Account(run.tally, run.began))
    job = await node.submit([(shard.url, 0, WHOLE)])
    ACCOUNT.reset(token)
    await until(lambda: not job.live)
    origin.clear_log()
    await run.read(shard, 5)
    assert not origin.requests


async def test_a_run_that_writes_the_same_bytes_again_fails_no_read_of_another(world, record):
    shard, node = Shard(world.origin()), await world.node()
    with tempfile.TemporaryFile("a+b") as another:
        reader, writer = Run(node, record), Run(node, another)
        await reader.read(shard, 5)
        await writer.has_written(shard)
        await reader.read(shard, 40)
        await writer.read(shard, 41)


async def test_a_run_gets_each_of_its_writes_at_once_and_never_the_earlier_bytes_in_an_outage(world, record):
    shard, run = Shard(origin := world.origin()), Run(await world.node(deadline="1h"), record)
    contents = [shard.content, (shard.replace(), shard.content)[1]]
    for turn in range(10):
        shard.content = origin.objects[shard.key] = contents[turn % 2]
        await run.has_written(shard)
        began = now()
        await run.read(shard, 5)
        assert now() - began < 0.5
    shard.replace()
    await run.has_written(shard)
    origin.stop()
    asyncio.get_running_loop().call_later(600, origin.start)
    await run.read(shard, 5)
    origin.objects.clear()
    await run.has_written(shard)
    with pytest.raises(rangefetch.NotFound):
        await asyncio.wait_for(run.read(shard, 5), 0.5)


async def test_a_version_is_confirmed_once_for_a_run_however_long_that_lasts(world, record):
    shard, node = Shard(origin := world.origin()), await world.node(revalidate="1s")
    await node.read(shard)
    await asyncio.sleep(0.5)
    origin.clear_log()
    run = Run(node, record)
    await asyncio.gather(*(run.read(shard, 5) for _ in range(8)))
    await asyncio.sleep(3600)
    await run.read(shard, 5)
    assert len(origin.requests) == 1


@pytest.mark.parametrize("change", ["replaced", "removed"])
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("seen_by_another", [False, True])
async def test_a_run_gets_its_version_or_an_error(world, record, change, restarts, seen_by_another):
    shard, node = Shard(origin := world.origin()), await world.node(revalidate="1s")
    run, old = Run(node, record), shard.content
    await run.read(shard, 5)
    await asyncio.sleep(5)
    shard.replace() if change == "replaced" else origin.objects.clear()
    if seen_by_another:
        with contextlib.suppress(rangefetch.NotFound):
            assert (await node.open(shard.url)).version.validators[""].etag == shard.content.tag
    if restarts:
        run = Run(await world.restart(node, away=5), record, run.began)
    await run.read(shard, 5, old)
    await run.is_told_of_the_change(shard, 40)
    await run.is_told_of_the_change(shard, 41)


async def test_a_run_keeps_to_its_version_when_the_cache_has_been_lost(world, record):
    shard = Shard(world.origin())
    await (run := Run(await world.node(), record)).read(shard, 5)
    await Run(await world.node(), record, run.began).read(shard, 6)
    shard.replace()
    await Run(await world.node(), record, run.began).is_told_of_the_change(shard, 5)


async def test_two_runs_on_one_daemon_each_keep_their_own_version(world, record):
    shard, node = Shard(world.origin()), await world.node()
    first, old = Run(node, record), shard.content
    await first.read(shard, 5)
    await asyncio.sleep(1)
    shard.replace()
    with tempfile.TemporaryFile("a+b") as another:
        second = Run(node, another)
        for _ in range(2):
            await second.read(shard, 5)
            await first.read(shard, 5, old)


async def test_with_the_origin_down_a_run_reads_the_cached_version_and_counts_it_as_unconfirmed(world, record):
    shard, node = Shard(origin := world.origin()), await world.node()
    await node.read(shard)
    await asyncio.sleep(1)
    origin.stop()
    run = Run(node, record)
    await run.read(shard, 5)
    await run.read(shard, 5)
    assert run.tally.counts["unconfirmed"] == 1


async def test_a_pinned_version_is_not_confirmed(world, record):
    shard, node = Shard(origin := world.origin()), await world.node()
    await node.pin(shard.url)
    await asyncio.sleep(1)
    old = shard.content
    shard.replace()
    origin.clear_log()
    await Run(node, record).read(shard, 5, old)
    assert not origin.requests


async def test_a_cold_run_has_no_hits_and_a_second_pass_has_only_hits(world, record):
    shards, run = [Shard(origin) for origin in [world.origin()] * 3], Run(await world.node(), record)
    for hits in (0, 6 * PAGE):
        for shard in shards:
            await run.read(shard, 30)
            await run.read(shard, 9)
        await asyncio.sleep(1)
        assert run.tally.counts["hit_bytes"] == hits
    assert run.tally.counts["read_bytes"] == 12 * PAGE


def test_the_first_entry_decides_between_two_daemons_until_it_is_released(record):
    old, new = (RunVersions(0, os.dup(record.fileno())) for _ in range(2))
    key = "ab" * 12
    old.keep(key + "01" * 8)
    new.keep(key + "02" * 8)
    assert old.version_of(key) == new.version_of(key) == key + "01" * 8
    new.release(key, "")
    assert old.version_of(key) == ""


def test_a_million_versions_are_all_kept_in_40_bytes_each(record):
    record.write(entries := os.urandom(20 * 1_000_000))
    record.flush()
    versions = RunVersions(0, os.dup(record.fileno()))
    versions.catch_up()
    for at in range(0, len(entries), 20 * 997):
        assert versions.version_of(entries[at : at + 12].hex()) == entries[at : at + 20].hex()
    assert sum(map(sys.getsizeof, [versions._buckets, *versions._buckets, *versions._buckets.values()])) < 40_000_000
