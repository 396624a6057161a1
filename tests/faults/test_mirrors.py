"""A source with mirrors: failover, a validator for each, and no mixing of different objects."""

import pytest

import rangefetch
from rangefetch.engine.reader import Reader
from rangefetch.ranges import PAGE
from tests.faults.shards import KIB, Shard, each
from tests.simulation.origin_faults import for_a_while
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.origin import Origin


def own_etag(_, reply):
    reply.headers["ETag"] = reply.headers.get("ETag", "").replace('"', '"mirror-', 1)


@pytest.fixture(scope="module")
def sources():
    """A daemon, and an unused pair of origins for each test, so that no test inherits a back-off."""
    pairs = [(f"pair{number}", Origin(), Origin(fault=own_etag)) for number in range(24)]
    config = "".join(
        f'[sources.{name}]\nurl = "{main.base}/"\nmirrors = ["{mirror.base}/copy/"]\n' for name, main, mirror in pairs
    )
    with Daemon("--deadline", "60s", config=config) as daemon:
        yield daemon, iter(pairs)
    for _, *origins in pairs:
        for origin in origins:
            origin.close()


class Mirrored(Shard):
    def __init__(self, daemon, name, main, mirror):
        super().__init__(main.start())
        self.daemon, self.mirror, self.client = daemon, mirror.start(), daemon.client()
        self.url = f"{name}://{self.key}"
        self.copy(self.content)

    def copy(self, content):
        self.mirror.add(f"copy/{self.key}", content)


@pytest.fixture
def shard(sources):
    daemon, pairs = sources
    return Mirrored(daemon, *next(pairs))


@pytest.mark.parametrize("size_known", [False, True], ids=["first contact", "size known"])
@each(
    "fault",
    {
        "down": None,
        "502": faults.html_page(502),
        "404": faults.status(404),
        "a login page": faults.html_page(),
        "throttled for minutes": faults.status(429, headers={"Retry-After": 200}),
        "silent": faults.stall(),
    },
)
def test_a_read_fails_over_to_the_mirror(shard, fault, size_known):
    if size_known:
        shard.read(shard.client, 60 * PAGE)
    shard.origin.fault = fault
    if fault is None:
        shard.origin.stop()
    shard.read(shard.client)
    assert shard.mirror.bytes_sent >= PAGE


def test_a_healthy_origin_leaves_the_mirror_alone(shard):
    for page in (50, 10, 30):
        shard.read(shard.client, page * PAGE)
    assert len(shard.mirror.requests) < 3


def test_moving_between_mirrors_keeps_the_version_and_the_cache(shard):
    etag = shard.get(shard.daemon, 0).headers["ETag"]
    shard.read(shard.client, 0)
    shard.origin.stop()
    shard.read(shard.client, 20 * PAGE)
    shard.origin.start()
    shard.mirror.stop()
    shard.read(shard.client, 40 * PAGE)
    shard.origin.stop()
    for page in (0, 20, 40):
        assert shard.get(shard.daemon, page * PAGE).headers["ETag"] == etag


def test_a_broken_body_resumes_from_the_mirror(shard):
    shard.client.size(shard.url)
    shard.origin.fault = faults.chain(faults.cut(100 * KIB), faults.after(1, faults.status(500)))
    shard.read_all(shard.client)
    assert shard.mirror.bytes_sent < shard.size - 64 * KIB + PAGE


def refused_until_the_origin_is_back(shard):
    """A read that the mirror could answer waits for the origin instead."""
    shard.mirror.clear_log()
    shard.origin.fault = faults.when(lambda _: not shard.mirror.requests, faults.status(500))
    shard.read(shard.client, 40 * PAGE)
    assert shard.mirror.requests


def test_a_mirror_of_another_size_is_refused(shard):
    shard.read(shard.client, 0)
    shard.copy(Shard(shard.mirror, shard.size + 1).content)
    refused_until_the_origin_is_back(shard)


def test_a_mirror_whose_own_validator_changed_is_refused(shard):
    shard.read(shard.client, 0)
    shard.origin.fault = faults.status(500)
    shard.read(shard.client, 20 * PAGE)
    shard.copy(Shard(shard.mirror, shard.size).content)
    refused_until_the_origin_is_back(shard)


def test_the_error_names_a_mirror_of_another_size(start_daemon, origin, start_origin):
    mirror = start_origin()
    config = f'[sources.data]\nurl = "{origin.base}/"\nmirrors = ["{mirror.base}/copy/"]\n'
    shard = Mirrored(start_daemon("--deadline", "2s", config=config), "data", origin, mirror)
    shard.read(shard.client, 0)
    shard.copy(Shard(mirror, shard.size + 1).content)
    origin.stop()
    message = shard.fails(shard.client, offset=40 * PAGE)
    assert str(shard.size + 1) in message
    assert str(mirror.port) in message
    shard.heals(shard.daemon)


def test_an_object_is_missing_only_if_every_mirror_says_so(shard):
    shard.origin.fault = faults.status(404)
    shard.mirror.fault = faults.first(3, faults.status(500))
    shard.read(shard.client)
    with pytest.raises(rangefetch.NotFound):
        shard.client.size(shard.url + ".absent")


@each(
    "fault",
    {
        "403": faults.status(403),
        "404": faults.status(404),
        "a login page": faults.html_page(),
        "no ETag": faults.with_headers({"ETag": None}),
    },
)
async def test_a_readers_version_is_recognised_by_a_new_cache_that_another_replica_answered_first(world, fault):
    main, mirror = world.origin(), world.origin(fault=own_etag)
    shard, file = Shard(main), {"sources": {"data": {"url": f"{main.base}/", "mirrors": [f"{mirror.base}/"]}}}
    mirror.add(shard.key, shard.content)
    etag = (await (await world.node(file=file)).open(shard.url)).record.version_id
    node = await world.node(file=file)
    main.stop()
    assert (await node.open(shard.url)).record.version_id != etag
    main.start()
    main.fault = for_a_while(50, fault)
    target = node.core.resolver.resolve(shard.url)
    handle = await node.core.versions.open(target, Reader(600), 0, PAGE, name=etag)
    assert handle.is_called(etag)
