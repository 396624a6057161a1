import pytest

import rangefetch
from tests.faults.shards import Shard
from tests.support.daemon import Daemon
from tests.support.sabotage import Sabotage


@pytest.fixture(scope="session")
def patient(tls):
    """A shared daemon, for faults that a read must outlast."""
    with Daemon("--deadline", "60s", "--ca-file", tls.ca_file) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def hasty():
    """A shared daemon, for faults that never end."""
    with Daemon("--deadline", "3s") as daemon:
        yield daemon


@pytest.fixture
def client(patient):
    with rangefetch.Client(patient.socket) as client:
        yield client


@pytest.fixture
def shard(origin):
    return Shard(origin)


@pytest.fixture
def sabotage(tmp_path):
    """Start a daemon with `launcher=sabotage.launcher`."""
    return Sabotage(tmp_path / "sabotage")
