"""What each release stored in `fixtures/`. A change here needs a run of `make_fixtures` for each.

A cache key depends on the origin's port, so every URL names a fixed loopback port on which nothing listens. The
daemon reaches the test's origin, on whatever port it has, as its HTTP proxy.
"""

import hashlib
import io
import tarfile
from dataclasses import dataclass

from tests.support import s3

# The release's sizes. They are part of the stored format, so they are not imported.
PAGE = 16 * 1024
SEGMENT = 64 * 1024 * 1024

_BLOCK = 4096
_BASE = "http://127.0.0.1:1"

CONFIG = f"""
[sources.web]
url = "{_BASE}/named"

[sources.store]
url = "s3://bucket/tokens"
endpoint = "http://127.0.0.1:2"
"""


def environment(origin):
    return s3.environment(_BASE) | {"HF_ENDPOINT": "http://127.0.0.1:3", "http_proxy": origin.base}


def profile_environment(origin, folder):
    """Only the default AWS profile names the endpoint."""
    (folder / "aws-config").write_text(f"[default]\nendpoint_url = {_BASE}\n")
    return environment(origin) | {
        "AWS_ENDPOINT_URL": None,
        "AWS_CONFIG_FILE": folder / "aws-config",
        "https_proxy": _BASE,
    }


@dataclass(frozen=True)
class Stamped:
    """Bytes that compress well, and yet differ in every 4 KiB of every object."""

    tag: str
    size: int

    def __len__(self):
        return self.size

    def __getitem__(self, span):
        start, end, _ = span.indices(self.size)
        numbers = range(start // _BLOCK, -(-end // _BLOCK))
        stamps = (hashlib.sha256(f"{self.tag} {number}".encode()).digest() for number in numbers)
        return b"".join(stamp * (_BLOCK // len(stamp)) for stamp in stamps)[start % _BLOCK :][: end - start]


@dataclass(frozen=True)
class Object:
    url: str
    key: str
    """Its name at the origin."""
    content: Stamped | bytes
    spans: tuple[tuple[int, int], ...]
    """The half-open spans that the cache holds."""


def tar_of(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def _object(url, key, size, spans=None):
    content = Stamped(hashlib.sha256(key.encode()).hexdigest()[:32], size)
    return Object(url, key, content, ((0, size),) if spans is None else spans)


def _web(key, size, spans=None):
    return _object(f"{_BASE}/{key}", key, size, spans)


MEMBERS = {f"{n:04}.{kind}": Stamped(f"{n}.{kind}", 300 + 17 * n)[:] for n in range(40) for kind in ("jpg", "cls")}
_TAR = tar_of(MEMBERS)
TAR = Object(f"{_BASE}/web/shard.tar", "web/shard.tar", _TAR, ((0, len(_TAR)),))

_SIZE = SEGMENT + 9 * PAGE + 1234
SPARSE = _web(
    "web/sparse.bin",
    _SIZE,
    ((3 * PAGE, 4 * PAGE), (700 * PAGE, 702 * PAGE), (SEGMENT - PAGE, SEGMENT + PAGE), (_SIZE - 1234, _SIZE)),
)

PIN = "released-pin"
PINNED = _web("web/pinned.bin", 2 * PAGE + 5)

JOB_PIN = "released-job"
JOB_DONE = _web("job/done.bin", 3 * PAGE + 77)
JOB_BEGUN = _web("job/begun.bin", 96 * PAGE + 9, ((0, 32 * PAGE), (60 * PAGE, 64 * PAGE)))

# These two are in the folder of `get` and not in the cache, so only the folder can spare the origin.
GET_DONE = _web("get/done.bin", 2 * PAGE + 11, ())
GET_BEGUN = _web("get/begun.bin", 192 * PAGE + 13, ())
GET_WRITTEN = 65 * PAGE

READ = {
    "sparse": SPARSE,
    "http-query": _object(f"{_BASE}/web/a%20b.bin?part=1", "web/a b.bin", PAGE + 1),
    "s3": _object("s3://bucket/plain/a b+é.bin", "bucket/plain/a b+é.bin", 5 * PAGE + 2, ((PAGE, 3 * PAGE),)),
    "hub": _object("hf://datasets/org/repo/part.bin", "datasets/org/repo/resolve/main/part.bin", PAGE + 3),
    "http-source": _object("web://part.bin", "named/part.bin", PAGE + 4),
    "s3-source-with-endpoint": _object("store://part.bin", "bucket/tokens/part.bin", PAGE + 6),
}
CACHED = READ | {"tar": TAR, "pinned": PINNED, "job-done": JOB_DONE, "job-begun": JOB_BEGUN}
LOCKED = (TAR, PINNED, READ["s3-source-with-endpoint"])
BY_PROFILE = _object("s3://bucket/by-profile.bin", "bucket/by-profile.bin", 2 * PAGE + 7)
"""It is pinned in a cache of its own."""


def at_origin():
    return {one.key: one.content for one in (*CACHED.values(), GET_DONE, GET_BEGUN, BY_PROFILE)}
