import os
import tarfile

import pytest

import rangefetch
from tests.loaders import readers
from tests.loaders.processes import Crash, run
from tests.support import faults

SHARDS = "data/tars/shard-{000000..000003}.tar"
INDEX = "data/tars/index.json"


def inside_an_early_sample(path):
    with tarfile.open(path) as tar:
        return tar.getmembers()[7].offset_data + 2


@pytest.fixture(scope="module")
def local_stream(tar_corpus, corpus_root):
    samples = run(readers.webdataset, f"{corpus_root}/{SHARDS}")
    assert sorted(samples, key=lambda sample: sample["__key__"]) == tar_corpus.samples
    return samples


def test_webdataset_reads_prefixed_urls(local_stream, faulty, gateway):
    assert run(readers.webdataset, gateway.address(faulty.base) + SHARDS) == local_stream


def test_webdataset_reads_s3_urls_through_a_rewrite(local_stream, gateway):
    env = {"GOPEN_REWRITE": f"s3://={gateway.base}/s3/"}
    assert run(readers.webdataset, f"s3://{SHARDS}", env=env) == local_stream


def test_wids_reads_a_prefixed_index(tar_corpus, faulty, gateway, tmp_path):
    local = run(readers.wids, str(tar_corpus.folder / "index.json"), env={"WIDS_CACHE": tmp_path / "local"})
    remote = run(readers.wids, gateway.address(faulty.url(INDEX)), env={"WIDS_CACHE": tmp_path / "remote"})
    assert remote == local == tar_corpus.samples


def test_wids_alone_keeps_a_truncated_shard_and_crashes_for_good(tar_corpus, start_origin, corpus_root, tmp_path):
    cut = inside_an_early_sample(tar_corpus.folder / "shard-000001.tar")
    origin = start_origin(folder=corpus_root, fault=faults.on_path("*1.tar", faults.short_body(cut)))
    for _ in ("while the origin is faulty", "after it has recovered"):
        with pytest.raises(Crash, match="IndexError: list index out of range"):
            run(readers.wids, origin.url(INDEX), env={"WIDS_CACHE": tmp_path})
        origin.fault = None


def test_the_hook_replaces_a_truncated_copy(tar_corpus, faulty, gateway, tmp_path):
    index = gateway.address(faulty.url(INDEX))
    hook = rangefetch.WidsFiles(tmp_path, client=gateway.client())
    assert run(readers.wids, index, localname=hook) == tar_corpus.samples
    copies = list(tmp_path.glob("*.tar"))
    assert len(copies) == 4
    for copy in copies:
        os.truncate(copy, inside_an_early_sample(copy))
    faulty.stop()
    assert run(readers.wids, index, localname=hook) == tar_corpus.samples


def test_wids_caches_nothing_when_the_daemon_gives_up(tar_corpus, start_origin, start_daemon, corpus_root, tmp_path):
    origin = start_origin(folder=corpus_root, fault=faults.on_path("*.tar", faults.html_page(502)))
    daemon = start_daemon("--deadline", "2s")
    index = daemon.address(origin.url(INDEX))
    with pytest.raises(Crash, match="Command failed: curl"):
        run(readers.wids, index, env={"WIDS_CACHE": tmp_path})
    assert not list(tmp_path.glob("*.tar"))
    origin.fault = None
    daemon.flags.clear()  # A loaded machine may need more than 2 s.
    daemon.restart()
    assert run(readers.wids, index, env={"WIDS_CACHE": tmp_path}) == tar_corpus.samples


def test_a_curlrc_keeps_a_cut_body_and_a_404_out_of_the_wids_cache(
    tar_corpus, start_origin, start_daemon, corpus_root, tmp_path
):
    (tmp_path / ".curlrc").write_text("fail\nremove-on-error\n")
    env = {"WIDS_CACHE": tmp_path / "cache", "CURL_HOME": tmp_path}
    origin = start_origin(folder=corpus_root)
    daemon = start_daemon("--deadline", "2s")
    dies_midway = faults.chain(
        faults.cut(32768), faults.when(lambda request: request.span(2**40)[0] > 0, faults.status(500))
    )
    for fault in faults.status(404), dies_midway:
        origin.fault = faults.on_path("*.tar", fault)
        with pytest.raises(Crash, match="Command failed: curl"):
            run(readers.wids, daemon.address(origin.url(INDEX)), env=env)
        assert not list(tmp_path.glob("cache/*.tar"))
