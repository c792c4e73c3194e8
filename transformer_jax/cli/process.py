"""Settings for the whole process, which a command may make and a library must not."""

import os
import sys

from transformer_jax.cli import compile_cache
from transformer_jax.runtime.allocator import keep_freed_memory


def tune_process() -> None:
    keep_freed_memory()
    # JAX reads these when it is imported. A user's own values win.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder := compile_cache.own_folder())
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            compile_cache.trim(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")


def tune_for_training() -> None:
    """Before JAX's first use. A CPU's queued steps would each hold their own buffers, and gain no time."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
