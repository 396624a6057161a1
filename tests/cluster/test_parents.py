"""Nodes behind the real router and real parents."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rangefetch
from rangefetch.ranges import PAGE, SEGMENT
from tests.support import faults
from tests.support.waiting import wait_until

MIB = 1 << 20


@pytest.fixture
def tier(start_daemon, start_router):
    """Two parents, and the router in front of them."""
    parents = [start_daemon(), start_daemon()]
    return parents, start_router(*parents)


def add_corpus(origin, *sizes):
    return {origin.url(f"{n}.bin"): origin.add_virtual(f"{n}.bin", size) for n, size in enumerate(sizes)}


def read_all(node, corpus, seed=0):
    """Every byte once, in an order and in pieces that depend on the seed."""
    step = (MIB, 3 * MIB + 1, 250_000, 8 * MIB)[seed]
    pieces = [(url, at) for url, content in corpus.items() for at in range(0, len(content), step)]
    if seed:
        random.Random(seed).shuffle(pieces)
    client = node.client()
    for url, at in pieces:
        expected = corpus[url][at : at + step]
        same = client.read(url, at, len(expected)) == expected
        assert same, f"wrong bytes at {at} of {url}"


def direct(origin, *nodes):
    """The requests that these nodes sent to the origin themselves."""
    return sum(node.metric("rangefetch_origin_requests_total", origin=origin.base) for node in nodes)


def test_four_nodes_cost_the_origin_one_download(origin, tier, start_daemon):
    parents, router = tier
    origin.latency = 0.2  # Beside an instant origin, a busy machine's pauses look like stalls and are hedged.
    corpus = add_corpus(origin, SEGMENT + 5 * MIB, *[MIB + 1234] * 24)
    # One is no fork, so that nodes must agree on a segment's parent whatever their hash seeds.
    nodes = [start_daemon("--parent", router.base, fork=number > 0) for number in range(4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(read_all, nodes, [corpus] * 4, range(4)))
    size = sum(map(len, corpus.values()))
    print(f"the origin sent {origin.bytes_sent:,} bytes of {size:,}: {origin.bytes_sent / size:.4f} times")
    assert size <= origin.bytes_sent <= 1.03 * size
    assert direct(origin, *nodes) == 0
    assert all(direct(origin, parent) for parent in parents)


def test_parents_that_die_in_mid_body_fail_no_read(origin, start_daemon, start_relay, start_router):
    parents = [start_daemon(), start_daemon()]
    relays = [start_relay(parent) for parent in parents]
    node = start_daemon("--parent", start_router(*relays).base)
    corpus = add_corpus(origin, *[2 * MIB] * 60)
    urls = iter(corpus)

    for parent, relay in zip(parents, relays, strict=True):
        assert direct(origin, node) == 0
        dying = threading.Lock()

        def die(piece, before, parent=parent, relay=relay, dying=dying):
            if before > 300_000:
                with dying:
                    parent.kill()
                    relay.cut()
            return piece

        relay.spoil = die
        while parent.process.poll() is None:
            read_all(node, {(url := next(urls)): corpus[url]})
        read_all(node, {(url := next(urls)): corpus[url]})
        assert parent.process.returncode == -signal.SIGKILL
    assert direct(origin, node) > 0
    assert node.metric("rangefetch_origin_failures_total", reason="truncated") >= 2


def test_a_node_goes_back_to_a_parent_that_returns(origin, start_daemon, start_router):
    parent = start_daemon()
    node = start_daemon("--parent", start_router(parent).base)
    content, client = origin.add_virtual("a", 1 << 40), node.client()
    offsets = iter(range(0, len(content), SEGMENT))

    def goes_direct():
        at, before = next(offsets), direct(origin, node)
        assert client.read(origin.url("a"), at, 100) == content[at : at + 100]
        return direct(origin, node) > before

    assert not goes_direct()
    parent.kill()
    assert goes_direct()
    parent.start()
    wait_until(lambda: not goes_direct(), "the parent to be used again", interval=0.25)


def test_a_frozen_parent_fails_no_read(origin, start_daemon):
    parent = start_daemon()
    node = start_daemon("--parent", parent.base)
    parent.process.send_signal(signal.SIGSTOP)
    read_all(node, add_corpus(origin, MIB))
    assert direct(origin, node) > 0


def test_an_origins_404_is_passed_on_and_blames_no_parent(origin, tier, start_daemon):
    _, router = tier
    node, alone = start_daemon("--parent", router.base), start_daemon()
    counts = []
    for daemon in (alone, node):
        origin.clear_log()
        for number in range(4):
            with pytest.raises(rangefetch.NotFound, match=f"absent-{number}"):
                daemon.client().read(origin.url(f"absent-{number}"), 0, 10)
        counts.append(len(origin.requests))
    assert counts[1] < 2 * counts[0]
    assert direct(origin, node) == 0
    assert [row["chkdown"] for row in router.parents()] == ["0", "0"]


def test_an_outage_is_retried_by_one_parent_for_all_nodes(origin, tier, start_daemon):
    _, router = tier
    nodes = [start_daemon("--parent", router.base) for _ in range(3)]
    alone = start_daemon()
    shared, own = (origin.add_virtual(key, PAGE) for key in ("shared", "own"))
    origin.fault = faults.status(503)
    with ThreadPoolExecutor() as pool:
        try:
            control = pool.submit(alone.client().read, origin.url("own"), 0, PAGE)
            reads = [pool.submit(node.client().read, origin.url("shared"), 0, PAGE) for node in nodes]
            wait_until(  # Each node has twice been told to go on waiting.
                lambda: all(one.metric("rangefetch_origin_requests_total") >= 3 for one in nodes),
                interval=0.25,
            )
            tries = [request.key for request in origin.requests]
        finally:
            origin.fault = None
        assert [read.result() for read in reads] == [shared[:]] * 3
        assert control.result() == own[:]
    print(f"{tries.count('shared')} tries for three nodes, {tries.count('own')} for one daemon")
    assert tries.count("shared") < 2 * tries.count("own")
    assert direct(origin, *nodes) == 0
    assert [row["chkdown"] for row in router.parents()] == ["0", "0"]


def test_the_nodes_deadline_ends_the_parents_tries_too(origin, start_daemon):
    parent = start_daemon()
    node = start_daemon("--parent", parent.base, "--deadline", "5s")
    origin.fault = faults.status(503)
    with pytest.raises(rangefetch.Unavailable, match="503"):
        node.client().read(origin.url("a"), 0, 10)
    assert direct(origin, node) == 0

    wait_until(lambda: time.monotonic() - origin.requests[-1].time > 6, "the parent to stop asking")
