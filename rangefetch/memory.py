"""Keeping a process's memory small. Only glibc has the calls for its heap."""

import contextlib
import ctypes
import threading

_STACK = 1024 * 1024
_M_ARENA_MAX = -8


def make_threads_small() -> None:
    """Each thread would map 8 MiB of stack and 64 MiB of heap, until a limit on the address space is met."""
    threading.stack_size(_STACK)
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Return what has been freed to the system."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
