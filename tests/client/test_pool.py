"""Which idle connection a request takes, when the daemon moves connections between its processes."""

import random
from types import SimpleNamespace

import pytest

from rangefetch.client.pool import ANY_SHARD, Pool
from rangefetch.protocol import routes, segment


class Shards:
    """A model of the daemon, which counts the connections that it makes and moves."""

    def __init__(self, count):
        self.pool, self.made, self.moves = Pool(), 0, 0
        self.pool.shards = count

    def begin(self, target, version="", *, known=True):
        if (connection := self.pool.take(target, version if known else "")) is None:
            self.made += 1
            connection = SimpleNamespace(place=ANY_SHARD, at=0, number=self.made, close=bool)
        if version or target == routes.STATUS:
            wanted = segment.owner(version, self.pool.shards) if version else "coordinator"
            self.moves, connection.at = self.moves + (connection.at != wanted), wanted
        assert version or (connection.at == "coordinator") == (target == routes.STATUS) or self.pool.shards == 1
        connection.headers = {"etag": f'"{version}"'} if version else {}
        return connection

    def ask(self, target, version="", **options):
        self.pool.give_back(self.begin(target, version, **options), target)


VERSIONS = [f"{slot:02x}abc" for slot in range(256)]


@pytest.mark.parametrize("count", [2, 4, 32])
def test_each_connection_moves_once(count):
    shards, chance = Shards(count), random.Random(1)
    for _ in range(1000):
        shards.ask("/s3/bucket/key", chance.choice(VERSIONS))
        shards.ask(chance.choice([routes.STATUS, routes.READ, routes.LIST, routes.VERSIONS]))
    assert shards.moves <= shards.made <= count + 2


def test_one_shard_needs_one_connection():
    shards = Shards(1)
    for target, version in [("/s3/bucket/key", "07a"), (routes.STATUS, ""), (routes.READ, "")]:
        shards.ask(target, version)
    assert shards.made == 1


def test_the_reply_about_a_new_object_tells_where_its_connection_is():
    shards = Shards(4)
    shards.ask("/s3/bucket/key", "07a", known=False)
    shards.ask("/s3/bucket/key", "07a")
    assert (shards.made, shards.moves) == (1, 1)


@pytest.mark.parametrize(("count", "most"), [(1, 32), (4, 128), (32, 160)])
def test_a_full_pool_lends_its_connections_and_makes_no_more(count, most):
    shards = Shards(count)
    for connection in [shards.begin("/s3/bucket/key", "00a") for _ in range(200)]:
        shards.pool.give_back(connection, "/s3/bucket/key")
    for version in VERSIONS * 2:
        shards.ask("/s3/bucket/key", version)
    assert (len(shards.pool.idle), shards.made) == (most, 200)
