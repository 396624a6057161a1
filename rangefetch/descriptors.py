"""The limit on a process's open files."""

import contextlib
import resource


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for most in (131072, 10240):  # macOS refuses more than the second, whatever its hard limit says.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if hard < 0 else min(most, hard), hard))
            return
