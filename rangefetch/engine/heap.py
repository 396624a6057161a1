"""The C heap, where fetched bytes lie. Touching a page for the first time costs more than filling it.

Only glibc has these controls. Elsewhere the functions do nothing.
"""

import contextlib
import ctypes
import mmap
import threading

_OPTIONS = {"M_TRIM_THRESHOLD": (-1, 96 << 20), "M_MMAP_THRESHOLD": (-3, 8 << 20), "M_ARENA_MAX": (-8, 2)}
_BLOCK = 4 << 20
_MADV_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def keep_freed_memory() -> None:
    """By default, each freed megabyte buffer would go back to the kernel."""
    for parameter, value in _OPTIONS.values() if _GLIBC else ():
        _libc.mallopt(parameter, value)


def expect(count: int) -> None:
    """Have another core touch the next `count` bytes that malloc will hand out, while the origin is still silent."""
    blocks = [block for _ in range(count // _BLOCK if _GLIBC else 0) if (block := _libc.malloc(_BLOCK))]
    for block in blocks:
        _libc.free(ctypes.c_void_p(block))
    with contextlib.suppress(RuntimeError):  # Out of threads.
        threading.Thread(target=_touch, args=(blocks,), daemon=True).start()


def _touch(blocks: list[int]) -> None:
    for block in blocks:  # It may be in use again by now. This advice changes no byte, and may fail.
        _libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(_BLOCK), _MADV_POPULATE_WRITE)
