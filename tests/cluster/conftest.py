from contextlib import ExitStack

import pytest

from tests.cluster.network import Relay, Router


@pytest.fixture
def start_router():
    """`start_router(*parents, bind_options=, server_options=)`. A parent is a port, or has one."""
    with ExitStack() as stack:
        yield lambda *parents, **options: stack.enter_context(
            Router([getattr(parent, "port", parent) for parent in parents], **options)
        )


@pytest.fixture
def start_relay():
    with ExitStack() as stack:
        yield lambda target: stack.enter_context(Relay(target.port))
