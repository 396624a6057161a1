import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import faults
from tests.support.environment import REPOSITORY
from tests.support.programs import require
from tests.support.waiting import wait_until

PAGE = 16384
FIRST_PAGE = {"Range": f"bytes=0-{PAGE - 1}"}


def test_bytes_are_counted_by_where_they_came_from(daemon, origin):
    shard, url = origin.add_virtual("a.bin", PAGE), origin.url("a.bin")
    assert daemon.get(url, FIRST_PAGE).body == shard[:PAGE]
    assert daemon.metric("rangefetch_served_bytes_total", source="origin") == PAGE
    assert daemon.metric("rangefetch_origin_received_bytes_total", origin=origin.base) >= PAGE
    wait_until(lambda: daemon.metric("rangefetch_cache_size_bytes") >= PAGE, "the write")
    wait_until(lambda: not daemon.metric("rangefetch_in_flight_bytes"), "the fetch to end")
    assert daemon.get(url, FIRST_PAGE).body == shard[:PAGE]
    assert daemon.metric("rangefetch_served_bytes_total", source="cache") == PAGE
    assert daemon.metric("rangefetch_hit_latency_seconds_count") == 1
    with daemon.client() as client:
        for _ in range(10):
            assert client.read(url, 0, PAGE) == shard[:PAGE]
    wait_until(lambda: daemon.metric("rangefetch_served_bytes_total") == 12 * PAGE, "the client's report")
    assert daemon.metric("rangefetch_served_bytes_total", source="direct") >= 9 * PAGE


def test_failures_have_an_origin_and_a_reason_but_no_url(start_daemon, origin):
    daemon = start_daemon("--deadline", "1s")
    assert 'rangefetch_read_failures_total{error="Unavailable"} 0' in daemon.metrics()
    assert daemon.get(origin.url("shard-absent")).status == 404
    origin.fault = faults.status(500)
    assert daemon.get(origin.url("shard-broken")).status == 502
    assert daemon.metric("rangefetch_origin_failures_total", origin=origin.base, reason="not_found") == 1
    wait_until(lambda: daemon.metric("rangefetch_origin_failures_total", reason="server_error"))
    assert daemon.metric("rangefetch_read_failures_total", error="NotFound") == 1
    assert daemon.metric("rangefetch_read_failures_total", error="Unavailable") == 1
    assert "shard-" not in daemon.metrics()
    lint = [require("promtool"), "check", "metrics"]
    result = subprocess.run(lint, input=daemon.metrics(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_outage_shows_while_it_lasts(daemon, origin):
    shard, healed = origin.add_virtual("a.bin", PAGE), threading.Event()
    origin.fault = faults.when(lambda _: not healed.is_set(), faults.status(500))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(daemon.get, origin.url("a.bin"))
        try:
            wait_until(lambda: daemon.metric("rangefetch_longest_wait_seconds") > 0.5, "the wait to grow")
            wait_until(lambda: daemon.metric("rangefetch_readers_waiting") == 1, "the reader")
            wait_until(lambda: daemon.metric("rangefetch_origin_up") == 0, "the origin to count as down")
        finally:
            healed.set()
        assert reply.result().body == shard[:PAGE]
    assert daemon.metric("rangefetch_origin_up") == 1
    assert daemon.metric("rangefetch_origin_retries_total") >= 7
    assert daemon.metric("rangefetch_readers_waiting") == 0
    assert daemon.metric("rangefetch_wait_seconds_sum") > 0.5


def test_a_prefetch_shows_in_metrics_and_status(daemon, origin):
    origin.add_virtual("a.bin", 40 << 20)
    released = threading.Event()
    origin.fault = faults.when(lambda request: request.span(40 << 20)[1] > 20 << 20, faults.hold(released))
    try:
        assert daemon.cli("prefetch", "--detach", "--pin", "run", origin.url("a.bin")).returncode == 0
        wait_until(lambda: 0 < daemon.metric("rangefetch_job_done_bytes") < 40 << 20, "some progress")
        assert daemon.metric("rangefetch_job_size_bytes") == 40 << 20
        assert daemon.metric("rangefetch_jobs", state="running") == 1
        assert re.search(r"(?s)running.* of 40.0 MiB", daemon.cli("status").stdout)
    finally:
        released.set()
    wait_until(lambda: daemon.metric("rangefetch_jobs", state="done") == 1, "the job to end")
    assert daemon.metric("rangefetch_cache_pinned_bytes") >= 40 << 20


def test_many_origins_share_one_label(daemon, start_origin):
    for _ in range(70):
        assert daemon.get(start_origin().url("absent")).status == 404
    labels = set(re.findall(r'origin="([^"]*)"', daemon.metrics()))
    assert len(labels) == 65
    assert daemon.metric("rangefetch_origin_failures_total", origin="other") == 6


def test_the_manual_lists_exactly_the_metrics_there_are(module_daemon):
    manual = (REPOSITORY / "docs/metrics.md").read_text().partition("\n## Metrics")[2].partition("\n## ")[0]
    names = "".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE))
    served = re.findall(r"^# TYPE (rangefetch_\w+)", module_daemon.metrics(), re.MULTILINE)
    assert sorted(re.findall(r"`(rangefetch_\w+)", names)) == sorted(served)
