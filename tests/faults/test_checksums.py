"""What follows when an object fails its digest. The contract test has each store and each kind of digest."""

import contextlib
import hashlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import botocore.exceptions
import botocore.session
import fsspec
import pytest

import rangefetch
from rangefetch.cli import check as check_command
from rangefetch.engine.checks import BRIEF_WAIT
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, assert_same, in_parallel
from tests.support import faults, jobs
from tests.support.checksums import checksum, flip_in_object
from tests.support.waiting import wait_until


def sealed(origin, size=5 * MIB, damage=None, key=None):
    """An object of an S3 origin, which gives its CRC as S3 does: on request, and never with a range."""
    shard = Shard(origin, size, key)
    asks = lambda request: "x-amz-checksum-mode" in request.headers and "range" not in request.headers  # noqa: E731
    shard.seal = faults.when(asks, faults.with_headers({"x-amz-checksum-crc32": checksum("crc32", shard.content[:])}))
    origin.fault = faults.chain(shard.seal, damage) if damage else shard.seal
    return shard


@pytest.fixture
def daemon(start_daemon, s3_origin):
    return start_daemon("--allow", "s3://bucket", env=s3_origin.aws_environment)


def descriptions(origin):
    return sum(request.method == "HEAD" and request.key != "bucket" for request in origin.requests)


def test_a_sparse_read_asks_for_no_checksum_and_a_whole_one_asks_once(daemon, s3_origin):
    shard = sealed(s3_origin)
    shard.read(daemon.client())
    assert descriptions(s3_origin) == 0
    for _ in range(2):
        shard.read_all(daemon.client())
        assert daemon.get(shard.url).body == shard.content[:]
    shard.read_all(daemon.restart().client())
    assert descriptions(s3_origin) == 1


def test_a_long_reply_is_broken_off_and_cannot_be_completed(daemon, s3_origin):
    shard = sealed(s3_origin, damage=flip_in_object(MIB, times=1))
    with pytest.raises(http.client.IncompleteRead) as broken:
        daemon.get(shard.url)
    rest = daemon.get(shard.url, {"Range": f"bytes={len(broken.value.partial)}-"})
    assert rest.status == 502 and b"crc32" in rest.body
    assert_same(daemon.get(shard.url).body, shard.content[:])
    assert daemon.metric("rangefetch_origin_failures_total", reason="checksum") == 1


@pytest.mark.parametrize("size", [PAGE // 2, 20 * PAGE, 5 * MIB])
def test_a_client_does_not_notice_a_bit_that_flips_once(daemon, s3_origin, size):
    shard = sealed(s3_origin, size, damage := flip_in_object(size // 2, times=1))
    shard.read_all(daemon.client())
    assert damage.met


def test_pieces_that_were_read_before_are_compared_by_the_first_whole_read(daemon, s3_origin):
    shard, client = sealed(s3_origin, 20 * PAGE, damage := flip_in_object(5 * PAGE, times=1)), daemon.client()
    for offset in (0, 10 * PAGE):
        client.read(shard.url, offset, 10 * PAGE)
    shard.read_all(client)
    assert damage.met


@pytest.mark.parametrize("size", [20 * PAGE, 5 * MIB])
@pytest.mark.parametrize("cached", [False, True])
def test_reading_into_a_buffer_compares_the_digest_too(daemon, s3_origin, size, cached):
    shard, client = sealed(s3_origin, size, damage := flip_in_object(size // 2, times=1)), daemon.client()
    if cached:
        client.read(shard.url, 1, size - 1)
    client.read_into(shard.url, 0, memory := bytearray(size))
    assert damage.met and memory == shard.content[:]
    with pytest.raises(rangefetch.Unavailable, match="crc32"):
        client.read_into(sealed(s3_origin, size, flip_in_object(9)).url, 0, memory)


def test_a_damaged_object_fails_every_read_and_is_not_fetched_for_each(daemon, s3_origin):
    shard = sealed(s3_origin, 20 * PAGE, flip_in_object(9))
    assert "but its store says" in shard.fails(daemon.client(), offset=0, length=shard.size)
    s3_origin.clear_log()
    assert "crc32" in shard.fails(daemon.client()) and s3_origin.bytes_sent == 0


def test_botocore_is_given_the_checksum_and_never_the_damage(daemon, s3_origin):
    store = botocore.session.Session().create_client("s3", endpoint_url=f"{daemon.base}/s3")
    shard = sealed(s3_origin, key="bucket/sound")
    reply = store.get_object(Bucket="bucket", Key="sound", ChecksumMode="ENABLED")
    assert reply["ChecksumCRC32"] == checksum("crc32", reply["Body"].read()) == checksum("crc32", shard.content[:])
    assert "ChecksumCRC32" not in store.get_object(Bucket="bucket", Key="sound", Range="bytes=1-2")
    sealed(s3_origin, damage=flip_in_object(MIB), key="bucket/damaged")
    with pytest.raises(botocore.exceptions.BotoCoreError):
        store.get_object(Bucket="bucket", Key="damaged")["Body"].read()


def test_a_child_has_its_parent_fetch_a_damaged_copy_again(daemon, start_daemon, s3_origin):
    shard = sealed(s3_origin, damage=(damage := flip_in_object(MIB, times=1)))
    daemon.client().read(shard.url, 1, shard.size - 1)
    child = start_daemon("--parent", daemon.base, env=s3_origin.aws_environment)
    assert damage.met and jobs.prefetch(child, jobs.whole([shard.url]))["state"] == "done"
    shard.read(child.client(), 1, shard.size - 1)
    assert child.metric("rangefetch_origin_requests_total", origin="s3://bucket") == 0


def test_a_detached_job_compares_a_list_s_digest_after_a_restart(start_daemon, origin, tmp_path):
    daemon, good, bad, let_go = start_daemon(), Shard(origin, MIB), Shard(origin, MIB), threading.Event()
    rows = [f"{shard.url},{hashlib.sha256(shard.content[:]).hexdigest()}" for shard in (good, bad)]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    later = faults.when(lambda request: request.span(MIB)[1] > PAGE, faults.hold(let_go))
    origin.fault = faults.chain(later, faults.on_path(bad.key, flip_in_object(MIB // 2)))
    started = daemon.cli("prefetch", tmp_path / "list.csv", "--pin", "run", "--detach", "--json")
    daemon.restart()
    let_go.set()
    job = jobs.ended(daemon, json.loads(started.stdout)["id"])
    assert (job["state"], job["failures"]) == ("failed", 1)
    assert [one["url"] for one in daemon.client().control.cached([]) if one["pinned"]] == [good.url]
    bad.read(daemon.client(), 0, PAGE)  # A reader that has not given the list is not held to it.


@pytest.mark.parametrize("command", ["prefetch", "get", "check"])
def test_a_listed_size_is_enforced(module_daemon, origin, tmp_path, command):
    shard = Shard(origin, 1000)
    (tmp_path / "list.csv").write_text(f"url,size\n{shard.url},1001\n")
    done = module_daemon.cli(command, tmp_path / "list.csv", *["-o", tmp_path / "out"] * (command == "get"))
    assert done.returncode == 1 and "1,001" in done.stdout + done.stderr


def test_a_resumed_get_compares_what_it_wrote_before(start_daemon, s3_origin, tmp_path):
    daemon = start_daemon("--deadline", "1s", env=s3_origin.aws_environment)
    shard = sealed(s3_origin, 40 * MIB)
    wait_until(lambda: shard.succeeds(daemon.client(), 0, 1))  # Loading the S3 code may outlast the deadline.
    tail = faults.when(lambda request: (request.span(shard.size) or (0, 0))[1] > 30 * MIB, faults.status(403))
    s3_origin.fault = faults.chain(shard.seal, flip_in_object(PAGE + 9), tail)
    assert daemon.cli("get", shard.url, "-o", tmp_path).returncode == 1
    assert next(tmp_path.glob(".*.part")).stat().st_size > 2 * PAGE
    s3_origin.fault = shard.seal
    assert daemon.cli("get", shard.url, "-o", tmp_path).returncode == 0
    assert_same(next(tmp_path.iterdir()).read_bytes(), shard.content[:])


@pytest.mark.parametrize("name", ["tokens.bin", "table.arrow"])
def test_check_reads_a_large_corpus_for_its_checksums_only_when_asked(daemon, s3_origin, monkeypatch, capsys, name):
    shard = sealed(s3_origin, MIB, flip_in_object(MIB // 2), f"bucket/{name}")
    monkeypatch.setattr(check_command, "_MUCH", MIB - 1)
    arguments = [shard.url, "--dtype", "uint16", "--socket", daemon.socket]
    check_command.check(arguments, standalone_mode=False)
    assert "are compared only for" in capsys.readouterr().err and s3_origin.bytes_sent < MIB // 2
    with pytest.raises(SystemExit):
        check_command.check([*arguments, "--all"], standalone_mode=False)
    assert "wrong-digest" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["gzip", "aws-chunked"])
def test_a_stored_encoding_does_not_hide_the_checksum(daemon, s3_origin, encoding):
    shard = sealed(
        s3_origin, 20 * PAGE, faults.chain(flip_in_object(9), faults.with_headers({"Content-Encoding": encoding}))
    )
    assert "crc32" in shard.fails(daemon.client(), offset=0, length=shard.size)


@pytest.mark.parametrize("size", [20 * PAGE, 5 * MIB])
def test_several_readers_of_one_bad_copy_make_one_failure(daemon, s3_origin, size):
    shard = sealed(s3_origin, size, faults.chain(flip_in_object(size - 9, times=1), faults.slow(0.1)))
    in_parallel(shard.read_all, [daemon.client() for _ in range(4)])
    assert daemon.metric("rangefetch_origin_failures_total", reason="checksum") == 1


def test_a_job_of_ranges_that_cover_an_object_compares_it(daemon, s3_origin):
    shard = sealed(s3_origin, 2 * MIB, flip_in_object(MIB + 9))
    job = jobs.prefetch(daemon, [(shard.url, 0, MIB), (shard.url, MIB, MIB)], pin="run")
    assert (job["state"], job["pinned"]) == ("failed", False) and "crc32" in job["errors"][0]


def test_a_partly_pinned_object_is_compared_and_then_refused_to_everybody(daemon, start_daemon, s3_origin):
    shard = sealed(s3_origin, 20 * PAGE, flip_in_object(5 * PAGE))
    assert jobs.prefetch(daemon, [(shard.url, 0, 100)], pin="run")["pinned"]
    assert "A pin keeps this version" in shard.fails(daemon.client(), offset=0, length=shard.size)
    for client in (daemon.client(), start_daemon("--parent", daemon.base, env=s3_origin.aws_environment).client()):
        with contextlib.suppress(rangefetch.Unavailable):
            client.size(shard.url)
        assert "crc32" in shard.fails(client)


def test_a_slow_answer_about_the_checksum_is_waited_for_at_an_origin_that_has_just_answered(daemon, s3_origin):
    slow = faults.when(lambda request: request.method == "HEAD", faults.slow(BRIEF_WAIT + 0.5))
    shard = sealed(s3_origin, PAGE // 2, faults.chain(flip_in_object(9), slow))
    assert daemon.get(shard.url).status == 502


def test_a_job_says_when_the_store_refuses_to_tell_a_checksum(daemon, s3_origin):
    shard = sealed(s3_origin, MIB, faults.when(lambda request: request.method == "HEAD", faults.status(403)))
    assert "1 not compared with a checksum" in daemon.cli("prefetch", shard.url).stdout


def test_a_page_that_is_fetched_again_during_a_reply_is_compared_as_it_was_sent(daemon, s3_origin):
    shard = sealed(s3_origin, 40 * MIB)
    shard.read_all(daemon.client())
    s3_origin.fault = faults.chain(shard.seal, damage := flip_in_object(20 * MIB, times=1))
    with contextlib.closing(daemon.connect("socket")) as connection:
        connection.request("GET", f"/s3/{shard.key}")
        reply = connection.getresponse()
        for count in (MIB, 25 * MIB):
            reply.read(count)
            daemon.client().control.remove([shard.url])
        with pytest.raises(http.client.IncompleteRead):
            reply.read()
    assert damage.met


def test_a_reader_that_refills_a_failed_file_does_not_get_it_pinned(start_daemon, origin, tmp_path):
    daemon, bad, large, ended = start_daemon(), Shard(origin, 20 * PAGE), Shard(origin, 100 * MIB), threading.Event()
    rows = [f"{shard.url},{hashlib.sha256(shard.content[:]).hexdigest()}" for shard in (bad, large)]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    origin.fault = faults.on_path(bad.key, flip_in_object(9))

    def keep_reading():
        while not ended.wait(0.01):
            daemon.get(bad.url)

    with ThreadPoolExecutor() as pool:
        pool.submit(keep_reading)
        try:
            done = daemon.cli("prefetch", tmp_path / "list.csv", "--pin", "run")
        finally:
            ended.set()
    assert done.returncode == 1 and "sha256" in done.stderr
    assert [one["url"] for one in daemon.client().control.cached([]) if one["pinned"]] == [large.url]


def test_a_list_does_not_cost_a_pin_its_only_copy(start_daemon, origin, tmp_path):
    daemon, shard = start_daemon("--deadline", "1s"), Shard(origin)
    assert daemon.cli("prefetch", shard.url, "--pin", "run").returncode == 0
    origin.stop()
    (tmp_path / "list.csv").write_text(f"url,sha256\n{shard.url},{'ab' * 32}\n")
    done = daemon.cli("prefetch", tmp_path / "list.csv", "--pin", "run")
    assert done.returncode == 1 and "its sha256 is" in done.stderr and "gave up" in done.stderr
    shard.read_all(daemon.client())


def test_locking_with_checksums_reads_a_file_that_a_list_vouches_for(module_daemon, origin, tmp_path):
    shard = Shard(origin)
    for name, digits in (("one.csv", "ab"), ("other.csv", "cd")):
        (tmp_path / name).write_text(f"url,sha256\n{shard.url},{digits * 32}\n")
    lock = lambda *arguments: module_daemon.cli("lock", tmp_path / "one.csv", *arguments, "-o", tmp_path / "lock")  # noqa: E731
    assert "its sha256 is" in lock("--checksums").stderr
    assert "two different sha256 digests" in lock(tmp_path / "other.csv").stderr
    assert not (tmp_path / "lock").exists()


def test_fsspec_s_get_leaves_no_damaged_file(daemon, s3_origin, tmp_path):
    shard = sealed(s3_origin, 12 * MIB, flip_in_object(MIB))
    with pytest.raises(rangefetch.Unavailable, match="crc32"):
        fsspec.filesystem("rangefetch", socket=daemon.socket).get(shard.url, str(tmp_path / "copy"))
    assert not list(tmp_path.iterdir())
