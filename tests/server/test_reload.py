import asyncio
import getpass
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection
from types import SimpleNamespace

import pytest
import trustme

import rangefetch
from rangefetch import config
from rangefetch.server.reload import Reloader
from rangefetch.urls import to_route
from tests.support import faults
from tests.support.jobs import MiB, prefetch, shards, whole
from tests.support.waiting import wait_until

PAGE = 16384


def reload(daemon, config):
    (daemon.folder / "config.toml").write_text(config)
    return daemon.cli("reload")


def takes(daemon, token):
    return daemon.get("/-/status", {"Authorization": f"Bearer {token}"}).status == 200


def test_new_rules_apply_to_an_open_connection_and_to_requests_that_were_approved(start_daemon, origin):
    shard, route = origin.add_virtual("one/a.bin", PAGE), to_route(origin.url("one/a.bin"))
    origin.add("two/a.bin", b"two")
    daemon, client = (started := start_daemon(config=f'allow = "{origin.base}/one"')), started.client()
    client.size(origin.url("one/a.bin"))

    with closing(daemon.connect()) as kept:

        def get(route):
            kept.request("GET", route, headers={"Range": "bytes=0-2"})
            return (reply := kept.getresponse()).status, reply.read()

        assert get(route) == get(route) == (206, shard[:3])
        kept.auto_open = False
        done = reload(daemon, f'[sources.two]\nurl = "{origin.base}/two"')
        assert (done.returncode, done.stdout) == (0, "Reloaded. Changed: sources, allow.\n")
        assert get("/two/a.bin") == (206, b"two") and get(route)[0] == 403
    assert client.read("two://a.bin", 0, 3) == b"two"
    assert daemon.wait_for_line("reload:", getpass.getuser(), "pid ", "sources, allow")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[sources.x", "not valid TOML"),
        ("max_size = 500", "has no unit"),
        ('ca_file = "/no/such.pem"', "/no/such.pem"),
        ('token_file = "/no/such"', "the token file"),
        ('token_file = "/dev/null"', "not a regular file"),
        ('allow = "hf://datasets/only"\ntls_listen = ":0"\ntls_cert = "/no/a"\ntls_key = "/no/b"', "/no/a"),
    ],
)
def test_bad_settings_change_nothing(start_daemon, config, words):
    daemon = start_daemon(config='token = "old"')
    done = reload(daemon, f'min_free = "1%"\n{config}')
    assert done.returncode == 2 and "nothing was changed" in done.stderr and words in done.stderr
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_line("reload_failed", "SIGHUP", words)
    assert takes(daemon, "old")


def test_a_listener_that_other_hosts_reach_keeps_its_guard_though_the_file_moves_it_to_loopback():
    before = config.build({"listen": "10.0.0.7:7460", "allow": ["s3://bucket"]}, {"RANGEFETCH_TOKEN": "old"}, {})
    wanted, applied = config.build({"allow": ["s3://bucket"]}, {}, {}), []
    reloader = Reloader(SimpleNamespace(settings=before), lambda: wanted, [before.listen], applied.append)
    with pytest.raises(rangefetch.Invalid, match="set a token"):
        asyncio.run(reloader.reload("the test"))
    assert not applied


def test_what_needs_a_restart_is_named_each_time_and_the_rest_applies(start_daemon, origin):
    daemon = start_daemon(config="")
    prefetch(daemon, whole(shards(origin, 4, 2 * MiB)))
    for changed in ("max_size", "none"):
        done = reload(daemon, 'max_size = "4MiB"\ndeadline = "1s"\nlog_format = "json"')
        assert done.stdout == f"Reloaded. Changed: {changed}.\nA restart is needed for: deadline, log_format.\n"
    wait_until(lambda: 0 < daemon.status()["cache"]["size_bytes"] <= 4 * MiB)
    assert daemon.get("/-/hello", over="socket").json()["deadline"] == 600


def test_a_fleet_rolls_its_token_over_with_no_read_refused(start_daemon, origin, tmp_path):
    (tokens := tmp_path / "tokens").write_text("old\n")
    parent = start_daemon("--token-file", tokens)
    node, shard = start_daemon("--token-file", tokens, "--parent", parent.base), origin.add_virtual("a.bin", 64 * MiB)
    offsets = iter(range(0, len(shard), MiB))
    for text in ("old\nnew\n", "new\nold\n", "new\n"):
        tokens.write_text(text)
        for daemon in (node, parent):
            assert daemon.cli("reload").stdout == "Reloaded. Changed: tokens.\n"
            assert node.client().read(origin.url("a.bin"), at := next(offsets), PAGE) == shard[at : at + PAGE]
    assert list(node.status()["origins"]) == [parent.base]
    assert takes(parent, "new") and not takes(parent, "old")


def test_a_read_that_waits_on_expired_credentials_goes_on_with_the_new_ones(start_daemon, origin):
    def config(key):
        return f'[sources.web]\nurl = "{origin.base}"\nheaders = {{ X-Key = "{key}" }}'

    shard, daemon = origin.add_virtual("a.bin", 8 * MiB), start_daemon(config=config("old"))
    client = daemon.client()
    assert client.read("web://a.bin", 0, PAGE) == shard[:PAGE]
    origin.fault = faults.when(lambda request, *_: request.headers["x-key"] != "new", faults.status(403))
    with ThreadPoolExecutor() as threads:
        read = threads.submit(client.read, "web://a.bin", MiB, PAGE)
        wait_until(lambda: daemon.status()["latest_failures"])
        assert reload(daemon, config("new")).returncode == 0
        assert read.result() == shard[MiB : MiB + PAGE]
    assert client.read("web://a.bin", 0, 8 * MiB) == shard[:]


def test_the_listener_gets_a_renewed_certificate(start_daemon, tmp_path):
    def issue():
        (authority := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.configure_trust(context := ssl.create_default_context())
        return context

    def get(connection):
        connection.request("GET", "/-/ready")
        return connection.getresponse().read()

    pem = tmp_path / "server.pem"
    old, daemon = issue(), start_daemon("--tls-listen", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem)
    address = daemon.status()["listen"][1].removeprefix("https://")
    with closing(HTTPSConnection(address, context=old)) as kept:
        assert get(kept) == b"ok\n"
        with closing(HTTPSConnection(address, context=issue())) as fresh:
            assert daemon.cli("reload").returncode == 0
            assert get(fresh) == get(kept) == b"ok\n"


def test_a_new_authority_reaches_every_worker(start_daemon, start_origin, tls):
    secure, daemon = start_origin(tls=tls), start_daemon("--workers", "2", config="")
    urls = [secure.add(f"{number}.bin", b"tokens") for number in range(16)]
    with pytest.raises(rangefetch.Error, match="certificate"):
        daemon.client().size(urls[0])
    assert reload(daemon, f'ca_file = "{tls.ca_file}"').returncode == 0
    assert {daemon.get(url).body for url in urls} == {b"tokens"}


@pytest.mark.parametrize("known", [True, False])
def test_a_read_that_waits_out_an_outage_goes_on_with_a_new_mirror(start_daemon, start_origin, known):
    origin, mirror = start_origin(), start_origin()
    shard, _ = (one.add_virtual("a.bin", 8 * MiB) for one in (origin, mirror))
    daemon = start_daemon(config=(text := f'[sources.web]\nurl = "{origin.base}"\n'))
    if known:
        daemon.client().size("web://a.bin")
    origin.fault = faults.status(502)
    with ThreadPoolExecutor() as threads:
        read = threads.submit(daemon.client().read, "web://a.bin", MiB, PAGE)
        wait_until(lambda: daemon.status()["latest_failures"])
        assert reload(daemon, f'{text}mirrors = ["{mirror.base}"]').returncode == 0
        assert read.result() == shard[MiB : MiB + PAGE]
