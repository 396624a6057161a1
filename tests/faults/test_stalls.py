"""Origins that go silent, crawl, vanish for a while or cannot be found."""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rangefetch.ranges import PAGE
from tests.faults.shards import KIB, Shard, side_by_side
from tests.support import faults
from tests.support.programs import skip_or_fail
from tests.support.waiting import wait_until


def test_a_silent_or_crawling_request_is_overtaken_on_a_new_connection(patient):
    def check(origin, fault):
        shard = Shard(origin)
        for page in range(60, 20, -2):
            shard.get(patient, page * PAGE)
        origin.clear_log()
        origin.fault = faults.first(1, fault)
        shard.get(patient)
        stuck, rescue, *_ = origin.requests
        assert rescue.connection != stuck.connection
        assert rescue.time - stuck.time < 20
        wait_until(lambda: origin.active == 0, "the stuck request to be dropped")
        shard.heals(patient)

    side_by_side(check, faults.STALLS)


def test_a_stall_that_never_ends_is_an_error_from_the_daemon_not_a_client_timeout(hasty):
    def check(origin, fault):
        shard = Shard(origin)
        origin.fault = fault
        assert "--deadline" in shard.fails(hasty.client())
        origin.fault = None
        origin.drop_connections()
        shard.heals(hasty)

    endless = ("silent", "silent after the headers", "trickling headers", "trickling body")
    side_by_side(check, {name: faults.STALLS[name] for name in endless})


def test_a_reader_that_pauses_longer_than_the_deadline_loses_nothing(hasty, origin):
    shard = Shard(origin, 48 * KIB * KIB)
    connection = hasty.connect()
    connection.request("GET", hasty.address(shard.url).removeprefix(hasty.base))
    response = connection.getresponse()
    time.sleep(3)  # The pause is the fault.
    intact = response.read() == shard.content[:]
    connection.close()
    assert intact


def test_a_broken_tls_handshake_is_retried(patient, tls):
    def check(origin, misbehave):
        shard, numbers = Shard(origin), itertools.count()
        origin.on_connect = lambda connection: next(numbers) == 0 and [misbehave(connection)]
        shard.get(patient)
        assert origin.connections >= 2

    def stay_silent(connection):
        while connection.recv(4096):
            pass

    side_by_side(check, {"silent": stay_silent, "reset": lambda connection: connection.recv(1)}, tls=tls)


@pytest.mark.parametrize("then", ["close", "reset"])
def test_a_tls_body_that_is_cut_is_completed(client, start_origin, tls, then):
    shard = Shard(start_origin(tls=tls, fault=faults.first(2, faults.cut(then=then))))
    shard.read_all(client)


def test_an_untrusted_certificate_is_named(hasty, start_origin, tls):
    shard = Shard(start_origin(tls=tls))
    with pytest.raises(OSError, match=r"(?i)certificate"):
        shard.read(hasty.client())
    assert not shard.origin.requests


def failures(daemon):
    return daemon.metric("rangefetch_origin_failures_total")


@pytest.mark.parametrize("size_known", [False, True], ids=["during the probe", "during a read"])
def test_a_read_waits_out_an_outage(patient, client, origin, shard, size_known):
    if size_known:
        shard.read(client, 40 * PAGE)
    origin.stop()
    before = failures(patient)
    with ThreadPoolExecutor() as pool:
        read, size = pool.submit(shard.read, client), pool.submit(client.size, shard.url)
        wait_until(lambda: failures(patient) >= before + 3, "three refused connections")
        origin.start()
        read.result()
        assert size.result() == shard.size


def by_name(shard):
    shard.url = shard.url.replace("127.0.0.1", "localhost")
    return shard


@pytest.mark.parametrize("error", ["EAI_AGAIN", "EAI_FAIL"])
def test_a_failing_resolver_is_retried(start_daemon, sabotage, shard, error):
    daemon = start_daemon(launcher=sabotage.launcher)
    sabotage.order(dns={"error": error})
    with ThreadPoolExecutor() as pool:
        read = pool.submit(by_name(shard).get, daemon)
        wait_until(lambda: failures(daemon) >= 2 or read.done(), "two failed look-ups")
        assert sabotage.struck("dns")
        sabotage.heal()
        read.result()


def test_a_dead_first_address_is_passed_over(start_daemon, sabotage, origin, shard):
    daemon = start_daemon("--deadline", "20s", launcher=sabotage.launcher)
    with socket.socket() as dead:
        try:
            dead.bind(("127.0.0.2", origin.port))
        except OSError:
            skip_or_fail("there is no second loopback address")
        sabotage.order(dns={"addresses": ["127.0.0.2", "127.0.0.1"]})
        by_name(shard).get(daemon)
    assert sabotage.struck("dns")


def test_stuck_look_ups_hold_up_neither_the_cache_nor_other_origins(start_daemon, start_origin, sabotage, shard):
    daemon = start_daemon(launcher=sabotage.launcher)
    stuck = [by_name(Shard(start_origin())) for _ in range(40)]
    sabotage.order(dns={"hang": True})
    with ThreadPoolExecutor(len(stuck)) as pool:
        reads = [pool.submit(other.get, daemon) for other in stuck]
        try:
            wait_until(lambda: sabotage.struck("dns"), "a look-up")
            wait_until(lambda: daemon.status()["load"]["connections"] > len(stuck), "every reader")
            assert shard.cache(daemon)
            assert not any(read.done() for read in reads)
        finally:
            sabotage.heal()
        for read in reads:
            read.result()
