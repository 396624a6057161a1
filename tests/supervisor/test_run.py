import http.client
import json
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
from botocore.utils import get_environ_proxies

from rangefetch.config_files import load_settings
from rangefetch.errors import Error
from rangefetch.supervisor import process
from rangefetch.supervisor.lease import DaemonLease
from rangefetch.supervisor.redirects import Steering
from tests.support import faults
from tests.support.node import finish
from tests.support.ports import bind
from tests.support.programs import require
from tests.support.waiting import wait_until

PAGE = 16384


def variables(url, redirects, environ, folder):
    return Steering(redirects).variables("socket", url, "secret", environ, folder)


def test_the_command_reads_through_a_daemon_that_ends_with_it(node, origin):
    shard = origin.add_virtual("a.bin", PAGE)
    origin.fault = faults.first(2, faults.status(500))
    script = f"""
import sys, rangefetch
print(rangefetch.Client().read({origin.url("a.bin")!r}, 0, {PAGE}).hex(), sys.argv[1:], sys.stdin.read())
sys.exit(7)"""
    result = node.cli("run", sys.executable, "-c", script, "--socket", "a b", "--", input="typed")
    assert result.stdout == f"{shard[:PAGE].hex()} ['--socket', 'a b', '--'] typed\n"
    assert result.returncode == 7
    assert "rangefetch: served 16.0 KiB" in result.stderr
    assert "survived 2 failed requests (2 server_error)" in result.stderr
    node.wait_for_no_daemon()


def test_a_run_works_with_its_standard_streams_closed_and_leaves_them_closed(node):
    script = "import sys; sys.exit(3 if sys.stdin is sys.stdout is sys.stderr is None else 4)"
    run = node.run(script, stdin=None, stdout=None, stderr=None, preexec_fn=lambda: os.closerange(0, 3))
    assert run.wait(120) == 3


def test_a_run_says_so_when_its_daemon_stops_before_a_detached_job_has_ended(node, origin):
    origin.add_virtual("shard", 1 << 24)
    detach = ["-m", "rangefetch", "prefetch", origin.url("shard"), "--detach", "--limit-rate", "20KiB"]
    run = node.run(f"import os, sys; os.execv(sys.executable, [sys.executable, *{detach}])")
    assert "stopped with 1 job unfinished" in run.communicate(timeout=120)[1]


def test_a_command_that_cannot_run_gets_a_shells_status_and_no_daemon(node):
    for command, status, words in (("no-such-program", 127, "not found"), (__file__, 126, "not executable")):
        result = node.cli("run", "--", command)
        assert (result.returncode, words in result.stderr) == (status, True)
    assert not node.cache_dir.exists()


def test_a_daemon_that_cannot_start_is_reported_and_the_command_does_not_run(node, daemon):
    for flags, words in (
        (("--listen", f"127.0.0.1:{daemon.port}"), str(daemon.port)),
        (("--socket", "/dev/null/daemon.sock"), "none can be started there"),
    ):
        result = node.cli("run", *flags, "--", "echo", "ran")
        assert (result.returncode, result.stdout) == (1, "")
        assert words in result.stderr and result.stderr.count("\n") == 1


def test_a_setting_that_only_the_daemon_can_judge_is_wrong_usage_too(node):
    result = node.cli("run", "--locked", str(node.folder / "absent.lock"), "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "") and "did not start: the lock" in result.stderr


def test_every_kind_of_flag_reaches_the_daemon(node, origin):
    origin.add("a.bin", b"tokens")
    sources = [f"--source={name}={origin.base}/" for name in ("one", "two")]
    script = "import rangefetch; print(rangefetch.Client().read('two://a.bin', 0, 6))"
    result = node.cli("run", "--no-listen", *sources, "--max-size", "1GiB", "--", sys.executable, "-c", script)
    assert result.stdout == "b'tokens'\n"
    assert "up to 1.0 GiB" in node.log and "--unix-socket" in node.log


def test_a_default_port_that_is_taken_gives_way_to_another(short_path):
    with bind() as taken:
        taken.listen()
        port = taken.getsockname()[1]
        settings = load_settings({"socket": str(short_path / "s"), "listen": f"127.0.0.1:{port}"})
        with pytest.raises(Error):
            process.bind(settings, any_port=False)
        with closing(process.bind(settings, any_port=True)) as held:
            assert held.tcp.getsockname()[1] != port


def test_a_running_daemon_is_used_and_left_running(daemon, origin):
    origin.add("a.bin", bytes(2048))
    daemon.get(origin.url("a.bin"))
    result = daemon.cli("run", "--max-size", "1GiB", "--", sys.executable, "-m", "rangefetch", "status", "--json")
    assert json.loads(result.stdout)["pid"] == daemon.pid
    assert "keeps its own settings" in result.stderr
    assert "served 0 B" in result.stderr
    assert daemon.status()["pid"] == daemon.pid


def test_signals_reach_the_command_which_still_has_its_daemon(node):
    script = """
import signal, os
numbers = {signal.SIGUSR1, signal.SIGHUP, signal.SIGINT}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while True:
    print(int(signal.sigwait(numbers)), flush=True)"""
    run = node.run(script)
    assert run.stdout.readline() == "ready\n"
    pid = node.daemon_pid()
    for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
        run.send_signal(number)
        assert int(run.stdout.readline()) == number
    assert node.daemon_pid() == pid
    run.terminate()
    assert "served" in run.communicate(timeout=120)[1]
    assert run.returncode == 128 + signal.SIGTERM


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who sent a signal")
def test_ctrl_c_reaches_the_command_once(node):
    script = """
import signal
numbers = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while signal.sigwait(numbers) == signal.SIGINT:
    print("interrupted", flush=True)"""
    keyboard, terminal = os.openpty()

    def take_terminal():
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    with open(keyboard, "wb", 0) as keys, open(terminal):
        run = node.run(script, start_new_session=True, preexec_fn=take_terminal)
        assert run.stdout.readline() == "ready\n"
        keys.write(b"\x03")
        assert run.stdout.readline() == "interrupted\n"
        run.send_signal(signal.SIGUSR1)
        assert run.stdout.read() == ""
        finish(run)


def test_runs_that_start_together_share_a_daemon_until_the_last_has_ended(node):
    runs = [node.run() for _ in range(4)]
    assert all(run.stdout.readline() for run in runs)
    wait_until(lambda: node.metric("rangefetch_runs") == 4, "one daemon to have all the runs")
    pid = node.daemon_pid()
    for run in runs:
        assert node.daemon_pid() == pid
        finish(run)
    node.wait_for_no_daemon()


def test_a_command_whose_run_is_killed_keeps_its_daemon_until_it_ends(node):
    run = node.hold()
    run.kill()
    run.wait()
    DaemonLease(node.socket).end()  # It would wait for the daemon to stop, if nobody else had a claim.
    assert node.daemon_pid()
    run.stdin.close()
    node.wait_for_no_daemon()


def test_a_run_takes_over_on_the_same_port_when_the_supervisor_is_killed(node, origin):
    origin.add("a.bin", b"tokens")
    with bind() as reserved:  # So that no other test is given the port meanwhile.
        first = node.hold("--listen", f"127.0.0.1:{reserved.getsockname()[1]}")
        second = node.hold()
        finish(first)
        pid = node.daemon_pid()
        os.killpg(os.getpgid(pid), signal.SIGKILL)  # The supervisor and its daemon, as when their Slurm job ends.
        wait_until(lambda: node.daemon_pid() not in (None, pid), "a new daemon")
        assert node.get(origin.url("a.bin")).body == b"tokens"
        assert "1 daemon restart" in finish(second)


@contextmanager
def readers(node, url, shard, count):
    """Threads that read pages, each on a new connection and with no retry. Yields (completed, lost)."""
    completed, lost, stop = [], [], threading.Event()

    def read(number):
        for turn in range(number, 10**6, count):
            start = turn * 7919 % (len(shard) // PAGE) * PAGE
            try:
                reply = node.get(url, {"Range": f"bytes={start}-{start + PAGE - 1}"})
            except (OSError, http.client.HTTPException) as error:
                lost.append(error)
            else:
                assert (reply.status, reply.body) == (206, shard[start : start + PAGE])
                completed.append(start)
            if stop.is_set():
                return

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(read, number) for number in range(count)]
        try:
            yield completed, lost
        finally:
            stop.set()
        for future in futures:
            future.result()


@pytest.mark.parametrize(("how", "most_lost"), [(signal.SIGTERM, 0), (signal.SIGKILL, 4)])
def test_readers_that_never_retry_live_through_restarts(node, start_origin, how, most_lost):
    origin = start_origin(latency=0.01)
    shard = origin.add_virtual("a.bin", 1 << 30)
    run = node.hold()
    with readers(node, origin.url("a.bin"), shard, 4) as (completed, lost):
        for _ in range(2):
            wait_until(lambda: len(completed) > 40, "reads")
            pid = node.daemon_pid()
            os.kill(pid, how)
            wait_until(lambda pid=pid: node.daemon_pid() not in (None, pid), "a new daemon")
            completed.clear()
        wait_until(lambda: len(completed) > 40, "reads")
    assert len(lost) <= 2 * most_lost, lost
    assert not any(isinstance(error, ConnectionRefusedError) for error in lost)
    assert re.search(r"survived .*[12] daemon restart", finish(run))


def test_the_end_of_the_slurm_job_that_started_the_daemon_breaks_no_read_of_another_job(node, start_origin):
    origin = start_origin(latency=0.05)
    shard = origin.add_virtual("a.bin", 1 << 30)
    first = node.hold(env={"SLURM_JOB_ID": "1"})
    second = node.hold(env={"SLURM_JOB_ID": "2"})
    first_jobs_processes = os.getpgid(node.daemon_pid())
    with readers(node, origin.url("a.bin"), shard, 4) as (completed, lost):
        wait_until(lambda: len(completed) > 8, "reads")
        finish(first)
        with suppress(ProcessLookupError):
            os.killpg(first_jobs_processes, signal.SIGKILL)
        completed.clear()
        wait_until(lambda: len(completed) > 40, "reads")
    assert lost == []
    assert node.status()["cache"]["state"] == "ok"
    assert "1 daemon restart" in finish(second)
    node.wait_for_no_daemon()


def test_redirections_are_opt_in_and_steer_a_real_curl(node, origin):
    origin.add("a.bin", b"tokens")
    node.hold()
    show = ("--", sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    plain = json.loads(node.cli("run", *show).stdout)
    assert plain.keys() - node.environment.keys() <= {"RANGEFETCH_URL", "LC_CTYPE"}
    steered = json.loads(node.cli("run", "--redirect", "S3", *show).stdout)
    assert steered["AWS_ENDPOINT_URL_S3"] == steered["S3_ENDPOINT_URL"]
    assert re.fullmatch(rf"{steered['RANGEFETCH_URL']}/~\w+/s3", steered["S3_ENDPOINT_URL"])

    good, bad = node.folder / "good", node.folder / "bad"
    curl = (require("curl"), "-s", origin.url("a.bin"), "-o", good, origin.url("absent"), "-o", bad)
    result = node.cli("run", "--redirect", "http", "--redirect", "wids", "--", *curl, env={"no_proxy": ""})
    assert (good.read_bytes(), bad.exists(), result.returncode) == (b"tokens", False, 22)
    assert "1 read ended in an error (1 NotFound)" in result.stderr


def test_webdatasets_rules_rewrite_every_url_but_the_daemons_own(tmp_path):
    base = "http://127.0.0.1:99"
    rules = [rule.split("=") for rule in variables(base, ["webdataset"], {}, tmp_path)["GOPEN_REWRITE"].split(";")]

    def rewrite(url):
        return next((re.sub(f"^{old}", new, url) for old, new in rules if re.match(old, url)), url)

    for scheme in ("s3", "http", "https"):
        assert rewrite(f"{scheme}://a/b.tar") == rewrite(f"{base}/{scheme}/a/b.tar") == f"{base}/{scheme}/a/b.tar"


def test_a_sites_proxy_is_not_used_for_the_daemon(tmp_path):
    site = {"http_proxy": "http://proxy.invalid", "NO_PROXY": ".internal"}
    assert variables("http://127.0.0.1:99", [], site, tmp_path)["no_proxy"] == ".internal,127.0.0.1"


@pytest.mark.parametrize(
    "url", ["http://169.254.169.254/", "http://[fd00:ec2::254]/", "http://169.254.170.2/v2", "http://127.0.0.9:9/keys"]
)
def test_the_http_redirect_leaves_the_machine_s_role_within_reach(monkeypatch, tmp_path, url):
    """botocore's own rule decides, and no request is made."""
    environ = {"no_proxy": "example.org", "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.9:9/keys"}
    environ["AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE"] = "IPv6" if "[" in url else "IPv4"
    for name, value in variables("http://127.0.0.1:1", ["http"], environ, tmp_path).items():
        monkeypatch.setenv(name, value)
    assert not get_environ_proxies(url) and not get_environ_proxies("http://example.org/")
    assert get_environ_proxies("http://127.0.0.1:8/data")["http"] == "http://127.0.0.1:1"
