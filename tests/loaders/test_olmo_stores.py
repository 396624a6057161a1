"""An OLMo config with gs:// and r2:// paths, from its plan to the real loader."""

import gzip
import os

import numpy as np
import pytest

from tests.loaders import readers
from tests.loaders.corpora import tokens
from tests.loaders.processes import run
from tests.loaders.test_olmo_plan import save_olmo_config, train_olmo
from tests.support import faults
from tests.support.checksums import checksum
from tests.support.gcs import Gcs

LENGTH = 4096


@pytest.fixture
def gcs():
    with Gcs(fault=faults.when(lambda request: request.method == "GET", faults.Mix(0.2))) as gcs:
        yield gcs


def variables(node, daemon, *redirects):
    """Those of a run on this daemon, which lasts as long as the node."""
    flags = [word for name in redirects for word in ("--redirect", name)]
    return node.hold(*flags, env=daemon.environment).env


def test_a_config_is_prefetched_checked_and_then_trained_on_with_the_stores_off(
    gcs, s3_origin, start_daemon, node, tmp_path
):
    local, remote = [], []
    for number, (scheme, store) in enumerate([("gs", gcs), ("r2", s3_origin), ("weka", s3_origin)] * 2):
        (path := tmp_path / f"part {number}.npy").write_bytes(tokens(9 * LENGTH + 5, number, np.uint32).tobytes())
        store.add(f"corpus/v1/{path.name}", path.read_bytes())
        local.append(str(path))
        remote.append(f"{scheme}://corpus/v1/{path.name}")
    expected = run(train_olmo, save_olmo_config(tmp_path, {"paths": local}, LENGTH), 0, 1, 3)
    config = str(save_olmo_config(tmp_path, {"paths": remote}, LENGTH))
    sources = "".join(f'[sources.{name}]\nurl = "s3://"\nendpoint = "{s3_origin.base}"\n' for name in ("r2", "weka"))
    daemon = start_daemon("--allow", "gs://corpus", config=sources, env=gcs.environment(tmp_path))
    done = daemon.cli("prefetch", config, "--steps", "3")
    assert done.returncode == 0, done.stderr

    (tmp_path / "profiles").write_text("[data]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    env = variables(node, daemon, "gs", "r2", "weka")
    env |= {"R2_PROFILE": "data", "WEKA_PROFILE": "data", "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "profiles"}
    for store in (gcs, s3_origin):
        store.stop()
    assert run(train_olmo, config, 0, 1, 3, env=env) == expected
    for store in (gcs, s3_origin):
        store.start()
    done = daemon.cli("check", config, "--vocab-size", "200000")
    assert done.returncode == 0, done.stdout + done.stderr
    gcs.add("corpus/v1/short.npy", b"odd")
    done = daemon.cli("check", str(save_olmo_config(tmp_path, {"paths": ["gs://corpus/v1/short.npy"]}, LENGTH)))
    assert done.returncode == 1 and "gs://corpus/v1/short.npy" in done.stdout


def test_olmo_core_expands_a_glob_on_gs(olmo_corpus, gcs, start_daemon, node, tmp_path):
    gcs.objects |= {
        f"public/olmo/{name}": (olmo_corpus.folder / name).read_bytes() for name in olmo_corpus.names("*.npy")
    }
    gcs.page_size, daemon = 2, start_daemon("--allow", "gs://public", env=gcs.environment())
    env = variables(node, daemon, "gs")
    assert (
        run(readers.olmo_core, ["gs://public/olmo/*.npy"], tmp_path, expand_glob=True, env=env)[1]
        == olmo_corpus.samples
    )


def test_google_s_client_gets_its_generation_and_checks_our_hashes(start_daemon):
    from google.api_core.exceptions import PreconditionFailed
    from google.cloud import storage

    with Gcs() as gcs:
        gcs.versioned.add("public")
        gcs.add("public/a", old := os.urandom(100_000))
        gcs.add("public/packed", packed := gzip.compress(old))
        gcs.gzipped.add("public/packed")
        gcs.hashes["public/packed"] = f"crc32c={checksum('crc32c', packed)}"
        daemon = start_daemon("--allow", "gs://public", "--revalidate", "0s", env=gcs.environment())
        options = {"client_options": {"api_endpoint": f"{daemon.base}/-/gcs"}, "use_auth_w_custom_endpoint": False}
        bucket = storage.Client("dummy", **options).bucket("public")
        blob = bucket.get_blob("a")
        gcs.add("public/a", new := os.urandom(100_000))
        assert (bucket.blob("a").download_as_bytes(), blob.download_as_bytes()) == (new, old)
        with pytest.raises(PreconditionFailed):
            bucket.blob("a").download_as_bytes(if_generation_match=blob.generation)
        assert bucket.blob("packed").download_as_bytes() == old
        assert bucket.blob("packed").download_as_bytes(raw_download=True) == packed
