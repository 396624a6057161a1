"""A wait says why."""

import getpass
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rangefetch.client import notices
from tests.support import faults
from tests.support.jobs import MiB
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def fresh_pace(monkeypatch):
    monkeypatch.setattr(notices, "_pace", notices.Pace())


def test_notices_thin_out_to_one_a_minute_and_start_afresh_after_a_quiet_time():
    now = 0
    pace, taken = notices.Pace(lambda: now), []
    for now in [*range(260), *range(1000, 1015)]:
        taken += [now] * pace.take()
    assert taken == [0, 10, 30, 70, 130, 190, 250, 1000, 1010]


def test_a_client_logs_its_own_wait_once_for_all_its_threads_and_status_names_it(daemon, origin, caplog):
    shard, url = origin.add_virtual("a.bin", 8 * MiB), origin.url("a.bin") + "?sig=SECRET"
    client, origin.fault = daemon.client(), faults.status(503)
    with ThreadPoolExecutor(8) as threads:
        reads = [threads.submit(client.read, url, number * MiB, 100) for number in range(8)]
        wait_until(lambda: caplog.records)
        shown = daemon.cli("status", env={"COLUMNS": "60", "FORCE_COLOR": "1"}).stdout
        origin.fault = None
    assert [read.result() for read in reads] == [shard[at : at + 100] for at in range(0, 8 * MiB, MiB)]
    record, *later = caplog.records
    assert (record.name, record.levelname) == ("rangefetch", "WARNING")
    assert all(other.created - record.created > 9 for other in later)
    words = rf"waiting for {origin.base}/a.bin\?...: no progress in \d+s and \d+ tries. Last reply: 503.* gives up in"
    assert re.match(words, record.getMessage())
    plain = re.sub(r"\x1b\[[0-9;]*m", "", shown)
    assert max(map(len, plain.splitlines())) <= 60 and "SECRET" not in plain
    assert re.search(rf"Waiting\n  {getpass.getuser()} \(.*, pid {os.getpid()}\) for \d+s", plain)


def test_a_body_that_stalls_half_way_is_explained_too(daemon, origin, caplog):
    shard, client = origin.add_virtual("a.bin", 8 * MiB), daemon.client()
    client.read(origin.url("a.bin"), 0, 2 * MiB)
    origin.fault = faults.status(500)
    with ThreadPoolExecutor() as threads:
        read = threads.submit(daemon.client().read, origin.url("a.bin"), 0, 8 * MiB)
        wait_until(lambda: "Last reply: 500" in caplog.text)
        origin.fault = None
    assert read.result() == shard[:]


@pytest.mark.parametrize("frozen", [True, False])
def test_a_daemon_that_is_away_is_named(daemon, origin, caplog, frozen):
    origin.add("a.bin", b"tokens")
    (client := daemon.client()).size(origin.url("a.bin"))
    origin.add("b.bin", b"more")
    with ThreadPoolExecutor() as threads, ExitStack() as away:
        away.enter_context(daemon.paused()) if frozen else away.callback(daemon.start) and daemon.kill()
        read = threads.submit(client.read, origin.url("b.bin"), 0, 4)
        wait_until(lambda: f"waiting for the daemon on {daemon.socket}" in caplog.text)
    assert read.result() == b"more"


def test_every_command_says_what_it_waits_for(daemon, origin, tmp_path):
    origin.stop()
    fetch = f"import urllib.request as r, sys; r.urlopen({daemon.address(origin.url('a.tar'))!r})"
    commands = [[*words, origin.url("a.tar")] for words in (["prefetch"], ["get", "-o", tmp_path], ["check"], ["cat"])]
    commands += [["prefetch", origin.base + "/{0..99}.npy"], ["run", "--", sys.executable, "-c", fetch]]
    with ExitStack() as stack:
        running = []
        for words in commands:
            command = [daemon.python, "-m", "rangefetch", *words]
            running.append(subprocess.Popen(command, env=daemon.environment, stderr=subprocess.PIPE, text=True))
            stack.enter_context(running[-1])
            stack.callback(running[-1].terminate)
        for process in running:
            said = next(line for line in process.stderr if "waiting for" in line)
            assert re.search(rf"{origin.base}/.* tr(y|ies). Last reply: .*refused.* It gives up in ", said)
