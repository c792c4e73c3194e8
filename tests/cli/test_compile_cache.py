import os
import subprocess
import sys

from transformer_jax.cli import process

# In a process of its own, because JAX opens its cache only once.
COMPILE_THRICE = """
import os, pathlib, warnings
import jax, numpy as np
from transformer_jax.cli.app import _warn
warnings.showwarning = lambda message, *_: _warn(str(message))
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
for turn in range(3):
    print(jax.jit(lambda x: x + 1)(np.float32(turn)))
    (entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*-cache")
    if turn == 0:
        entry.write_bytes(entry.read_bytes()[:100])
"""


def test_a_cut_entry_is_replaced_without_a_warning(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE_THRICE], env=os.environ | settings, capture_output=True)
    assert done.stdout.split() == [b"1.0", b"2.0", b"hit", b"3.0"] and b"Error reading" not in done.stderr, done.stderr


def test_our_cache_is_trimmed_to_its_limit_and_a_users_is_left_alone(tmp_path, monkeypatch):
    (cache := tmp_path / "compiled").mkdir()
    for name, written, read in (("old", 1, 1), ("old but used", 1, 4), ("older", 0, 0), ("new", 3, 0)):
        with (cache / f"{name}-cache").open("wb") as file:
            file.truncate(process.MAX_CACHE_BYTES // 2)  # A sparse file.
        os.utime(file.name, (read, written))
    monkeypatch.setattr(process.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": str(cache)})
    process.tune_process()
    assert len(list(cache.iterdir())) == 4
    os.environ.clear()
    process.tune_process()
    assert {path.name for path in cache.iterdir()} == {"old but used-cache", "new-cache"}
