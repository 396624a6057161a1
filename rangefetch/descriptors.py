"""File descriptors: their limit, and files that only a descriptor names."""

import contextlib
import ctypes
import os
import resource
import tempfile

_CLOSE_ON_EXEC = 1


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for most in (131072, 10240):  # macOS refuses more than the second, whatever its hard limit says.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if hard < 0 else min(most, hard), hard))
            return


def unnamed_file(label: str) -> int:
    """It is in memory, except on macOS. Conda's Python lacks the call, so the C library is asked."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is not None and (descriptor := int(create(label.encode(), _CLOSE_ON_EXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
