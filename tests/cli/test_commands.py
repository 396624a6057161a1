import pytest

import rangefetch
from tests.support import faults
from tests.support.jobs import MiB, call, ended, prefetch, shards, submit, whole
from tests.support.waiting import wait_until


def test_serve_says_where_it_is_and_url_gives_a_working_address(module_daemon, origin):
    for fact in (module_daemon.socket, module_daemon.base, str(module_daemon.cache_dir), "Give a loader"):
        assert fact in module_daemon.log
    printed = module_daemon.cli("url", origin.url("a"), "s3://b/a b-{0..9}.tar").stdout.splitlines()
    assert printed == [module_daemon.address(origin.url("a")), f"{module_daemon.base}/s3/b/a%20b-{{0..9}}.tar"]


def test_cat_runs_a_temporary_daemon_that_fills_the_usual_cache(daemon, origin):
    content = origin.add_virtual("shard", 100_000)
    daemon.stop()
    assert daemon.cli("cat", origin.url("shard"), text=False, env={"RANGEFETCH_MIN_FREE": "0"}).stdout == content[:]
    origin.stop()
    assert daemon.start().cli("cat", origin.url("shard"), "--range", "5-20000", text=False).stdout == content[5:20001]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["cat", "{}missing"], 1, "404"),
        (["cat", "{}small", "--range", "9-"], 1, "has 4 bytes"),
        (["cat", "{}small", "--range", "9-1"], 2, "FIRST-LAST"),
        (["cat", "shard.npy"], 2, "not a URL"),
        (["cat", "r2://bucket/key"], 2, "no source called 'r2'"),
        (["cat", "s3://bucket/"], 2, "is a bucket"),
        (["url", "htps://example.org/a"], 2, "no source called 'htps'"),
        (["serve", "--config", "absent.toml"], 2, "absent.toml"),
        (["cache", "rm"], 2, "--all"),
    ],
)
def test_a_failure_is_one_line_and_a_status(module_daemon, origin, arguments, status, cause):
    origin.add("small", b"data")
    done = module_daemon.cli(*(word.replace("{}", origin.base + "/") for word in arguments))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize(("package", "command"), [("click", "status"), ("rich", "jobs"), ("aiohttp", "serve")])
def test_an_install_without_dependencies_names_the_missing_one(module_daemon, tmp_path, package, command):
    (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError('No module named {package}')")
    done = module_daemon.cli(command, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert package in done.stderr and "--no-deps" in done.stderr


@pytest.mark.parametrize("arguments", [["ls"], ["rm", "--all"], ["verify"], ["unpin", "run"]])
def test_a_cache_that_another_daemon_has_is_not_taken_for_an_empty_one(module_daemon, short_path, arguments):
    done = module_daemon.cli("cache", *arguments, "--socket", short_path / "other.sock")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"in use by the daemon with pid {module_daemon.pid}" in done.stderr


def test_version_and_help(module_daemon):
    assert module_daemon.cli("--version").stdout == f"rangefetch {rangefetch.__version__}\n"
    assert "prefetch" in module_daemon.cli("--help").stdout


@pytest.mark.parametrize("limit", [{"RANGEFETCH_MAX_SIZE": "2MiB"}, {"RANGEFETCH_MIN_FREE": "100%"}])
def test_a_temporary_daemon_names_its_cache_and_does_not_shrink_it(daemon, origin, limit):
    prefetch(daemon, whole(shards(origin, 6, 2 * MiB)))
    before = daemon.status()["cache"]["size_bytes"]
    daemon.stop()
    origin.add("slow.bin", b"slow")
    origin.fault = faults.slow(1.5)  # For several of its checks of the disk.
    done = daemon.cli("cat", origin.url("slow.bin"), env=limit)
    assert done.stdout == "slow" and f"a temporary one is used, with the cache in {daemon.cache_dir}" in done.stderr
    assert before - MiB < daemon.start().status()["cache"]["size_bytes"] <= before


def test_a_job_that_is_too_large_for_a_temporary_daemon_is_left_for_the_usual_one(daemon, origin):
    files = shards(origin, 1, 16 * MiB)
    origin.fault = faults.after(1, faults.stall())
    id = submit(daemon, whole(files), pin="big")
    wait_until(lambda: call(daemon, "GET", f"/-/jobs/{id}")["phase"] == "fetching")
    daemon.stop()
    origin.add("slow.bin", b"slow")
    origin.fault = faults.slow(1)
    assert daemon.cli("cat", origin.url("slow.bin"), env={"RANGEFETCH_MAX_SIZE": "4MiB"}).stdout == "slow"
    origin.fault = None
    assert ended(daemon.start(), id)["pinned"]
