"""A run reads only through a daemon, and at an address, that stand for its own stores."""

import sys

import pytest

from rangefetch import config
from rangefetch.config import Address
from tests.support import s3
from tests.support.users import STRANGER, sockets_of

READ = "import sys, rangefetch; print(rangefetch.Client().read(sys.argv[1], 0, 3).decode())"
_WITH_DEFAULT_PORT = """
from rangefetch import config
config.OPTIONS["listen"] = config._SCALARS["listen"] = config.OPTIONS["listen"]._replace(default="127.0.0.1:{port}")
"""


@pytest.fixture
def stores(start_origin):
    return [start_origin({"bucket/a": name}, s3=True) for name in (b"one", b"two")]


def run(node, url, *flags, env=None):
    return node.cli("run", *flags, "--", sys.executable, "-c", READ, url, env=env)


def test_a_run_shares_another_runs_daemon_only_with_the_same_stores(node, stores, tmp_path):
    one, two = stores
    node.env |= one.aws_environment | {"HF_TOKEN": "first"}
    source = "--source", f"web={one.base}/bucket"
    node.hold(*source)
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {two.base}\n")
    for flags, env, named in (
        (source, two.aws_environment, "AWS_ENDPOINT_URL"),
        (source, {"AWS_SECRET_ACCESS_KEY": "another"}, "AWS_SECRET_ACCESS_KEY"),
        (source, {"AWS_CONFIG_FILE": str(tmp_path / "config")}, "endpoint_url in the AWS config"),
        (source, {"HF_TOKEN": ""}, "HF_TOKEN"),
        (source, {"AZURE_STORAGE_SAS_TOKEN": "sig=another"}, "AZURE_STORAGE_SAS_TOKEN"),
        (source, {"STORAGE_EMULATOR_HOST": two.base}, "STORAGE_EMULATOR_HOST"),
        ((*source, "--parent", two.base), {}, "--parent"),
        (("--source", f"web={two.base}/bucket"), {}, "the source 'web'"),
        ((), {}, "the source 'web'"),
    ):
        done = node.cli("run", *flags, "--", "true", env=env)
        assert done.returncode == 0 and named in done.stderr.splitlines()[0] and "another" not in done.stderr
    assert run(node, "s3://bucket/a", *source, env=two.aws_environment).stdout == "two\n"
    done = run(node, "s3://bucket/a", *source, "--max-size", "1GiB")
    assert done.stdout == "one\n" and "differs" not in done.stderr
    address = node.status()["listen"][-1]
    assert run(node, "web://a", *source, env={"AWS_ENDPOINT_URL_S3": f"{address}/s3"}).stdout == "one\n"


def test_a_daemon_that_was_started_by_itself_serves_a_run_that_asks_for_nothing_else(start_daemon, stores):
    one, two = stores
    daemon = start_daemon("--source", f"web={one.base}/bucket", env=one.aws_environment)
    unset = dict.fromkeys([*s3.environment(""), "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], "")
    assert run(daemon, "web://a").stdout == "one\n"
    assert run(daemon, "s3://bucket/a", env=unset | {"HOME": str(daemon.folder)}).stdout == "one\n"
    assert "AWS_ENDPOINT_URL" in run(daemon, "s3://bucket/a", env=two.aws_environment).stderr
    assert "AWS_ENDPOINT_URL" in run(daemon, "s3://bucket/a", env={"AWS_ENDPOINT_URL": ""}).stderr
    assert "the source 'web'" in run(daemon, "web://a", "--source", f"web={two.base}/bucket").stderr


@pytest.fixture
def taken(node, tmp_path):
    """Runs a command for which the default port is one that another user listens on."""
    (listener,) = sockets_of(STRANGER)
    with listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        port = listener.getsockname()[1]
        (tmp_path / "sitecustomize.py").write_text(_WITH_DEFAULT_PORT.format(port=port))
        node.env |= {"RANGEFETCH_LISTEN": None, "PYTHONPATH": tmp_path}
        yield f"127.0.0.1:{port}"


def test_url_does_not_print_an_address_that_another_user_holds(node, taken):
    done = node.cli("url", "s3://bucket/a")
    assert (done.returncode, done.stdout) == (1, "") and f"another user's program has {taken}" in done.stderr


@pytest.mark.parametrize("daemon_is_running", [False, True])
def test_a_command_that_names_the_port_which_another_user_holds_does_not_start(
    node, taken, tmp_path, daemon_is_running
):
    if daemon_is_running:
        node.hold()
    (script := tmp_path / "train.sh").write_text(f"echo http://{taken.replace('127.0.0.1', 'localhost')}/s3/bucket/a")
    for command, env, named in (
        (["echo"], {"AWS_ENDPOINT_URL_S3": f"http://{taken}/s3"}, "AWS_ENDPOINT_URL_S3"),
        (["echo", f"--data=http://{taken}/s3/bucket/a"], {}, "the command"),
        (["sh", script], {}, str(script)),
    ):
        done = node.cli("run", "--", *command, env=env)
        assert (done.returncode, done.stdout) == (2, "") and f"{named} names {taken}" in done.stderr
    done = node.cli("run", "--", "sh", "-c", "echo $RANGEFETCH_URL")
    assert done.stdout.startswith("http://127.0.0.1:") and taken not in done.stdout


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("http://127.0.0.1:7460/s3", True),
        ("LOCALHOST:7460", True),
        ("http://x:token@[::1]:7460", True),
        ("http://127.0.0.1:74601", False),
        ("http://notlocalhost:7460", False),
        ("http://parent:7460", False),
        ("http://proxy.localhost.example:7460", False),
    ],
)
def test_an_address_is_recognised_under_each_of_the_machines_names_for_itself(text, named):
    assert config.build({}, {}, {}).listen == Address("127.0.0.1", 7460)
    assert Address("127.0.0.1", 7460).is_named_in(text) == named
