"""Two sides with different protocol numbers refuse each other, and say which one to upgrade."""

import json
import sys
from contextlib import closing

import pytest

import rangefetch
from rangefetch import protocol
from rangefetch.urls import to_route

_NUMBERED = """
import runpy
from rangefetch import protocol
protocol.NUMBER += {step}
runpy.run_module("rangefetch", run_name="__main__")
"""


def numbered(step):
    return {"launcher": ("-c", _NUMBERED.format(step=step))}


@pytest.mark.parametrize(("step", "older"), [(-1, "the daemon on "), (1, "this program")])
def test_a_client_a_command_and_a_run_say_which_side_is_older(start_daemon, origin, step, older):
    daemon, url = start_daemon(**numbered(step)), origin.add("a", b"data")
    with pytest.raises(rangefetch.Unavailable, match=f"Upgrade and restart {older}"):
        daemon.client().read(url, 0, 4)
    for command in (["cat", url], ["status"], ["url", url], ["run", "--", sys.executable, "-c", "print(1)"]):
        done = daemon.cli(*command)
        assert (done.returncode, done.stdout) == (1, "") and f"Upgrade and restart {older}" in done.stderr
    assert not origin.requests


def test_a_client_that_sends_no_number_is_told_at_its_first_read(daemon, origin):
    route, part = to_route(origin.add("a", b"data")), {"Range": "bytes=0-3"}
    for _ in range(2):  # The shortcut has approved the same request.
        assert daemon.get(route, part, over="socket").body == b"data"
    with closing(daemon.connect("socket")) as connection:
        connection.request("GET", "/-/hello")
        assert json.load(connection.getresponse())["protocol"] == protocol.NUMBER
        connection.request("GET", route, headers=part)
        assert b"Upgrade and restart the client" in connection.getresponse().read()


@pytest.mark.parametrize(("step", "older"), [(-1, "the parent"), (1, "the node")])
def test_a_node_says_whether_it_or_its_parent_is_older(start_daemon, origin, step, older):
    node = start_daemon("--parent", start_daemon(**numbered(step)).base)
    with pytest.raises(rangefetch.Error, match=f"Upgrade and restart {older}"):
        node.client().read(origin.add("a", b"data"), 0, 4)
