import itertools
from contextlib import closing

import pytest

from tests.support.node import Node

_numbers = itertools.count()


@pytest.fixture(scope="module")
def bucket(minio):
    """A private one, with one object of data."""
    name = f"runs-{next(_numbers)}"
    minio.put(name, "data/shard", b"tokens" * 10_000)
    return name


@pytest.fixture(scope="module")
def shared_run(minio, bucket):
    """A run whose data is the bucket's `data/`. Its `node` has the daemon."""
    with closing(Node()) as node:
        node.env |= minio.aws_environment
        run = node.hold("--data", f"s3://{bucket}/data/")
        run.node = node
        yield run
