"""The loaders that speak only S3."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.loaders import corpora, readers
from tests.loaders.processes import run
from tests.loaders.runs import obstore_site, under_run
from tests.support.environment import REPOSITORY
from tests.support.programs import require


@pytest.mark.parametrize("remote", ["s3://data/mds", "s3://web/mds"], ids=["a bucket", "an HTTP source"])
def test_mosaicml_streaming(mds_corpus, gateway, tmp_path, remote):
    local = run(readers.mds, str(mds_corpus.folder), tmp_path / "local")
    assert sorted(local) == sorted(mds_corpus.samples)
    assert run(readers.mds, remote, tmp_path / "remote", env={"S3_ENDPOINT_URL": f"{gateway.base}/s3"}) == local


@pytest.fixture(scope="module")
def local_batches(litdata_corpus, tmp_path_factory):
    batches, _ = run(readers.litdata, str(litdata_corpus.folder), tmp_path_factory.mktemp("chunks"))
    assert sorted(row for batch in batches for row in batch) == sorted(litdata_corpus.samples)
    return batches


def test_litdata_resumes_in_the_middle_of_an_epoch(local_batches, gateway, tmp_path):
    env, chunks = {"AWS_ENDPOINT_URL_S3": f"{gateway.base}/s3"}, tmp_path / "chunks"
    before, state = run(readers.litdata, "s3://data/litdata", chunks, stop_after=14, env=env)
    shutil.rmtree(chunks)
    gateway.restart()
    after, _ = run(readers.litdata, "s3://data/litdata", chunks, state=state, env=env)
    assert len(before) == 14
    assert before + after == local_batches


_SELF_SIGNED = """
req -x509 -newkey rsa:2048 -nodes -days 365 -keyout key.pem -out cert.pem -subj /CN=rangefetch
-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE
"""

_WITH_OBSTORE = """
import json, sys
from litdata.streaming.downloader import obstore_usable
from tests.loaders import readers

assert obstore_usable()
with open(sys.argv[2], "w") as file:
    json.dump(readers.litdata("s3://data/litdata", sys.argv[1])[0], file)
"""


def test_litdata_with_obstore_reads_under_a_run(litdata_corpus, local_batches, faulty, node, tmp_path):
    command = sys.executable, "-c", _WITH_OBSTORE, tmp_path / "chunks", tmp_path / "batches.json"
    env = faulty.aws_environment | {"PYTHONPATH": obstore_site()}
    _, report = under_run(node, ["s3://data/litdata"], command, env)
    assert json.loads((tmp_path / "batches.json").read_text()) == local_batches
    assert report["read_bytes"] >= sum(path.stat().st_size for path in litdata_corpus.folder.glob("*.bin"))


def test_litdata_with_obstore_reads_from_the_tls_listener(local_batches, faulty, start_daemon, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subprocess.run([require("openssl"), *_SELF_SIGNED.split()], cwd=tmp_path, check=True, capture_output=True)
    flags = "--allow", "s3://data", "--tls-listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key
    daemon = start_daemon(*flags, env=faulty.aws_environment)
    [address] = [address for address in daemon.status()["listen"] if address.startswith("https://")]
    env = {"AWS_ENDPOINT_URL": f"{address}/s3", "AWS_CA_BUNDLE": str(cert), "SSL_CERT_FILE": str(cert)}
    done = subprocess.run(
        [sys.executable, "-c", _WITH_OBSTORE, tmp_path / "chunks", tmp_path / "batches.json"],
        env=os.environ | env | {"PYTHONPATH": obstore_site()},
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert json.loads((tmp_path / "batches.json").read_text()) == local_batches


_READ_LEVANTER = """
import numpy as np
from levanter.store.cache import TreeCache

result = []
for location in given:
    cache = TreeCache.load(location, {"input_ids": np.zeros(0, "int32")})
    result.append([row["input_ids"].tolist() for row in cache.get_batch_sync(range(len(cache)))])
"""


def test_levanter_reads_a_tree_cache(levanter_corpus, gateway):
    locations = [str(levanter_corpus.folder), "s3://data/levanter", "s3://web/levanter"]
    env = os.environ | {"AWS_ENDPOINT_URL": f"{gateway.base}/s3"}
    local, from_bucket, from_http_source = corpora.levanter(_READ_LEVANTER, locations, env)
    assert local == levanter_corpus.samples
    assert from_bucket == local
    assert from_http_source == local


def test_mosaicml_olmo_core_and_levanter_read_under_a_run(
    mds_corpus, olmo_corpus, levanter_corpus, faulty, node, tmp_path
):
    held = node.hold("--data", "s3://data/", "--redirect", "levanter", env=faulty.aws_environment)
    env = held.env | {"AWS_ENDPOINT_URL": faulty.base}  # Only Levanter needs that one.
    assert sorted(run(readers.mds, "s3://data/mds", tmp_path / "mds", env=env)) == sorted(mds_corpus.samples)
    assert (
        run(readers.olmo_core, ["s3://data/olmo/*.npy"], tmp_path, expand_glob=True, env=env)[1] == olmo_corpus.samples
    )
    assert corpora.levanter(_READ_LEVANTER, ["s3://data/levanter"], held.env) == [levanter_corpus.samples]
    reads = [request for request in faulty.requests if request.method == "GET"]
    assert {request.headers["user-agent"].partition("/")[0] for request in reads} == {"rangefetch"}
