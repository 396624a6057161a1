"""What `check` says that it checked, and the formats and flaws that it knows beyond the indexes'."""

import hashlib
import json
import struct
import tarfile

import numpy as np
import pytest

from tests.formats.archives import archive, entry
from tests.support import faults
from tests.support.jobs import call

TOKENS = np.random.default_rng(0).integers(0, 50257, 5000).astype("<u2")
LLMC = struct.pack("<3i", 20240520, 1, len(TOKENS)).ljust(1024, b"\0") + TOKENS.tobytes()


def megatron(offsets=(0, 4000), marks=(0, 1, 2), code=8):
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    return head + struct.pack("<2i2q3q", 2000, 3000, *offsets, *marks)


def tar_of(*names):
    return archive([(name, b"data") for name in names])


@pytest.fixture
def check(module_daemon, tmp_path):
    def check(files, *flags):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        done = module_daemon.cli("check", *(tmp_path / name for name in files), "--json", *flags)
        report = json.loads(done.stdout)
        assert done.returncode == (not report["ok"])
        return report, [finding["code"] for finding in report["findings"]]

    return check


def test_it_says_what_it_checked_in_each_file_and_counts(check):
    files = {"a.bin": LLMC, "m.bin": TOKENS.tobytes(), "m.idx": megatron(), "t.tar": tar_of("0.a", "0.b", "1.a", "1.b")}
    report, codes = check(files, "--strict", "--vocab-size", "50257")
    assert (codes, report["samples"], report["tokens"], report["tokens_scanned"]) == ([], 4, 10000, 10000)
    assert [(one["format"], one["checks"][-1]) for one in report["checked"]] == [
        ("llm.c of uint16", "token ids"),
        ("Megatron tokens", "token ids"),
        ("Megatron index", "the index against the tokens' size"),
        ("tar", "tar headers and samples"),
    ]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.bin": LLMC[:-2]}, ["truncated"]),
        ({"m.bin": TOKENS[:-1].tobytes(), "m.idx": megatron()}, ["truncated"] * 2),
        ({"m.bin": TOKENS.tobytes(), "m.idx": megatron()[:-1]}, ["unchecked", "truncated"]),
        ({"m.bin": TOKENS.tobytes(), "m.idx": megatron(offsets=(2, 4000))}, ["bad-offsets"]),
        ({"m.bin": TOKENS.tobytes(), "m.idx": megatron(marks=(0, 3, 2))}, ["bad-offsets"]),
        ({"m.idx": megatron(code=9)}, ["bad-header"]),
        ({"m.idx": megatron()}, ["missing"]),
    ],
)
def test_token_files_that_disagree_with_their_headers_fail(check, files, expected):
    report, codes = check(files)
    assert (report["ok"], codes) == (False, expected)


@pytest.mark.parametrize(
    ("name", "data", "code"),
    [
        ("t.tar", tar_of("0.a", "1.a", "0.b", "1.b"), "scattered"),
        ("t.tar", tar_of("0.a", "0.b", "1.a", "2.a", "2.b"), "missing-field"),
        ("t.tar", archive([(entry("0.a", tarfile.GNUTYPE_SPARSE), b"")], tarfile.GNU_FORMAT), "sparse-member"),
        ("t.arrow", b"ARROW1" + bytes(100), "unchecked"),
    ],
)
def test_a_warning_or_an_unjudged_file_fails_only_a_strict_check(check, name, data, code):
    for flags in ([], ["--strict"]):
        report, codes = check({name: data}, *flags)
        assert (report["ok"], codes) == (not flags, [code])


def test_a_large_download_is_announced_and_can_be_cut_down(daemon, origin):
    for number in range(6):
        origin.add_virtual(f"{number}.tar", 1 << 30)
    done = daemon.cli("check", origin.base + "/{0..5}.tar")
    assert "reads up to 6.0 GiB, in 6 files" in done.stderr and "--sample N or --headers-only" in done.stderr
    origin.clear_log()
    done = daemon.cli("check", origin.base + "/{0..5}.tar", "--headers-only")
    assert "0 sound, 6 unchecked" in done.stdout and not done.stderr and origin.bytes_sent < 1 << 20
    report = json.loads(daemon.cli("check", origin.base + "/{0..5}.tar", "--sample", "2", "--json").stdout)
    assert (report["skipped"], [one["file"][-5:] for one in report["checked"]]) == (4, ["0.tar", "3.tar"])


def test_it_judges_the_origins_version_and_says_so_if_it_could_not(start_daemon, origin):
    daemon = start_daemon("--deadline", "1s")
    url = origin.add("t.tar", tar_of("0.a")[:600])
    assert daemon.cli("check", url).returncode == 1
    origin.add("t.tar", tar_of("0.a"))
    assert daemon.cli("check", url, "--strict").returncode == 0
    origin.fault = faults.status(500)
    done = daemon.cli("check", url, "--strict")
    assert done.returncode == 1 and "[not-confirmed]" in done.stdout


@pytest.mark.parametrize("words", [["prefetch", "--pin", "run"], ["prefetch", "--pin", "run", "--check"], ["check"]])
def test_a_file_that_fails_its_digest_is_neither_pinned_nor_cached(daemon, origin, words):
    digest = hashlib.md5(LLMC).hexdigest()
    good, _ = origin.add("good.bin", LLMC), origin.add("bad.bin", LLMC[:-2] + b"\1\0")
    sums = origin.add("MD5SUMS", f"{digest}  good.bin\n{digest}  bad.bin\n".encode())
    assert daemon.cli(*words, sums).returncode == 1
    cached = call(daemon.restart(), "POST", "/-/cache-ls", {})["objects"]
    assert {one["url"]: one["pinned"] for one in cached} == dict.fromkeys((good, sums), "--pin" in words)
