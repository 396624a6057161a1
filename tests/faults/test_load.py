"""Crowds, deaf readers and requests past the limits: memory stays bounded and other readers get through."""

import random
import re
import resource
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from rangefetch.protocol.routes import MAX_BATCH_RANGES
from rangefetch.ranges import PAGE
from rangefetch.urls import to_route
from tests.faults.shards import GIB, KIB, MIB, Shard, each
from tests.support.programs import skip_or_fail
from tests.support.waiting import wait_until


def peak_memory(daemon):
    assert not daemon.fork
    status = Path(f"/proc/{daemon.pid}/status")
    if not status.exists():
        skip_or_fail("there is no /proc to read the daemon's memory from")
    return int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1]) * KIB


def at_rest(daemon):
    load = daemon.status()["load"]
    return load["bytes_in_flight"] == 0 and load["connections"] <= 2


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 4096:
        skip_or_fail(f"a limit of {hard} descriptors is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


MEMORY_BOUND = 500 * MIB


def test_1000_connections_of_which_300_never_read_take_bounded_memory(start_daemon, origin, many_descriptors):
    daemon = start_daemon("--max-size", "256MiB", fork=False)
    shard, warm = Shard(origin, 80 * GIB), Shard(origin, 32 * MIB)
    warm.cache(daemon)
    with ExitStack() as stack:
        connections = [daemon.connect("socket" if number % 2 else "tcp") for number in range(1000)]
        for connection in connections:
            stack.callback(connection.close)
            connection.connect()
        deaf, readers = connections[:300], connections[300:]
        for number, connection in enumerate(deaf):
            cold = {"Range": f"bytes={number * 256 * MIB}-"}
            connection.request("GET", *((to_route(shard.url), None, cold) if number < 150 else [to_route(warm.url)]))
        for turn in range(2):
            offsets = [79 * GIB + (2 * number + turn) * 4 * PAGE for number in range(len(readers))]
            for connection, offset in zip(readers, offsets, strict=True):
                connection.request("GET", to_route(shard.url), headers={"Range": f"bytes={offset}-{offset + 999}"})
            for connection, offset in zip(readers, offsets, strict=True):
                assert connection.getresponse().read() == shard.content[offset : offset + 1000]
        Shard(origin, 16 * MIB).read_all(daemon.client())
        for connection in deaf:
            assert connection.sock.recv(12, socket.MSG_PEEK).startswith(b"HTTP/1.1 20")
        assert daemon.status()["load"]["connections"] >= 1000
    wait_until(lambda: at_rest(daemon), "the daemon to come to rest")
    print(f"peak: {peak_memory(daemon) / MIB:.0f} MiB; fetched: {origin.bytes_sent / MIB:.0f} MiB")
    assert peak_memory(daemon) < MEMORY_BOUND


def test_a_whole_object_streams_in_bounded_memory(start_daemon, origin):
    daemon = start_daemon("--max-size", "64MiB", fork=False)
    shard = Shard(origin, MEMORY_BOUND + 112 * MIB)
    connection = daemon.connect()
    connection.request("GET", to_route(shard.url))
    response = connection.getresponse()
    for offset in range(0, shard.size, MIB):
        intact = response.read(MIB) == shard.content[offset : offset + MIB]
        assert intact, offset
    connection.close()
    assert peak_memory(daemon) < MEMORY_BOUND


def test_small_random_reads_over_500_shards_fetch_one_page_each(patient, client, origin):
    chance, shards = random.Random(0), [Shard(origin, GIB) for _ in range(500)]
    for shard in chance.choices(shards, k=800):
        shard.read(client, chance.randrange(GIB // 4096) * 4096, 4096)
    assert origin.bytes_sent <= 1.1 * 800 * PAGE


def test_a_client_that_pipelines_and_never_reads_is_held_back(start_daemon, origin):
    daemon, shard = start_daemon(fork=False), Shard(origin, MIB)
    shard.cache(daemon)
    request = f"GET {to_route(shard.url)} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=1) as deaf:
        with suppress(TimeoutError, ConnectionError):
            for _ in range(1000):
                deaf.sendall(request * 1000)
        shard.get(daemon)
    wait_until(lambda: at_rest(daemon), "the daemon to come to rest")
    assert peak_memory(daemon) < 200 * MIB


@each(
    "request_bytes",
    {
        "a long URL": b"GET /http/127.0.0.1:1/" + b"x" * 200_000 + b" HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "a long header": b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nX: " + b"x" * 200_000 + b"\r\n\r\n",
        "many headers": b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n" + b"X: x\r\n" * 40_000 + b"\r\n",
        "a large body": b"POST /-/read HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n",
        "not HTTP": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n",
    },
)
def test_a_request_past_a_limit_is_refused_and_the_next_reader_is_served(patient, shard, request_bytes):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(patient.socket)
        with suppress(ConnectionError):
            connection.sendall(request_bytes)
        assert re.match(rb"HTTP/1\.[01] 4\d\d", connection.recv(100))
    shard.get(patient)
    assert "Traceback" not in patient.log


def test_a_very_large_batch_is_read_in_order(client, shard):
    offsets = [random.Random(number).randrange(shard.size - 8) for number in range(5 * MAX_BATCH_RANGES + 1)]
    whole = shard.content[:]
    assert client.read_many([(shard.url, at, 8) for at in offsets]) == [whole[at : at + 8] for at in offsets]
