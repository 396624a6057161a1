import bz2
import gzip
import io
import lzma
import subprocess
import tarfile

import pytest
import zstandard
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rangefetch.parsers import tar
from rangefetch.parsers.tar import Flaw, Kind
from tests.formats.archives import archive, entry

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
MIB = 1024 * 1024
TWO = archive({"a.txt": b"a" * 600, "b.txt": b"b" * 10})  # Headers at 0 and 1536, the end marker at 2560.


def scan(data, reads=None):
    def read(offset, length):
        assert 0 < length <= len(data) - offset
        if reads is not None:
            reads.append(length)
        return data[offset : offset + length]

    return tar.scan(read, len(data))


def assert_agrees_with_tarfile(data):
    listing = scan(data)
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as reference:
        expected = [(m.name, m.offset_data, m.size, m.linkname, m.isreg()) for m in reference]
    assert [(m.name, m.offset, m.size, m.link, m.kind is Kind.FILE) for m in listing.members] == expected
    assert listing.defect is None


steps = st.text("ab.é語 =\n\udcff", min_size=1, max_size=8) | st.integers(40, 120).map("x".__mul__)
names = st.lists(steps, min_size=1, max_size=3).map("/".join)
files = st.tuples(names, st.sampled_from([0, 1, 511, 512, 513, 70_000]).map(b"d".__mul__))
links = st.builds(entry, names, st.sampled_from([tarfile.LNKTYPE, tarfile.SYMTYPE]), names)
others = st.builds(entry, names, st.sampled_from([tarfile.DIRTYPE, tarfile.FIFOTYPE]))


@seeded
@given(
    st.lists(files | st.tuples(links | others, st.just(b"")), max_size=6),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from([{}, {"comment": "for every member"}]),
)
def test_members_are_where_tarfile_finds_them(members, format, shared):
    try:
        data = archive(members, format, pax_headers=shared if members else {})
    except ValueError:  # ustar has no room for this name.
        assume(False)
    assert_agrees_with_tarfile(data)


def test_a_global_pax_name_applies_until_a_local_one():
    data = archive([("a", b"1"), (entry("b", path="own"), b"2")], pax_headers={"path": "shared"})
    assert [member.name for member in scan(data).members] == ["shared", "own"]
    assert_agrees_with_tarfile(data)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT], ids=["base-256", "pax"])
def test_a_member_over_8_gib_is_skipped_unread(format):
    big = entry("big.bin")
    big.size = 9 * 2**30
    head, tail, reads = big.tobuf(format), TWO, []
    tail_start = len(head) + big.size

    def read(offset, length):
        reads.append(length)
        part = head[offset:] if offset < tail_start else tail[offset - tail_start :]
        return part[:length].ljust(length, b"\0")

    listing = tar.scan(read, tail_start + len(tail))
    assert [member.size for member in listing.members] == [big.size, 600, 10]
    assert listing.members[1].offset == tail_start + 512
    assert listing.defect is None
    assert sum(reads) < MIB


def test_small_members_take_few_reads():
    reads = []
    data = archive({f"{number}.jpg": bytes(10_000) for number in range(2000)})
    assert len(scan(data, reads).members) == 2000
    assert len(reads) <= 6
    assert sum(reads) <= len(data)


def test_big_members_are_not_read():
    reads = []
    data = archive({f"{n}.{kind}": bytes(size) for n in range(6) for kind, size in [("mp4", 4 * MIB), ("txt", 9)]})
    assert len(scan(data, reads).members) == 12
    assert sum(reads) < MIB


@pytest.mark.parametrize(
    "options", [["--format=gnu"], *(["--format=pax", f"--sparse-version={v}"] for v in ("0.0", "0.1", "1.0"))]
)
def test_sparse_members_are_marked_and_stepped_over(tmp_path, options):
    with open(tmp_path / "holes.bin", "wb") as file:
        for island in range(30):  # More than a GNU header has room for.
            file.seek(island * 64 * 1024)
            file.write(b"x")
    (tmp_path / "after.txt").write_bytes(b"after")
    command = ["tar", "--sparse", "--hole-detection=raw", *options, "-cf", "-", "holes.bin", "after.txt"]
    made = subprocess.run(command, cwd=tmp_path, capture_output=True)
    if made.returncode or len(made.stdout) > MIB:
        pytest.skip("needs GNU tar, and a file system with holes")
    listing = scan(made.stdout)
    holes, after = listing.members
    assert (holes.name, holes.kind, listing.defect) == ("holes.bin", Kind.SPARSE, None)
    assert made.stdout[after.offset :][: after.size] == b"after"


@pytest.mark.parametrize(
    ("data", "whole", "flaw", "offset", "said"),
    [
        (b"", 0, Flaw.TRUNCATED, 0, "an empty file"),
        (TWO[:700], 0, Flaw.TRUNCATED, 512, "600 bytes of 'a.txt', found the end of the file after 188"),
        (TWO[:1200], 0, Flaw.TRUNCATED, 512, "padding"),
        (TWO[:1536], 1, Flaw.NO_END_MARKER, 1536, "the end of the file"),
        (TWO[:1600], 1, Flaw.TRUNCATED, 1536, "512 bytes of a header"),
        (TWO[:3072], 2, Flaw.HALF_END_MARKER, 2560, "only 512"),
        (TWO[:3072] + b"x" * 512, 2, Flaw.HALF_END_MARKER, 2560, "then padding"),
        (TWO + TWO, 2, Flaw.DATA_AFTER_END, len(TWO), f"{len(TWO)} more bytes"),
        (TWO[:1536] + b"c" + TWO[1537:], 1, Flaw.BAD_HEADER, 1536, "bad checksum"),
        (TWO[:1536] + bytes(512) + TWO[2048:], 1, Flaw.BAD_HEADER, 1536, "one zeroed block"),
        (b"<html>\x1b[2J" * 100, 0, Flaw.BAD_HEADER, 0, "<html>"),
        (archive([(entry("a", comment="x" * 2 * MIB), b"")]), 0, Flaw.BAD_HEADER, 0, "extended headers"),
        (archive({"é": b""}).replace(b"11 path", b"99 path"), 0, Flaw.BAD_HEADER, 512, "a pax record"),
        (archive({"é": b""})[:1024], 0, Flaw.TRUNCATED, 1024, "a header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_defect_names_place_expected_and_found(data, whole, flaw, offset, said):
    listing = scan(data)
    assert (len(listing.members), listing.defect.flaw, listing.defect.offset) == (whole, flaw, offset)
    assert said in str(listing.defect)
    assert str(listing.defect).isprintable()


def test_no_cut_before_the_end_of_the_marker_goes_unreported():
    data = archive({"é" * 60: b"x" * 600, "b": b""})
    whole = scan(data).members
    end = whole[-1].offset + 1024
    for size in range(end):
        listing = scan(data[:size])
        assert listing.defect is not None
        assert listing.members == [m for m in whole if m.offset + m.size + -m.size % 512 <= size]
    assert scan(data[:end]).defect is None


@pytest.mark.parametrize(
    ("name", "compress"),
    [("gzip", gzip.compress), ("zstd", zstandard.compress), ("xz", lzma.compress), ("bzip2", bz2.compress)],
)
def test_compressed_data_is_named(name, compress):
    defect = scan(compress(TWO)).defect
    assert (defect.flaw, defect.fatal) == (Flaw.COMPRESSED, True)
    assert f"{name} data. Compressed shards have no random access" in str(defect)


def test_a_name_that_looks_like_a_compression_magic_is_a_name():
    assert_agrees_with_tarfile(archive({"BZh.txt": b"x"}))


@seeded
@given(st.integers(0, 3000), st.binary(min_size=1, max_size=12))
def test_damage_never_raises_or_points_outside_the_file(position, damage):
    data = archive({"é" * 60: b"x" * 600, "b": b"y"})
    data = data[:position] + damage + data[position + len(damage) :]
    assert all(0 <= member.size <= len(data) - member.offset for member in scan(data).members)


def test_a_pax_size_may_have_leading_zeros():
    data = archive([(entry("a", size="5".zfill(24)), b"bytes")])
    listing = tar.scan(lambda offset, length: data[offset : offset + length], len(data))
    assert (listing.members[0].size, listing.defect) == (5, None)
