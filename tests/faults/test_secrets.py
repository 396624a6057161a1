"""What the daemon must keep to itself, and what it takes from its environment."""

import base64
import http.client

import pytest

import rangefetch
from tests.faults.shards import Shard, in_parallel
from tests.support import faults
from tests.support.messages import Reply
from tests.support.ports import bind
from tests.support.waiting import wait_until

MARKER = "hunter2marker"


def echo(status, wrap="{}"):
    def fault(request, _):
        text = " ".join([*reversed(request.headers.values()), request.target])
        return Reply(status, {"Content-Type": "text/plain"}, wrap.format(text).encode())

    return fault


FAILURES = {
    "none": None,
    "403 that echoes": echo(403),
    "404 that echoes": echo(404),
    "500 that echoes": echo(500),
    "XML that echoes": echo(403, "<Error><Code>AccessDenied</Code><Message>{}</Message></Error>"),
    "not HTTP, echoing": lambda request, _: Reply(raw=f"?? {request.target}\r\n\r\n".encode(), then="close"),
    "cut": faults.cut(0),
    "hang-up": faults.hang_up(),
    "silence": faults.stall(),
    "html": faults.html_page(),
    "a wrong range": faults.shifted_range(),
    "a redirect loop": faults.redirect(f"/loop?signature={MARKER}"),
    "a redirect to nonsense": faults.redirect(f"http://[{MARKER}/?signature={MARKER}"),
    "a refusal behind a redirect": faults.chain(
        faults.redirect(f"/cdn?signature={MARKER}"), faults.on_path("cdn", echo(403))
    ),
    "down": None,
}


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_secret_reaches_logs_errors_metrics_or_the_cache(start_daemon, start_origin, log_format):
    origins = [start_origin(fault=fault) for fault in FAILURES.values()]
    origins[-1].stop()
    config = "".join(
        f'[sources.n{number}]\nurl = "{origin.base}/private/"\nheaders = {{ X-Api-Key = "{MARKER}" }}\n'
        for number, origin in enumerate(origins)
    )
    allowed = [word for origin in origins for word in ("--allow", f"{origin.base}/")]
    daemon = start_daemon("--deadline", "1s", "--log-format", log_format, *allowed, config=config)
    urls = []
    for number, origin in enumerate(origins):
        url = Shard(origin).url
        urls += [f"{url}?signature={MARKER}", url.replace("://", f"://user:{MARKER}@")]
        urls.append(f"n{number}://" + Shard(origin, key="private/shard.bin").key.removeprefix("private/"))

    def provoke(url):
        try:
            said = f"read {len(daemon.client().read(url, 81920, 10))}"
        except rangefetch.Error as error:
            said = f"{error!r} {error.__cause__!r} {error.__context__!r}"
        response = daemon.get(url, {"Range": "bytes=99999999-"})
        return f"{said} {response.headers} {response.body}"

    # The deadline is there to hurry the failures. A sound origin can miss it too while they all run in this process.
    outputs = {
        url: wait_until(lambda url=url: (said := provoke(url)).startswith("read 10") and said) for url in urls[:3]
    }
    outputs |= zip(urls[3:], in_parallel(provoke, urls[3:]), strict=True)
    assert not any(outputs[url].startswith("read") for url in urls[3:])
    outputs |= {"metrics": daemon.metrics(), "status": str(daemon.status())}
    for command in (["cache", "ls"], ["cat", urls[3]]):
        result = daemon.cli(*command)
        outputs[command[0]] = result.stdout + result.stderr
    daemon.stop()
    outputs["log"] = daemon.log
    for path in daemon.cache_dir.rglob("*"):
        outputs[str(path)] = str(path) + (path.read_text("latin-1") if path.is_file() else "")
    for secret in (MARKER, base64.b64encode(f"user:{MARKER}".encode()).decode()):
        assert {where: text[:2000] for where, text in outputs.items() if secret in text} == {}


def test_an_origins_words_cannot_forge_a_header_or_a_log_line(daemon, origin, shard):
    origin.fault = faults.status(403, b"no\r\nX-Forged: yes\r\n\r\n\x1b[2J\x00", {"Content-Type": "text/plain"})
    response = shard.request(daemon)
    assert response.status == 403
    assert "X-Forged" not in response.headers
    assert daemon.wait_for_line(shard.key, "403")
    assert "\nX-Forged" not in daemon.log
    assert "\x1b[2J" not in daemon.log + response.body.decode()


def test_a_readers_own_headers_do_not_reach_the_origin(patient, origin, shard):
    shard.get(patient, headers={"Cookie": MARKER, "X-Api-Key": MARKER, "User-Agent": MARKER})
    assert MARKER not in str(origin.requests)
    assert origin.requests[0].headers["user-agent"] == f"rangefetch/{rangefetch.__version__}"


def test_a_proxy_is_used_for_origins_but_not_for_no_proxy_hosts_or_the_daemon(
    start_daemon, start_origin, origin, monkeypatch
):
    proxy = start_origin()
    proxy.objects = origin.objects
    through, around = Shard(origin), Shard(origin)
    around.url = around.url.replace("127.0.0.1", "localhost")
    daemon = start_daemon(env={"http_proxy": proxy.base, "NO_PROXY": "example.invalid, localhost"})
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.base)
    through.read(daemon.client())
    around.read(daemon.client())
    assert daemon.cli("cat", around.url, "--range", "0-9", text=False).stdout == around.content[:10]
    assert {request.target for request in proxy.requests} == {through.url}
    assert {request.key for request in origin.requests} == {around.key}


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_ca_bundle_in_the_environment_is_trusted(start_daemon, start_origin, tls, variable):
    Shard(start_origin(tls=tls)).get(start_daemon(env={variable: tls.ca_file}))


def test_a_daemon_that_inherits_itself_as_the_proxy_still_reaches_the_origin(start_daemon, shard):
    with bind() as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        daemon = start_daemon("--listen", address, "--deadline", "10s", env={"http_proxy": f"http://{address}"})
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("GET", shard.url, headers={"Range": "bytes=0-9"})
    assert connection.getresponse().read() == shard.content[:10]
    connection.close()
    shard.get(daemon)


def test_a_url_that_points_at_the_daemon_itself_does_not_loop(patient, shard):
    response = patient.get(patient.address(patient.address(shard.url)), {"Range": "bytes=0-9"})
    assert response.status >= 400 or response.body == shard.content[:10]
    shard.get(patient)
