"""Tuning glibc's malloc for XLA on a CPU. With another C library, these functions do nothing."""

import ctypes
import importlib.util
import mmap
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_NEVER, _MADV_HUGEPAGE = -1, 14


def keep_freed_memory() -> None:
    """Stops XLA's buffers from going back to the system, only to be faulted in again at the next step.

    This affects the whole process, so only the command line calls it. It is skipped if the user has set a `MALLOC_*`
    variable. It is also skipped with an accelerator, where the host's many threads would contend for the one arena.
    """
    if _has_glibc() and _will_compute_on_the_cpu() and not any(name.startswith("MALLOC_") for name in os.environ):
        for setting, value in ((_M_TRIM_THRESHOLD, _NEVER), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def ask_for_huge_pages(size: int) -> None:
    """Requests huge pages for the next `size` bytes of heap. This takes effect only after `keep_freed_memory`.

    A train step touches hundreds of megabytes, far more than the TLB covers in small pages. Unused pages cost nothing.
    """
    if _has_glibc():
        glibc = ctypes.CDLL(None)
        glibc.malloc.restype = ctypes.c_void_p
        if block := glibc.malloc(ctypes.c_size_t(size)):
            glibc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
            glibc.free(ctypes.c_void_p(block))


def release_freed_memory() -> None:
    """Returns freed memory to the system, after a large one-off job."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _will_compute_on_the_cpu() -> bool:
    """Does not ask JAX, because that would start its threads, and a thread keeps its first arena."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] == "cpu"
    return not any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
