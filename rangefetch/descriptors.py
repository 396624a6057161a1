"""File descriptors: their limit, and files that only a descriptor names."""

import contextlib
import os
import resource
import tempfile


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for most in (131072, 10240):  # macOS refuses more than the second, whatever its hard limit says.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if hard < 0 else min(most, hard), hard))
            return


def unnamed_file(label: str) -> int:
    """It is in memory, except on macOS and with conda's Python, which lack the call."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
