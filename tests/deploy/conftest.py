"""Fixtures of the lab that `tests/deploy/run` makes. Every address here is inside it."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from tests.deploy import containers, lab
from tests.deploy.nodes import Nodes
from tests.support.minio import Minio


@pytest.fixture(scope="session", autouse=True)
def in_the_lab():
    if (state := os.environ.get("RANGEFETCH_TEST_LAB", "these tests need `make test-deploy`")) != "ready":
        pytest.skip(state)


@pytest.fixture(scope="session")
def store(in_the_lab, tmp_path_factory):
    """MinIO, with the shards under tokens/ in `bucket`, which needs keys, and in `public`, which does not."""
    with Minio(lab.PROGRAMS / "bin/minio", tmp_path_factory.mktemp("minio"), lab.ADDRESS) as minio:
        for bucket in ("bucket", "public"):
            for name, content in lab.SHARDS.items():
                minio.put(bucket, f"tokens/{name}", content)
        public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::public/*"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [public]}).encode()
        assert minio.request("PUT", "/public?policy=", policy)[0] == 204
        yield minio


@pytest.fixture(scope="module")
def folder():
    """Other users may enter it, and its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="rf-", dir=lab.DISK) as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.fixture(scope="module")
def nodes(store, folder):
    """Two machines that have just booted."""
    with Nodes(folder, store) as booted:
        yield booted


@pytest.fixture
def podman():
    containers.remove_all()
    containers.require_podman()
    yield containers.podman
    containers.remove_all()
