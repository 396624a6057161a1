"""Fixtures for every test, and an environment that keeps them away from the user's settings."""

import gc
import inspect
import os
import re
import shutil
import signal
import ssl
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.support import forks
from tests.support.daemon import Daemon
from tests.support.environment import is_inherited_setting, safe_settings
from tests.support.minio import Minio
from tests.support.node import Node
from tests.support.origin import Origin
from tests.support.programs import require

pytest.register_assert_rewrite("tests.faults.shards")

_SLOWEST_FOLDERS = [
    "simulation",
    "stores",
    "cache",
    "cluster",
    "supervisor",
    "runs",
    "faults",
    "cli",
    "engine",
    "prefetch",
    "service",
    "release",
    "mount",
    "check",
    "client",
]

with suppress(ImportError):  # The loaders' environment has no Hypothesis.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "repeatable",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("repeatable")


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and would pass that on to the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Before collection, because some libraries read their variables on import.
    folder = tempfile.mkdtemp(prefix="rf-", dir="/tmp")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    for name in list(filter(is_inherited_setting, os.environ)):
        del os.environ[name]
    os.environ.setdefault("RANGEFETCH_TEST_WORKERS", "1")  # Whatever cores the machine has.
    os.environ.update(safe_settings(folder))
    # Or every worker, daemon and command would compile its modules again, and start threads that nothing uses.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with suppress(ImportError):
        import trustme

        # Importing aiohttp loads the trusted authorities twice, which takes 0.1 s for the system's.
        os.environ["SSL_CERT_FILE"] = f"{folder}/unused-authority.pem"
        trustme.CA().cert_pem.write_to_path(os.environ["SSL_CERT_FILE"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection loads stays to the end, so the garbage collector need never walk it. It also runs less often."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long files start first, so that none is left to run alone at the end."""
    ranks = {folder: rank for rank, folder in enumerate(_SLOWEST_FOLDERS)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `--dist loadfile`, the longest files are dealt out in parts that share no daemon."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            if nodeid.startswith("tests/simulation/"):
                return nodeid
            if nodeid.startswith("tests/faults/test_minio.py") or "[minio" in nodeid:
                return "minio"  # Each worker would start its own.
            if store := re.match(r"tests/stores/test_contract.py::\w+\[(\w+)", nodeid):
                return store[1]
            return super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test in its `world`."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    arguments["world"].run(test(**arguments))
    return True


@pytest.fixture
def world(tmp_path):
    from tests.simulation.world import World

    return World(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    with forks.enabled():
        yield


@pytest.fixture
def start_origin():
    """`start_origin(objects, folder=, latency=, tls=, s3=, fault=)`"""
    with ExitStack() as stack:
        yield lambda *objects, **options: stack.enter_context(Origin(*objects, **options))


@pytest.fixture
def origin(start_origin):
    return start_origin()


@pytest.fixture
def s3_origin(start_origin):
    """Keys are `BUCKET/KEY`. Give a daemon `env=s3_origin.aws_environment`."""
    return start_origin(s3=True)


@pytest.fixture
def start_daemon():
    """`start_daemon(*flags, env=, config=, cache_dir=, socket=, python=, launcher=, preexec=, fork=)`"""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Daemon(*flags, **options))


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def mount():
    """`mount(daemon, *arguments, folder=)`"""
    from tests.support.mount import Mount, require_fuse

    require_fuse()
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Mount(*arguments, **options))


@pytest.fixture
def node():
    with closing(Node()) as node:
        yield node


@pytest.fixture(scope="module")
def module_daemon():
    """One daemon for a file's tests, which saves a start for each. Ports recur, so vary the keys."""
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Shared, so use a bucket of your own. Give a daemon `env=minio.aws_environment`."""
    with Minio(require("minio"), tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """A server's SSLContext for 127.0.0.1 and localhost. Its `ca_file` is what a client must trust."""
    import trustme

    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    context.ca_file = tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(context.ca_file)
    return context


@pytest.fixture
def short_path():
    """A temporary folder whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp") as folder:
        yield Path(folder)
