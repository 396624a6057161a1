"""Imports the product once, and then forks a process for each request. `forks` is the test's side.

Standard input is a Unix socket. A request is one byte with descriptors: a socket that carries a pickled question and
its answer, and then the new process's three streams. The question is a pid to poll, or what to run.
"""

import atexit
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import socket
import sys
import threading
from contextlib import suppress

_LIBRARIES = ("numpy", "anycrc", "s3fs", "encodings.idna")


def _prepare_botocore():
    """Each session would search for and parse S3's models again, which takes longer than all else in most tests."""
    import botocore.endpoint_provider
    import botocore.hooks
    import botocore.session

    models, create = {}, botocore.session.create_loader

    def create_loader(search_path=None):
        loader = create(search_path)
        if search_path is None:
            loader._cache = models
        return loader

    rule_sets, parse_rules = {}, botocore.endpoint_provider.RuleSet

    def rule_set(**model):
        if (key := id(model["rules"])) not in rule_sets:
            rule_sets[key] = model, parse_rules(**model)  # Keeping the model keeps its id unique.
        return rule_sets[key][1]

    botocore.session.create_loader = create_loader
    botocore.hooks.EventAliaser._alias_event_name = staticmethod(botocore.hooks.EventAliaser(None)._alias_event_name)
    botocore.endpoint_provider.RuleSet = rule_set
    botocore.hooks.accepts_kwargs = functools.cache(botocore.hooks.accepts_kwargs)
    client = botocore.session.Session().create_client("s3")  # The tests' variables give it dummy keys and an endpoint.
    client.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "key"})
    client.get_paginator("list_objects_v2")


def import_everything():
    on_demand = [
        module.name
        for folder in ("rangefetch/cli", "rangefetch/origin/stores")
        for module in pkgutil.iter_modules([folder], f"{folder.replace('/', '.')}.")
    ]
    for name in (*_LIBRARIES, "rangefetch.server.daemon", *on_demand):
        with suppress(Exception):  # A process that needs the module fails with the same error, in its own log.
            importlib.import_module(name)
    _prepare_botocore()
    gc.freeze()  # Or each fork's collector would write to, and so copy, all these pages.


def _serve():
    """Returns what to run in each new process, and None in the server once it is closed."""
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
    return None


def settle(streams, env, cwd, new_session):
    """Give a new process the surroundings that were asked for."""
    if new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)


def _run(streams, arguments, env, cwd, new_session):
    settle(streams, env, cwd, new_session)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        return runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    if arguments[0] == "-c":
        # The program may patch what the package imports, or load another copy of the package.
        for name in [name for name in sys.modules if name.partition(".")[0] == "rangefetch"]:
            del sys.modules[name]
        sys.argv = ["-c", *arguments[2:]]
        return exec(arguments[1], {"__name__": "__main__"})
    sys.argv = arguments[1:] if arguments[0] == "-P" else arguments
    return runpy.run_path(sys.argv[0], run_name="__main__")


def _exit(status):
    """As Python exits, but without taking the server's modules apart, which would copy every page of them."""
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (OSError, ValueError):
        sys.exit(status)  # Python has its own way to report this.
    os._exit(status)


def serve(run):
    """Each new process calls `run`, and then exits. Only the server returns."""
    if (order := _serve()) is None:
        return
    try:
        run(*order)
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        _exit(ending.code or 0)
    _exit(0)


if __name__ == "__main__":
    import_everything()
    serve(_run)
    os._exit(0)
