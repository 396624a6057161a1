"""Imports the product once, and then forks a process for each request. `forks` is the test's side.

Standard input is a Unix socket. A request is one byte with descriptors: a socket that carries a pickled question and
its answer, and then the new process's three streams. The question is a pid to poll, or what to run.
"""

import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import socket
import sys
from contextlib import suppress


def _import_everything():
    commands = [f"rangefetch.cli.{module.name}" for module in pkgutil.iter_modules(["rangefetch/cli"])]
    for name in ("numpy", "s3fs", "rangefetch.server.daemon", *commands):
        with suppress(Exception):  # A process that needs the module fails with the same error, in its own log.
            importlib.import_module(name)
    gc.freeze()  # Or each fork's collector would write to, and so copy, all these pages.


def _serve():
    """Returns only in a new process, with what it must run."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            first, *streams = descriptors
            with socket.socket(fileno=first) as channel, channel.makefile("rb") as incoming:
                question = pickle.load(incoming)
                if not streams:
                    ended, status = os.waitpid(question, os.WNOHANG)
                    answer = os.waitstatus_to_exitcode(status) if ended else None
                elif not (answer := os.fork()):
                    return streams, *question
                channel.sendall(pickle.dumps(answer))
            for stream in streams:
                os.close(stream)
    os._exit(0)


def _run(streams, arguments, env, cwd):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        return runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    # Other programs may patch what the package imports, or load another copy of it.
    for name in [name for name in sys.modules if name.partition(".")[0] == "rangefetch"]:
        del sys.modules[name]
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        return exec(arguments[1], {"__name__": "__main__"})
    sys.argv = arguments[1:] if arguments[0] == "-P" else arguments
    return runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _import_everything()
    _run(*_serve())
