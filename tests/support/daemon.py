"""A real `rangefetch serve` process with its own socket, cache folder and port.

with Daemon("--deadline", "2s", env=origin.aws_environment) as daemon:
    daemon.client().read(url, 0, 10)
    daemon.get(url, {"Range": "bytes=0-9"}).body
"""

import glob
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rangefetch.urls import to_route
from tests.support import forks
from tests.support.environment import clean_environment
from tests.support.ports import bind
from tests.support.waiting import wait_until

_SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path, timeout=120):
        super().__init__("localhost", timeout=timeout)
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.path)


def _is_running(status):
    try:
        return "State:\tT" not in status.read_text()
    except OSError:  # The thread has ended.
        return False


class Daemon:
    def __init__(
        self,
        *flags,
        env=None,
        config=None,
        cache_dir=None,
        socket=None,
        python=None,
        launcher=None,
        preexec=None,
        fork=True,
    ):
        """
        `flags` and `env` may be changed between starts; a variable set to None is removed. `config` is the
        text of a TOML file. `launcher` is the interpreter's arguments in place of `-m rangefetch`, and
        `preexec` runs in the child before it. Under pytest the process is a fork where it can be: see `forks` for
        when a test needs `fork=False`.
        """
        # Not pytest's tmp_path, which is too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="rf-", dir="/tmp"))
        self.socket = str(socket or self.folder / "daemon.sock")
        self.cache_dir = Path(cache_dir or self.folder / "cache")
        self.flags = [str(flag) for flag in flags]
        self.env = dict(env or {})
        self.python = str(python or os.environ.get("RANGEFETCH_TEST_DAEMON_PYTHON") or sys.executable)
        self.launcher = [str(word) for word in launcher or ("-m", "rangefetch")]
        self.preexec = preexec
        self.fork = fork and not preexec
        self.process = None
        self.port = 0
        self._reserved = None
        self._clients = []
        self._log = self.folder / "daemon.log"
        self._log.touch()
        if config is not None:
            (self.folder / "config.toml").write_text(config, encoding="utf-8")
            self.flags += ["--config", str(self.folder / "config.toml")]

    # Its life

    @property
    def environment(self):
        """What the daemon runs in, and what points another process at it."""
        places = {"RANGEFETCH_SOCKET": self.socket, "RANGEFETCH_CACHE_DIR": self.cache_dir}
        return clean_environment(self.folder, places | self.env)

    @property
    def command(self):
        given = {flag.partition("=")[0] for flag in self.flags}
        flags = ["--socket", self.socket, "--cache-dir", str(self.cache_dir)]
        if not given & {"--listen", "--no-listen"}:
            flags += ["--listen", f"127.0.0.1:{self.port}"]
        if "--min-free" not in given:
            flags += ["--min-free", "0"]
        return [self.python, *self.launcher, "serve", *flags, *self.flags]

    def spawn(self):
        """Start the process without waiting for it to serve."""
        if self._reserved and sys.platform != "linux":  # Only Linux lets the daemon bind beside it.
            self._reserved.close()
        with self._log.open("ab") as log:
            if self.fork:
                self.process = forks.start(self.command, self.environment, log)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.process = subprocess.Popen(self.command, env=self.environment, preexec_fn=self.preexec, **streams)

    def start(self):
        self.spawn()
        wait_until(self._is_ready, "the daemon to start", timeout=120)
        addresses = [address for address in self.status()["listen"] if address.startswith("http://")]
        self.port = int(addresses[0].rpartition(":")[2]) if addresses else 0
        return self

    def _is_ready(self):
        assert self.process.poll() is None, f"the daemon exited with {self.process.returncode}:\n{self.log}"
        try:
            return self.get("/-/ready", over="socket").status == 200
        except (OSError, http.client.HTTPException):
            return False

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        if self.process.poll() is None:
            self.process.send_signal(how)
            try:
                self.process.wait(60)
            except subprocess.TimeoutExpired:
                self.kill()
                raise AssertionError(f"the daemon did not stop within 60 s:\n{self.log}") from None
            if self._reserved:
                self._reserved.close()
            self._reserved = bind(self.port)
        return self.process.returncode

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        return self.start()

    @contextmanager
    def paused(self):
        """Inside, its processes do nothing."""
        for pid in (pids := [self.pid, *self.shards()]):
            os.kill(pid, signal.SIGSTOP)
        try:
            threads = [status for pid in pids for status in Path(f"/proc/{pid}/task").glob("*/status")]
            wait_until(lambda: not any(map(_is_running, threads)), "every thread to stop")
            yield
        finally:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def close(self):
        """End the process and remove its folder. Fails if the log has a traceback."""
        try:
            for client in self._clients:
                client.close()
        finally:
            if self.process:
                self.kill()
            if self._reserved:
                self._reserved.close()
            log = self.log
            shutil.rmtree(self.folder, ignore_errors=True)
        assert "Traceback (most recent call last)" not in log, f"the daemon logged a traceback:\n{log[-20000:]}"

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    # Talking to it

    @property
    def pid(self):
        return self.process.pid

    def shards(self):
        """The pids of the processes beside the coordinator, oldest first."""
        found = []
        for children in Path(f"/proc/{self.pid}/task").glob("*/children"):
            with suppress(OSError):
                for pid in children.read_text().split():
                    with suppress(OSError):
                        found += [int(pid)] * (b"rangefetch.server\0" in Path(f"/proc/{pid}/cmdline").read_bytes())
        return found

    @property
    def log(self):
        """Complete only after `stop`, since a thread writes it. For a running daemon, see `wait_for_line`."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    def wait_for_line(self, *words):
        """The first line of the log with all the words. Not for a shared daemon, whose rate limit may drop it."""
        return wait_until(
            lambda: next((line for line in self.log.splitlines() if all(word in line for word in words)), None),
            f"a line with {words} in the log",
        )

    @property
    def base(self):
        return f"http://127.0.0.1:{self.port}"

    def address(self, url):
        """What to give a loader in place of `url`."""
        return self.base + to_route(url)

    def client(self):
        """A new Client, closed with the daemon."""
        import rangefetch

        self._clients.append(client := rangefetch.Client(self.socket))
        return client

    def connect(self, over="tcp", timeout=120):
        if over == "socket":
            return UnixConnection(self.socket, timeout)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)

    def get(self, url_or_route, headers=None, method="GET", *, over="tcp", body=None):
        """One exchange on a new connection, over "tcp" or "socket". An aborted body raises."""
        route = url_or_route if url_or_route.startswith("/") else to_route(url_or_route)
        connection = self.connect(over)
        try:
            connection.request(method, route, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def status(self):
        return self.get("/-/status", over="socket").json()

    def metrics(self):
        return self.get("/metrics", over="socket").body.decode()

    def metric(self, name, /, **labels):
        """The sum of the samples that have these labels; 0 if there are none."""
        return sum(
            float(value)
            for sample, pairs, value in _SAMPLE.findall(self.metrics())
            if sample == name and labels.items() <= dict(_LABEL.findall(pairs)).items()
        )

    def segments(self):
        """The cache's data files. `Path.glob` would raise on a folder that is evicted during the walk."""
        found = glob.glob("rangefetch-store/objects/*/*.seg", root_dir=self.cache_dir)
        return sorted(self.cache_dir / name for name in found)

    def cli(self, *args, env=None, text=True, **options):
        """Run `rangefetch ARGS` against this daemon, and return the CompletedProcess."""
        command = [self.python, "-m", "rangefetch", *args]
        return forks.run(command, env=self.environment | (env or {}), text=text, **options)
