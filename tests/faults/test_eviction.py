"""What the cache keeps when it cannot keep everything."""

import random

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, corpus, in_parallel
from tests.support.waiting import wait_until


def epoch(client, shards, length, seed):
    """Read everything once in a new order, and return the share of bytes that the origin was not asked for."""
    origin = shards[0].origin
    reads = [(shard, offset) for shard in shards for offset in range(0, shard.size, length)]
    random.Random(seed).shuffle(reads)
    origin.clear_log()
    for shard, offset in reads:
        shard.read(client, offset, length)
    spans = [request.span(shards[0].size) for request in origin.unhedged]
    return 1 - sum(end - start for start, end in spans) / (len(reads) * length)


def on_disk(daemon):
    return sum(path.stat().st_blocks * 512 for path in daemon.segments())


def test_epochs_over_twice_the_cache_hit_40_percent_and_a_new_corpus_takes_over(start_daemon, origin):
    length, room = MIB, 32
    daemon = start_daemon("--max-size", room * MIB)
    client = daemon.client()
    large, small = corpus(origin, "large", 2 * room, MIB), corpus(origin, "small", room * 3 // 4, MIB)
    large_hits = [epoch(client, large, length, seed) for seed in range(4)]
    assert on_disk(daemon) <= room * MIB
    small_hits = [epoch(client, small, length, seed) for seed in range(3)]
    print("twice the cache:", *(f"{hit:.1%}" for hit in large_hits))
    print("new corpus:", *(f"{hit:.1%}" for hit in small_hits))
    assert min(large_hits[1:]) >= 0.4
    assert small_hits[2] >= 0.9


@pytest.mark.parametrize("limit", ["1B", "8KiB", "80KiB", "300KiB"])
def test_overlapping_readers_of_a_tiny_cache_all_get_their_bytes(start_daemon, origin, limit):
    daemon = start_daemon("--max-size", limit)
    shards = [Shard(origin, 6 * PAGE + 1, f"tiny-{name}/shard") for name in "abcd"]

    def read(seed):
        chance, client = random.Random(seed), daemon.client()
        for _ in range(25):
            chance.choice(shards).read(client, chance.randrange(4 * PAGE), chance.randrange(1, 2 * PAGE))

    in_parallel(read, range(16))
    assert daemon.metric("rangefetch_cache_corruptions_total") == 0


def test_a_prefetch_of_ten_times_the_cache_says_that_it_does_not_fit(start_daemon, origin):
    daemon = start_daemon("--max-size", "2MiB")
    shard = Shard(origin, 20 * MIB)
    result = daemon.cli("prefetch", shard.url)
    assert result.returncode == 1
    assert "20.0 MiB" in result.stderr
    assert "fit" in result.stderr
    assert origin.bytes_sent < 2 * MIB
    shard.read_all(daemon.client())


def test_a_lower_limit_holds_after_a_restart(start_daemon, origin):
    daemon = start_daemon()
    for shard in corpus(origin, "corpus", 8, MIB):
        shard.cache(daemon)
    daemon.flags += ["--max-size", "3MiB"]
    daemon.restart()
    wait_until(lambda: sum(path.exists() for path in daemon.segments()) <= 3, "the cache to shrink")


def test_eviction_deletes_nothing_but_its_own_entries(start_daemon, origin, tmp_path):
    cache, outside = tmp_path / "cache", tmp_path / "outside"
    theirs = [cache / "notes.txt", cache / "objects/00/x/0.seg", outside / "0.seg", outside / "v/0.seg"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"mine")
    (cache / "link").symlink_to(outside)
    daemon = start_daemon("--max-size", "2MiB", cache_dir=cache)
    [first] = Shard(origin, key="first/shard").cache(daemon)
    daemon.stop()
    objects = first.parents[2]
    (objects / ("ff" if first.parents[1].name != "ff" else "fe")).symlink_to(outside)
    (first.parents[1] / ("0" * len(first.parent.name))).symlink_to(outside)
    (first.parent / "1.seg").symlink_to(outside / "0.seg")
    client = daemon.start().client()

    def evicted():
        for name in "abcd":
            Shard(origin, key=f"later-{name}/shard").read_all(client)
        return not first.exists()

    wait_until(evicted, "an eviction")
    assert daemon.cli("cache", "rm", f"{origin.base}/").returncode == 0
    assert [path.read_bytes() for path in theirs] == [b"mine"] * len(theirs)
    assert sorted(path for path in outside.rglob("*") if path.is_file()) == theirs[2:]
    assert (cache / "link").is_symlink()
