"""Each parser of the project's own, on sound input that has been damaged at random.

RANGEFETCH_TEST_EXAMPLES sets how many inputs each gets. A failure names its seed.
"""

import asyncio
import contextlib
import gzip
import io
import json
import os
import random
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from rangefetch import Error, Invalid, urls
from rangefetch.corpus import Store, read_corpus
from rangefetch.formats.table import FORMATS
from rangefetch.origin.faults import Fault
from rangefetch.origin.http import responses
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.web import Netrc
from rangefetch.protocol import lock
from rangefetch.ranges import PAGE, parse_content_range, parse_range
from rangefetch.server.versions import served_file_name
from tests.faults.shards import Shard
from tests.formats.archives import archive
from tests.origin.test_connection import receive
from tests.parsers.test_npy import layout_of, saved
from tests.parsers.test_tar import scan

_EXAMPLES = int(os.environ.get("RANGEFETCH_TEST_EXAMPLES", 500))
_TOKENS = (
    *(b"\r\n", b"\n", b"\r", b"\0", b" ", b"\t", b"-", b"-1", b"0", b"9" * 25, b"9" * 5000, b"\xff", b"\xef\xbb\xbf"),
    *(
        b",",
        b";",
        b":",
        b"/",
        b"*",
        b'"',
        b"'",
        b"{",
        b"}",
        b"[",
        b"(",
        b"..",
        b"%",
        b"#",
        b"\\",
        b"1e999",
        b"\xd9\xa1",
    ),
)


def damaged(samples, tokens=_TOKENS):
    """Yields (seed, bytes)."""
    for seed in range(_EXAMPLES):
        chance = random.Random(seed)
        data = bytearray(chance.choice(samples))
        for _ in range(chance.choice([1, 1, 2, 5])):
            places = [match.start() for match in re.finditer(rb"[^\0 ]", data)] or [0]
            at, other = chance.choice(places), chance.choice(places)
            new = chance.choice([b"", chance.randbytes(1), data[other : other + 20], *chance.sample(tokens, 3)])
            data[at : at + chance.choice([0, 1, len(new), len(new), 8])] = new
        yield seed, bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.1 else data)


@contextlib.contextmanager
def allowing(seed, *errors):
    try:
        yield
    except errors:
        pass
    except Exception as error:
        error.add_note(f"with seed {seed}")
        raise


def test_ranges():
    for seed, data in damaged([b"bytes=0-99", b"bytes=-5", b"bytes=70-", b"bytes 5-9/10", b"bytes */10"]):
        with allowing(seed, Error):
            text = data.decode(errors="surrogateescape")
            if (claimed := parse_content_range(text)) and claimed.span:
                assert 0 <= claimed.span[0] < claimed.span[1] <= (claimed.total or claimed.span[1])
            if wanted := parse_range(text):
                start, end = wanted.clip(100)
                assert 0 <= start < end <= 100


@pytest.mark.filterwarnings("error::UserWarning")
def test_replies_from_origins():
    head = b'HTTP/1.1 206 OK\r\nETag: W/"a"\r\nContent-Range: bytes 0-4/9\r\nSet-Cookie: a=b; Max-Age=9; Path=/\r\n'
    head += b"Retry-After: Wed, 01 Jan 2025 00:00:00 GMT\r\nContent-Digest: md5=:XUFAKrxLKna5cZ2REBfFkg==:\r\n"
    samples = [b"Content-Length: 5\r\n\r\nhello", b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"]
    samples.append(b"a/b c : d\re\r\n f\r\nContent-Length: +05, 5\r\n\r\nhello")
    for seed, wire in damaged([head + sample for sample in samples]):
        with allowing(seed, Fault):
            assert receive(wire, 7)[0] == receive(wire, 4096, memoryview(bytearray(8)))[0]
        lines = wire.decode(errors="surrogateescape").split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines if ": " in line)
        with allowing(seed, Fault):
            (cookies := Cookies()).take("http://host/a", headers)
            cookies.header("http://host/a")
            assert 0 <= responses.refusal(503, headers, wire, 0).pause < 7 * 86400
            assert responses.head(206, headers, 0).start == 0


@pytest.mark.filterwarnings("error")
def test_served_names():
    samples = [b'attachment; filename="a b.npy"', b"inline; filename*=UTF-8''%c3%a9%2f..%2fa.tar; filename=a"]
    for seed, data in damaged(samples):
        with allowing(seed):
            name = served_file_name(data.decode(errors="surrogateescape"))
            assert name.isprintable() and "/" not in name and not name.startswith(".")


def test_netrc(tmp_path):
    for seed, data in damaged([b'machine a login b password "c d"\nmacdef x\nls\n\ndefault login e password f\n']):
        (tmp_path / "netrc").write_bytes(data)
        with allowing(seed):
            assert "default" not in Netrc.read(str(tmp_path / "netrc")).by_host


def with_checksums(data):
    """Or nearly every damaged header would be refused for its checksum alone."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
    return bytes(data)


def test_tars():
    files = {"a.txt": b"a", f"{'long' * 40}.txt": b"b" * 20, "\u00e9/c.cls": b""}
    samples = [archive(files, format=kind)[:5120] for kind in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    for seed, data in damaged(samples):
        with allowing(seed):
            listing = scan(data := with_checksums(data))
            assert all(0 <= member.offset <= member.offset + member.size <= len(data) for member in listing.members)
            found = {member.offset: member.size for member in listing.members}
            refusals = contextlib.suppress(tarfile.TarError, ValueError, OverflowError, MemoryError)
            with refusals, tarfile.open(fileobj=io.BytesIO(data), mode="r:") as reference:
                for member in reference if listing.defect is None else ():
                    assert not member.isreg() or found.get(member.offset_data, member.size) == member.size


@pytest.mark.filterwarnings("ignore")
def test_npy_headers():
    arrays = [np.arange(6, dtype="<u2").reshape(2, 3), np.zeros(2, [("a", ">f4"), ("b", "S3", (2,))]), np.ones(())]
    for seed, data in damaged([saved(array, version) for array in arrays for version in ((1, 0), (3, 0))]):
        with allowing(seed, Invalid):
            layout = layout_of(data)
            array = np.load(io.BytesIO(data))
            assert (layout.shape, layout.dtype) == (array.shape, array.dtype)


def test_lists(tmp_path, monkeypatch):
    def no_daemon():
        raise Invalid("a list asked for a daemon")

    monkeypatch.chdir(tmp_path)
    entries = ["https://host/a/0.npy", "s3://bucket/part-{00..03}.tar", "http://host:81/b.tar?key=1"]
    samples = [
        "\n".join(["# shards", *entries]).encode(),
        "\r\n".join(entries).encode("utf-16"),
        json.dumps(entries).encode(),
        json.dumps({"wids_version": 1, "shardlist": [{"url": entries[0], "nsamples": 5, "filesize": 9}]}).encode(),
        b"wiki,https://host/0.npy\nweb,https://host/1.npy\n",
        b"data:\n  paths:\n    - ${base}/0.npy\nbase: https://host\n",
        gzip.compress(entries[0].encode()),
        f"{entries[0]}\n out=a/b.npy\n dir=c\n checksum=md5={'0' * 32}\n{entries[2]}\n".encode(),
        f"filename,url,size\na/b.npy,{entries[2]},5\nc.npy,{entries[0]},1 000\n".encode(),
        json.dumps({"url": entries[2], "name": "a.tar", "md5": "0" * 32}).encode(),
        f"{'0' * 64}  {entries[0]}\n".encode(),
        "".join(lock.lines([lock.LockedFile("https://host/a?id=1", 5, name="a.npy", order=[0])])).encode(),
    ]
    for seed, data in damaged(samples):
        name = ("list.txt", "list.json", "list.yaml", "list")[seed % 4]
        Path(name).write_bytes(data)
        with allowing(seed, Error):
            for shard in read_corpus([name], Store(no_daemon), FORMATS).shards:
                assert "://" not in shard.location or urls.normalize(shard.location) == shard.location


async def exchange(server, request):
    """All that comes back within a second, without what differs between the two ways of answering."""
    connection = await server.connect(None)
    connection.transport.write(request)
    await asyncio.sleep(1)
    connection.abort()
    head, _, body = bytes(connection.buffered).partition(b"\r\n\r\n")
    status, *lines = head.split(b"\r\n")
    return status[9:12], {line for line in lines if line.startswith((b"ETag", b"Content-Range"))}, body[: 3 * PAGE]


async def test_the_shortcut_answers_as_the_full_path_does(world, caplog):
    shard, node = Shard(world.origin(), 2 * PAGE), await world.node()
    quick, full = world.network.add_daemon(), world.network.add_daemon()
    for server in (quick, full):
        server.start(node.core)
    full._listener.shortcuts["trusted"].approve = lambda *_: None
    start = f"GET {urls.to_route(shard.url)} HTTP/1.1\r\nHost: localhost\r\n".encode()
    ends = [b"Range: bytes=100-20000\r\n\r\n", b"range: bytes=0-0\r\nAccept: */*\r\n\r\n"]
    ends.append(b"Range: bytes=7-\r\nRange: bytes=5-60\r\n\r\n")
    more = (b"\r\nRange: bytes=5-6", b"\r\nIf-Range: x", b'\r\nIf-Match: "x"', b"\r\nContent-Length: 1", b",3-4")
    for seed, end in damaged(ends, _TOKENS + more * 2):
        other = re.sub(rb"bytes=\d+-\d+", b"bytes=%d-%d" % (seed % 100, seed * 97), end, count=1)
        for request in (start + end, start + end, start + other):  # The first may get it approved.
            (status, *rest), (expected_status, *expected) = [await exchange(one, request) for one in (quick, full)]
            assert status == expected_status and (status != b"206" or rest[0] == expected[0]), f"seed {seed}"
            assert status != b"206" or b"HTTP/1." in rest[1] or rest[1] == expected[1], f"seed {seed}"
    assert quick._listener.shortcuts["trusted"]._approved and "crashed" not in caplog.text
