"""One version of an object, whichever way a reader comes."""

import asyncio
import gzip
import os

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import Shard
from tests.support import faults
from tests.support.checksums import checksum
from tests.support.gcs import Gcs

OBJECTS = "/-/gcs/storage/v1/b/public/o"


@pytest.fixture
def gcs():
    with Gcs() as gcs:
        yield gcs


@pytest.fixture
def front(gcs, start_daemon):
    return start_daemon("--allow", "gs://public", "--revalidate", "0s", env=gcs.environment())


@pytest.mark.parametrize("versioned", [False, True])
def test_a_generation_gets_its_own_bytes_or_an_error(gcs, front, versioned):
    gcs.versioned |= {"public"} if versioned else set()
    gcs.add("public/a", old := os.urandom(4 * PAGE))
    first = front.get(f"{OBJECTS}/a").json()["generation"]
    assert first == str(gcs.generation("public/a")) == front.get(OBJECTS).json()["items"][0]["generation"]
    gcs.add("public/a", new := os.urandom(4 * PAGE))
    current = front.get(f"{OBJECTS}/a?alt=media")
    assert (current.body, current.headers["X-Goog-Generation"]) == (new, str(gcs.generation("public/a")))
    earlier = front.get(f"{OBJECTS}/a?alt=media&generation={first}")
    assert earlier.body == old if versioned else earlier.status == 404
    assert front.get(f"{OBJECTS}/a?alt=media&ifGenerationMatch={first}").status == 412
    assert front.get(f"{OBJECTS}/a?alt=media").body == new


def test_a_gzip_encoded_object_is_served_as_google_serves_it(gcs, front):
    gcs.add("public/a", packed := gzip.compress(text := os.urandom(PAGE).hex().encode() * 40))
    gcs.gzipped.add("public/a")
    gcs.hashes["public/a"] = f"crc32c={checksum('crc32c', packed)}"
    described = front.get(f"{OBJECTS}/a").json()
    assert (described["contentEncoding"], described["size"]) == ("gzip", str(len(packed)))
    assert described["crc32c"] == checksum("crc32c", packed)
    stored = front.get(f"{OBJECTS}/a?alt=media", {"Accept-Encoding": "gzip"})
    assert (stored.body, stored.headers["Content-Encoding"]) == (packed, "gzip")
    assert stored.headers["X-Goog-Hash"] == gcs.hashes["public/a"]
    unpacked = front.get(f"{OBJECTS}/a?alt=media", {"Range": "bytes=0-9"})
    assert (unpacked.status, unpacked.body, unpacked.headers["Content-Encoding"]) == (200, text, None)


def test_ignore_query_keeps_the_parameters_that_choose_a_version(start_daemon, origin):
    daemon = start_daemon(config=f'[sources.signed]\nurl = "{origin.base}"\nignore_query = true\n')
    origin.fault = lambda request, _: origin.reply(request, request.query["versionId"])
    origin.objects |= {"1": b"\0first", "2": b"\0other"}
    read = lambda query: daemon.client().open(f"signed://a.bin?{query}").read()  # noqa: E731
    assert [read(f"versionId={number}&Signature=a") for number in "12"] == [b"\0first", b"\0other"]
    origin.clear_log()
    assert (read("Signature=b&versionId=1"), origin.requests) == (b"\0first", [])


@pytest.mark.parametrize("found", [True, False])
def test_a_connection_is_not_left_for_forked_workers_after_head(module_daemon, origin, found):
    url = Shard(origin).url if found else origin.url("missing")
    connection = module_daemon.connect()
    connection.request("HEAD", module_daemon.address(url).removeprefix(module_daemon.base))
    reply = connection.getresponse()
    reply.read()
    connection.close()
    assert reply.will_close


async def test_an_object_that_gains_a_validator_is_not_stuck(world):
    shard, node = Shard(origin := world.origin()), await world.node(revalidate="1s")
    origin.fault = faults.with_headers({"ETag": None})
    await node.read(shard, 0, shard.size)
    origin.fault = None
    for _ in range(2):
        await asyncio.sleep(5)
        await node.read(shard, 0, shard.size)
    changed = bytearray(shard.content[:])
    changed[-1] ^= 1
    origin.add(shard.key, changed := bytes(changed))
    await asyncio.sleep(5)
    assert await node.fetch(shard.url, 0, shard.size) == changed


def test_a_pinned_object_is_listed_at_the_generation_that_is_served(gcs, front):
    gcs.add("public/a", pinned := os.urandom(4 * PAGE))
    assert front.cli("prefetch", "gs://public/a", "--pin", "run").returncode == 0
    gcs.add("public/a", b"another version")
    (item,) = front.get(OBJECTS).json()["items"]
    assert item["size"] == str(len(pinned))
    assert front.get(f"{OBJECTS}/a?alt=media&generation={item['generation']}").body == pinned
