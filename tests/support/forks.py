"""Python processes that start in milliseconds, as forks of a server that has already imported the product.

A fork is a separate process with its own arguments, variables, folder and streams, and it exits as Python does. But
its libraries are loaded and count towards its memory, and all forks share a hash seed. A test that depends on these,
or on the process being its own child, must start a new interpreter.

`start` and `run` use a new interpreter themselves outside `enabled`, and wherever a fork would not do as asked.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.support.environment import REPOSITORY

# Only these may differ from the server's variables, since Python and some libraries read others as they load.
_READ_LATER = ("RANGEFETCH_", "AWS_", "HF_", "XDG_", "PYTEST_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_READ_LATER += ("AZURE_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_")

_server = None


def _read_at_start(env):
    return {name: value for name, value in env.items() if not name.upper().startswith(_READ_LATER)}


class _Server:
    """It starts at the first request."""

    def __init__(self):
        self.env = dict(os.environ)
        self._requests = self._process = None
        self._lock = threading.Lock()

    def ask(self, question, streams=()):
        with self._lock:
            if self._process is None:
                self._requests, theirs = socket.socketpair()
                with theirs:  # Also as output, or Python would take every fork's output for a file that can seek.
                    command = [sys.executable, "-m", "tests.support.fork_server"]
                    self._process = subprocess.Popen(command, env=self.env, cwd=REPOSITORY, stdin=theirs, stdout=theirs)
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as incoming:
            with theirs:
                socket.send_fds(self._requests, [b"?"], [one.fileno() for one in (theirs, *streams)])
            ours.sendall(pickle.dumps(question))
            return pickle.load(incoming)

    def close(self):
        if self._process:
            with self._requests:
                self._requests.shutdown(socket.SHUT_RDWR)
            self._process.wait()


class Fork:
    """The part of `subprocess.Popen` that tests use. As there, the pid stays reserved until `poll` sees the end."""

    def __init__(self, command, env, streams):
        self.args, self.returncode = command, None
        self._lock = threading.Lock()
        self.pid = _server.ask((command[1:], env, os.getcwd()), streams)

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = _server.ask(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began, pause = time.monotonic(), 0.004
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(pause := min(1.5 * pause, 0.02))
        return self.returncode

    def send_signal(self, number):
        with self._lock:
            if self.returncode is None:
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def enabled():
    global _server
    _server = _Server()
    try:
        yield
    finally:
        _server.close()
        _server = None


def _can_fork(command, env):
    if sys.version_info < (3, 11):  # noqa: UP036  The server imports the daemon.
        return False
    return _server and command[0] == sys.executable and _read_at_start(env) == _read_at_start(_server.env)


def start(command, env, output):
    """Like `subprocess.Popen`, with no input, and with both outputs going to an open file."""
    with open(os.devnull, "rb") as nothing:
        if _can_fork(command, env):
            return Fork(command, env, (nothing, output, output))
        return subprocess.Popen(command, env=env, stdin=nothing, stdout=output, stderr=output)


def _pipe():
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


def _feed(pipe, data):
    with suppress(BrokenPipeError), pipe:
        pipe.write(data)


def _drain(pipe):
    with pipe:
        return pipe.read()


def run(command, *, env=None, input=None, text=False, timeout=120, **options):
    """Like `subprocess.run` with `capture_output`. Any other option, such as `cwd`, means a new interpreter."""
    command, env = [str(word) for word in command], dict(os.environ if env is None else env)
    if options or not _can_fork(command, env):
        return subprocess.run(command, env=env, input=input, text=text, timeout=timeout, capture_output=True, **options)
    (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = _pipe(), _pipe(), _pipe()
    with stdin, stdout, stderr:
        process = Fork(command, env, (stdin, stdout, stderr))
    pool = ThreadPoolExecutor(3)
    try:
        pool.submit(_feed, to_stdin, (input.encode() if text else input) if input else b"")
        outputs = list(pool.map(_drain, (from_stdout, from_stderr), timeout=timeout))
        process.wait(timeout)
    finally:
        process.kill()
        pool.shutdown(wait=False)
    return subprocess.CompletedProcess(command, process.returncode, *(one.decode() if text else one for one in outputs))
