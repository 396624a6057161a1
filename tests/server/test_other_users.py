"""Loopback TCP, as a second user of the machine meets it."""

import os
import pwd
import socket
import sys
import urllib.request
from contextlib import ExitStack, closing

import botocore.session
import pytest

from rangefetch.tcp_owners import TcpOwners
from tests.support import forks
from tests.support.daemon import Daemon
from tests.support.origin import Origin
from tests.support.users import STRANGER, connect_as, exchange, get_as, sockets_of
from tests.support.waiting import wait_until

SECRET = b"private tokens. " * 4096
RANGE = {"Range": "bytes=0-99"}
_WITHOUT_OWNERS = """
import runpy, socket
del socket.AF_NETLINK
runpy.run_module("rangefetch", run_name="__main__")
"""


@pytest.fixture(scope="module")
def origin():
    hub_file = f"datasets/org/repo/resolve/{'c' * 40}/a.bin"
    with Origin(
        dict.fromkeys(("bucket/a.bin", "download/storage/v1/b/bucket/o/a.bin", hub_file), SECRET), s3=True
    ) as one:
        yield one


@pytest.fixture(scope="module")
def daemon(origin, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("private")).joinpath("a.bin").write_bytes(SECRET)
    env = origin.aws_environment | dict.fromkeys(("HF_ENDPOINT", "STORAGE_EMULATOR_HOST"), origin.base)
    flags = [f"--allow={prefix}" for prefix in ("s3://bucket", "gs://bucket", f"{origin.base}/")]
    with Daemon(*flags, "--source", f"nfs={folder.as_uri()}", env=env | {"RANGEFETCH_TOKEN": "open-sesame"}) as daemon:
        yield daemon


@pytest.mark.parametrize(
    ("method", "route"),
    [
        *((method, "/s3/bucket/a.bin") for method in ("GET", "HEAD")),
        ("GET", "/nfs/a.bin"),
        ("GET", "/s3/nfs/a.bin"),
        ("GET", "/gs/bucket/a.bin"),
        ("GET", "/http/{host}/bucket/a.bin"),
        ("GET", "http://{host}/bucket/a.bin"),
        ("HEAD", "/s3/bucket"),
        ("GET", "/s3/bucket?list-type=2"),
        ("GET", "/s3/nfs?prefix="),
        ("GET", "/-/gcs/storage/v1/b/bucket/o/a.bin"),
        ("GET", "/-/gcs/download/storage/v1/b/bucket/o/a.bin?alt=media"),
        ("GET", f"/-/hub/datasets/org/repo/resolve/{'c' * 40}/a.bin"),
        ("GET", "/metrics"),
    ],
)
def test_no_route_listing_or_metric_reaches_another_user_without_the_token(daemon, origin, method, route):
    route = route.format(host=origin.base.removeprefix("http://"))
    assert get_as(0, daemon.port, route, method=method).status == 200
    origin.clear_log()
    refusal = get_as(STRANGER, daemon.port, route, method=method)
    assert (refusal.status, origin.requests) == (403, [])
    assert "only the daemon's own user" in refusal.headers["Rangefetch-Message"] and b"a.bin" not in refusal.body
    assert get_as(STRANGER, daemon.port, route, {"Authorization": "Bearer open-sesame"}, method).status == 200


def test_the_shortcut_serves_another_user_nothing_that_it_has_approved_for_the_owner(daemon):
    route = "/s3/bucket/a.bin"
    with closing(connect_as(0, daemon.port)) as owner:
        replies = [exchange(owner, route, RANGE) for _ in range(4)]
        assert replies[-1].body == SECRET[:100] and "Server" not in replies[-1].headers
    with closing(connect_as(STRANGER, daemon.port)) as other:
        assert [exchange(other, route, RANGE).status for _ in range(3)] == [403] * 3
    with ExitStack() as stack:
        with daemon.paused():  # So that each request is there when its connection is accepted.
            early = [stack.enter_context(closing(connect_as(uid, daemon.port))) for uid in (0, STRANGER)]
            for connection in early:
                connection.request("GET", route, headers=RANGE)
        owners, others = (connection.getresponse() for connection in early)
        assert (owners.status, owners.getheader("Server"), others.status) == (206, None, 403)


def test_a_peer_that_has_closed_is_not_taken_for_root(daemon, origin):
    origin.add("bucket/unread.bin", SECRET)
    before = daemon.metric("rangefetch_refusals_total", rule="user")
    with daemon.paused(), closing(connect_as(STRANGER, daemon.port)) as connection:
        connection.request("GET", "/s3/bucket/unread.bin")
    assert daemon.get("/s3/bucket/a.bin").body == SECRET
    wait_until(lambda: daemon.metric("rangefetch_refusals_total", rule="user") > before, "the refusal")
    assert "bucket/unread.bin" not in {request.key for request in origin.requests}


def test_probes_are_open_and_control_calls_are_not(daemon):
    assert get_as(STRANGER, daemon.port, "/-/ready").status == 200
    assert [get_as(uid, daemon.port, "/-/status").status for uid in (0, STRANGER)] == [403, 403]


def test_an_s3_client_gives_the_token_in_its_endpoint_and_the_log_does_not_show_it(start_daemon, origin):
    env = origin.aws_environment | {"RANGEFETCH_TOKEN": "open-sesame"}
    daemon = start_daemon("--allow", "s3://bucket", "--listen", "0.0.0.0:0", env=env)
    client = botocore.session.Session().create_client("s3", endpoint_url=f"{daemon.base}/~open-sesame/s3")
    assert client.get_object(Bucket="bucket", Key="a.bin")["Body"].read() == SECRET
    assert [item["Key"] for item in client.list_objects_v2(Bucket="bucket", Prefix="a.")["Contents"]] == ["a.bin"]
    assert daemon.get("/~open%2Dsesam/s3/bucket/a.bin").status == 401
    assert daemon.get("/~open%2Dsesame/s3/closed/a.bin").status == 403
    daemon.stop()
    assert "/s3/closed/a.bin" in daemon.log and "sesam" not in daemon.log


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_members_of_the_group_are_served_and_the_log_names_who_was_not(start_daemon, origin, host):
    member = next(user for user in pwd.getpwall() if user.pw_uid and user.pw_gid)
    outsider = next(user for user in pwd.getpwall() if user.pw_uid and member.pw_gid not in _groups(user))
    listen = f"[{host}]:0" if ":" in host else f"{host}:0"
    sockets_of(STRANGER)[0].close()  # Only root can give the daemon's files to that group.
    daemon = start_daemon("--group", member.pw_gid, "--listen", listen, "--source", f"web={origin.base}/bucket")
    for _ in range(2):  # Before and after the user database has been asked.
        replies = [get_as(uid, daemon.port, "/web/a.bin", RANGE, host=host) for uid in (member.pw_uid, outsider.pw_uid)]
        assert ([reply.status for reply in replies], replies[0].body) == ([206, 403], SECRET[:100])
    assert get_as(STRANGER, daemon.port, "/web/a.bin", host=host).status == 403
    daemon.wait_for_line("refused/user", outsider.pw_name)


def _groups(user):
    return os.getgrouplist(user.pw_name, user.pw_gid)


def test_open_reads_and_the_metrics_listener_serve_anybody(start_daemon, origin):
    with closing(socket.create_server(("127.0.0.1", 0))) as reserved:
        port = reserved.getsockname()[1]
    daemon = start_daemon("--open-reads", "--metrics-listen", f"127.0.0.1:{port}")
    assert get_as(STRANGER, daemon.port, daemon.address(origin.url("bucket/a.bin"))).body == SECRET
    assert b"rangefetch_build_info" in get_as(STRANGER, port, "/metrics").body


def test_where_peers_cannot_be_identified_a_secret_in_the_address_stands_in(start_daemon, origin):
    flags = "--source", f"web={origin.base}/bucket", "--allow", f"{origin.base}/download", "--allow", "s3://bucket"
    daemon = start_daemon(*flags, launcher=("-c", _WITHOUT_OWNERS), env=origin.aws_environment)
    assert daemon.get(origin.url("download/storage/v1/b/bucket/o/a.bin")).body == SECRET
    for route in ("/web/a.bin", "/s3/bucket/a.bin", "/s3/bucket?list-type=2", "/s3/bucket?location", "/metrics"):
        assert (daemon.get(route).status, daemon.get(f"/~guess{route}").status) == (403, 403)
    address = daemon.cli("url", "s3://bucket/a.bin").stdout.strip()
    daemon.restart()
    with urllib.request.urlopen(address) as reply:
        assert reply.read() == SECRET
    script = f"import urllib.request as web; print(len(web.urlopen({origin.url('bucket/a.bin')!r}).read()))"
    assert daemon.cli("run", "--redirect", "http", "--", sys.executable, "-c", script).stdout == f"{len(SECRET)}\n"
    assert os.stat(f"{daemon.socket}.key").st_mode & 0o777 == 0o600


def test_a_connection_that_has_gone_is_not_credited_to_a_listener_on_its_port():
    with closing(TcpOwners()) as owners, socket.create_server(("127.0.0.1", 0)) as listener:
        assert owners.of_listener(listener.getsockname()) == os.geteuid()
        assert owners._ask(listener.getsockname(), ("127.0.0.1", 9), listening=False)[0] is None


def test_in_a_user_namespace_an_unmapped_peer_is_nobody_even_to_a_daemon_that_shows_as_nobody():
    (listener,) = sockets_of(STRANGER)
    script = "import os, sys; from rangefetch.tcp_owners import TcpOwners as Owners\n"
    script += "print(os.geteuid(), Owners().of_listener(('127.0.0.1', int(sys.argv[1]))))"
    with listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        done = forks.run(["unshare", "--user", sys.executable, "-c", script, listener.getsockname()[1]], text=True)
    assert done.stdout.split() == ["65534", "None"], done.stderr
