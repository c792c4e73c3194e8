"""Telling glibc what to do with freed memory. With another C library, nothing happens."""

import ctypes
import importlib.util
import mmap
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_NEVER, _MADV_HUGEPAGE = -1, 14


def keep_freed_memory() -> None:
    """Stops XLA's buffers from going back to the system, only to be faulted in again at the next step.

    It changes the whole process, so only a command may call it. A user's own `MALLOC_*` settings win. With an
    accelerator it does nothing: the buffers are on the device, and the host's many threads would queue for one arena.
    """
    if _has_glibc() and _will_compute_on_the_cpu() and not any(name.startswith("MALLOC_") for name in os.environ):
        for setting, value in ((_M_TRIM_THRESHOLD, _NEVER), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def ask_for_huge_pages(size: int) -> None:
    """For the next `size` bytes that the heap grows by, if it keeps freed memory. Untouched, they cost nothing.

    A step walks through hundreds of megabytes, far more than the processor can map in small pages.
    """
    if _has_glibc():
        glibc = ctypes.CDLL(None)
        glibc.malloc.restype = ctypes.c_void_p
        if block := glibc.malloc(ctypes.c_size_t(size)):
            glibc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
            glibc.free(ctypes.c_void_p(block))


def release_freed_memory() -> None:
    """Hands back, once, what a large one-off job has freed."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _will_compute_on_the_cpu() -> bool:
    """Asking JAX would start its threads, and a thread keeps the arena that it first gets."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] == "cpu"
    return not any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
