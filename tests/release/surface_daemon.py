"""Routes, headers, metrics and JSON fields, as a running daemon and its commands show them.

The collectors share a daemon. The earlier ones cause the failures, jobs and pins that the later ones report.
"""

import base64
import json
import re
import sys
import zlib

from tests.release.contents import MEMBERS, tar_of
from tests.support import faults

_CONTENT = bytes(range(256)) * 200
_COMMIT = "c" * 40
_ON_GCS = "download/storage/v1/b/bucket/o/part.bin"
_KEYED_BY_DATA = ("origins", "failures", "failed_reads", "formats", "validators")
_FIXED_LABELS = ("error", "source", "state")
_AS_A_CHILD = {"endpoint": None, "background": False, "doubting": False, "privileged": True, "known": None}


def prepare(origin, parent):
    """Returns the daemon's flags. Its parent only records what a child sends, and fails, so reads go to the origin."""
    for key in (
        "bucket/part.bin",
        "bucket/down.bin",
        _ON_GCS,
        *(f"datasets/org/repo/resolve/{at}/part.bin" for at in ("main", _COMMIT)),
    ):
        origin.add(key, _CONTENT)
    origin.fault = faults.on_path("bucket/down.bin", faults.status(503))
    parent.fault = faults.status(502)
    sources = ("--source", f"name={origin.url('bucket')}", "--source", "store=s3://bucket")
    return "--log-format", "json", "--parent", parent.base, *sources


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


def headers(daemon, origin, parent):
    def ours(names):
        return [name.title() for name in names if name.lower().startswith("rangefetch-")]

    def get(key, extra):
        return daemon.get(origin.url(f"bucket/{key}"), {"Range": "bytes=0-9"} | extra, over="socket")

    child = {"Rangefetch-Child": json.dumps(_AS_A_CHILD)}
    replies = {
        "reply": get("part.bin", {}),
        "error reply": get("absent.bin", {}),
        "reply to a child": get("part.bin", child),
        "error reply to a child": get("down.bin", child | {"Rangefetch-Deadline": "0.5"}),
    }
    for kind, reply in replies.items():
        yield from (f"header {name} in {kind}" for name in ours(reply.headers))
    if replies["reply to a child"].headers["Rangefetch-Version"]:
        yield "header Rangefetch-Child is obeyed"
        yield from _fields("Rangefetch-Version", json.loads(replies["reply to a child"].headers["Rangefetch-Version"]))
    if replies["error reply to a child"].headers["Rangefetch-Blame"] == "wait":
        yield "header Rangefetch-Deadline is obeyed"
    sent = parent.requests[0].headers
    yield from (f"header {name} in request to a parent" for name in ours(sent))
    yield from _fields("Rangefetch-Child", json.loads(sent["rangefetch-child"]))
    if get("part.bin", {"Rangefetch-Via": sent["rangefetch-via"]}).headers["Rangefetch-Blame"] == "loop":
        yield "header Rangefetch-Via is obeyed"


def control_routes(daemon, origin):
    """The calls of the released client and commands, with bodies like theirs."""
    url = origin.url("bucket/part.bin")
    etag = daemon.get(url, method="HEAD").headers["ETag"].strip('"')
    job = _call(daemon, "POST", "/-/jobs", {"kind": "job"}).json()["id"]
    one_empty_read = base64.b64encode(zlib.compress(bytes(3 * 8))).decode()
    piece = {"piece": [0, [url], 1, one_empty_read, False, {}]}
    daemon.cli("prefetch", url, "--pin", "brief")
    for method, name, body in (
        ("GET", "/-/hello", None),
        ("POST", "/-/hits", {"segments": [[etag, 0, 1]], "latest": [[etag, 0, 1]]}),
        ("POST", "/-/list", {"prefix": "s3://bucket/", "recursive": False, "token": None}),
        ("POST", "/-/read", {"ranges": [["/name/part.bin", 0, 0, None], ["/name/absent.bin", 0, 1, None]]}),
        ("POST", "/-/indexes/ETAG", b"10.0"),
        ("PATCH", "/-/indexes/ETAG", b"10.0"),
        ("DELETE", "/-/indexes/ETAG", b""),
        ("PUT", "/-/indexes/ETAG", b"an index"),
        ("POST", "/-/jobs", {"kind": "plan", "name": "a plan"}),
        ("POST", "/-/jobs/ID/reads", piece),
        ("GET", "/-/jobs", None),
        ("GET", "/-/jobs/ID", None),
        ("DELETE", "/-/jobs/ID", None),
        ("POST", "/-/unpin", {"name": "brief"}),
        ("POST", "/-/cache-ls", {"prefixes": []}),
        ("POST", "/-/cache-verify", {"etags": [etag]}),
        ("POST", "/-/cache-rm", {"prefixes": [url]}),
        ("GET", "/-/status", None),
    ):
        reply = _call(daemon, method, name.replace("ETAG", etag).replace("ID", job), body)
        if reply.status in (200, 201):
            yield f"route {method} {name}"
            for line in reply.body.splitlines():
                yield from _fields(f"{method} {name}", json.loads(line))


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
