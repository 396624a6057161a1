"""What a run says about itself: its summary, `--report` and `--write-lock`."""

import json
import sys

import pytest

from rangefetch.protocol import lock
from rangefetch.ranges import PAGE
from rangefetch.server.run_readers import rank_in
from tests.support import faults, uploads
from tests.support.node import finish
from tests.support.waiting import wait_until

RANKS = """
import os, subprocess, sys
READ = '''
import os, sys, urllib.request, rangefetch
url, by_url = sys.argv[1], os.environ["RANK"] == "1"
for page in (30, 9):
    if by_url:
        span = {"Range": f"bytes={page * 16384}-{page * 16384 + 16383}"}
        address = os.environ["RANGEFETCH_URL"] + "/http" + url[6:]
        urllib.request.urlopen(urllib.request.Request(address, None, span)).read()
    else:
        rangefetch.Client().read(url, page * 16384, 16384)
'''
for rank, url in enumerate(sys.argv[1:]):
    subprocess.run([sys.executable, "-c", READ, url], env=os.environ | {"RANK": str(rank)}, check=True)
"""
READ = "import sys, rangefetch\nfor url in sys.argv[1:]: print(rangefetch.Client().read(url, 0, 3).decode())"


def run(daemon, *flags, script=READ, words=()):
    return daemon.cli("run", *flags, "--", sys.executable, "-c", script, *words)


def test_the_report_has_each_rank_by_socket_or_url_and_no_other_runs_reads(node, origin, tmp_path):
    for key in ("quick", "slow", "neighbours"):
        origin.add_virtual(key, 100 * PAGE)
    origin.fault = faults.on_path("slow", faults.slow(0.2))
    neighbour = node.hold()
    urls, path = [origin.url("quick"), origin.url("slow")], tmp_path / "report.json"

    done = run(node, "--report", path, script=RANKS, words=urls)
    assert len(node.get(origin.url("neighbours")).body) == 100 * PAGE
    cold = json.loads(path.read_text())
    theirs = [request for request in origin.requests if request.key != "neighbours"]
    assert (cold["format"], cold["read_bytes"], cold["hit_bytes"], cold["errors"]) == (1, 4 * PAGE, 0, 0)
    assert cold["origin_requests"] == len(theirs) and 4 * PAGE <= cold["origin_bytes"] <= sum(r.sent for r in theirs)
    assert {one["rank"]: one["read_bytes"] for one in cold["readers"]} == {0: 2 * PAGE, 1: 2 * PAGE}
    assert cold["wait_seconds"] == pytest.approx(sum(one["wait_seconds"] for one in cold["readers"]), abs=1e-5)
    worst = max(cold["readers"], key=lambda one: one["wait_seconds"])["rank"]
    assert cold["wait_seconds"] >= 0.4 and f"those of rank {worst} longest" in done.stderr and "0% hits" in done.stderr

    wait_until(lambda: node.metric("rangefetch_run_read_bytes_total") == 100 * PAGE, "only the neighbour's series")
    assert "served 1.6 MiB (0% hits)" in finish(neighbour)


def test_the_report_has_errors_and_the_exit_status_of_a_command_that_fails(daemon, origin, tmp_path):
    done = run(daemon, "--report", tmp_path / "report.json", words=[origin.url("absent")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["exit_status"], report["errors"]) == (1, 1, 1)
    assert f"1 read ended in an error (1 NotFound). The first: {origin.url('absent')}" in done.stderr


def test_a_run_that_read_nothing_says_why(node, s3_origin):
    s3_origin.add("bucket/elsewhere/a", b"tokens")
    node.env |= s3_origin.aws_environment
    plain, ignored, outside = node.hold(), *(node.hold("--data", "s3://bucket/data/") for _ in range(2))
    uploads.client(outside.env["AWS_ENDPOINT_URL_S3"]).get_object(Bucket="bucket", Key="elsewhere/a")
    assert "Name what it reads with --data" in finish(plain)
    assert "its client ignores AWS_ENDPOINT_URL_S3" in finish(ignored)
    assert "such as s3://bucket/elsewhere/a, lay outside the data" in finish(outside)


@pytest.mark.parametrize(
    ("environ", "rank"),
    [
        (b"RANK=3\0", 3),
        (b"LOCAL_RANK=1\0SLURM_PROCID=2\0RANK=9\0", 9),
        (b"LOCAL_RANK=1\0", None),
        (b"RANK=x\0", None),
        (b"SLURM_PROCID=0\0OMPI_COMM_WORLD_RANK=5\0", 5),
    ],
)
def test_a_rank_is_the_launchers(environ, rank):
    assert rank_in(environ) == rank


@pytest.mark.parametrize("flag", ["--report", "--write-lock"])
def test_a_file_that_cannot_be_written_is_refused_before_the_command_starts(node, tmp_path, flag):
    for path in (tmp_path / "absent/file", tmp_path, "s3://bucket/file", "", tmp_path / ("x" * 300)):
        done = node.cli("run", flag, path, "--", "echo", "ran")
        assert (done.returncode, done.stdout) == (2, "") and flag in done.stderr


def test_data_of_an_unknown_kind_is_refused(daemon):
    done = daemon.cli("run", "--data", "s3a://bucket/data/", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "") and "s3a://" in done.stderr


def test_a_lock_does_not_replace_another_kind_of_file(node, tmp_path):
    (path := tmp_path / "train.py").write_text("print(1)\n")
    assert node.cli("run", "--write-lock", path, "--", "true").returncode == 2 and path.read_text() == "print(1)\n"


def test_a_written_lock_has_what_was_read_and_repeats_it_on_another_day(node, origin, tmp_path):
    urls, path = [origin.add(key, key.encode()) for key in ("one", "two", "unread")], tmp_path / "data.lock"
    assert "locked 2 files" in run(node, "--write-lock", path, words=urls[:2]).stderr
    assert [json.loads(line)["url"] for line in path.read_text().splitlines()[1:]] == urls[:2]
    assert lock.MARK in path.read_text()
    assert run(node, "--data", path, words=urls[:2]).stdout == "one\ntwo\n"
    origin.add("two", b"new")
    done = run(node, "--locked", path, "--cache-dir", tmp_path / "empty", words=urls[:2])
    assert (done.returncode, done.stdout) == (1, "one\n") and "ObjectChanged" in done.stderr


def test_a_written_lock_repeats_listings_and_hides_no_checkpoint(node, minio, tmp_path):
    for key in ("a", "b", "cat/0", "dog/0"):
        minio.put("locked-run", f"data/train/{key}", key.encode())
    for key in ("data/saved/latest", "beside/a", "beside/b"):
        minio.put("locked-run", key, b"step 0")
    node.env |= minio.aws_environment

    def train(*flags):
        held = node.hold(*flags)
        client = uploads.client(held.env["AWS_ENDPOINT_URL_S3"])

        def listing(prefix):
            page = client.list_objects_v2(Bucket="locked-run", Prefix=prefix, Delimiter="/")
            names = [one.get("Key") or one["Prefix"] for one in (*page["Contents"], *page.get("CommonPrefixes", ()))]
            return [name.removeprefix(prefix) for name in names]

        listed = [listing(prefix) for prefix in ("data/train/", "data/saved/", "beside/")]
        keys = ("data/train/a", "data/train/dog/0", "beside/a", "data/saved/latest")
        read = [client.get_object(Bucket="locked-run", Key=key)["Body"].read() for key in keys]
        for key in ("latest", "1"):
            client.put_object(Bucket="locked-run", Key=f"data/saved/{key}", Body=b"step 1")
        return listed, read[-1], finish(held)

    data, path = ("--data", "s3://locked-run/data/", "--data", "s3://locked-run/beside/[a].*"), tmp_path / "data.lock"
    minio.put("locked-run", "beside/a.bin", b"")
    listed, _, said = train(*data, "--write-lock", path)
    assert listed == [["a", "b", "cat/", "dog/"], ["latest"], ["a", "a.bin", "b"]]
    assert "locked 2 files" in said and "without 1 file that the run wrote" in said
    for key in ("added", "eel/0"):
        minio.put("locked-run", f"data/train/{key}", b"later")
    for flags in ((*data, "--locked", path), ("--data", path)):
        assert train(*flags)[:2] == ([listed[0], ["1", "latest"], listed[2]], b"step 1")
