import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rangefetch
from tests.support.daemon import Daemon
from tests.support.mount import require_fuse
from tests.support.programs import require

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, **options).stdout


def test_importing_loads_only_the_standard_library_and_xxhash():
    script = "import sys; before = set(sys.modules); import rangefetch; print(*set(sys.modules) - before)"
    loaded = {name.partition(".")[0] for name in run(sys.executable, "-c", script, text=True).split()}
    generated = {"_missing_stdlib_info"}  # Python 3.15 builds it into its standard library, but does not list it.
    assert loaded - sys.stdlib_module_names - generated == {"rangefetch", "xxhash"}


@pytest.mark.parametrize(
    "name", ["Error", "NotFound", "Denied", "OutOfRange", "ObjectChanged", "Unavailable", "Invalid"]
)
def test_an_error_is_an_oserror_that_one_string_rebuilds(name):
    kind = getattr(rangefetch, name)
    error = pickle.loads(pickle.dumps(kind("the cause")))
    assert type(error) is kind and str(error) == "the cause"
    assert isinstance(error, rangefetch.Error) and isinstance(error, OSError)
    assert isinstance(error, FileNotFoundError) == (name == "NotFound")


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_curl_the_client_and_a_mount(tmp_path, monkeypatch, origin, source):
    curl, git = require("curl"), require("git")
    monkeypatch.chdir(tmp_path)
    run(git, "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "venv", "venv")
    python, package = tmp_path / "venv/bin/python", f"git+file://{tmp_path}/clone"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
        (package,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt", package)
    shutil.rmtree("clone")
    content, url = origin.add_virtual("shard", 100_000), origin.url("shard")
    with Daemon(python=python, launcher=[tmp_path / "venv/bin/rangefetch"]) as daemon:
        address = "http://localhost" + rangefetch.urls.to_route(url)
        assert run(curl, "-sSf", "--unix-socket", daemon.socket, "-r", "20000-29999", address) == content[20000:30000]
        script = f"import rangefetch, sys; sys.stdout.buffer.write(rangefetch.Client().read({url!r}, 5, 70000))"
        assert run(python, "-I", "-c", script, env=daemon.environment) == content[5:70005]
        require_fuse()
        command = [tmp_path / "venv/bin/rangefetch", "run", "--mount", f"{url}=data", "--", "cat", "data/shard"]
        assert run(*command, env=daemon.environment) == content[:]
