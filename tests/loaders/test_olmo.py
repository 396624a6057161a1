import threading
import time

import pytest

from tests.loaders import readers
from tests.loaders.processes import Crash, run, started
from tests.support import faults
from tests.support.waiting import wait_until


def parts(corpus, prefix):
    return [f"{prefix}/{name}" for name in corpus.names("*.npy")]


@pytest.fixture(scope="module")
def local_epochs(olmo_corpus):
    epochs = [run(readers.olmo, parts(olmo_corpus, olmo_corpus.folder), epoch) for epoch in (0, 1)]
    assert sorted(epochs[0]) == sorted(olmo_corpus.samples)
    assert epochs[0] != epochs[1]
    return epochs


def test_olmo_alone_dies_of_an_error_page(olmo_corpus, start_origin, corpus_root):
    error_pages = faults.Mix(0.2, kinds=[faults.html_page(502, 7170)])
    origin = start_origin(folder=corpus_root, fault=faults.when(lambda request: request.method == "GET", error_pages))
    with pytest.raises(Crash, match="expected 16384 bytes, got 7170"):
        run(readers.olmo, parts(olmo_corpus, origin.url(olmo_corpus.key)))


def test_olmo_finishes_through_bad_replies_and_an_outage_then_with_the_origin_off(
    olmo_corpus, local_epochs, start_origin, start_daemon, corpus_root
):
    bad, outage_began = faults.Mix(0.2, kinds=("cut", "wrong", "errors")), threading.Event()
    # Replies wait after the 40th, so that the outage falls inside the epoch however fast that runs.
    origin = start_origin(folder=corpus_root, fault=faults.chain(bad, faults.after(40, faults.hold(outage_began))))
    daemon = start_daemon("--revalidate", "2s")
    paths = parts(olmo_corpus, daemon.address(origin.url(olmo_corpus.key)))

    with started(readers.olmo, paths) as epoch:
        wait_until(lambda: len(origin.requests) > 40 or epoch.done(), timeout=120)
        origin.stop()
        outage_began.set()
        time.sleep(5)
        assert not epoch.done(), epoch.result()[:1]
        origin.start()
        assert epoch.result() == local_epochs[0]
    assert set(bad.injected) == {"cut", "wrong", "errors"}
    assert daemon.metric("rangefetch_origin_failures_total") > 0

    origin.stop()
    assert run(readers.olmo, paths, epoch=1) == local_epochs[1]


def test_olmo_needs_only_http_proxy(olmo_corpus, local_epochs, faulty, gateway):
    paths = parts(olmo_corpus, faulty.url(olmo_corpus.key))
    assert run(readers.olmo, paths, env={"http_proxy": gateway.base}) == local_epochs[0]


def test_olmo_reads_s3_through_the_endpoint(olmo_corpus, local_epochs, gateway):
    paths = parts(olmo_corpus, f"s3://{olmo_corpus.key}")
    assert run(readers.olmo, paths, fork=False, env={"AWS_ENDPOINT_URL_S3": f"{gateway.base}/s3"}) == local_epochs[0]


@pytest.fixture(scope="module")
def local_core(olmo_corpus, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("work")
    fingerprint, rows = run(readers.olmo_core, [f"{olmo_corpus.folder}/*.npy"], work_dir, expand_glob=True)
    assert rows == olmo_corpus.samples
    return fingerprint, rows


def test_olmo_core_expands_a_glob_and_keeps_its_fingerprint(local_core, faulty, gateway, tmp_path):
    faulty.page_size = 2
    env = {"AWS_ENDPOINT_URL_S3": f"{gateway.base}/s3"}
    assert run(readers.olmo_core, ["s3://data/olmo/*.npy"], tmp_path, expand_glob=True, env=env) == local_core


def test_olmo_core_reads_prefixed_urls_and_keeps_its_fingerprint(olmo_corpus, local_core, faulty, gateway, tmp_path):
    paths = parts(olmo_corpus, gateway.address(faulty.url(olmo_corpus.key)))
    assert run(readers.olmo_core, paths, tmp_path) == local_core
