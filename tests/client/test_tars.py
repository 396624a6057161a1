import gzip
import io
import itertools
import pickle
import random
import tarfile

import pytest

from rangefetch import Invalid, NotFound
from tests.formats.archives import archive, entry

numbers = itertools.count()
TWO = archive({"a.txt": b"a" * 600, "b.txt": b"b" * 10})


@pytest.fixture
def remote(module_daemon, origin):
    client = module_daemon.client()
    return lambda content: client.tar(origin.add(f"{next(numbers)}.tar", content))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_what_tarfile_extracts(remote, format):
    long = "folder" * 20 + "/name.bin"
    members = [
        (long, b"long"),
        ("caf\udce9.txt", b"latin"),
        ("empty", b""),
        ("._hidden", b"resource fork"),
        ("d/twice", b"first"),
        (entry("hard", tarfile.LNKTYPE, "d/twice"), b""),
        ("d/twice", b"second"),
        (entry("e/soft", tarfile.SYMTYPE, "../d/twice"), b""),
    ]
    data = archive(members, format)
    tar = pickle.loads(pickle.dumps(remote(data)))
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as reference:
        assert tar.names() == list(tar) == reference.getnames()
        assert [tar.read(name) for name in tar] == [reference.extractfile(name).read() for name in tar]
    assert (len(tar), long in tar, "other" in tar) == (len(members), True, False)


def test_a_leading_dot_slash_is_optional(remote):
    tar = remote(archive({"./a": b"1", "b": b"2"}))
    assert [tar.read(name) for name in ("a", "./a", "b", "./b")] == [b"1", b"1", b"2", b"2"]


def test_indexing_takes_no_request_per_member(remote, origin):
    members = {f"{number}.bin": random.Random(number).randbytes(3000) for number in range(2000)}
    tar = remote(archive(members))
    assert all(tar.read(name) == data for name, data in members.items())
    assert len(origin.requests) <= 20


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("absent\x1b", NotFound, r"no member 'absent\\x1b'"),
        ("folder", Invalid, "is a directory"),
        ("holes", Invalid, "is sparse"),
        ("broken", NotFound, "links to '/etc/passwd', which is not in the tar"),
        ("loop", Invalid, "loop of links"),
        (3, Invalid, "a string"),
    ],
)
def test_what_has_no_bytes_is_refused_by_cause(remote, name, error, message):
    entries = [
        entry("folder", tarfile.DIRTYPE),
        entry("holes", tarfile.GNUTYPE_SPARSE),
        entry("broken", tarfile.SYMTYPE, "/etc/passwd"),
        entry("loop", tarfile.SYMTYPE, "loop"),
    ]
    tar = remote(archive([(each, b"") for each in entries]))
    with pytest.raises(error, match=message):
        tar.read(name)


@pytest.mark.parametrize("size", [0, 700, 1600], ids=["empty", "in data", "in a header"])
def test_a_cut_inside_a_member_is_an_error(remote, size):
    with pytest.raises(Invalid, match=r"\.tar: truncated at byte"):
        remote(TWO[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [(TWO[:1536], "no end marker"), (TWO[:3072], "half an end marker"), (TWO + TWO, "data after the end")],
    ids=["between members", "one end block", "two tars"],
)
def test_a_doubtful_end_is_a_warning(remote, data, message):
    with pytest.warns(UserWarning, match=message):
        tar = remote(data)
    assert tar.read("a.txt") == b"a" * 600


def test_a_compressed_tar_has_bytes_but_no_members(module_daemon, origin):
    client, data = module_daemon.client(), gzip.compress(TWO)
    url = origin.add("compressed.tar", data)
    with pytest.raises(Invalid, match="no random access"):
        client.tar(url)
    assert client.read(url, 0, len(data)) == data
