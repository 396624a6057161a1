import sys

import pytest

from tests.support.daemon import Daemon


@pytest.fixture(autouse=True)
def only_on_linux():
    if sys.platform != "linux":
        pytest.skip("only Linux has several shards")


@pytest.fixture(scope="module")
def three():
    """One daemon with three shards for a file's tests."""
    with Daemon("--workers", "3") as daemon:
        yield daemon
