"""The shipped router config, with test origins in the parents' place so that what arrives can be seen."""

import http.client
from collections import Counter
from contextlib import closing

import pytest

from rangefetch.urls import MAX_URL
from tests.support import faults
from tests.support.messages import Reply
from tests.support.waiting import wait_until

SHARDS = [f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}-{part}" for number in range(50) for part in range(8)]


@pytest.fixture
def parents(start_origin):
    return [start_origin(fault=faults.status(206, name)) for name in (b"a", b"b", b"c", b"d")]


def connect(router):
    return closing(http.client.HTTPConnection("127.0.0.1", router.port, timeout=60))


def ask(connection, shard, target="/http/origin.test/x", **headers):
    connection.request("GET", target, headers={"Rangefetch-Shard": shard} | headers)
    response = connection.getresponse()
    return response.status, response.read()


def placement(router):
    with connect(router) as connection:
        replies = [ask(connection, shard) for shard in SHARDS]
    assert {status for status, _ in replies} == {206}
    return [name for _, name in replies]


def reads(parents):
    return [one for parent in parents for one in parent.requests if one.target != "/-/healthy"]


def test_routers_agree_and_a_lost_parent_moves_only_its_own_segments(parents, start_router):
    router = start_router(*parents)
    before = placement(router)
    assert placement(start_router(*parents)) == before
    assert all(60 <= Counter(before)[name] <= 140 for name in (b"a", b"b", b"c", b"d"))

    parents[1].stop()
    after = placement(router)  # At once: no request fails while the router finds out.
    assert [new for old, new in zip(before, after, strict=True) if old != b"b"] == [
        old for old in before if old != b"b"
    ]
    wait_until(lambda: not router.alive()[1], "the parent to be marked down")
    parents[1].start()
    wait_until(lambda: all(router.alive()), "the parent to be back")
    assert placement(router) == before


def test_target_and_token_pass_unchanged_and_nothing_is_cached(parents, start_router):
    targets = ["/http/h:1//a/../b/./%2F%2e%2E/%00%zz+;=?x=%7e&&y=a+b?"]
    targets += ["/../../x", "/s3/b/" + "%20" * MAX_URL] * 2
    parents[0].fault = faults.status(200, b"x", {"Cache-Control": "public, max-age=999"})
    with connect(start_router(parents[0])) as connection:
        for target in targets:
            assert ask(connection, "one", target, Authorization="Bearer t") == (200, b"x")
    assert [one.target for one in reads(parents)] == targets
    assert {one.headers["authorization"] for one in reads(parents)} == {"Bearer t"}


def test_a_reply_streams_through(parents, start_router):
    parents[0].fault = faults.when(
        lambda request: request.key == "x", lambda *_: Reply(206, {}, bytes(9000), cut_at=100, then="stall")
    )
    with connect(start_router(parents[0])) as connection:
        connection.request("GET", "/x")
        assert connection.getresponse().read(100) == bytes(100)


def test_no_status_moves_a_request_or_marks_a_parent_down_and_no_query_is_logged(parents, start_router):
    router = start_router(*parents)
    statuses = (403, 404, 500, 502, 503, 504)
    with connect(router) as connection:
        for status in statuses:
            for parent in parents:
                parent.fault = faults.status(status)
            for shard in SHARDS[:20]:
                assert ask(connection, shard, "/http/h/x?signature=hush")[0] == status
    assert len(reads(parents)) == 20 * len(statuses)
    wait_until(lambda: all(row["check_code"] == "504" for row in router.parents()), "a health check of each")
    assert [(row["status"], row["chkdown"]) for row in router.parents()] == [("UP", "0")] * 4
    wait_until(lambda: "status=504" in router.log, "the log")
    assert "hush" not in router.log
