"""Settings for the whole process, which a command may make and a library must not."""

import ctypes
import os
import platform
import sys

import platformdirs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process() -> None:
    keep_freed_memory()
    # JAX reads these when it is imported. A user's own values win.
    os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("transformer-jax") / "compiled")
    )
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")


def keep_freed_memory() -> None:
    """Stops glibc from returning XLA's buffers to the system, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for setting, value in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)
