"""Upkeep of JAX's cache of compiled programs, which by itself grows for ever and never replaces a damaged entry."""

import contextlib
import glob
import re
from pathlib import Path

import platformdirs

MAX_BYTES = 2_000_000_000

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.+?)': ")


def own_folder() -> Path:
    return platformdirs.user_cache_path("transformer-jax") / "compiled"


def trim(folder: Path, max_bytes: int = MAX_BYTES) -> None:
    """Removes the entries that were used longest ago. JAX's own limit fails on entries that were written without it."""
    with contextlib.suppress(OSError):  # Another command is trimming it, or it is read-only.
        entries, total = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)):
            total += entries[path].st_size
            if total > max_bytes:
                path.unlink()


def drop_unreadable(warning: str) -> bool:
    """If JAX warns that it cannot read an entry, makes room for the one that it compiles next. Returns whether it did.

    The warning names only the function, so that function's other entries go too.
    """
    if not (found := _UNREADABLE.match(warning)):
        return False
    import jax

    entries = list(Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{glob.escape(found[1])}-*-cache"))
    try:
        for path in entries:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
