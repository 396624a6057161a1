"""Requests that repeat but for their range, and so skip aiohttp, must get what the full path would give them."""

import http.client
import socket
import threading
from contextlib import closing

import pytest

from rangefetch.ranges import PAGE
from rangefetch.urls import to_route
from tests.faults.shards import Shard
from tests.support import faults
from tests.support.waiting import wait_until


class Conversation:
    def __init__(self, daemon, shard, extra=""):
        self.shard, self.extra = shard, extra
        self.socket = socket.create_connection(("127.0.0.1", daemon.port), 60)
        self.file = self.socket.makefile("rb")
        self.send(0)
        self.expect(0)

    def send(self, page):
        span = f"Range: bytes={page * PAGE}-{page * PAGE + PAGE - 1}"
        self.socket.sendall(
            f"GET {to_route(self.shard.url)} HTTP/1.1\r\nHost: localhost\r\n{self.extra}{span}\r\n\r\n".encode()
        )

    def receive(self):
        status, headers = int(self.file.readline().split()[1]), http.client.parse_headers(self.file)
        return status, headers, self.file.read(int(headers["Content-Length"]))

    def expect(self, page):
        status, headers, body = self.receive()
        assert (status, body) == (206, self.shard.content[page * PAGE : page * PAGE + PAGE])
        return headers

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.fixture
def shard(origin):
    return Shard(origin)


def test_a_miss_is_answered_without_aiohttp_and_is_cached(module_daemon, shard):
    with closing(Conversation(module_daemon, shard)) as talk:
        for _ in range(2):
            talk.send(9)
            assert "Server" not in talk.expect(9)
    assert len(shard.origin.unhedged) == 2


def test_a_miss_that_finds_a_new_version_gets_it(module_daemon, shard):
    with closing(Conversation(module_daemon, shard)) as talk:
        shard.replace()
        for page in 9, 0:
            talk.send(page)
            talk.expect(page)


def test_a_miss_that_fails_gets_the_usual_error(module_daemon, shard):
    with closing(Conversation(module_daemon, shard, "Rangefetch-Deadline: 1\r\n")) as talk:
        shard.origin.fault = faults.status(500)
        failures = module_daemon.metric("rangefetch_read_failures_total")
        talk.send(9)
        status, headers, body = talk.receive()
        assert (status, headers["Rangefetch-Reason"]) == (502, "server_error") and b"gave up after 1s" in body
        assert module_daemon.metric("rangefetch_read_failures_total") == failures + 1
        shard.origin.fault = None
        talk.send(0)
        talk.expect(0)


def test_replies_keep_their_order_when_a_request_follows_a_waiting_one(module_daemon, shard):
    with closing(Conversation(module_daemon, shard)) as talk:
        shard.origin.fault = faults.hold(release := threading.Event())
        talk.send(9)
        wait_until(lambda: shard.origin.active, "the miss")
        talk.send(0)
        module_daemon.status()
        release.set()
        talk.expect(9)
        talk.expect(0)


def test_a_reader_that_leaves_stops_being_waited_for(module_daemon, shard):
    with closing(Conversation(module_daemon, shard)) as talk:
        shard.origin.fault = faults.stall()
        talk.send(9)
        wait_until(lambda: module_daemon.status()["waiting"]["readers"], "the reader to wait")
    wait_until(lambda: not module_daemon.status()["waiting"]["readers"], "the wait to end")
