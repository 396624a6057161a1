"""What a shared node's log says of who did what."""

import getpass
import os
import time
from contextlib import closing

import pytest

from rangefetch.urls import to_route
from tests.support import faults
from tests.support.jobs import MiB, call, prefetch, shards, submit, whole

USER = getpass.getuser()


def test_pins_and_jobs_keep_their_owner_and_each_change_is_logged_with_who_asked(start_daemon, origin):
    daemon, began = start_daemon(env={"RANGEFETCH_TOKEN": "sesame"}), time.time()
    prefetch(daemon, whole(shards(origin, 1, MiB)), pin="run")
    listing = call(daemon.restart(), "GET", "/-/jobs")
    for entry in listing["pins"] + listing["jobs"]:
        assert entry["owner"] == USER and began <= entry["created"] <= time.time()
    assert daemon.cli("jobs").stdout.split().count(USER) == 2

    prefetch(daemon, whole([origin.url("part-0")]), pin="run", pin_seconds=3600)
    daemon.wait_for_line(f"a job of {USER} set the pin 'run' to expire in 1h")
    origin.fault = faults.stall()
    id, us = submit(daemon, whole([origin.url("slow")])), f"pid {os.getpid()})"
    call(daemon, "DELETE", f"/-/jobs/{id}")
    daemon.wait_for_line("cancel:", us, f"the job {id} of {USER}")
    daemon.get("/-/unpin", {"Authorization": "Bearer sesame"}, "POST", body=b'{"name": "run"}')
    daemon.wait_for_line(f"unpin: {USER} (127.0.0.1:", f"the pin 'run' of {USER}")
    call(daemon, "POST", "/-/cache-rm", {"prefixes": [origin.url("part-0") + "?sig=SECRET"]})
    assert "SECRET" not in daemon.wait_for_line("remove:", us, origin.url("part-0"))


@pytest.mark.parametrize(
    ("rule", "method", "route", "headers"),
    [
        ("allow", "GET", "/http/user:SECRET@closed.invalid/a?sig=SECRET", {}),
        ("allow", "GET", "http://user:SECRET@closed.invalid/a?sig=SECRET", {}),
        ("allow", "GET", "/s3/payroll?list-type=2", {}),
        ("allow", "GET", "/-/gcs/storage/v1/b/payroll/o/a", {}),
        ("allow", "GET", "/-/hub/datasets/org/closed/resolve/main/a", {}),
        ("token", "GET", "/web/a", {"Rangefetch-Child": "{}", "Authorization": "Bearer SECRET"}),
        ("control", "GET", "/-/status", {}),
        ("host", "GET", "/web/a", {"Host": "node7"}),
        ("web_page", "GET", "/web/a", {"Origin": "http://page.invalid"}),
        ("source", "GET", "/web/%2e%2e/a", {}),
        ("write", "PUT", "/web/a", {}),
        ("size", "GET", "/web/a", {f"X-{number}": "x" * 8000 for number in range(5)}),
    ],
)
def test_each_kind_of_refusal_is_counted_and_logged_without_secrets(start_daemon, origin, rule, method, route, headers):
    daemon = start_daemon("--source", f"web={origin.base}/open", env={"RANGEFETCH_TOKEN": "sesame"})
    with closing(daemon.connect()) as connection:
        connection.request(method, route, headers=headers)
        assert connection.getresponse().status >= 400
    assert daemon.metric("rangefetch_refusals_total") == daemon.metric("rangefetch_refusals_total", rule=rule) == 1
    assert "SECRET" not in daemon.wait_for_line(f"refused/{rule}: {USER} (127.0.0.1:", method)
    assert f"1 {rule}" in daemon.cli("status").stdout


def test_a_flood_of_refusals_is_counted_in_full_and_logged_in_part_and_an_origins_is_none(start_daemon, origin):
    daemon, origin.fault = start_daemon("--allow", f"{origin.base}/open"), faults.status(403)
    assert daemon.get(origin.url("open/a")).status == 403
    for _ in range(200):
        daemon.get(to_route(origin.url("closed")))
    assert daemon.metric("rangefetch_refusals_total") == 200
    daemon.stop()
    assert daemon.log.count("was refused") < 100 and "more like this were suppressed" in daemon.log
