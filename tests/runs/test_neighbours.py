"""Runs that share a node."""

import os
import signal
import socket
import sys

from rangefetch.protocol import sockets
from rangefetch.ranges import PAGE
from tests.faults.shards import Shard
from tests.support import uploads
from tests.support.messages import Reply
from tests.support.node import finish
from tests.support.programs import require
from tests.support.waiting import wait_until


def test_a_running_daemon_needs_no_allow_for_a_runs_data_and_lends_it_to_nobody_else(start_daemon, s3_origin):
    s3_origin.add("bucket/data/a", b"tokens")
    daemon = start_daemon(env=s3_origin.aws_environment)
    script = f"""
import os, urllib.error, urllib.request
print(urllib.request.urlopen(os.environ["RANGEFETCH_URL"] + "/s3/bucket/data/a").read())
try:
    urllib.request.urlopen("http://127.0.0.1:" + "{daemon.port}/s3/bucket/data/a")
except urllib.error.HTTPError as error:
    print(error.code)"""
    done = daemon.cli("run", "--data", "s3://bucket/data/", "--", sys.executable, "-c", script)
    assert done.stdout == "b'tokens'\n403\n" and "differs" not in done.stderr


def test_runs_with_other_stores_each_read_their_own_and_outlive_each_other(node, start_origin):
    stores = [start_origin({"bucket/data/a": name}, s3=True) for name in (b"one", b"two", b"three")]
    runs = [node.hold("--data", "s3://bucket/data/", env=store.aws_environment) for store in stores]
    for ended in range(3):
        for run, store in list(zip(runs, stores, strict=True))[ended:]:
            reply = uploads.client(run.env["AWS_ENDPOINT_URL_S3"]).get_object(Bucket="bucket", Key="data/a")
            assert reply["Body"].read() == store.objects["bucket/data/a"]
        assert (f"{node.cache_dir}/beside-{ended + 1}" in finish(runs[ended])) == bool(ended)


def test_a_job_that_cannot_see_the_first_ones_socket_gets_a_cache_beside_the_first(node, origin, short_path):
    first, second = node.hold(), node.hold(env={"RANGEFETCH_SOCKET": str(short_path / "private.sock")})
    finish(first)
    assert node.get(origin.add("a", b"tokens")).body == b"tokens"
    assert f"{node.cache_dir}/beside-2" in finish(second)


def test_a_run_keeps_its_versions_when_its_daemon_is_killed(node, origin):
    shard, run = Shard(origin), node.hold("--revalidate", "0s")
    shard.get(node)
    shard.replace()
    os.kill(pid := node.daemon_pid(), signal.SIGKILL)
    wait_until(lambda: node.daemon_pid() not in (None, pid), "a new daemon")
    reply = shard.request(node, 40 * PAGE)
    assert reply.headers["Rangefetch-Error"] == "ObjectChanged" and b"This run" in reply.body
    assert "1 ObjectChanged" in finish(run)
    node.hold()
    shard.get(node)


def test_a_mount_replaces_a_daemon_that_was_killed_with_its_supervisor(node, origin, mount):
    origin.objects |= {"set/0.bin": b"zero", "set/1.bin": b"one"}
    mounted = mount(node, origin.base + "/set/{0..1}.bin")
    assert (mounted.folder / "0.bin").read_bytes() == b"zero"
    os.killpg(os.getpgid(node.daemon_pid()), signal.SIGKILL)
    assert (mounted.folder / "1.bin").read_bytes() == b"one"
    mounted.stop()


def test_runs_whose_home_folders_have_other_credentials_do_not_share_a_daemon(node, tmp_path):
    runs = []
    for name in ("one", "two"):
        (tmp_path / name / ".aws").mkdir(parents=True)
        (tmp_path / name / ".aws/credentials").touch()
        runs.append(node.hold(env={"HOME": str(tmp_path / name), "AWS_SHARED_CREDENTIALS_FILE": ""}))
    assert "differs from this run in ~/.aws/credentials" in finish(runs[1])


def test_a_program_that_names_another_store_itself_is_not_sent_to_the_runs(node):
    script = """
import os
for endpoint in (os.environ["AWS_ENDPOINT_URL"], "http://127.0.0.1:2"):
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    print("AWS_ENDPOINT_URL_S3" in os.environ)"""
    assert node.cli("run", "--data", "s3://bucket/", "--", sys.executable, "-c", script).stdout == "True\nFalse\n"


def test_an_upload_that_outlives_the_command_reaches_the_store_and_the_daemon_ends_after_it(node, s3_origin, tmp_path):
    node.env |= s3_origin.aws_environment
    s3_origin.fault = lambda *_: Reply(200)
    os.mkfifo(gate := tmp_path / "gate")
    later = f'cat {gate}; {require("curl")} -s -X PUT -d weights "$AWS_ENDPOINT_URL_S3/bucket/checkpoint"'
    script = f"import subprocess; subprocess.Popen({later!r}, shell=True, stdout=-3, stderr=-3)"
    assert "left running" in finish(node.run(script, "--data", "s3://bucket/data/"))
    gate.write_text("go")
    node.wait_for_no_daemon()
    assert [(request.key, request.body) for request in s3_origin.requests] == [("bucket/checkpoint", b"weights")]
    assert not list(node.folder.glob("run-*"))


def test_the_systems_daemon_stands_in_while_the_user_has_none(monkeypatch, short_path):
    own, system = str(short_path / "own"), str(short_path / "system")
    monkeypatch.delenv("RANGEFETCH_SOCKET")
    monkeypatch.setattr(sockets, "default_socket", lambda: own)
    monkeypatch.setattr(sockets, "SYSTEM_SOCKET", system)
    assert sockets.socket_path() == own
    with socket.create_server(system, family=socket.AF_UNIX):
        assert sockets.socket_path() == system
        with socket.create_server(own, family=socket.AF_UNIX):
            assert sockets.socket_path() == own
        assert sockets.socket_path() == system
    assert sockets.socket_path() == own
