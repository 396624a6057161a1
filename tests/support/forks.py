"""Python processes that start in milliseconds, as forks of a server that has already imported the product.

A fork is a separate process with its own arguments, variables, folder and streams, and it exits as Python does. But
its libraries are loaded and count towards its memory, and all forks share a hash seed. A test that depends on these,
or on the process being its own child, must start a new interpreter.

`popen`, `start` and `run` use a new interpreter outside `enabled`, and wherever a fork would not do as asked.
"""

import inspect
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from tests.support.environment import REPOSITORY

# Only these may differ from the server's variables, since Python and some libraries read others as they load.
_READ_LATER = ("RANGEFETCH_", "AWS_", "HF_", "XDG_", "PYTEST_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_READ_LATER += ("AZURE_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_", "SLURM_")
_STREAMS = ("stdin", "stdout", "stderr")
_OPTIONS = {*_STREAMS, "text", "start_new_session"}
_WORTH_A_SERVER = 3  # Commands with one PYTHONPATH. A server takes as long to start as about three of them.

_servers = None
"""By PYTHONPATH."""
_shared = None


def _read_at_start(env):
    return {name: value for name, value in env.items() if not name.upper().startswith(_READ_LATER)}


class Server:
    """It starts at the first request."""

    def __init__(self, env, module_and_arguments=("tests.support.fork_server",)):
        self.env, self.wanted = env, 0
        self._command = [sys.executable, "-m", *module_and_arguments]
        self._requests = self._process = None
        self._lock = threading.Lock()

    def start(self):
        with self._lock:
            if self._process is None:
                self._requests, theirs = socket.socketpair()
                with theirs:  # Also as output, or Python would take every fork's output for a file that can seek.
                    streams = {"stdin": theirs, "stdout": theirs}
                    self._process = subprocess.Popen(self._command, env=self.env, cwd=REPOSITORY, **streams)

    def ask(self, question, streams=()):
        self.start()
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as incoming:
            with theirs:
                socket.send_fds(self._requests, [b"?"], [theirs.fileno(), *streams])
            ours.sendall(pickle.dumps(question))
            return pickle.load(incoming)

    def close(self):
        if self._process:
            with self._requests:
                self._requests.shutdown(socket.SHUT_RDWR)
            self._process.wait()


class Fork(subprocess.Popen):
    """A `Popen` whose process the server starts and reaps. As usual, the pid is reserved until `poll` sees the end."""

    def __init__(self, command, env, streams, server=None, **options):
        self._server, self._asking = server or _servers[None], threading.Lock()
        super().__init__(command, env=env, **dict(zip(_STREAMS, streams, strict=True)), **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [number if end == -1 else end for number, end in enumerate((ends[0], ends[3], ends[5]))]
        self.pid = self._server.ask((given["args"][1:], given["env"], os.getcwd(), given["start_new_session"]), streams)
        self._close_pipe_fds(*ends)

    def poll(self):
        with self._asking:
            if self.returncode is None:
                self.returncode = self._server.ask(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began, pause = time.monotonic(), 0.002
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(pause := min(1.5 * pause, 0.02))
        return self.returncode


def share():
    """Start and return a server that all forks of this process will use. The caller closes it."""
    global _shared
    _shared = Server(dict(os.environ))
    _shared.start()
    return _shared


@contextmanager
def enabled():
    global _servers
    _servers = {None: _shared or Server(None)}
    _servers[None].env = dict(os.environ)
    try:
        yield
    finally:
        for server in _servers.values():
            if server is not _shared:
                server.close()
        _servers = None


def _server_for(command, env):
    if not _servers or command[0] != sys.executable or sys.version_info < (3, 11):  # The server imports the daemon.
        return None
    usual, path = _servers[None], env.get("PYTHONPATH")
    if _read_at_start(env) == _read_at_start(usual.env):
        return usual
    with_path = usual.env | {"PYTHONPATH": path}
    if command[1:3] != ["-m", "rangefetch"] or _read_at_start(env) != _read_at_start(with_path):
        return None
    server = _servers.setdefault(path, Server(with_path))
    server.wanted += 1
    return server if server.wanted >= _WORTH_A_SERVER else None


def popen(command, *, env=None, **options):
    """Like `subprocess.Popen`. An option that a fork lacks, such as `cwd`, means a new interpreter."""
    command, env = [str(word) for word in command], dict(os.environ if env is None else env)
    if options.keys() <= _OPTIONS and (server := _server_for(command, env)):
        streams = [options.pop(name, None) for name in _STREAMS]
        return Fork(command, env, streams, server, **options)
    return subprocess.Popen(command, env=env, **options)


def start(command, env, output):
    """With no input, and with both outputs going to an open file."""
    return popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def run(command, *, input=None, timeout=120, **options):
    """Like `subprocess.run` with `capture_output`."""
    with popen(command, **dict.fromkeys(_STREAMS, subprocess.PIPE) | options) as process:
        try:
            outputs = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *outputs)
