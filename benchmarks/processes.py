"""Child processes: other people's servers, and fresh interpreters for the timed loops."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import time

from benchmarks.shards import Failed
from tests.support import programs
from tests.support.children import children_of
from tests.support.waiting import wait_until

# Not a plain fork: this process has threads, and fsspec's event loop.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["benchmarks.distant", "benchmarks.loops", "fsspec.implementations.http"])
_TIMEOUT = 120


def program(name):
    if path := programs.find(name):
        return path
    raise Failed(f"{name} is not installed, or not on PATH")


@contextlib.contextmanager
def listening(command, port, folder):
    """Run a server, with its workers, for the length of the block. Yields its base URL and its pid."""
    log = folder / "output.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )

    def accepts():
        if process.poll() is not None:
            raise Failed(f"{command[0]} exited with status {process.returncode}: {log.read_text()[-1000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(accepts, f"{command[0]} to listen")
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def cpu_seconds(pid):
    """What a process and each of its children have used so far, by pid."""
    return {each: time.clock_gettime(~each << 3 | 2) for each in (pid, *children_of(pid))}  # See clock_getcpuclockid.


@contextlib.contextmanager
def cpu_used(pid):
    """Yields a dict, which afterwards has the seconds that the process and its children used, by pid."""
    before, used = cpu_seconds(pid), {}
    yield used
    used.update({each: seconds - before.get(each, 0) for each, seconds in cpu_seconds(pid).items()})


def _report(pipe, barrier, function, arguments):
    try:
        pipe.send(function(barrier, *arguments))
    except Exception as error:
        pipe.send(error if isinstance(error, Failed) else Failed(f"{type(error).__name__}: {error}"))
        barrier.abort()


def together(function, *argument_lists):
    """Call `function(barrier, *arguments)` in one new process for each list, and return the results."""
    barrier, children = CONTEXT.Barrier(len(argument_lists)), []
    try:
        for arguments in argument_lists:
            ours, theirs = CONTEXT.Pipe(duplex=False)
            child = CONTEXT.Process(target=_report, args=(theirs, barrier, function, arguments), daemon=True)
            child.start()
            theirs.close()
            children.append((child, ours))
        late = Failed(f"a reader did not finish within {_TIMEOUT} s")
        results = [pipe.recv() if pipe.poll(_TIMEOUT) else late for _, pipe in children]
    except EOFError:
        raise Failed("a reader's process died") from None
    finally:
        for child, pipe in children:
            child.kill()
            child.join()
            pipe.close()
    if failures := [result for result in results if isinstance(result, Failed)]:
        raise min(failures, key=lambda failure: "BrokenBarrier" in str(failure))
    return results
