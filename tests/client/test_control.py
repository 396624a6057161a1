"""The client tells errors apart by their class and their reason, never by their text."""

import socket
import threading

import pytest

from rangefetch import NotFound, Unavailable
from rangefetch.client.control import NoDaemon, NoSuchJob, hello, poll_status


def test_a_plan_tells_the_loss_of_itself_from_an_error_of_its_reads(module_daemon, origin, caplog):
    client, url, started = module_daemon.client(), origin.add("planned", bytes(10)), threading.Event()

    def reads():
        yield from [(url, 0, 1)] * 1024
        started.wait(60)
        raise NotFound(f"no shard {plan.id}")

    with client.prefetch(reads()) as plan:
        started.set()
        with pytest.raises(NotFound) as raised:
            plan.wait()
    assert not isinstance(raised.value, NoSuchJob)
    assert f"was not sent: no shard {plan.id}" in caplog.text
    with pytest.raises(NoSuchJob, match="there is no job 'abc'"):
        client.control.job("abc")


def test_polling_tells_no_daemon_from_one_that_does_not_answer(module_daemon, short_path):
    assert poll_status(module_daemon.socket, 60)["pid"] == module_daemon.pid
    path = str(short_path / "held.sock")
    assert hello(path) is None
    with pytest.raises(NoDaemon):
        poll_status(path, 60)
    with socket.socket(socket.AF_UNIX) as held:
        held.bind(path)
        held.listen()
        with pytest.raises(Unavailable, match="does not answer: timed out") as raised:
            poll_status(path, 0.01)
    assert not isinstance(raised.value, NoDaemon)
