"""Telling glibc what to do with freed memory. With another C library, nothing happens."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Stops XLA's buffers from going back to the system, only to be faulted in again at the next step.

    It changes the whole process, so only a command may call it. A user's own `MALLOC_*` settings win.
    """
    if _has_glibc() and not any(name.startswith("MALLOC_") for name in os.environ):
        for setting, value in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def release_freed_memory() -> None:
    """Hands back, once, what a large one-off job has freed."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
