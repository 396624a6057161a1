import json
import signal
import socket
import subprocess
import sys

import pytest

from rangefetch.stats import OriginStats
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.programs import require
from tests.support.waiting import wait_until


@pytest.fixture
def absent():
    yield (daemon := Daemon())
    daemon.close()


@pytest.mark.parametrize("flags", [(), ("--json",), ("--watch",)])
def test_with_no_daemon_it_says_so_and_starts_none(absent, flags):
    with socket.socket(socket.AF_UNIX) as stale:
        if flags:
            stale.bind(absent.socket)
        result = absent.cli("status", *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"no daemon is running at {absent.socket}" in result.stderr
    assert not absent.cache_dir.exists()


def test_it_shows_totals_and_failed_urls_as_plain_text(daemon, origin):
    origin.add("[bold]:smile:.bin", bytes(2048))
    origin.fault = faults.first(1, faults.status(500, b"[/red]\x1b[2J", {"Content-Type": "text/plain"}))
    url = f"{origin.base}/[bold]:smile:.bin"
    assert daemon.get(f"{url}?key=SECRET").body == bytes(2048)
    status = json.loads(daemon.cli("status", "--json").stdout)
    assert (status["pid"], status["listen"]) == (daemon.pid, [daemon.base])
    assert status["origins"][origin.base]["failures"] == {"server_error": 1}
    (failure,) = status["latest_failures"]
    shown = daemon.cli("status").stdout
    assert failure["url"].endswith(":smile:.bin?...") and failure["url"] in shown
    assert "2.0 KiB served" in shown
    assert "SECRET" not in shown and "\x1b" not in shown


def test_watching_as_json_gives_a_line_a_reading_until_interrupted(daemon):
    command = [sys.executable, "-m", "rangefetch", "status", "--watch", "--json"]
    with subprocess.Popen(
        command,
        env=daemon.environment,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watch:
        try:
            first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        finally:
            watch.send_signal(signal.SIGINT)
    assert second["uptime_seconds"] > first["uptime_seconds"]
    assert watch.returncode == 0


def test_watching_in_a_terminal_follows_failures_and_a_restart(daemon, origin):
    def tmux(*words):
        command = [require("tmux"), "-S", daemon.folder / "tmux", "-f", "/dev/null", *words]
        return subprocess.run(command, env=daemon.environment, capture_output=True, text=True).stdout

    def wait_for(words):
        wait_until(lambda: words in tmux("capture-pane", "-p"), repr(words), interval=0.2)

    tmux("new-session", "-d", "-x", "120", "-y", "30", sys.executable, "-m", "rangefetch", "status", "--watch")
    try:
        wait_for("/s served")
        daemon.get(origin.url("absent.bin"))
        wait_for(origin.url("absent.bin"))
        daemon.stop()
        wait_for("no daemon is running")
        wait_for(f"pid {daemon.start().pid}")
    finally:
        tmux("kill-session")


def test_latencies_are_those_of_the_latest_replies():
    origin = OriginStats()
    assert origin.percentiles() == {}
    for latency in [9.0] * 5000 + [number / 1000 for number in range(500)]:
        origin.answered(latency)
    assert origin.percentiles() == {"p50": 0.25, "p90": 0.45, "p99": 0.495}
