"""Process-wide settings, which a command may change but a library must not: malloc, and JAX's compilation cache."""

import contextlib
import glob
import os
import re
import sys
from pathlib import Path

import platformdirs

from transformer_jax.runtime.allocator import keep_freed_memory

MAX_CACHE_BYTES = 2_000_000_000
_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(.+?)': ")


def tune_process() -> None:
    """Call this before importing JAX, which reads these variables on import. Values that the user has set are kept."""
    keep_freed_memory()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = platformdirs.user_cache_path("transformer-jax") / "compiled"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            _trim_cache(cache)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")


def tune_for_training() -> None:
    """Call this before using JAX. On a CPU, asynchronous dispatch gains no time, and each queued step holds buffers."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _trim_cache(folder: Path) -> None:
    """Evicts the least recently used entries.

    `jax_compilation_cache_max_size` keeps access times in separate files. If one of those is missing, as after a kill,
    every later write to the cache fails.
    """
    with contextlib.suppress(OSError):  # Another command is trimming the cache, or it is read-only.
        entries, total = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)):
            total += entries[path].st_size
            if total > MAX_CACHE_BYTES:
                path.unlink()


def drop_unreadable_cache_entry(warning: str) -> bool:
    """If `warning` is JAX's about a damaged cache entry, deletes the entry, which JAX itself would never replace.

    The warning names only the function, so all of that function's entries are deleted. Returns whether any were.
    """
    if not (match := _UNREADABLE_ENTRY.match(warning)):
        return False
    import jax

    entries = list(Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{glob.escape(match[1])}-*-cache"))
    try:
        for path in entries:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
