"""Each loader runs in a process of its own.

Loaders keep clients and settings in globals, and a worker forked from the test would hold the origin's
sockets open through its outages. A fork server imports the libraries once for all.
"""

import multiprocessing
import os
import signal
import traceback
from contextlib import contextmanager, suppress

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "olmo.data", "olmo_core.data", "litdata", "webdataset", "wids"])


class Crash(Exception):
    """The loader raised. The text is its traceback."""


def _main(sender, environment, function, args, options):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        sender.send((function(*args, **options), None))
    except Exception:
        sender.send((None, traceback.format_exc()))


class Running:
    def __init__(self, receiver):
        self._receiver = receiver

    def done(self):
        return self._receiver.poll()

    def result(self):
        assert self._receiver.poll(240), "the loader did not finish"
        result, crash = self._receiver.recv()
        if crash:
            raise Crash(crash)
        return result


@contextmanager
def started(function, *args, env=None, **options):
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    process = _CONTEXT.Process(target=_main, args=(sender, environment, function, args, options))
    process.start()
    sender.close()
    try:
        yield Running(receiver)
        process.join(10)  # Lets it remove its shared memory.
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its own group: the loader and any workers it left.
        process.kill()
        process.join()
        receiver.close()


def run(function, *args, **options):
    with started(function, *args, **options) as running:
        return running.result()
