"""Objects that change, validators that only seem to, and outages that are no deletion."""

import http.client
import threading

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import KIB, MIB, Shard, assert_same, each, in_parallel
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def suspicious():
    """A daemon whose records are always due for revalidation."""
    with Daemon("--revalidate", "1ms", "--deadline", "60s") as daemon:
        yield daemon


def etag_as(template):
    return lambda _, reply: reply.headers.update(ETag=template.format(reply.headers["ETag"].strip('"')))


def modified_only(request, reply):
    version = request.origin.find(request.key).version
    reply.headers |= {"ETag": None, "Last-Modified": f"Wed, 01 Jan 2025 00:00:{version:02} GMT"}


refuse_conditions = faults.when(lambda request: request.headers.keys() & {"if-match", "if-range"}, faults.status(412))


@each(
    "habit",
    {
        "W/ comes and goes": faults.in_turn(etag_as('"{}"'), etag_as('W/"{}"')),
        "quotes come and go": faults.in_turn(etag_as('"{}"'), etag_as("{}")),
        "weak, and 412 for any condition": faults.chain(etag_as('W/"{}"'), refuse_conditions),
        "Last-Modified only": modified_only,
        "Last-Modified differs under one ETag": faults.in_turn(
            *(faults.with_headers({"Last-Modified": f"Wed, 01 Jan 2025 00:00:0{n} GMT"}) for n in range(2))
        ),
    },
)
def test_the_same_bytes_under_a_restyled_validator_are_one_version(patient, client, origin, shard, habit):
    origin.fault = habit
    for page in (50, 10, 40, 20, 30, 5):
        shard.read(client, page * PAGE)
    assert len(origin.requests) <= 8
    assert len({shard.get(patient, page * PAGE).headers["ETag"] for page in (3, 33, 55)}) == 1


def test_the_same_bytes_with_no_validator_are_one_version_and_each_fetch_compares_two_pages(
    patient, client, origin, shard
):
    origin.fault = faults.with_headers({"ETag": None})
    for page in (50, 10, 40):
        shard.read(client, page * PAGE)
    assert [request.span(shard.size)[0] // PAGE for request in origin.requests] == [50, 0, 0, 50, 10, 0, 10, 40]
    assert len({shard.get(patient, page * PAGE).headers["ETag"] for page in (3, 33, 55)}) == 1


def test_etags_that_alternate_cause_no_purge_and_refetch_loop(patient, client, origin, shard):
    origin.fault = faults.in_turn(etag_as('"{}-a"'), etag_as('"{}-b"'))
    for page in (50, 10, 40):
        shard.read(client, page * PAGE)
    assert len(origin.requests) <= 12
    assert shard.is_hit(patient, 50 * PAGE, PAGE)


def ever_new_etag(request, reply):
    reply.headers["ETag"] = f'"node-{request.time}"'


def test_etags_that_never_repeat_end_in_an_error_that_names_the_remedy(hasty, origin, shard):
    origin.fault = ever_new_etag
    client = hasty.client()
    with pytest.raises((rangefetch.Unavailable, rangefetch.ObjectChanged), match="immutable"):
        for page in (50, 10, 40):
            shard.read(client, page * PAGE)
    assert len(origin.requests) < 60
    shard.heals(hasty)


def test_a_gateway_that_keeps_answering_200_is_no_new_version(suspicious, origin, shard):
    first = suspicious.get(shard.url).body
    origin.fault = faults.status(200, b"busy")
    changes = suspicious.metric("rangefetch_objects_changed_total")
    for _ in range(4):
        assert_same(suspicious.get(shard.url).body, first)
    assert suspicious.metric("rangefetch_objects_changed_total") == changes


def test_an_immutable_source_trusts_the_size_alone(start_daemon, origin, shard):
    config = f'[sources.cdn]\nurl = "{origin.base}/"\nimmutable = true\n'
    daemon = start_daemon("--revalidate", "1ms", "--deadline", "60s", config=config)
    client = daemon.client()
    origin.fault = ever_new_etag
    shard.url = f"cdn://{shard.key}"
    for page in (50, 10, 40, 20):
        shard.read(client, page * PAGE)
    assert len(origin.requests) <= 6
    shard.cache(daemon, 50 * PAGE, PAGE)
    shard.replace(shard.size + 1)
    shard.fails(client, rangefetch.ObjectChanged, 30 * PAGE)


CHANGES = {
    "same size": (64 * PAGE + 123, None),
    "grown": (80 * PAGE, None),
    "shrunk below the read": (10 * PAGE, None),
    "emptied": (0, None),
    "same size, weak ETag": (64 * PAGE + 123, etag_as('W/"{}"')),
    "same size, Last-Modified only": (64 * PAGE + 123, modified_only),
    "grown, no validator": (80 * PAGE, faults.with_headers({"ETag": None})),
}


@each("change", CHANGES)
def test_a_client_keeps_its_version_and_a_new_reader_gets_the_new_one(start_daemon, patient, origin, shard, change):
    size, origin.fault = change
    if size == 0:  # That is doubted for a minute, or for the deadline.
        patient = start_daemon("--deadline", "8s")
    client = patient.client()
    shard.read(client, 0)
    old = shard.get(patient, 0).headers["ETag"]
    shard.replace(size)
    assert shard.key in shard.fails(client, rangefetch.ObjectChanged, 40 * PAGE)
    response = patient.get(shard.url)
    assert_same(response.body, shard.content[:])
    assert response.headers["ETag"] != old
    assert patient.get(shard.url, {"If-Match": old}).status == 412
    shard.fails(client, rangefetch.ObjectChanged, 45 * PAGE)
    shard.heals(patient)


def test_a_reply_that_needs_cached_and_new_pages_is_all_of_one_version(daemon, shard):
    shard.cache(daemon, 0, 4 * PAGE)
    shard.replace()
    shard.get(daemon, 0, 32 * PAGE)
    assert daemon.wait_for_line(shard.key, "changed")


def test_a_plain_reader_past_the_end_of_a_shrunk_object_gets_416(patient, shard):
    shard.get(patient, 0)
    shard.replace(10 * PAGE)
    response = shard.request(patient, 40 * PAGE)
    assert (response.status, response.headers["Content-Range"]) == (416, f"bytes */{10 * PAGE}")


def replace_midway(shard):
    def fault(request, reply):
        shard.replace()
        return faults.cut(100 * KIB)(request, reply)

    return faults.first(1, fault)


def test_a_client_read_is_not_resumed_from_another_version(patient, client, origin, shard):
    shard.read(client, 60 * PAGE)
    origin.fault = replace_midway(shard)
    shard.fails(client, rangefetch.ObjectChanged, 0, 32 * PAGE)
    shard.heals(patient)


def test_a_plain_read_is_not_resumed_from_another_version(patient, origin, shard):
    origin.fault = replace_midway(shard)
    shard.get(patient, 0, 32 * PAGE)
    shard.heals(patient)


def test_a_stream_is_aborted_when_the_object_changes_under_it(patient, origin):
    shard = Shard(origin, 256 * MIB)
    old, replaced = shard.content, threading.Event()

    def late_parts_are_new(request, _):
        if request.span(shard.size)[1] > 24 * MIB:
            replaced.wait(60)
            return origin.reply(request)

    origin.fault = late_parts_are_new
    connection = patient.connect()
    connection.request("GET", patient.address(shard.url).removeprefix(patient.base))
    response = connection.getresponse()
    start = response.read(PAGE)
    shard.replace()
    replaced.set()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)) as caught:
        response.read()
    connection.close()
    received = start + getattr(caught.value, "partial", b"")
    assert_same(received, old[: len(received)])


def test_an_object_replaced_while_the_daemon_is_down(daemon, origin, shard):
    client = daemon.client()
    shard.cache(daemon, 0, 4 * PAGE)
    shard.read(client, 0)
    daemon.stop()
    shard.replace()
    daemon.start()
    shard.get(daemon, 0, 32 * PAGE)
    shard.fails(client, rangefetch.ObjectChanged, 40 * PAGE)
    shard.heals(daemon)


def test_one_stale_reply_or_one_404_does_not_end_a_version(patient, client, origin, shard):
    shard.read(client, 0)
    stale = Shard(origin)
    for page, fault in ((20, lambda request, _: origin.reply(request, stale.key)), (40, faults.status(404))):
        origin.fault = faults.first(1, fault)
        shard.read(client, page * PAGE)
    shard.heals(patient)


def serves(daemon, shard):
    return shard.request(daemon, 0).body == shard.content[:PAGE]


def test_revalidation_finds_a_change_to_a_fully_cached_object(suspicious, shard):
    shard.get(suspicious, 0, shard.size)
    shard.replace()
    wait_until(lambda: serves(suspicious, shard), "the new version")
    shard.heals(suspicious)


def test_revalidation_finds_a_deletion(start_daemon, origin, shard):
    daemon = start_daemon("--revalidate", "1ms", "--deadline", "3s")
    shard.get(daemon, 0, shard.size)
    del origin.objects[shard.key]
    wait_until(lambda: shard.request(daemon).status == 404, "the deletion to show")
    shard.replace()
    shard.heals(daemon)


def test_revalidation_does_not_download_the_object_again(suspicious, origin, shard):
    shard.get(suspicious, 0, shard.size)
    origin.clear_log()
    wait_until(lambda: shard.get(suspicious, 0, shard.size) and len(origin.requests) >= 3, "revalidations")
    assert origin.bytes_sent <= len(origin.requests) * PAGE


@each(
    "outage",
    {
        "refusing connections": None,
        "silent": faults.stall(),
        "503": faults.status(503),
        "a login page": faults.html_page(),
        "403": faults.status(403),
    },
)
def test_cached_bytes_are_served_while_revalidation_gets_no_definite_answer(suspicious, origin, shard, outage):
    shard.get(suspicious, 0, shard.size)
    wait_until(lambda: suspicious.status()["load"]["bytes_in_flight"] == 0, "writes to finish")
    origin.fault = outage
    if outage is None:
        origin.stop()
    in_parallel(lambda page: shard.get(suspicious, page * PAGE), range(8))
    for page in range(8, 40):
        shard.get(suspicious, page * PAGE)
    shard.read_all(suspicious.client())


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_restart_during_an_outage_keeps_sizes_and_bytes(start_daemon, origin, shard, end):
    daemon = start_daemon("--deadline", "2s")
    partial, signed = Shard(origin), Shard(origin)
    signed.url += "?signature=abc"
    etag = shard.get(daemon).headers["ETag"]
    shard.cache(daemon)
    signed.cache(daemon)
    partial.cache(daemon, 0, PAGE)
    origin.stop()
    getattr(daemon, end)()
    daemon.flags += ["--revalidate", "1ms"]
    client = daemon.start().client()
    assert client.size(shard.url) == shard.size
    assert shard.get(daemon, 0, shard.size).headers["ETag"] == etag
    signed.read_all(client)
    partial.fails(client, rangefetch.Unavailable, 40 * PAGE)
    partial.get(daemon, 0)
