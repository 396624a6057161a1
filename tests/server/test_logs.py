import json
import logging
import os
import socket
import subprocess
import sys

import pytest

from rangefetch.server import logs
from tests.support import faults
from tests.support.waiting import wait_until


@pytest.fixture
def lines(tmp_path):
    """A logger, and a function that returns what it has written."""
    path = tmp_path / "log"
    with path.open("ab") as file:

        def make(name="rangefetch.test", log_format="json", window=3600):
            logger, handler = logging.Logger(name), logs.Lines(file.fileno(), log_format, window)
            logger.addHandler(handler)

            def written(flush=True):
                if flush:
                    wait_until(lambda: handler.flush() or not handler._queue)
                text = path.read_text().split("\n")[:-1]
                return [json.loads(line) for line in text] if log_format == "json" else text

            made.append(written)
            return logger, written

        made = []
        yield make
        for written in made:
            written()


def test_a_flood_is_counted_and_does_not_hide_other_events(lines):
    logger, written = lines()
    for number in range(500):
        logger.warning("failure %d", number, extra={"event": "origin_failure", "reason": "timeout"})
    logger.warning("cut", extra={"event": "origin_failure", "reason": "truncated"})
    *shown, other, count = written()
    assert [line["message"] for line in shown] == [f"failure {number}" for number in range(logs.BURST)]
    assert other["reason"] == "truncated"
    assert (count["reason"], count["suppressed"]) == ("timeout", 500 - logs.BURST)


def test_every_event_is_shown_or_counted_without_another_event_to_prompt_it(lines):
    logger, written = lines(window=0.2)
    for _ in range(300):
        logger.warning("again", extra={"event": "corruption"})
    wait_until(lambda: sum(line.get("suppressed", 1) for line in written(flush=False)) == 300)


def test_foreign_text_stays_on_one_line(lines):
    logger, written = lines(log_format="text")
    logger.warning("%s", "a\nforged\x1b[2J\u2028\udc80 é", extra={"event": "changed"})
    (line,) = written()
    assert line.endswith(r" WARNING changed: a\nforged\x1b[2J\u2028\udc80 é")


def test_a_bug_leaves_its_place_but_not_its_values(lines):
    logger, written = lines("aiohttp.server")
    try:
        raise KeyError("Bearer SECRET")
    except KeyError:
        logger.exception("Error handling request from %s", "GET /x?key=SECRET")
    logger.error("Cannot reach http://me:SECRET@host/a?key=SECRET\nfuture: <Task SECRET>")
    bug, other = (line["message"] for line in written())
    assert "KeyError. Traceback (most recent call last): test_logs.py:" in bug
    assert "SECRET" not in bug
    assert other == "Cannot reach http://host/a?..."


def test_a_pipe_that_nobody_reads_blocks_neither_the_caller_nor_the_exit():
    script = """
import logging
from rangefetch.server import logs
logs.configure("text")
for number in range(5000):
    logging.getLogger("rangefetch").warning("x" * 1000, extra={"event": f"e{number % 500}"})
print("done")
"""
    unread, stderr = os.pipe()
    with open(unread), open(stderr, "w"):
        result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=stderr, timeout=100)
    assert (result.returncode, result.stdout) == (0, b"done\n")


def test_a_daemon_logs_a_failure_as_json_and_never_quotes_a_malformed_request(start_daemon, origin):
    daemon = start_daemon("--log-format", "json")
    for request in (b"GET /x?k=SECRET HTTP/9\r\n\r\n", b"GET / HTTP/1.1\r\nAuthorization SECRET\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", daemon.port)) as connection:
            connection.sendall(request)
            assert b" 400 " in connection.recv(100)
    origin.add("a.bin", bytes(100))
    origin.fault = faults.first(1, faults.status(500))
    assert daemon.get(origin.url("a.bin") + "?k=SECRET").body == bytes(100)
    daemon.stop()
    events = [json.loads(line) for line in daemon.log.splitlines()]
    (failure,) = [event for event in events if event["event"] == "origin_failure"]
    assert failure["reason"] == "server_error"
    assert origin.url("a.bin") in failure["message"]
    assert "SECRET" not in daemon.log
