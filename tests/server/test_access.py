import stat
from base64 import b64encode

import pytest

from rangefetch import Denied, config, schemes
from rangefetch.clock import Clock
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.resolver import TargetResolver
from rangefetch.server.access import Access, ListenerInfo
from tests.support import faults

RESOLVER = TargetResolver((), Backends(BackendSetup(None, Clock(), {}, "")))


def test_only_the_owner_can_use_the_socket_and_the_cache(module_daemon):
    for path, mode in (
        (module_daemon.folder / "daemon.sock", 0o600),
        (module_daemon.cache_dir / "rangefetch-store", 0o700),
    ):
        assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize(
    "headers", [{"Host": "rebound.example"}, {"Origin": "https://a.example"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_web_pages_are_refused_even_for_what_is_cached(module_daemon, origin, headers):
    origin.add("page-test", b"data")
    for _ in range(3):
        assert module_daemon.get(origin.url("page-test"), {"Range": "bytes=0-3"}).body == b"data"
    assert module_daemon.get(origin.url("page-test"), {"Range": "bytes=0-3"} | headers).status == 403


def test_s3_is_served_over_tcp_only_when_listed_even_if_cached(start_daemon, s3_origin):
    s3_origin.add("bucket/key", b"private")
    daemon = start_daemon(env=s3_origin.aws_environment)
    assert daemon.get("s3://bucket/key", over="socket").body == b"private"
    refusal = daemon.get("s3://bucket/key")
    assert refusal.status == 403 and b"--allow s3://bucket/" in refusal.body


def test_with_a_list_tcp_serves_nothing_else(start_daemon, origin):
    for key in ("open/a", "named/a", "opener/a", "secret"):
        origin.add(key, key.encode())
    daemon = start_daemon("--allow", origin.url("open"), "--source", f"data={origin.url('named')}")
    assert daemon.get(origin.url("open/a")).body == b"open/a"
    assert daemon.get("/data/a").body == daemon.get(origin.url("named/a")).body == b"named/a"
    origin.clear_log()
    for refused in (
        origin.url("opener/a"),
        origin.url("open") + "/../secret",
        "/data/%2e%2e/secret",
        "/s3/data/..%2Fsecret",
        daemon.address(origin.url("secret")),
    ):
        assert daemon.get(refused).status == 403, refused
    assert not origin.requests
    assert daemon.get(origin.url("secret"), over="socket").body == b"secret"


def test_what_a_removed_source_fetched_stays_private(start_daemon, origin):
    origin.add("data/a", b"private")
    origin.fault = lambda request, reply: reply if "x-key" in request.headers else faults.status(403)(request, reply)
    first = start_daemon(config=f"[sources.d]\nurl = '{origin.url('data')}'\nheaders = {{ X-Key = 'k' }}")
    assert first.get("/d/a").body == b"private"
    first.stop()
    second = start_daemon(cache_dir=first.cache_dir)
    assert second.get(origin.url("data/a")).status == 403
    assert second.get(origin.url("data/a"), over="socket").body == b"private"


def test_control_needs_the_socket_or_the_token(start_daemon):
    daemon = start_daemon(env={"RANGEFETCH_TOKEN": "sesame"})
    assert daemon.get("/-/cache-rm", method="POST").status == 403
    assert daemon.get("/-/cache-rm", {"Authorization": "Bearer wrong"}, "POST").status == 403
    assert daemon.get("/-/cache-rm", {"Authorization": "Bearer sesame"}, "POST").status == 200


def test_another_host_needs_the_token_unless_that_is_waived():
    def access(**flags):
        return Access(config.build({"allow": ["s3://"], **flags}, {"RANGEFETCH_TOKEN": "sesame"}, {}), RESOLVER)

    listener = ListenerInfo("tcp", loopback=False)
    for value in ("Bearer sesame", "Basic " + b64encode(b"anyone:sesame").decode()):
        access().admit(listener, {"Authorization": value})
    access(open_reads=True).admit(listener, {})
    for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Basic \u00e9"}):
        with pytest.raises(Denied, match="token"):
            access().admit(listener, headers)
    with pytest.raises(Denied):
        access(open_reads=True).may_control(listener, {})


def test_a_new_scheme_is_closed_on_tcp_until_it_is_listed(monkeypatch):
    monkeypatch.setitem(schemes.SCHEMES, "new", schemes.Scheme("new", "http.backend:HttpBackend"))
    monkeypatch.setattr(schemes, "PUBLIC", (*schemes.PUBLIC, "new"))
    resolver = TargetResolver((), Backends(BackendSetup(None, Clock(), {}, "")))
    target, tcp = resolver.resolve("new://bucket/key"), ListenerInfo("tcp")
    closed, listed = (Access(config.build(flags, {}, {}), resolver) for flags in ({}, {"allow": ["new://bucket/"]}))
    with pytest.raises(Denied, match="--allow new://bucket/"):
        closed.privilege(tcp, target)
    assert closed.privilege(ListenerInfo("socket"), target) and listed.privilege(tcp, target)
