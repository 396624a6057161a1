"""Origins that ask for less, and the back-off that all readers of one origin share."""

import threading
import time
from email.utils import formatdate

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each, in_parallel, side_by_side
from tests.support import faults
from tests.support.waiting import wait_until

SLOW_DOWN = faults.s3_error(503, "SlowDown", "Please reduce your request rate.")


def above(limit, refusal):
    """Serve `limit` requests at a time, each for 20 ms, and refuse the others."""
    slots = threading.Semaphore(limit)

    def fault(request, reply):
        if not slots.acquire(blocking=False):
            return refusal(request, reply)
        time.sleep(0.02)
        slots.release()

    return fault


def scattered(count):
    """Offsets that are neither adjacent nor ascending, so that each is one request."""
    return [page * 4 * PAGE for page in reversed(range(count))]


@each("refusal", {"XML": SLOW_DOWN, "no body": faults.status(503)})
def test_256_readers_get_through_an_origin_that_takes_four_at_a_time(patient, origin, refusal):
    shards = [Shard(origin, 32 * PAGE) for _ in range(32)]
    origin.fault = above(4, refusal)
    reads = [(shard, offset) for offset in scattered(8) for shard in shards]
    in_parallel(lambda read: read[0].get(patient, read[1]), reads)
    assert sum(request.status == 503 for request in origin.requests) <= len(reads)


def test_lasting_throttling_is_reported_as_such_and_not_remembered(hasty):
    def check(origin, refusal):
        shard = Shard(origin)
        origin.fault = refusal
        message = shard.fails(hasty.client())
        assert "throttl" in message.lower()
        assert len(origin.requests) < 30
        shard.heals(hasty)

    side_by_side(check, {"SlowDown": SLOW_DOWN, "503": faults.status(503), "429": faults.status(429)})


def test_the_whole_origin_pauses_for_as_long_as_it_asks(patient):
    def check(origin, headers):
        shard, other = Shard(origin), Shard(origin)
        origin.fault = faults.first(1, lambda *exchange: faults.status(429, headers=headers())(*exchange))
        shard.get(patient)
        other.get(patient)
        refused, *later = origin.requests
        assert min(request.time for request in later) - refused.time >= 1.9

    side_by_side(
        check,
        {
            "seconds": lambda: {"Retry-After": 2},
            "a date": lambda: {"Retry-After": formatdate(time.time() + 3, usegmt=True)},
            "RateLimit": lambda: {"RateLimit": '"api";r=0;t=2'},
        },
    )


def test_64_workers_share_one_wait_and_one_resolution_at_a_rate_limited_hop(patient, origin, start_origin):
    cdn = start_origin()
    shard = Shard(cdn, 256 * PAGE)
    limited = faults.when(
        lambda request: request.time < origin.requests[0].time + 2,
        faults.status(429, headers={"RateLimit": '"api";r=0;t=2'}),
    )
    origin.fault = faults.chain(faults.redirect(shard.url), limited)
    shard.url = origin.url(shard.key)
    in_parallel(lambda offset: shard.get(patient, offset), scattered(64))
    assert len(origin.requests) <= 4


def test_no_requested_wait_raises_or_holds_a_read_past_its_deadline(hasty):
    def check(origin, headers):
        shard = Shard(origin)
        origin.fault = faults.status(429, headers=headers)
        assert "429" in shard.fails(hasty.client())

    waits = [
        "-5",
        "nan",
        "inf",
        "1e999",
        "9" * 5000,
        "soon",
        "",
        "\xb2",
        "Fri, 31 Dec 9999 23:59:59 GMT",
        "0",
    ]
    variants = {f"Retry-After: {wait[:40]}": {"Retry-After": wait} for wait in waits}
    side_by_side(check, variants | {f"t={wait[:40]}": {"RateLimit": f'"api";r=0;t={wait}'} for wait in waits})


def test_a_wait_of_zero_is_no_licence_to_spin(hasty, origin, shard):
    origin.fault = faults.status(503, headers={"Retry-After": 0})
    shard.fails(hasty.client())
    assert len(origin.requests) < 30


def test_256_readers_do_not_storm_a_failing_origin_and_all_resume(patient, origin):
    shard = Shard(origin, 1024 * PAGE)
    shard.get(patient, PAGE)
    origin.clear_log()
    origin.fault = faults.when(lambda request: request.time < origin.requests[0].time + 3, faults.html_page(502))
    in_parallel(lambda offset: shard.get(patient, offset), scattered(256))
    # Retrying on their own, the readers would each fail about five times in those three seconds.
    assert sum(request.status == 502 for request in origin.requests) <= 256 + 64
    assert origin.requests[-1].time - origin.requests[0].time < 30


def test_a_throttled_origin_does_not_hold_up_another(patient, origin, start_origin):
    throttled, healthy = Shard(origin, 512 * PAGE), Shard(start_origin())
    throttled.get(patient, PAGE)
    origin.fault = SLOW_DOWN
    readers = threading.Thread(target=in_parallel, args=(lambda at: throttled.get(patient, at), scattered(128)))
    readers.start()
    try:
        wait_until(lambda: any(request.status == 503 for request in origin.requests), "a refusal")
        healthy.get(patient, 0, healthy.size)
        assert readers.is_alive()
    finally:
        origin.fault = None
        readers.join()


def test_a_demand_read_overtakes_queued_prefetches_which_do_not_time_out(start_daemon, start_origin):
    daemon, origin = start_daemon("--deadline", "3s"), start_origin()
    hinted, wanted = Shard(origin, 1600 * PAGE), Shard(origin)
    turn = threading.Semaphore(2)

    def two_at_a_time(*_):
        with turn:
            time.sleep(0.02)

    origin.fault = two_at_a_time
    with rangefetch.Client(daemon.socket) as client:
        client.prefetch([(hinted.url, offset, PAGE) for offset in scattered(400)])
        wait_until(lambda: len(origin.requests) >= 4, "prefetching to begin")
        wanted.get(daemon)
        before_it = [request.key for request in origin.requests].index(wanted.key)
        wait_until(lambda: origin.bytes_sent >= 401 * PAGE, "prefetching to finish")
    assert before_it < 300
    assert "gave up" not in daemon.log and daemon.metric("rangefetch_origin_retries_total") == 0
