"""Routes, headers, metrics and JSON fields, as a running daemon and its commands show them.

The collectors share a daemon. The earlier ones cause the failures, jobs and pins that the later ones report.
"""

import json
import re
import sys

from tests.release.contents import MEMBERS, tar_of

_CONTENT = bytes(range(256)) * 200
_COMMIT = "c" * 40
_ON_GCS = "download/storage/v1/b/bucket/o/part.bin"
_KEYED_BY_DATA = ("origins", "failures", "failed_reads", "formats")
_FIXED_LABELS = ("error", "source", "state")


def prepare(origin):
    """Returns the daemon's flags."""
    for key in (
        "bucket/part.bin",
        _ON_GCS,
        *(f"datasets/org/repo/resolve/{at}/part.bin" for at in ("main", _COMMIT)),
    ):
        origin.add(key, _CONTENT)
    sources = ("--source", f"name={origin.url('bucket')}", "--source", "store=s3://bucket")
    return "--log-format", "json", *sources


def _fields(name, value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _fields(name, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.rpartition('.')[2] in _KEYED_BY_DATA else key}"
            yield f"json {name}: {inner}"
            yield from _fields(name, item, inner)


def _call(daemon, method, route, body=None, headers=None):
    body = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    return daemon.get(route, headers, method, over="socket", body=body)


def data_routes(daemon, origin):
    host = origin.base.removeprefix("http://")
    objects = {
        "/http/HOST/PATH": f"/http/{host}/bucket/part.bin",
        "/s3/BUCKET/KEY": "/s3/bucket/part.bin",
        "/s3/SOURCE/KEY": "/s3/store/part.bin",
        "/SOURCE/PATH": "/name/part.bin",
        "/hf/PATH": "/hf/datasets/org/repo/part.bin",
        "/-/hub/REPO/resolve/REVISION/PATH": f"/-/hub/datasets/org/repo/resolve/{_COMMIT}/part.bin",
        "/gs/BUCKET/KEY": "/gs/bucket/part.bin",
        "/-/gcs/download/storage/v1/b/BUCKET/o/KEY": f"/-/gcs/{_ON_GCS}?alt=media",
        "/az/CONTAINER/KEY": "/az/bucket/part.bin",
    }
    for name, route in objects.items():
        if _call(daemon, "GET", route).body == _CONTENT:
            yield f"route GET {name}"
        if _call(daemon, "HEAD", route).headers["Content-Length"] == str(len(_CONTENT)):
            yield f"route HEAD {name}"
    # This origin has no TLS. To have tried it and failed shows the route.
    secure = _call(daemon, "GET", f"/https/{host}/bucket/part.bin", headers={"Rangefetch-Deadline": "0.2"})
    if secure.headers["Rangefetch-Error"] == "Unavailable":
        yield "route GET /https/HOST/PATH"
    proxy = daemon.connect()
    proxy.request("GET", origin.url("bucket/part.bin"))
    if proxy.getresponse().read() == _CONTENT:
        yield "route GET http://HOST/PATH"
    proxy.close()
    for method, route, expected in (
        ("HEAD", "/s3/bucket", b""),
        ("GET", "/s3/bucket?location", b"LocationConstraint"),
        ("GET", "/s3/bucket?list-type=2", b"<Key>part.bin</Key>"),
        ("GET", "/s3/bucket?marker=", b"<Key>part.bin</Key>"),
        ("GET", "/metrics", b"rangefetch_"),
        ("GET", "/-/healthy", b"ok"),
        ("GET", "/-/ready", b"ok"),
    ):
        reply = daemon.get(route, method=method)
        if reply.status == 200 and expected in reply.body:
            yield f"route {method} {route.replace('bucket', 'BUCKET')}"


def headers(daemon, origin):
    reply = daemon.get(origin.url("bucket/absent.bin"), over="socket")
    yield from (f"header {name} in error reply" for name in reply.headers if name.startswith("Rangefetch-"))


def command_output(daemon, origin):
    def printed(name, *arguments):
        text = daemon.cli(*name.replace(" ID", "").split(), *arguments, "--json").stdout
        return _fields(f"rangefetch {name}", json.loads(text or "null"))

    cut = origin.add("check/cut.tar", tar_of(MEMBERS)[:1200])
    yield from printed("prefetch", cut, "--pin", "lasting", "--check")
    yield from printed("check", cut)
    yield from printed("jobs")
    yield from printed("jobs ID", daemon.status()["jobs"][-1]["id"])
    yield from printed("cache ls")
    yield from printed("status")
    script = "import os; print(*os.environ)"
    given = daemon.cli("run", "--", sys.executable, "-c", script).stdout.split()
    yield from (
        f"variable {name} is set by run" for name in set(given) - set(daemon.environment) if "RANGEFETCH_" in name
    )


def metrics(daemon):
    text = daemon.metrics()
    for name, kind in re.findall(r"^# TYPE (rangefetch_\w+) (\w+)$", text, re.MULTILINE):
        yield f"metric {name} is a {kind}"
    for name, labels in re.findall(r"^(rangefetch_\w+)\{(.*)\} ", text, re.MULTILINE):
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            yield f"metric {name} label {label}" + (f"={value}" if label in _FIXED_LABELS else "")


def log_fields(daemon):
    """Stops the daemon. The cancelled jobs overrun the log's rate limit, which has a field of its own."""
    for _ in range(25):
        _call(daemon, "DELETE", "/-/jobs/" + _call(daemon, "POST", "/-/jobs", {"kind": "job"}).json()["id"])
    daemon.stop()
    for line in daemon.log.splitlines():
        yield from _fields("log line", json.loads(line))
