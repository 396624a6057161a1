"""A graceful restart: the old daemon finishes its replies while the new one serves."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rangefetch.urls import to_route
from tests.support import faults
from tests.support.children import is_alive
from tests.support.daemon import Daemon
from tests.support.jobs import MiB, call, ended, prefetch, submit, whole
from tests.support.waiting import wait_until


def restart(node):
    """Returns the old daemon's pid, once a new one answers."""
    os.kill(old := node.daemon_pid(), signal.SIGTERM)
    wait_until(lambda: node.daemon_pid() not in (old, None), "a new daemon")
    return old


def lingering_with(setting):
    """`serve --linger`, with one of its timeouts made short."""
    imports = "from rangefetch.cli.main import main; from rangefetch.server import daemon"
    return Daemon(
        "--linger", launcher=("-c", f"{imports}; from rangefetch.supervisor import linger; {setting}; main()")
    )


def begin(node, url):
    (connection := node.connect()).request("GET", to_route(url))
    return connection, connection.getresponse()


@pytest.mark.parametrize("cached", [True, False])
def test_a_body_that_nobody_reads_meanwhile_outlasts_two_restarts(node, origin, cached):
    shard, url = origin.add_virtual("shard.tar", 160 * MiB), origin.url("shard.tar")
    node.hold()
    if cached:
        prefetch(node, whole([url]))
        origin.stop()
    connection, reply = begin(node, url)
    with closing(connection):
        first, second = restart(node), restart(node)
        wait_until(lambda: not is_alive(second), "the daemon with no readers to end")
        assert node.status()["cache"]["state"] == "ok"
        assert node.get(url, {"Range": "bytes=5-9"}).body == shard[5:10]
        for at in range(0, len(shard), 8 * MiB):
            assert reply.read(8 * MiB) == shard[at : at + 8 * MiB]
    wait_until(lambda: not is_alive(first), "the old daemon to end")
    assert node.cli("cache", "verify").returncode == 0


def test_an_idle_connection_gets_one_more_reply_of_the_pinned_version_which_closes_it(node, origin):
    node.hold()
    old, url = origin.add_virtual("a.bin", MiB), origin.url("a.bin")
    prefetch(node, whole([url]), pin="run")
    restart(node)  # So that the daemon has not opened the object.
    origin.add_virtual("a.bin", MiB, version=1)
    connection, reply = begin(node, origin.url("absent"))
    reply.read()
    connection.auto_open, pid = False, restart(node)
    connection.request("GET", to_route(url))
    reply = connection.getresponse()
    assert (reply.headers["Connection"], reply.read()) == ("close", old[:])
    wait_until(lambda: not is_alive(pid), "the old daemon to end")


def test_a_job_and_a_waiting_client_move_to_the_new_daemon(node, origin):
    node.hold()
    shard, url = origin.add_virtual("a.bin", MiB), origin.url("a.bin")
    origin.fault, client = faults.status(500), node.client()
    with ThreadPoolExecutor() as threads:
        id, read = submit(node, whole([url])), threads.submit(client.read, url, 0, MiB)
        wait_until(lambda: node.status()["waiting"]["readers"])
        old = restart(node)
        wait_until(lambda: not is_alive(old), "the old daemon to end")
        origin.fault = None
        assert read.result() == shard[:]
    assert ended(node, id)["state"] == "done" and len(call(node, "GET", "/-/jobs")["jobs"]) == 1


def test_the_last_run_ends_an_old_daemon_too(node, origin):
    origin.add_virtual("shard.tar", 64 * MiB)
    run = node.hold()
    connection, _ = begin(node, origin.url("shard.tar"))
    with closing(connection):
        old = restart(node)
        run.communicate(timeout=90)
        node.wait_for_no_daemon()
        assert not is_alive(old)


def test_a_run_says_why_its_daemon_does_not_come_back_and_goes_on_once_that_is_mended(node):
    (config := node.folder / "config.toml").write_text("")
    run = node.hold("--config", str(config))
    config.write_text("max_size = 500\n")
    os.kill(old := node.daemon_pid(), signal.SIGTERM)
    assert any("does not start" in line and "500 has no unit" in line for line in run.stderr)
    config.write_text("")
    wait_until(lambda: node.daemon_pid() not in (old, None), "a new daemon")


def test_with_linger_the_managers_process_exits_while_a_body_goes_on(origin):
    shard, url = origin.add_virtual("shard.tar", 64 * MiB), origin.url("shard.tar")
    with closing(daemon := Daemon("--linger")), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(daemon.env.setdefault("NOTIFY_SOCKET", str(daemon.folder / "notify")))
        old = daemon.start().status()["pid"]
        assert manager.recv(1000).startswith(b"READY=1\nSTATUS=Cache: ") and old != daemon.pid
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for_line("SIGHUP reloaded")
        connection, reply = begin(daemon, url)
        with closing(connection):
            assert daemon.stop() == 0
            assert daemon.start().status()["cache"]["state"] == "ok"
            assert reply.read() == shard[:]
        wait_until(lambda: not is_alive(old), "the old daemon to end")
        os.kill(daemon.status()["pid"], signal.SIGKILL)
        assert daemon.process.wait(60) == 128 + signal.SIGKILL


def test_with_linger_a_failed_start_keeps_its_status_and_a_killed_parent_takes_the_daemon_along():
    with Daemon("--linger") as lingering:
        failed = lingering.cli("serve", "--linger", "--no-listen", "--group", "no-such-group")
        assert failed.returncode == 2 and failed.stderr.count("no-such-group") == 1
        child = lingering.status()["pid"]
        lingering.kill()
        wait_until(lambda: not is_alive(child), "the daemon to end")


def test_with_linger_a_daemon_that_hangs_is_killed():
    with lingering_with("linger._RELEASE_TIMEOUT = 1") as daemon:
        os.kill(child := daemon.status()["pid"], signal.SIGSTOP)
        assert daemon.stop() == 128 + signal.SIGKILL and not is_alive(child)


def test_a_second_sigterm_ends_an_old_daemon(origin):
    origin.add_virtual("shard.tar", 64 * MiB)
    with lingering_with("daemon._GRACE = 0.1") as daemon, closing(begin(daemon, origin.url("shard.tar"))[0]):
        old = daemon.status()["pid"]
        assert daemon.stop() == 0 and is_alive(old)
        os.kill(old, signal.SIGTERM)
        wait_until(lambda: not is_alive(old), "the old daemon to end")
